"""Autocast, autograd, vmap and torch.compile. Eager calls bypass the slower operators."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from .._arguments import operands, options
from .._arrays import torch_private as private
from .._arrays.torch import any_needs_operator, is_eager
from .._core.dtypes import CASTABLE, name_of
from .._core.problem import HOST
from .._ops import OPERATIONS
from .._ops.operation import Arrays, Operand, Operation
from .._ops.vmap import Batched
from .._runtime import warm
from . import require_own, torch_operators

OWN = "a PyTorch tensor like the others"


def call(
    operation: Operation, arrays: Arrays, spec: Any, kept: Sequence[str], key: object = None
) -> Sequence[Any]:
    require_own(torch.Tensor, OWN, operation, arrays, spec)
    if private.is_any_autocast_enabled() and operation.is_promoted:
        count = len(arrays) - operation.integers
        types = {name_of(x.dtype) for x in arrays[:count] if x is not None}
        if len(types) > 1 or not types <= set(kept):
            arrays = [*(autocast(x, spec.out_dtype) for x in arrays[:count]), *arrays[count:]]
    elif key and is_eager(arrays) and torch.is_grad_enabled():
        _remember(key, operation, arrays, spec)
    return FRAMEWORK.apply(operation, arrays, spec)


def _remember(key: object, operation: Operation, example: Arrays, spec: Any) -> None:
    """Lets a like call go straight to autograd. Guards also notice autocast and torch.func."""
    places = [i for i, x in enumerate(example) if isinstance(x, torch.Tensor)]
    tensors, present = [example[i] for i in places], itemgetter(*places)
    if len({*map(id, tensors)}) < len(tensors):  # which guards refuse
        return
    free = [[None] * x.ndim for x in tensors]
    check = private.TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check

    def shortcut(arrays: Arrays, alpha: Any, beta: Any) -> Any:
        if not (torch.is_grad_enabled() and check(*present(arrays))) or private.has_modes():
            return None
        alpha = options.number(alpha, "alpha")
        options.number(beta, "beta")  # which is zero, or the key would differ
        each = spec if alpha == spec.alpha else spec._replace(alpha=alpha)
        return _Differentiable.apply(operation, each, *arrays)[0]

    warm.add(key, shortcut)


def autocast(x: Any, out_dtype: str | None) -> Any:
    """It leaves a call alone whose `out_dtype` rules the cast out."""
    if x is not None and name_of(x.dtype) in CASTABLE:
        kind = "cuda" if x.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(kind)
        if torch.is_autocast_enabled(kind) and out_dtype in (None, "float32", name_of(dtype)):
            operands.check_extents(x.shape, "An operand")
            return x.to(dtype)
    return x


def without_autocast(device: int) -> Any:
    """Returns a context in which autocast is off for that device."""
    return torch.autocast("cpu" if device == HOST else "cuda", enabled=False)


def detached(x: Any) -> Any:
    return x.detach() if isinstance(x, torch.Tensor) else x


def stand_in(x: Any, out_dtype: str | None) -> Any:
    """For `explain`: a matrix with the layout that a kernel would get."""
    if not isinstance(x, torch.Tensor):
        return x
    dtype = autocast(x.new_empty(0), out_dtype).dtype
    return x.detach() if dtype == x.dtype else torch.empty_like(x, dtype=dtype)


class _PyTorch:
    conjugates, xp = True, torch

    def apply(self, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
        if (
            torch.compiler.is_dynamo_compiling()
            or private.is_recording_operators()
            or any_needs_operator(arrays)
        ):
            return torch_operators.call(self, operation, arrays, spec)
        if private.is_under_torch_func():
            return _Functional.apply(operation, spec, *arrays)  # type: ignore[no-any-return]
        if torch.is_grad_enabled():
            return _Differentiable.apply(operation, spec, *arrays)  # type: ignore[no-any-return]
        return operation.run(arrays, spec)

    def cast(self, x: Any, dtype: Any) -> Any:
        return x if x.dtype is dtype else (x if dtype.is_complex else x.real).to(dtype)

    def ones(self, shape: tuple[int, int], like: Any) -> Any:
        return like.new_ones(shape)

    def max(self, first: int, second: int) -> Any:
        return torch.sym_max(first, second)


class _Eager(_PyTorch):
    """For gradients that need no gradient themselves."""

    def apply(self, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
        return operation.run(arrays, spec)


FRAMEWORK, _EAGER = _PyTorch(), _Eager()


def framework_for(arrays: Arrays) -> _PyTorch:
    """In a backward pass."""
    return FRAMEWORK if torch.is_grad_enabled() or not is_eager(arrays) else _EAGER


def readable(dy: Any) -> Any:
    """Returns an incoming gradient with its values in memory, which autograd does not promise.

    It may be lazily negated, or be zeros that take no memory, as the gradient of `sgn` is.
    """
    # The slow test, `is_eager`, comes last, since a list asks this for each of its results.
    if not torch.compiler.is_dynamo_compiling() and private.is_zero_tensor(dy) and is_eager([dy]):
        return torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)
    return dy.resolve_neg()


def describe(x: Any) -> Operand:
    """A gradient is made in its operand's layout, or autograd would copy it to that."""
    steps = x.stride()
    return Operand(x.shape, x.dtype, len(steps) > 1 and steps[-2] == 1 and steps[-1] != 1)


