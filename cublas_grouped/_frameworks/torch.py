"""Hands a call to autocast, autograd or torch.compile. Eager calls bypass the slower operators."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from typing import Any

import torch

from .._arguments import operands
from .._arrays import torch_private as private
from .._arrays.torch import any_needs_operator, is_eager
from .._core.dtypes import CASTABLE, name_of
from .._core.problem import HOST
from .._ops import OPERATIONS
from .._ops.operation import Arrays, Framework, Operation
from .._ops.planned import Composite
from .._ops.step import Step
from .._runtime.guard import Miss, Scalars
from . import require_own, torch_autograd, torch_operators, torch_steps
from .torch_autograd import Record

ARRAY, OWN = torch.Tensor, "a PyTorch tensor like the others"


def call(
    operation: Operation, arrays: Arrays, spec: Any, kept: Sequence[str], miss: Miss | None = None,
    sums: Arrays = (),
) -> Sequence[Any]:  # fmt: skip
    """Runs an operation on tensors.

    Autocast leaves those alone that have one of the `kept` types. The gradient of an array whose
    entry of the `sums` is a tensor is added to that.
    """
    require_own(ARRAY, OWN, operation, arrays, spec)
    cast = arrays
    is_widened: list[bool] = []
    if private.is_any_autocast_enabled():
        cast = autocast_all(operation, arrays, spec, kept)
        if not all(map(is_, cast, arrays)):
            is_widened, miss = _widened(operation, arrays, cast), None
    if not (sums or any(is_widened)):
        return FRAMEWORK.apply(operation, cast, spec, miss)

    spec = operation.keeping(spec)
    record = Record(FRAMEWORK, operation, spec, cast, is_widened, sums)
    inputs = *cast, *[x for x, is_so in zip(arrays, is_widened, strict=False) if is_so]
    if is_eager(cast):
        return torch_autograd.Eager.apply(record, partial(operation.run, cast, spec), *inputs)  # type: ignore[no-any-return]
    return [torch_autograd.AroundOperator.apply(record, *inputs)]


def autocast_all(operation: Operation, arrays: Arrays, spec: Any, kept: Sequence[str]) -> Arrays:
    """Returns an operation's arrays as autocast leaves them."""
    places, out_dtype = operation.cast_places(arrays), getattr(spec, "out_dtype", None)
    types = {name_of(arrays[i].dtype) for i in places}
    if len(types) <= 1 and types <= set(kept):
        return arrays
    cast = list(arrays)
    for i in places:
        cast[i] = autocast(arrays[i], out_dtype)
    return cast


def _widened(operation: Operation, given: Arrays, cast: Arrays) -> list[bool]:
    """Returns which arrays take their float32 gradients straight from the products' accumulators.

    The others' gradients are rounded to 16 bits, and autograd casts them back.
    """
    if operation.is_list or not torch.is_grad_enabled() or private.is_under_torch_func():
        return []
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    if torch.compiler.is_dynamo_compiling():  # which refuses a function that has a tensor twice
        has_repeats = any([x is y for i, x in enumerate(tensors) for y in tensors[:i]])
        if has_repeats or not torch_steps.can_compile(given):
            return []
    elif torch.jit.is_tracing():  # which could not store the function
        return []
    if any([cast[i].dtype.itemsize > 2 for i in operation.cast_places(cast)]):
        return []
    pairs = zip(given, cast, strict=True)
    return [x is not y and x.dtype == torch.float32 and x.requires_grad for x, y in pairs]


def autocast(x: Any, out_dtype: str | None) -> Any:
    """Casts a tensor as `torch.mm` would, unless the call's `out_dtype` rules that out."""
    if x is not None and name_of(x.dtype) in CASTABLE:
        kind = "cuda" if x.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(kind)
        is_cast = x.dtype != dtype and out_dtype in (None, "float32", name_of(dtype))
        if is_cast and torch.is_autocast_enabled(kind):
            operands.check_extents(x.shape, "An operand")
            return x.to(dtype)
    return x


def without_autocast(device: int) -> Any:
    """Returns a context in which autocast is off for that device."""
    return torch.autocast("cpu" if device == HOST else "cuda", enabled=False)


def is_counting_flops() -> bool:
    return bool(private.has_modes() and private.flop_registries())


def detached(x: Any) -> Any:
    return x.detach() if isinstance(x, torch.Tensor) else x


