"""Two 3-D arrays in place of two lists. Their results are one 3-D array, as those of `matmul`."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._core.pairs import ROLE_NAMES, A, B
from .._core.spec import TRANSPOSE
from . import list_arrays, operands
from .blocks import Blocks

Ops = int | Iterable[int]  # one for all pairs, or one for each


def are_given(given: Sequence[Any]) -> bool:
    """Returns whether both operands are stacks. `given` is as `list_arrays.gather` leaves it."""
    if type(given[A]) in (list, Blocks):
        return False
    return list_arrays.is_array(given[A]) and list_arrays.is_array(given[B])


def result_shape(given: Sequence[Any], ops_a: Ops, ops_b: Ops) -> tuple[int, int, int]:
    """Returns the count, m and n of two stacks' results."""
    count, rows, _ = _as_multiplied(given[A], A, ops_a)
    _, _, columns = _as_multiplied(given[B], B, ops_b)
    return count, rows, columns


def _as_multiplied(stack: Any, role: int, ops: Ops) -> tuple[int, int, int]:
    name = ROLE_NAMES[role]
    are_transposed = [op & TRANSPOSE for op in ([ops] if isinstance(ops, int) else ops)]
    count, height, width = operands.shape(stack, name)
    if not any(are_transposed):
        return count, height, width
    if not all(are_transposed) and height != width:
        raise ValueError(
            f"trans_{'ab'[role]} transposes only some of the {height} x {width} matrices of "
            f"{name}, so the results do not fit in one 3-D array. Pass list({name})."
        )
    return count, width, height
