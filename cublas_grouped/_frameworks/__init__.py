"""Any operation, bound to PyTorch and to JAX. A binding is imported when it is first needed."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

from .._arrays import library_of
from .._core.tracing import is_compiling
from .._ops.operation import Arrays, Operation


def call(
    operation: Operation,
    arrays: Arrays,
    spec: Any,
    out: Any = None,
    beta: Any = 0.0,
    key: object = None,
    kept: Sequence[str] = (),
) -> Sequence[Any]:
    """Hands a call to the framework that is tracing or differentiating it, or else runs it.

    Autocast leaves operands alone that all have one of the `kept` types.
    """
    if is_compiling():
        from . import torch

        return torch.call_in_graph(operation, arrays, spec, out, beta, kept)
    count = len(arrays) - operation.integers
    if out is None and not beta and (binding := binding_for(arrays[:count], arrays[count:])):
        return binding.call(operation, arrays, spec, kept, key)  # type: ignore[no-any-return]
    return operation.run(arrays, spec, out, beta, key)


def binding_for(matrices: Arrays, integers: Arrays = ()) -> Any:
    """The module that has to take a call on these arrays, if any."""
    for kind in {*map(type, matrices), *map(type, integers)}:
        library = library_of(kind)
        if library and library.is_tracing(matrices, integers):
            return _binding(library.binding)
    return None


@cache
def _binding(name: str) -> Any:
    return import_module(f".{name}", __name__)


def require_own(
    kind: Any, description: str, operation: Operation, arrays: Arrays, spec: Any
) -> None:
    for i, x in enumerate(arrays[: len(arrays) - operation.integers]):
        if not isinstance(x, kind) and (x is not None or not operation.may_be_absent(i, arrays)):
            raise TypeError(
                f"{operation.names(arrays, spec)[i]} is of type {type(x).__name__}, but must be "
                f"{description}: no gradient could pass through another library. Convert it."
            )