def _save(ctx: Any, operation: Operation, spec: Any, arrays: Arrays, results: Arrays) -> None:
    tensors, others = list(arrays), {}
    wanted, described = [False] * len(arrays), list[Any]([None] * len(arrays))
    for i, x in enumerate(arrays):
        if x is None:
            continue
        if not isinstance(x, torch.Tensor):
            tensors[i], others[i] = None, _copy(x)
        elif i < len(arrays) - operation.integers:
            described[i], wanted[i] = describe(x), x.requires_grad
    needed, are_differentiable = operation.dependencies(wanted, spec)
    ctx.save_for_backward(*[x if is_needed else None for x, is_needed in zip(tensors, needed)])  # noqa: B905
    ctx.call = operation, spec, others, described, wanted
    if operation.is_list:  # an unused result gives no gradient, as it would in a loop
        ctx.mark_non_differentiable(
            *(y for y, is_so in zip(results, are_differentiable, strict=True) if not is_so)
        )
        ctx.set_materialize_grads(False)


def _copy(integers: Any) -> Any:
    """Autograd would not notice if they were changed."""
    if isinstance(integers, Sequence):
        return tuple(map(int, integers))
    return integers.copy() if hasattr(integers, "copy") else integers


def _backward(ctx: Any, dys: Arrays) -> list[Any]:
    operation, spec, others, described, wanted = ctx.call
    values = ctx.saved_tensors
    if others:
        values = [others.get(i, x) for i, x in enumerate(values)]
    # The gradient of a sum is broadcast, which no kernel reads at full speed.
    dys = [
        dy if dy is None else readable(dy.contiguous() if 0 in dy.stride()[-2:] else dy)
        for dy in dys
    ]
    framework = framework_for((*dys, *values))
    return operation.gradients(framework, dys, values, described, wanted, spec)  # type: ignore[no-any-return]


def _batched(operation: Operation, spec: Any, size: int, axes: Any, arrays: Arrays) -> Any:
    def mapped(x: Any, axis: Any) -> Batched:
        axis = axis if isinstance(axis, int) else None  # a list of sizes has a list of axes
        return Batched.of(torch_operators.as_tensor(x), axis, size, torch)

    batch = [x if x is None else mapped(x, axis) for x, axis in zip(arrays, axes, strict=True)]
    return operation.batched(FRAMEWORK, batch, spec)


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, operation: Operation, spec: Any, *arrays: Any) -> Any:
        results = tuple(operation.run(arrays, spec))
        _save(ctx, operation, spec, arrays, results)
        return results

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Any, ...]:
        return None, None, *_backward(ctx, dys)


class _Functional(_Differentiable):
    """As torch.func needs it, which takes the host longer."""

    @staticmethod
    def forward(operation: Operation, spec: Any, *arrays: Any) -> Any:  # type: ignore[override]
        return tuple(operation.run(arrays, spec))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[0], inputs[1], inputs[2:], output)

    @staticmethod
    def vmap(info: Any, axes: Any, operation: Operation, spec: Any, *arrays: Any) -> Any:
        return tuple(_batched(operation, spec, info.batch_size, axes[2:], arrays)), 0


for _operation in OPERATIONS:
    torch_operators.define(_operation, _save, _backward, _batched)


def call_in_graph(
    operation: Operation, arrays: Arrays, spec: Any, out: Any, beta: Any, kept: Sequence[str]
) -> Sequence[Any]:
    """Read by torch.compile. An operator writes no argument, so `out` takes a second step."""
    matrices = [
        x for x in (*arrays[: len(arrays) - operation.integers], *(out or ())) if x is not None
    ]
    betas = beta if isinstance(beta, tuple) else (beta,)
    if not all(isinstance(x, torch.Tensor) for x in matrices) or (
        torch.is_grad_enabled() and any(x.requires_grad for x in matrices) if out else any(betas)
    ):
        return torch.compiler.disable(operation.run)(arrays, spec, out, beta)  # type: ignore[no-any-return]
    if not out:
        return call(operation, arrays, spec, kept)
    from . import torch_out

    torch_out.write(FRAMEWORK, operation, arrays, spec, out, betas)
    return out  # type: ignore[no-any-return]
