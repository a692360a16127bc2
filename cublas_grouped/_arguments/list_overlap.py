"""The overlap check for a list, in time that grows as sorting does.

Most lists are cleared by the spans of their arrays alone. In the others, arrays are sorted into
groups that cannot touch each other. Only what cannot be told apart that way is left to the exact
check, which compares an array with each of its neighbours.
"""

from collections.abc import Sequence
from operator import eq, gt
from typing import Any, NamedTuple

import numpy as np

from .._core import columns
from .._core.columns import Column, Integers, Mask, choose, each
from .._core.pairs import BIAS, OUT, ROLE_NAMES, A, B, Matrices, size_of
from .._core.problem import HOST
from . import overlap

_REMEDY = (
    "Give each output its own memory, or repeat the very same matrix with beta=1 after its first "
    "place."
)
_REMEDY_FOR_SUMS = "With sum_into, each result needs its own memory."
_NO_PERIOD = 1 << 62
_ROUNDS = 4


class Footprint(NamedTuple):
    """Holds the spans of some arrays, with their starts and their ends each in order."""

    starts: Column
    ends: Column

    @classmethod
    def of(cls, matrices: Matrices, count: int) -> "Footprint":
        starts, ends = matrices.spans()
        return cls(columns.in_order(starts, count), columns.in_order(ends, count))

    def has_overlaps(self) -> bool:
        return columns.is_ever(each(gt, self.ends[:-1], self.starts[1:]))

    def meets(self, starts: Column, ends: Column) -> bool:
        """Returns whether any of some other spans may meet one of these."""
        begun = columns.count_below(self.starts, ends)
        over = columns.count_below(self.ends, starts, or_equal=True)
        return columns.first_difference(begun, over, len(begun)) is not None


def check(arrays: Sequence[Any], count: int, results: int, betas: Column | None) -> Column | None:
    """Raises if an `out` shares memory with an input, with another or with itself.

    Args:
        arrays: Each role's `Matrices`, or None. There are `results` outputs and `count` pairs.
        betas: Where it is 1, a pair may have an earlier one's `out`. With None, none may.

    Returns:
        For each pair the first that has its `out`, or None if none repeats.
    """
    if not results:
        return None
    out, heads = arrays[OUT], None
    suspects = [role for role in (A, B, BIAS) if count and not _lie_apart(arrays[role], out)]
    is_whole = out.whole is not None and not overlap.overlaps_itself(out.whole)
    if is_whole and type(out.addresses) is range and not suspects:  # the entries of a stack
        return None

    # Of pairs that add to one matrix, only the first counts.
    distinct, firsts = out, range(results)
    if betas is not None and (heads := _heads(out, results, betas)) is not None:
        firsts = columns.places_of(each(eq, heads, firsts), results)
        distinct = out.take(firsts)
    footprint = Footprint.of(distinct, len(firsts))
    suspects = [role for role in suspects if footprint.meets(*arrays[role].spans())]
    if suspects or footprint.has_overlaps() or not (is_whole or _has_plain_lines(distinct)):
        members = {role: range(count) for role in suspects} | {OUT: firsts}
        _look_closely(arrays, members, _REMEDY_FOR_SUMS if betas is None else _REMEDY)
    return heads


def _lie_apart(listed: Matrices | None, out: Matrices) -> bool:
    """Returns whether a role is absent, or lies in a buffer that is apart from that of `out`."""
    if listed is None or not (listed.whole and out.whole):
        return listed is None
    (start, end), (out_start, out_end) = overlap.span(listed.whole), overlap.span(out.whole)
    return end <= out_start or out_end <= start


def _has_plain_lines(out: Matrices) -> bool:
    """Returns whether each matrix has rows, or columns, that plainly follow one another."""

    def has_them(rows: Any, width: Any, down: Any, across: Any, size: Any) -> Any:
        has_rows = ((across >= size) | (width == 1)) & ((down >= width * across) | (rows == 1))
        return has_rows & (down >= size * (rows > 1)) | (down >= size) & (across >= rows * down)

    sizes = each(size_of, out.kinds)
    is_by_rows = type(sizes) is int and columns.is_always(out.column_strides, sizes)
    if is_by_rows and not columns.is_ever(
        each(gt, columns.times(out.columns, sizes), out.row_strides)
    ):
        return True
    return columns.is_always(each(has_them, *out.shapes_and_strides, sizes), 1)


def _heads(out: Matrices, count: int, betas: Column) -> Column | None:
    """Finds the pairs that add to the very same matrix as an earlier one."""
    (rows, widths, downs, acrosses), kinds, places = out.shapes_and_strides, out.kinds, range(count)
    keys = out.addresses
    if columns.has_zero(rows) or columns.has_zero(widths):  # those are in no chain
        keys = each(lambda at, m, n, i: choose(m * n > 0, at, -1 - i), keys, rows, widths, places)
    if (heads := columns.first_places(keys, count)) is None:
        return None
    is_link = each(lambda beta: beta == 1, betas)
    fields = rows, widths, kinds, downs, acrosses
    of_heads = columns.take_from_all(fields, heads)
    for own, theirs, extents in zip(fields, of_heads, (2, 2, 2, rows, widths), strict=True):
        if columns.first_difference(own, theirs, count) is not None:
            is_link = each(_is_still_link, is_link, own, theirs, extents)
    if columns.is_always(is_link, True):
        return heads
    return columns.first_places(each(choose, is_link, heads, places), count)


