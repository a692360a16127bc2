"""Makes any operation one node of autograd's graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, Protocol

import torch

from .._arrays import torch_private as private
from .._arrays.torch import is_eager
from .._ops.operation import Arrays, Framework, Operand, Operation, Saved
from .._ops.planned import Composite
from .._ops.vmap import Batched


class PyTorchFramework(Framework, Protocol):
    """States what a `Record` needs of the binding, besides what any framework has."""

    def for_backward(self, arrays: Arrays) -> Framework:
        """Returns what runs the operations of a backward pass on these arrays."""

    def as_operator(self, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
        """Runs an operation through PyTorch's dispatcher."""


def readable(dy: Any) -> Any:
    """Returns an incoming gradient with its values in memory, which autograd does not promise.

    It may be lazily negated, or be zeros that take no memory, as the gradient of `sgn` is.
    """
    # The slow test, `is_eager`, comes last, since a list asks this for each of its results.
    if not torch.compiler.is_dynamo_compiling() and private.is_zero_tensor(dy) and is_eager([dy]):
        return torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)
    return dy.resolve_neg()


def describe(x: Any, wide_dtype: Any = None) -> Operand:
    """Describes a tensor.

    If it is column-major its gradient will be, or autograd would copy that.
    """
    steps, is_transposed = x.stride(), False
    if len(steps) > 1 and steps[-2] == 1 and steps[-1] != 1:
        is_transposed = True  # only a branch gives torch.compile a real bool, and not a symbol
    return Operand(x.shape, x.dtype, is_transposed, wide_dtype)


def describe_summed(x: Any, total: Any) -> Operand:
    """Describes a tensor whose gradient is added to `total`, and so has its type and layout."""
    wide_dtype = torch.float32 if x.dtype.itemsize == 2 else None
    return Operand(x.shape, x.dtype, describe(total).is_transposed, wide_dtype)


def added_to(sums: Arrays, gradients: list[Any]) -> list[Any]:
    """Adds to each of the `sums` any gradient that no product has added, and returns the others."""
    for total, gradient in zip(sums, gradients, strict=False):
        if total is not None and gradient is not None:
            total += gradient
        elif total is not None and not torch.compiler.is_dynamo_compiling():
            torch.autograd.graph.increment_version(total)
    return [y if total is None else None for total, y in zip_longest(sums, gradients)]


def refuse_history(sums: Arrays) -> None:
    """Raises if a backward pass that adds to any `sums` is to be differentiated itself."""
    if sums and torch.is_grad_enabled():
        raise RuntimeError("A layer with accumulate_into has no gradient with create_graph=True.")


def as_tensor(x: Any) -> Any:
    """Returns integers in any spelling as a tensor."""
    if isinstance(x, (list, tuple, int)):
        return torch.tensor(x, dtype=torch.int64 if x in ([], ()) else None, device="cpu")
    return x if isinstance(x, torch.Tensor) else torch.as_tensor(x)


def _copy(integers: Any) -> Any:
    """Returns a copy of integers that are no tensor. Autograd would not notice if they changed."""
    if isinstance(integers, Sequence):
        return tuple(map(int, integers))
    return integers.copy() if hasattr(integers, "copy") else integers


