"""Divides a list among the backends, for "auto". The rules are set out in docs/backends.md.

`portable` takes any pair. The others get those that gain enough to pay for their launch.
"""

from typing import Any

import numpy as np

from .._core import columns
from .._core.columns import Column, choose, each
from .._core.pairs import CONJUGATED, Pairs
from .._core.problem import ceil_div, round_up
from .._cuda.device import Device
from . import cublas, hopper, rates
from .cublas import lists as cublas_lists
from .hopper import lists as hopper_lists
from .portable import lists as portable_lists
from .portable import small_lists

_TENSOR_MAPS = 3e-6  # seconds on the host, for each pair of a call that is no plan
_PORTABLE_MEMORY = 1.1  # its time over the others', where memory is the limit
_SPLITTING = 25e-6  # that partial sums add to portable's time
_HOPPER_START = 3e-6  # of a multiprocessor's time, for each tile


def divide(pairs: Pairs, device: Device, is_plan: bool) -> list[tuple[str, Pairs]]:
    """Returns backends with their shares of some pairs, which `portable` could all run."""
    if not is_plan and portable_lists.quick_tile(pairs, device, has_rivals=True):
        return [("portable", pairs)]
    parts: list[tuple[str, Pairs]] = []
    for name, share_of in ("hopper", _for_hopper), ("cublas", _for_cublas):
        if (share := share_of(pairs, device, is_plan)) is not False:
            if columns.is_always(share, True):
                return [*parts, (name, pairs)]
            parts += [(name, some) for some in pairs.where(share)]
            (pairs,) = pairs.where(each(lambda is_taken: is_taken == 0, share))
    return [*parts, ("portable", pairs)]


def _is_aligned(a: Any, a_down: Any, a_across: Any, b: Any, b_down: Any, b_across: Any) -> Any:
    """Returns whether both operands of a pair start their lines on 16-byte boundaries."""
    pitches = choose(a_down > a_across, a_down, a_across) | choose(
        b_down > b_across, b_down, b_across
    )
    return (a | b | pitches) % 16 == 0


def _are_aligned(pairs: Pairs) -> Column:
    both = ((x.addresses, x.row_strides, x.column_strides) for x in (pairs.a, pairs.b))
    return each(_is_aligned, *(column for operand in both for column in operand))


def _for_hopper(pairs: Pairs, device: Device, is_plan: bool) -> Column:
    """Returns which pairs `hopper` gets.

    It has no partial sums, so it gets no chain and no k that would outlast all the rest.
    """
    arithmetic = pairs.arithmetic
    if not arithmetic.has_wgmma or hopper.unavailable_reason(device):
        return False
    host = rates.HOPPER_LIST_PLAN + _TENSOR_MAPS * pairs.length
    if not is_plan and portable_lists.seconds(pairs, device) <= host:
        return False
    if small_lists.team_for(pairs, device):
        return False

    # Estimate each pair's time on both.
    (m, n, k), heads = map(pairs.array, pairs.extents), pairs.head_array()
    aligned, unaligned = (rates.of(arithmetic, fits, device) for fits in (True, False))
    memory = (m * k + k * n + m * n.astype(float)) * aligned.element
    rate = np.where(_are_aligned(pairs), aligned.portable, unaligned.portable)
    work = portable_lists.estimate(pairs, device)[1]
    on_portable = np.maximum(work * rate, memory * _PORTABLE_MEMORY)
    padded = round_up(m, 32) * ceil_div(n, 128) * 128.0 * k
    starts = ceil_div(m, 256) * ceil_div(n, 256) * (_HOPPER_START / device.multiprocessors)
    on_hopper = np.maximum(padded * aligned.cublas + starts, memory)

    # Take those that gain, or all if that saves a launch.
    latency = np.bincount(heads, rates.hopper_latency(k, arithmetic))[heads]
    fits = hopper_lists.readable(pairs).all(axis=0) & (latency < on_portable.sum() + _SPLITTING)
    gains = on_portable - on_hopper - (0 if is_plan else _TENSOR_MAPS)
    chosen = np.bincount(heads, ~fits | (gains < 0))[heads] == 0  # a chain cannot be parted
    gain_of_some = gains[chosen].sum() - rates.LAUNCH
    gain_of_all = gains.sum() if fits.all() else 0
    if max(gain_of_some, gain_of_all) <= 0:
        return False
    return True if gain_of_all >= gain_of_some else chosen


def _for_cublas(pairs: Pairs, device: Device, is_plan: bool) -> Column:
    """Returns which pairs `cublas` gets: those that it multiplies sooner by more than its gap."""
    aligned, totals = rates.of(pairs.arithmetic, True, device), pairs.totals
    largest = min(totals.most_rows * totals.most_columns * totals.longest_k, totals.work)
    if largest * (aligned.portable - aligned.cublas) <= rates.CUBLAS_GAP or pairs.heads is not None:
        return False
    unaligned = rates.of(pairs.arithmetic, False, device)

    full = 64 * 64 * device.multiprocessors  # elements of a result that keep cuBLAS busy

    def gain(m: Any, n: Any, k: Any, is_aligned: Any, kinds: Any) -> Any:
        """Returns the seconds that a pair gains, or zero if that is not worth a launch."""
        work = (m // -64) * (n // -64) * 4096.0 * k
        theirs = work * choose(is_aligned, aligned.cublas, unaligned.cublas)
        memory = (m * 1.0 * (k + n) + k * n) * aligned.element
        seconds = work * choose(is_aligned, aligned.portable, unaligned.portable)
        seconds -= choose(theirs > memory, theirs, memory)
        is_worth_it = seconds > rates.CUBLAS_GAP + rates.CUBLAS_GROUP * (m * n < full)
        return seconds * (is_worth_it & (m > 32) & (n > 32) & (kinds < CONJUGATED))

    # A conjugate might need a copy.
    kinds = each(lambda a, b, out: a | b | out, pairs.a.kinds, pairs.b.kinds, pairs.out.kinds)
    gains = each(gain, *pairs.extents, aligned == unaligned or _are_aligned(pairs), kinds)
    if columns.total(gains, pairs.length) <= (0 if is_plan else rates.CUBLAS_LIST_CALL):
        return False
    is_refused = cublas.unavailable_reason(device) or cublas_lists.unsupported_reason(pairs, device)
    return False if is_refused else each(lambda seconds: seconds > 0, gains)
