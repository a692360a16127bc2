"""vmap, as one product: the mapped axis is folded into the ragged axis and the axis of groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from .._spec import NAMES, TRANSPOSE, ListSpec, Spec


@dataclass(frozen=True)
class Batched:
    value: Any  # with the mapped axis first, if it `is_mapped`
    is_mapped: bool
    size: int

    @classmethod
    def of(cls, x: Any, axis: int | None, size: int) -> "Batched":
        return cls(x if axis is None else jnp.moveaxis(x, axis, 0), axis is not None, size)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape[self.is_mapped :])

    def folded(self, axis: int, outer: int = 1) -> Any:
        """With the mapped axis inside `axis`, which it follows `outer` parts of."""
        before, extent, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        x = jnp.broadcast_to(self.value, (self.size, *self.shape))
        x = x.reshape(self.size, *before, outer, extent // max(outer, 1), *after)
        return jnp.moveaxis(x, 0, axis + 1).reshape(*before, self.size * extent, *after)


def _unfolded(x: Any, size: int, axis: int, outer: int = 1) -> Any:
    before, extent, after = x.shape[:axis], x.shape[axis] // size, x.shape[axis + 1 :]
    x = x.reshape(*before, outer, size, extent // max(outer, 1), *after)
    return jnp.moveaxis(x, axis + 1, 0).reshape(size, *before, extent, *after)


def ragged_axes(a_rank: int, b_rank: int, spec: Spec) -> tuple[int, int]:
    """Of each operand as it is stored, if it is a matrix."""
    is_k = a_rank == b_rank
    return is_k ^ spec.flip_a & TRANSPOSE, (not is_k) ^ spec.flip_b & TRANSPOSE


def _rows(integers: Batched | None, batches: int) -> Any:
    """One vector for all batches, or a row for each."""
    if integers is None or not (integers.is_mapped or len(integers.shape) == 2):
        return integers and integers.value
    size, width = integers.size, integers.shape[-1]
    rows = integers.value.reshape(
        size if integers.is_mapped else 1, batches if len(integers.shape) == 2 else 1, width
    )
    rows = jnp.broadcast_to(rows, (size, batches, width)).reshape(size * batches, width)
    return rows[0] if len(rows) == 1 else rows


def ragged(multiply: Callable[..., Any], arrays: Sequence[Any], spec: Spec) -> list[Any]:
    a, b, bias, sizes, first = arrays
    size, ranks = a.size, (len(a.shape), len(b.shape))
    if size == 0:  # which no batch can stand for
        stand_ins = [x and jnp.zeros(x.shape, x.value.dtype) for x in arrays]
        return [multiply(*stand_ins, spec)[None][:0]]
    if sizes is None:
        result = multiply(a.folded(0), b.folded(0), bias and bias.folded(0), None, None, spec)
        return [_unfolded(result, size, 0)]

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
    integers = _rows(sizes, spec.batches), _rows(first, spec.batches)
    wider = wider._replace(share=wider.batches) if is_shared else wider
    result = multiply(left, right, bias and stack(bias), *integers, wider)
    if ranks != (2, 2):
        return [_unfolded(result, size, int(ranks == (3, 2)))]
    return [_unfolded(result, size, 0, len(result) // wider.batches if spec.is_group_major else 1)]


def pairs(
    multiply: Callable[..., Any], arrays: Sequence[Sequence[Any]], spec: ListSpec
) -> list[Any]:
    """Each pair becomes a plain batch, or one product if only its left operand is mapped."""
    results = []
    for a, b, bias, flip_a, flip_b, alpha in zip(
        *arrays, spec.flips_a, spec.flips_b, spec.alphas, strict=True
    ):
        one = Spec(NAMES[0], 0, flip_a, flip_b, alpha, spec.out_dtype, spec.precision, spec.backend)
        if b.is_mapped or (bias and bias.is_mapped) or not a.size:
            stacks = (x and jnp.broadcast_to(x.value, (x.size, *x.shape)) for x in (a, b, bias))
            results.append(multiply(*stacks, None, None, one))
        else:
            rows = a.folded(flip_a & TRANSPOSE)
            stacks = (x[None] for x in (rows, b.value))
            result = multiply(*stacks, bias and bias.value[None], None, None, one)
            results.append(_unfolded(result[0], a.size, 0))
    return results