def stand_in(x: Any, out_dtype: str | None) -> Any:
    """Returns, for `explain`, a tensor with the type and the layout that a kernel would get."""
    if not isinstance(x, torch.Tensor):
        return x
    dtype = autocast(x.new_empty(0), out_dtype).dtype
    return x.detach() if dtype == x.dtype else torch.empty_like(x, dtype=dtype)


def _is_watched_by_a_mode(arrays: Arrays) -> bool:
    """Returns whether plain tensors are under a mode, such as a selective checkpoint's."""
    if torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing():
        return False
    return bool(private.has_modes()) and not any_needs_operator(arrays)


class _PyTorch:
    """Runs each operation in the quickest way that lets PyTorch see what it has to."""

    conjugates, xp = True, torch

    def apply(
        self, operation: Operation, arrays: Arrays, spec: Any, miss: Miss | None = None
    ) -> Sequence[Any]:
        """Runs an operation as steps, as an operator, as a node of autograd's or by itself."""
        is_recording = torch.is_grad_enabled()
        if isinstance(operation, Composite):
            is_recording = is_recording and any([x is not None and x.requires_grad for x in arrays])
            if private.is_under_torch_func() or (is_recording and not operation.has_gradient):
                return operation.in_steps(self, arrays, spec)
            spec = operation.keeping(spec) if is_recording else spec
            if is_recording and _is_watched_by_a_mode(arrays):
                record = Record(self, operation, spec, arrays)
                return [torch_autograd.AroundOperator.apply(record, *arrays)]
        if (
            torch.compiler.is_dynamo_compiling()
            or private.is_recording_operators()
            or any_needs_operator(arrays)
        ):
            return self.as_operator(operation, arrays, spec)
        if private.is_under_torch_func():
            return torch_autograd.Functional.apply(self, operation, spec, *arrays)  # type: ignore[no-any-return]
        if not is_recording:
            return operation.run(arrays, spec, miss=miss)
        if miss and any([isinstance(x, torch.Tensor) and x.requires_grad for x in arrays]):
            miss = miss._replace(differentiate=partial(_differentiate_repeat, operation, spec))
        launch = partial(operation.run, arrays, spec, miss=miss)
        return torch_autograd.Eager.apply(Record(self, operation, spec, arrays), launch, *arrays)  # type: ignore[no-any-return]

    def as_operator(self, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
        return torch_operators.call(self, operation, arrays, spec)

    def compose(self, step: Step, arrays: Arrays, spec: Any) -> Any:
        return torch_steps.compose(self, step, arrays, spec)

    def for_backward(self, arrays: Arrays) -> Framework:
        return self if torch.is_grad_enabled() or not is_eager(arrays) else _EAGER

    def cast(self, x: Any, dtype: Any) -> Any:
        return x if x.dtype is dtype else (x if dtype.is_complex else x.real).to(dtype)

    def ones(self, shape: tuple[int, int], like: Any) -> Any:
        return like.new_ones(shape)

    def max(self, first: int, second: int) -> Any:
        return torch.sym_max(first, second)


class _Eager(_PyTorch):
    """Runs the operations of a backward pass that nothing traces or differentiates."""

    def apply(
        self, operation: Operation, arrays: Arrays, spec: Any, miss: Miss | None = None
    ) -> Sequence[Any]:
        return operation.run(arrays, spec)


FRAMEWORK, _EAGER = _PyTorch(), _Eager()


def _differentiate_repeat(
    operation: Operation, spec: Any, launch: Callable[[], Arrays], watched: Arrays, scalars: Scalars
) -> Any:
    """Takes a call that the guard has recognised straight to autograd."""
    *arrays, _ = watched  # it has no `out`
    if scalars and scalars[0] != spec.alpha:
        spec = spec._replace(alpha=scalars[0])
    return torch_autograd.Eager.apply(Record(FRAMEWORK, operation, spec, arrays), launch, *arrays)


for _operation in OPERATIONS:
    torch_operators.define(FRAMEWORK, _operation)


def call_in_graph(
    operation: Operation, arrays: Arrays, spec: Any, out: Any, beta: Any, kept: Sequence[str]
) -> Sequence[Any]:
    """Runs a call that torch.compile is reading.

    No operator writes `out`, so a second step does.
    """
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