def _is_still_link(is_link: Any, own: Any, heads: Any, extent: Any) -> Any:
    """Returns whether a pair still matches its chain's first, after comparing one more field.

    The stride of an axis of one element does not count.
    """
    return is_link & ((own == heads) | (extent == 1))


def _look_closely(arrays: Sequence[Any], members: dict[int, Column], remedy: str) -> None:
    """Raises if an output overlaps anything, among the `members` of each role."""
    roles = sorted(members)
    parts = []
    for role in roles:
        places = columns.as_array(members[role], len(members[role]))
        own = arrays[role].take(places)
        taken = role, places, *own.placement
        parts.append([columns.as_array(column, len(places)) for column in taken])
    owners, numbers, pointers, heights, widths, downs, acrosses, kinds = np.hstack(parts)
    extents, strides = np.stack([heights, widths]), np.stack([downs, acrosses])
    sizes, is_written = size_of(kinds), owners == OUT
    is_live: Mask = extents.all(axis=0)

    reaches = (extents - 1) * strides
    starts = pointers + np.minimum(reaches, 0).sum(axis=0)
    steps, reaches = np.abs(strides) * (extents > 1), np.abs(reaches)
    is_inner = (extents == 1) | (steps >= sizes)
    is_outer = (extents == 1) | (steps >= (reaches + sizes)[::-1])
    may_cross_itself: Mask = is_written & is_live & ~(is_inner & is_outer[::-1]).any(axis=0)

    suspects = [[index] for index in may_cross_itself.nonzero()[0].tolist()]
    suspects += _tangles(is_live.nonzero()[0], starts, steps, reaches, sizes, is_written)
    for group in suspects:
        named: dict[bool, list[Any]] = {True: [], False: []}
        for role, place in zip(owners[group].tolist(), numbers[group].tolist(), strict=True):
            view = arrays[role].view(place, HOST).normalized()
            named[role == OUT].append((f"{ROLE_NAMES[role]}[{place}]", view))
        overlap.check(named[True], named[False], remedy)


def _tangles(
    members: Integers,
    starts: Integers,
    steps: Integers,
    reaches: Integers,
    sizes: Integers,
    is_written: Mask,
) -> list[list[int]]:
    """Finds groups of arrays, with an output in each, such that only those of one group can
    overlap.

    Addresses alone part separate arrays, and the rows of blocks in one matrix. Addresses modulo the
    longer stride part the blocks in a row, and modulo the shorter one, interleaved elements.
    """
    groups = np.zeros(len(members), np.int64)
    for pick in (None, np.maximum, np.minimum) * _ROUNDS:
        if not len(members):
            return []
        if pick is None:
            periods = np.full(len(members), _NO_PERIOD)
            lows, widths = starts[members], (reaches[0] + reaches[1] + sizes)[members]
        else:
            mine, size = steps[:, members], sizes[members]
            periods = np.gcd.reduceat(pick(*(mine * (mine != size))), _firsts(groups))[groups]
            periods[periods == 0] = _NO_PERIOD
            lows = starts[members] % periods
            widths = (reaches[:, members] * (mine % periods != 0)).sum(axis=0) + size
        order, groups = _refine(groups, lows, lows + widths, periods)
        members = members[order]
        matters = (np.bincount(groups) > 1) & (np.bincount(groups, is_written[members]) > 0)
        members, groups = members[matters[groups]], groups[matters[groups]]
        order = groups.argsort(kind="stable")
        members, groups = members[order], (matters.cumsum() - 1)[groups[order]]
    return [np.sort(group).tolist() for group in np.split(members, _firsts(groups)[1:])]


def _firsts(groups: Integers) -> Integers:
    return np.flatnonzero(np.diff(groups, prepend=-1))


def _refine(
    groups: Integers, lows: Integers, highs: Integers, periods: Integers
) -> tuple[Integers, Integers]:
    """Splits the sorted groups where their intervals, on a circle of their period, leave a gap.

    Returns:
        An order of the intervals, and their new groups in that order.
    """

    def within_groups(values: Integers) -> Integers:
        order = values.argsort()
        return order[groups[order].argsort(kind="stable")]

    order = within_groups(lows)
    lows, highs = lows[order], highs[within_groups(highs)]
    firsts = _firsts(groups)
    lasts = np.append(firsts[1:], len(groups)) - 1
    wrapped = highs[lasts] - periods[lasts]  # how far past the circle's start an interval reaches

    is_new = lows >= wrapped[groups]
    is_new[1:] &= lows[1:] >= highs[:-1]
    is_new[firsts] = True
    refined = is_new.cumsum() - 1
    joined, closes = np.arange(refined[-1] + 1), wrapped > lows[firsts]
    joined[refined[lasts[closes]]] = refined[firsts[closes]]
    return order, joined[refined]
