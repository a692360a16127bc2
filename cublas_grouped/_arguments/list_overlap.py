"""The overlap check for a list, in time that grows as sorting does.

Arrays are sorted into groups that cannot touch each other. Only what cannot be told apart that way
is left to the exact check, which compares an array with each of its neighbours.
"""

from collections.abc import Sequence

import numpy as np

from .._core.pairs import KIND, OUT, ROLE_NAMES, SIZES, Integers, Mask, view_of
from .._core.problem import HOST
from . import overlap

_REMEDY = (
    "Give each output its own memory, or repeat the very same matrix with beta=1 after its first "
    "place."
)
_NO_PERIOD = 1 << 62
_ROUNDS = 4


def check(entries: Integers, roles: Sequence[int], add: Mask | bool) -> Integers | None:
    """`entries` are by role, field and pair. Pairs that `add` may have an earlier one's `out`.

    Returns:
        For each pair the first that has its `out`, or None if none repeats.
    """
    count, fields = entries.shape[2], np.hstack(list(entries[list(roles)]))
    flat = fields.T
    pointers, extents, strides, sizes = fields[0], fields[1:3], fields[3:5], SIZES[fields[KIND]]
    strides *= extents > 1
    outs = slice(roles.index(OUT) * count, (roles.index(OUT) + 1) * count)
    is_live: Mask = extents.all(axis=0)
    is_written = np.zeros(len(flat), bool)
    is_written[outs] = True

    heads = _heads(fields[:, outs], is_live[outs], np.broadcast_to(add, count))
    if heads is not None:
        is_live[outs] &= heads == np.arange(count)

    reaches = (extents - 1) * strides
    starts = pointers + np.minimum(reaches, 0).sum(axis=0)
    steps, reaches = np.abs(strides), np.abs(reaches)
    is_single, spans = extents[:, outs] == 1, reaches[:, outs] + sizes[outs]
    is_inner = is_single | (steps[:, outs] >= sizes[outs])
    is_outer = is_single | (steps[:, outs] >= spans[::-1])
    may_cross_itself: Mask = is_live[outs] & ~(is_inner & is_outer[::-1]).any(axis=0)

    suspects = [[outs.start + index] for index in may_cross_itself.nonzero()[0].tolist()]
    suspects += _tangles(is_live.nonzero()[0], starts, steps, reaches, sizes, is_written)
    for members in suspects:
        named: dict[bool, list[tuple[str, object]]] = {True: [], False: []}
        for member in members:
            role, position = roles[member // count], member % count
            view = view_of(flat[member].tolist(), role, HOST)
            named[role == OUT].append((f"{ROLE_NAMES[role]}[{position}]", view))
        overlap.check(named[True], named[False], _REMEDY)  # type: ignore[arg-type]
    return heads


def _heads(outs: Integers, is_live: Mask, adds: Mask) -> Integers | None:
    (order,) = is_live.nonzero()
    order = order[outs[0, order].argsort(kind="stable")]
    ordered = outs[:, order]
    repeats = (ordered[:, 1:] == ordered[:, :-1]).all(axis=0) & adds[order[1:]]
    if not repeats.any():
        return None
    heads, is_first = np.arange(outs.shape[1]), np.concatenate(([True], ~repeats))
    heads[order] = order[is_first][is_first.cumsum() - 1]
    return heads


def _tangles(
    members: Integers,
    starts: Integers,
    steps: Integers,
    reaches: Integers,
    sizes: Integers,
    is_written: Mask,
) -> list[list[int]]:
    """Groups of arrays, with an output in each, such that only those of one group can overlap.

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
