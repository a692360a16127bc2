"""Autocast, autograd and torch.compile. Eager calls bypass the operators, which take longer."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _eager
from .._arguments import list_spec, options
from .._arrays.torch import is_recording_operators, needs_operator
from .._pairs import OUT
from .._spec import ListSpec, Spec
from . import list_matrices, ragged_matrices, require_own, torch_backward, torch_operators, vmap

_OWN = "a PyTorch tensor like the others"
_CASTABLE = torch.float16, torch.bfloat16, torch.float32


def _autocast_type(x: Any, out_dtype: str | None) -> Any:
    """What autocast makes of a matrix. It leaves a call alone whose `out_dtype` rules that out."""
    kind = "cuda" if x.is_cuda else "cpu"
    if x.dtype in _CASTABLE and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        if out_dtype in (None, "float32", str(dtype).removeprefix("torch.")):
            return dtype
    return x.dtype


def _autocast(arrays: Sequence[Any], out_dtype: str | None, kept: Sequence[str]) -> Sequence[Any]:
    """`arrays` are the two operands of one product, and its bias."""
    if not torch._C._is_any_autocast_enabled():
        return arrays
    a, b, bias = arrays
    is_uniform = a.dtype == b.dtype and (bias is None or bias.dtype == a.dtype)
    if is_uniform and str(a.dtype).removeprefix("torch.") in kept:
        return arrays
    return [None if x is None else x.to(_autocast_type(x, out_dtype)) for x in arrays]


def stand_in(x: Any, out_dtype: str | None) -> Any:
    """For `explain`: a matrix with the layout that a kernel would get."""
    if x is None:
        return None
    require_own(torch.Tensor, _OWN, [("An operand", x)])
    dtype = _autocast_type(x, out_dtype)
    return x.detach() if dtype == x.dtype else torch.empty_like(x, dtype=dtype)


def ragged_product(a: Any, b: Any, bias: Any, sizes: Any, first: Any, spec: Spec, kept: Any) -> Any:
    require_own(torch.Tensor, _OWN, ragged_matrices(spec.names, a, b, bias))
    a, b, bias = _autocast((a, b, bias), spec.out_dtype, kept)
    return _ragged(a, b, bias, sizes, first, spec)


def list_products(lefts: Any, rights: Any, biases: Any, spec: ListSpec, kept: Any) -> list[Any]:
    require_own(torch.Tensor, _OWN, list_matrices(lefts, rights, biases))
    cast = [_autocast(x, spec.out_dtype, kept) for x in zip(lefts, rights, biases, strict=True)]
    lefts, rights, biases = ([pair[role] for pair in cast] for role in range(3))
    return _list(lefts, rights, biases, spec)


def _is_traced(*arrays: Any) -> bool:
    if torch.compiler.is_dynamo_compiling() or is_recording_operators():
        return True
    return any(map(needs_operator, arrays))


def _need_gradients(*arrays: Any) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arrays)


def _ragged(a: Any, b: Any, bias: Any, sizes: Any, first: Any, spec: Spec) -> Any:
    if _is_traced(a, b, bias, sizes, first):
        return torch_operators.ragged_product(a, b, bias, sizes, first, spec)
    if torch._C._are_functorch_transforms_active():
        return _FunctionalRagged.apply(a, b, bias, sizes, first, spec)
    run = _Ragged.apply if _need_gradients(a, b, bias) else _eager.ragged_product
    return run(a, b, bias, sizes, first, spec)


def _list(lefts: Any, rights: Any, biases: Any, spec: ListSpec) -> list[Any]:
    if _is_traced(*lefts, *rights, *biases):
        return torch_operators.list_products(lefts, rights, biases, spec)
    return list(_List.apply(spec, *lefts, *rights, *biases))


class _Ragged(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        result = _eager.ragged_product(*inputs)
        torch_backward.save_ragged(ctx, *inputs)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        return *torch_backward.ragged_backward(ctx, dy, _ragged), None, None, None


class _FunctionalRagged(_Ragged):
    """As torch.func needs it, which takes the host longer."""

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _eager.ragged_product(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        torch_backward.save_ragged(ctx, *inputs)

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> tuple[Any, int]:
        return torch_operators.mapped_ragged(_ragged, info, axes, inputs[:5], inputs[5])


class _List(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(spec: ListSpec, *arrays: Any) -> Any:
        return tuple(_eager.list_products(*_thirds(arrays), spec))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        torch_backward.save_list(ctx, *_thirds(inputs[1:]), output, inputs[0])

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Any, ...]:
        lefts, rights, biases = torch_backward.list_backward(ctx, dys, _list)
        return None, *lefts, *rights, *biases

    @staticmethod
    def vmap(info: Any, axes: Any, spec: ListSpec, *arrays: Any) -> tuple[Any, int]:
        mapped = torch_operators.batched(info, axes[1:], arrays)
        return tuple(vmap.pairs(_ragged, _thirds(mapped), spec)), 0


def _thirds(arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
    count = len(arrays) // 3
    return arrays[:count], arrays[count : 2 * count], arrays[2 * count :]


# The rest is read by torch.compile. An operator writes no argument, so `out` takes a second step.


def compiled_ragged(
    a: Any, b: Any, bias: Any, sizes: Any, first: Any, spec: Spec, out: Any, beta: Any, kept: Any
) -> Any:
    beta = options.number(beta, "beta")
    are_tensors = _are_tensors([a, b]) and _are_tensors([x for x in (bias, out) if x is not None])
    if (
        not are_tensors
        or (beta and out is None)
        or (out is not None and _need_gradients(a, b, bias, out))
    ):
        return _outside_graph(_eager.ragged_product, a, b, bias, sizes, first, spec, out, beta)
    if out is None:
        return ragged_product(a, b, bias, sizes, first, spec, kept)
    spec = spec._replace(out_dtype=_sum_type([out], spec.out_dtype))
    return _write(out, _ragged(a, b, bias, sizes, first, spec), beta)


def compiled_list(
    eager: Any,
    A_list: Any,
    B_list: Any,
    out: Any,
    bias: Any,
    alpha: Any,
    settings: tuple[Any, ...],
    kept: Any,
) -> list[Any]:
    """`eager` takes the same arguments, for a call that cannot be part of a graph."""
    rest = settings if out is None else (0.0, *settings[1:])
    lefts, rights, biases, spec = list_spec.specify(A_list, B_list, bias, alpha, rest)
    outs = [] if out is None else list_spec.entries_of(out, OUT, len(lefts))
    arrays = lefts + rights + outs + [x for x in biases if x is not None]
    if not _are_tensors(arrays) or (outs and _need_gradients(*arrays)):
        return _outside_graph(eager, A_list, B_list, out, bias, alpha, settings)  # type: ignore[no-any-return]
    if out is None:
        return list_products(lefts, rights, biases, spec, kept)
    betas = list_spec.each_of(settings[0], "beta", len(outs), options.number)
    sums = _list(lefts, rights, biases, spec._replace(out_dtype=_sum_type(outs, spec.out_dtype)))
    return [_write(*each) for each in zip(outs, sums, betas, strict=True)]


def _are_tensors(arrays: Sequence[Any]) -> bool:
    return all(isinstance(x, torch.Tensor) for x in arrays)


def _outside_graph(function: Any, *arguments: Any) -> Any:
    return torch.compiler.disable(function)(*arguments)


def _sum_type(outs: Sequence[Any], out_dtype: str | None) -> str | None:
    """float32 where the operands may have 16 bits, so that a result is rounded only once."""
    return "float32" if all(out.dtype in _CASTABLE for out in outs) else out_dtype


def _write(out: Any, result: Any, beta: complex) -> Any:
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape} but the result has shape {result.shape}.")
    return out.copy_(result + beta * out.to(result.dtype) if beta else result)
