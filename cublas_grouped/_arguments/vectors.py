"""Vectors in a list, which become views with a second axis as they do in NumPy's `matmul`."""

from collections.abc import Callable, Sequence
from typing import Any

from .._core.pairs import BIAS, OUT, ROLE_NAMES, A, B
from .._core.spec import TRANSPOSE
from . import list_arrays, operands, options

Finish = Callable[[Any], list[Any]]  # takes those axes off the results again


def as_matrices(given: Sequence[Any], trans_a: Any, trans_b: Any) -> tuple[Any, Finish | None]:
    """`given` has been gathered. It comes back as it is, and without a `Finish`, if it has none."""
    ranks = [list(map(operands.rank, x)) if isinstance(x, list) else [] for x in given[:OUT]]
    if 1 not in ranks[A] and 1 not in ranks[B]:
        return given, None
    count, changed = list_arrays.count_of(given[A], A), list(given)
    for role, trans in (A, trans_a), (B, trans_b):
        options.check_length(list_arrays.count_of(given[role], role), ROLE_NAMES[role], count)
        ops = options.each_of(trans, f"trans_{'ab'[role]}", count, options.matrix_op)
        if 1 in ranks[role]:
            changed[role] = [
                _as_matrix(x, f"{ROLE_NAMES[role]}[{i}]", (role == A) != op & TRANSPOSE)
                if rank == 1
                else x
                for i, (x, rank, op) in enumerate(zip(given[role], ranks[role], ops, strict=True))
            ]
    kept = [(a != 1, b != 1) for a, b in zip(*(some or [2] * count for some in ranks), strict=True)]
    if given[BIAS] is not None:
        for i, bias in enumerate(list_arrays.members(given[BIAS], BIAS, count)):
            if bias is not None and not kept[i][1]:
                raise ValueError(f"bias[{i}] was given, but B_list[{i}] is a vector, not a matrix.")
    if given[OUT] is None:
        return changed, lambda results: [
            y if all(axes) else y.reshape([n for n, has in zip(y.shape, axes, strict=True) if has])
            for y, axes in zip(results, kept, strict=True)
        ]

    outs = given[OUT]
    if list_arrays.is_array(outs):  # indexing by an integer alone may give a copy of a number
        outs = [
            operands.native(outs, "out", True)[i, ...]
            for i in range(operands.shape(outs, "out")[0])
        ]
    changed[OUT] = list(outs := list_arrays.members(outs, OUT, count))
    for i, axes in enumerate(kept):
        if len(shape := operands.shape(outs[i], name := f"out[{i}]")) != sum(axes):
            raise ValueError(f"{name} has shape {shape}, but the result has {sum(axes)} axes.")
        if not all(axes):
            index = tuple(slice(None) if has else None for has in axes)
            changed[OUT][i] = operands.native(outs[i], name, may_be_written=True)[index]
    return changed, lambda _: list(outs)


def _as_matrix(vector: Any, name: str, is_row: bool) -> Any:
    vector = operands.native(vector, name)
    return vector[None] if is_row else vector[:, None]