class Record:
    """Holds all that a call's backward pass needs but its tensors, which autograd has to keep.

    Under autocast, `is_widened` says which arrays have been cast from float32. The node then has
    those originals as further inputs, and gives them their gradients unrounded.

    The `sums` are as `Saved` has them. Autograd does not keep those, since it would take each
    addition to them for a mistake.
    """

    def __init__(
        self,
        framework: PyTorchFramework,
        operation: Operation,
        spec: Any,
        arrays: Arrays,
        is_widened: Sequence[bool] = (),
        sums: Arrays = (),
    ) -> None:
        self.framework, self.operation, self.spec = framework, operation, spec
        self.keeps = isinstance(operation, Composite) and spec.keeps
        self.count, self._is_widened, self._sums = len(arrays), is_widened, sums
        self._operands: list[Any] = [None] * self.count
        self._wanted = [False] * self.count
        self._others = {}
        for i, x in enumerate(arrays):
            if x is None:
                continue
            if not isinstance(x, torch.Tensor):
                self._others[i] = _copy(x)
            elif sums and sums[i] is not None:
                self._operands[i], self._wanted[i] = describe_summed(x, sums[i]), True
            elif i < self.count - operation.integers:
                wide_dtype = torch.float32 if is_widened and is_widened[i] else None
                self._operands[i], self._wanted[i] = describe(x, wide_dtype), x.requires_grad

    def save(self, ctx: Any, arrays: Arrays, results: Arrays, are_returned: bool = True) -> None:
        """Has autograd keep the tensors. Those that the operation `keeps` need not be returned."""
        operation = self.operation
        needed, are_differentiable = operation.dependencies(self._wanted, self.spec)
        tensors = [x if is_needed else None for x, is_needed in zip(arrays, needed)]  # noqa: B905
        for i in self._others:
            tensors[i] = None
        for i in operation.copied_roles:
            tensors[i] = arrays[i].clone()
        ctx.save_for_backward(*tensors, *(results[1:] if self.keeps else ()))
        ctx.record = self
        if operation.is_list or (self.keeps and are_returned):
            pairs = zip_longest(results, are_differentiable)  # what is only kept has no gradient
            ctx.mark_non_differentiable(*[y for y, is_so in pairs if not is_so])
            ctx.set_materialize_grads(False)  # an unused result gives none, as it would in a loop

    def gradients(self, ctx: Any, dys: Arrays) -> list[Any]:
        """Returns the gradient of each array, and then that of each original before autocast."""
        if self.keeps and dys[0] is None:
            return [None] * self.count
        # The gradient of a sum is broadcast, which no kernel reads at full speed.
        dys = [
            dy if dy is None else readable(dy.contiguous() if 0 in dy.stride()[-2:] else dy)
            for dy in dys
        ]
        kept = list(ctx.saved_tensors)
        arrays, kept = kept[: self.count], kept[self.count :]
        for i, integers in self._others.items():
            arrays[i] = integers
        framework = self.framework.for_backward((*dys, *arrays))
        release = None if framework is self.framework else partial(_release, ctx, kept)
        known = self._operands, self._wanted, self.spec
        saved = Saved(framework, arrays, *known, kept, release, torch.is_grad_enabled(), self._sums)
        refuse_history(self._sums)
        gradients = self.operation.gradients(dys, saved)
        if self._sums:
            gradients = added_to(self._sums, gradients)
        if not self._is_widened:
            return gradients
        pairs = list(zip(gradients, self._is_widened, strict=True))
        return [*[None if is_so else y for y, is_so in pairs], *[y for y, is_so in pairs if is_so]]


def _release(ctx: Any, kept: list[Any]) -> None:
    kept.clear()
    private.release_saved(ctx)


def batched(
    framework: Framework, operation: Operation, spec: Any, size: int, axes: Any, arrays: Arrays
) -> Any:
    """Returns the results under vmap, which maps each array along its entry of `axes`."""

    def mapped(x: Any, axis: Any) -> Batched:
        axis = axis if isinstance(axis, int) else None  # a list of sizes has a list of axes
        return Batched.of(as_tensor(x), axis, size, torch)

    batch = [x if x is None else mapped(x, axis) for x, axis in zip(arrays, axes, strict=True)]
    return operation.batched(framework, batch, spec)


class Eager(torch.autograd.Function):  # type: ignore[misc]
    """Takes a `Record`, a function that launches the call, its arrays and any originals."""

    @staticmethod
    def forward(ctx: Any, record: Record, launch: Callable[[], Arrays], *inputs: Any) -> Any:
        results = tuple(launch())
        record.save(ctx, inputs[: record.count], results, are_returned=False)
        return results[:1] if record.keeps else results

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Any, ...]:
        return None, None, *ctx.record.gradients(ctx, dys)


class AroundOperator(torch.autograd.Function):  # type: ignore[misc]
    """Stands in for an operator's own node, which would lack the originals before autocast.

    It also takes the host less time, which counts where no compiler removes that.
    """

    @staticmethod
    def forward(ctx: Any, record: Record, *inputs: Any) -> Any:
        arrays = inputs[: record.count]
        results = record.framework.as_operator(record.operation, arrays, record.spec)
        record.save(ctx, arrays, results, are_returned=False)
        return results[0]

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        return None, *ctx.record.gradients(ctx, [dy])


class Functional(torch.autograd.Function):  # type: ignore[misc]
    """Has the form that torch.func needs, which takes the host longer."""

    @staticmethod
    def forward(framework: Any, operation: Operation, spec: Any, *arrays: Any) -> Any:
        return tuple(operation.run(arrays, spec))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        framework, operation, spec, *arrays = inputs
        Record(framework, operation, spec, arrays).save(ctx, arrays, output)

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Any, ...]:
        return None, None, None, *ctx.record.gradients(ctx, dys)

    @staticmethod
    def vmap(
        info: Any, axes: Any, framework: Any, operation: Operation, spec: Any, *arrays: Any
    ) -> Any:
        return tuple(batched(framework, operation, spec, info.batch_size, axes[3:], arrays)), 0
