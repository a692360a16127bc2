"""vmap, as one product: the mapped axis is folded into the ragged axis and the axis of groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.spec import TRANSPOSE, Spec


@dataclass(frozen=True)
class Batched:
    """Holds an array under vmap. Its `shape` is that of one entry of the batch."""

    value: Any  # with the mapped axis first, if it `is_mapped`
    is_mapped: bool
    size: int
    xp: Any  # jax.numpy or torch

    @classmethod
    def of(cls, x: Any, axis: int | None, size: int, xp: Any) -> "Batched":
        return cls(x if axis is None else xp.moveaxis(x, axis, 0), axis is not None, size, xp)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape[self.is_mapped :])

    def broadcast(self) -> Any:
        return self.xp.broadcast_to(self.value, (self.size, *self.shape))

    def folded(self, axis: int, outer: int = 1) -> Any:
        """Returns the array with the mapped axis folded into `axis`, after its `outer` parts."""
        before, extent, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        x = self.broadcast().reshape(self.size, *before, outer, extent // max(outer, 1), *after)
        return self.xp.moveaxis(x, 0, axis + 1).reshape(*before, self.size * extent, *after)


def _unfolded(x: Any, like: Batched, axis: int, outer: int = 1) -> Any:
    size = like.size
    before, extent, after = x.shape[:axis], x.shape[axis] // size, x.shape[axis + 1 :]
    x = x.reshape(*before, outer, size, extent // max(outer, 1), *after)
    return like.xp.moveaxis(x, axis + 1, 0).reshape(size, *before, extent, *after)


def split(x: Any, like: Batched, axis: int, extent: int) -> Any:
    """Undoes `folded` for an axis of that `extent`, even if nothing is mapped over."""
    x = x.reshape(*x.shape[:axis], like.size, extent, *x.shape[axis + 1 :])
    return like.xp.moveaxis(x, axis, 0)


def ragged_axes(a_rank: int, b_rank: int, spec: Spec) -> tuple[int, int]:
    """Returns the ragged axis of each operand as it is stored, if that operand is a matrix."""
    is_k = a_rank == b_rank
    return is_k ^ spec.op_a & TRANSPOSE, (not is_k) ^ spec.op_b & TRANSPOSE


def _rows(integers: Batched | None, batches: int) -> Any:
    """Returns sizes as one vector for all batches, or with a row for each."""
    if integers is None or not (integers.is_mapped or len(integers.shape) == 2):
        return integers and integers.value
    size, width = integers.size, integers.shape[-1]
    rows = integers.value.reshape(
        size if integers.is_mapped else 1, batches if len(integers.shape) == 2 else 1, width
    )
    rows = integers.xp.broadcast_to(rows, (size, batches, width)).reshape(size * batches, width)
    return rows[0] if len(rows) == 1 else rows


def ragged(multiply: Callable[..., Any], arrays: Sequence[Any], spec: Spec) -> Any:
    """Returns a mapped ragged product, as one product that `multiply` runs."""
    a, b, bias, sizes, group_offset = arrays
    size, ranks = a.size, (len(a.shape), len(b.shape))
    if size == 0:  # which no batch can stand for
        stand_ins = [
            x and (x.value.sum(0, dtype=x.value.dtype) if x.is_mapped else x.value) for x in arrays
        ]
        return multiply(stand_ins, spec)[None][:0]
    if sizes is None:
        result = multiply((a.folded(0), b.folded(0), bias and bias.folded(0), None, None), spec)
        return _unfolded(result, a, 0)

    stacks = [x for x in (a, b) if len(x.shape) == 3] + [bias] * (bias is not None)
    owners, wider = spec.batches // spec.share, spec._replace(batches=size * spec.batches)
    is_shared = ranks != (2, 2) and owners == 1 and not any(x.is_mapped for x in stacks)

    def stack(x: Batched) -> Any:
        return (
            x.value
            if is_shared
            else x.folded(0, x.shape[0] // owners if spec.is_group_major else 1)
        )

    axes = ragged_axes(*ranks, spec)
    left, right = (
        stack(x) if len(x.shape) == 3 else x.folded(axis)
        for x, axis in zip((a, b), axes, strict=True)
    )
    integers = _rows(sizes, spec.batches), _rows(group_offset, spec.batches)
    wider = wider._replace(share=wider.batches) if is_shared else wider
    result = multiply((left, right, bias and stack(bias), *integers), wider)
    if ranks != (2, 2):
        return _unfolded(result, a, int(ranks == (3, 2)))
    return _unfolded(result, a, 0, len(result) // wider.batches if spec.is_group_major else 1)


def pair(multiply: Callable[..., Any], arrays: Sequence[Any], spec: Spec) -> Any:
    """Multiplies one mapped pair of a list.

    It becomes a plain batch, or one product if only its left operand is mapped.
    """
    a, b, bias = arrays
    if b.is_mapped or (bias and bias.is_mapped) or not a.size:
        return multiply((*(x and x.broadcast() for x in arrays), None, None), spec)
    stacks = a.folded(spec.op_a & TRANSPOSE)[None], b.value[None], bias and bias.value[None]
    return _unfolded(multiply((*stacks, None, None), spec)[0], a, 0)
