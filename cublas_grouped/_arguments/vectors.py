"""Vectors in a list, which are multiplied as they are in NumPy's `matmul`.

Columns describe a vector as a matrix. A framework gets a view that has a second axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._core import columns
from .._core.columns import Column, each
from .._core.pairs import BIAS, OUT, ROLE_NAMES, A, B, Matrices
from .._core.spec import TRANSPOSE
from .._core.tracing import is_tensor
from . import list_arrays, operands, options

Finish = Callable[[Any], list[Any]]  # takes those axes off the results again


def oriented(a: Matrices, b: Matrices, out: Matrices, targets: Column, count: int) -> Matrices:
    """Checks the rank of each pair's `out`, and turns those that stand for columns."""
    wanted = each(lambda left, right: left + right - 2, a.ranks, b.ranks)
    if (place := columns.first_difference(out.ranks, wanted, count)) is not None:
        found = out.view(place, 0).shape[2 - columns.entry(out.ranks, place) :]
        number = place if targets is None else targets[place]
        _refuse_rank(f"out[{number}]", found, columns.entry(wanted, place))
    return out.transposed(each(lambda rank: rank == 1, b.ranks))


def _refuse_rank(name: str, shape: tuple[int, ...], rank: int) -> None:
    raise ValueError(f"{name} has shape {shape}, but the result has {rank} axes.")


def check_biases(has_bias: Column, right_ranks: Column, count: int) -> None:
    """Raises if a pair whose B is a vector has a bias."""
    is_wrong = each(lambda has, rank: (has > 0) & (rank == 1), has_bias, right_ranks)
    if (i := columns.first_difference(is_wrong, False, count)) is not None:
        raise ValueError(f"bias[{i}] was given, but B_list[{i}] is a vector, not a matrix.")


def as_matrices(
    given: Sequence[Any], trans_a: Any, trans_b: Any, sum_into: tuple[int, ...] | None
) -> tuple[Any, Finish | None]:
    """Returns the gathered arrays with each vector as a matrix, for a framework.

    If there is no vector they come back as they are, and without a `Finish`.
    """
    ranks = [_ranks(x) if isinstance(x, list) else [] for x in given[:OUT]]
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
    kept: list[Any] = [
        (a != 1, b != 1) for a, b in zip(*(some or [2] * count for some in ranks), strict=True)
    ]
    if given[BIAS] is not None:
        has_bias = tuple([x is not None for x in list_arrays.members(given[BIAS], BIAS, count)])
        check_biases(has_bias, tuple([1 + has for _, has in kept]), count)
    if sum_into is not None:
        count = max(sum_into) + 1 if given[OUT] is None else list_arrays.count_of(given[OUT], OUT)
        by_result = dict(zip(sum_into, kept, strict=True))
        for i, (j, axes) in enumerate(zip(sum_into, kept, strict=True)):
            if axes != by_result[j]:
                raise ValueError(
                    f"sum_into adds pair {i} into result {j}, which has another shape."
                )
        kept = [by_result.get(j) for j in range(count)]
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
        if axes is None:  # no pair has it
            continue
        if len(shape := operands.shape(outs[i], name := f"out[{i}]")) != sum(axes):
            _refuse_rank(name, shape, sum(axes))
        if not all(axes):
            index = tuple(slice(None) if has else None for has in axes)
            changed[OUT][i] = operands.native(outs[i], name, may_be_written=True)[index]
    return changed, lambda _: list(outs)


def _as_matrix(vector: Any, name: str, is_row: bool) -> Any:
    vector = operands.native(vector, name)
    return vector[None] if is_row else vector[:, None]


def _ranks(arrays: list[Any]) -> list[int | None]:
    if arrays and is_tensor(arrays[0]) and all([type(x) is type(arrays[0]) for x in arrays]):
        return [x.ndim for x in arrays]
    return list(map(operands.rank, arrays))
