"""Hands a call to the framework that is tracing or differentiating it, or else runs it."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import islice
from typing import Any, TypeVar, cast

from . import _autodiff, _eager, _list_dispatch, _warm_list
from ._arguments import list_spec, lists, options
from ._spec import Spec

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_compiling() -> bool:
    """Whether torch.compile is reading this code. It must not get as far as a pointer."""
    return "torch.compiler" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def never_compiled(function: _Function) -> _Function:
    """Keeps torch.compile out of a function that has no operator, at the cost of a graph break."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules:
            return sys.modules["torch"].compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, wrapper)


def ragged_product(
    a: Any,
    b: Any,
    sizes: Any,
    spec: Spec,
    bias: Any = None,
    first: Any = None,
    out: Any = None,
    beta: Any = 0.0,
    key: object = None,
    kept: tuple[str, ...] = (),
) -> Any:
    """Autocast leaves operands alone that all have one of the `kept` types."""
    if is_compiling():
        from ._autodiff import torch

        return torch.compiled_ragged(a, b, bias, sizes, first, spec, out, beta, kept)
    if out is None and not options.number(beta, "beta"):
        matrices = (a, b) if bias is None else (a, b, bias)
        if binding := _autodiff.binding_for(matrices, sizes, first):
            return binding.ragged_product(a, b, bias, sizes, first, spec, kept)
    return _eager.ragged_product(a, b, bias, sizes, first, spec, out, beta, key)


def list_products(
    A_list: Any,
    B_list: Any,
    out: Any,
    bias: Any,
    alpha: Any,
    settings: tuple[Any, ...],
    kept: tuple[str, ...] = (),
) -> list[Any]:
    """`settings` are the rest of the arguments of `grouped_gemm`."""
    if is_compiling():
        from ._autodiff import torch

        return torch.compiled_list(_run_list, A_list, B_list, out, bias, alpha, settings, kept)
    results, key = _warm_list.repeat(A_list, B_list, out, bias, alpha, settings)
    if results is not None:
        return results if out is None else list(out)
    if out is None and (binding := _autodiff.binding_for(arrays_in(A_list, B_list, bias))):
        return binding.list_products(  # type: ignore[no-any-return]
            *list_spec.specify(A_list, B_list, bias, alpha, settings), kept
        )
    return _run_list(A_list, B_list, out, bias, alpha, settings, key)


def _run_list(
    A_list: Any, B_list: Any, out: Any, bias: Any, alpha: Any, settings: Any, key: object = None
) -> list[Any]:
    beta, trans_a, trans_b, out_dtype, precision, backend = settings
    listing = lists.parse(
        A_list, B_list, out, bias, alpha, beta, trans_a, trans_b, out_dtype, precision
    )
    prepared, is_known = _list_dispatch.find(listing, backend)
    results = prepared.run(listing.call, listing.values)
    if is_known and key is not None:
        _warm_list.remember(key, listing, prepared, A_list, B_list, out, bias)
    return results if out is None else list(out)


def arrays_in(A_list: Any, B_list: Any, bias: Any) -> list[Any]:
    arrays: list[Any] = []
    for given in A_list, B_list:
        arrays += given if isinstance(given, (list, tuple)) else _first_entries(given)
    biases = bias if isinstance(bias, (list, tuple)) else _first_entries(bias)
    return arrays + [each for each in biases if each is not None]


def _first_entries(given: Any) -> list[Any]:
    """As many as a call may have."""
    return list(islice(given, options.MAX_GROUPS)) if isinstance(given, Sequence) else [given]
