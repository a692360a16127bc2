"""Lists on the portable kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.dtypes import COMPLEX, Arithmetic, DType, accumulator
from ..._core.pairs import COLUMN_STRIDE, ROW_STRIDE, A, B, Integers, Pairs
from ..._core.problem import ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from .. import rates
from ..common import ListLaunch, list_launch, ragged_launch
from ..common.list_launch import ListKernel, TableLaunch
from ..common.structs import layout_number
from . import unavailable_reason
from .ragged import is_k_major
from .tiles import Tile, choose

ANY_LAYOUT = 0b1111

_SIDES = 128, 64, 32
_LONG_K = 1 << 20

# A tile's time is (k + its start) × (its area + _EDGE × half its perimeter).
_EDGE = 32
_START = 4096  # over its rows, and twice that in 16 bits
_ALONE = 2  # how much longer a tile takes than its share, with a multiprocessor to itself
_UNSPLIT_K = 1024  # a longer one is split where it would outlast the rest

_LEAST_SPLIT = 256
_MOST_PARTIAL_BYTES = 256 << 20

copies = list_launch.copies


def variant(result: DType, tile: Tile, layouts: int, has_partials: bool) -> Variant:
    """One that knows a single layout builds in a third of the time."""
    macros = tile.macros(result)
    return Variant.of("portable_list", **macros, LAYOUTS=layouts, HAS_PARTIALS=int(has_partials))


def reducer_variant(operand: DType, result: DType) -> Variant:
    return Variant.of("reduce_list", OPERAND=operand, RESULT=result)


@cache
def kernel(
    result: DType, tile: Tile, layouts: int, has_partials: bool, device: Device
) -> ListKernel:
    gemm = variant(result, tile, layouts, has_partials)
    workers = device.multiprocessors * tile.blocks
    reducer = reducer_variant(tile.operand, result) if has_partials else None
    return ListKernel(gemm, device, workers, 1, tile.threads, tile.shared_bytes, reducer)


def unsupported_reason(pairs: Pairs, device: Device) -> str | None:
    return None


def prepare(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    return list_launch.prepare(partial(_launch, device=device, is_reused=is_reused), pairs)


@cache
def tiles(arithmetic: Arithmetic, device: Device) -> list[Tile]:
    """That a list may have, the largest first."""
    found = dict.fromkeys(choose(arithmetic, side, side, _LONG_K, device) for side in _SIDES)
    if not device.is_like_h100 or arithmetic.has_wgmma or arithmetic.operand in COMPLEX:
        return list(found)
    # Lists have odd widths, whose narrow loads gain more from a fourth block than from long stages.
    large, small = found
    return [replace(large, block_k=16, stages=3, blocks=4), replace(small, stages=2, blocks=4)]


@cache
def light_rule(arithmetic: Arithmetic, device: Device) -> Callable[..., Tile | None]:
    """Gives the tile for a list that is done before the host could have found a better way.

    It takes the number of pairs, the elements of all results, all multiply-adds and the longest k.
    """
    if unavailable_reason(device):
        return lambda *_: None
    rate, planning = rates.of(arithmetic, True, device), rates.LIST_PLAN[arithmetic.has_wgmma]
    sizes = [(1.5 * tile.rows * tile.columns, tile) for tile in tiles(arithmetic, device)]
    least = 2 * device.multiprocessors

    def rule(count: int, area: float, work: float, longest_k: int) -> Tile | None:
        seconds, host = work * rate.portable + area * rate.element, rates.LIST_PAIR * count
        if seconds > host + planning or rate.latency(longest_k) > host + rates.LIST_CALL + seconds:
            return None
        each = area / (count if count > least else least)
        for size, tile in sizes:
            if each >= size:
                return tile
        return tile

    return rule


def light_tile_of(pairs: Pairs, device: Device) -> Tile | None:
    return light_rule(pairs.arithmetic, device)(len(pairs), *pairs.totals)


def estimate(pairs: Pairs, device: Device) -> tuple[Tile, NDArray[np.float64]]:
    """The best tile, and each pair's time with it, in multiply-adds at the kernel's full rate.

    Large tiles waste less on loads, and small ones less on padding and idle multiprocessors.
    """
    candidates, (m, n, k) = tiles(pairs.arithmetic, device), pairs.extents
    rows, columns = np.array([(tile.rows, tile.columns) for tile in candidates]).T[..., None]
    weights = rows * columns + _EDGE * (rows + columns)
    weights = weights * (rows[0] * columns[0] / weights[0])
    start = (2 * _START if pairs.operand.size == 2 else _START) / rows
    times = ceil_div(m, rows) * ceil_div(n, columns) * (k + start) * weights
    links = 1 if pairs.heads is None else np.bincount(pairs.heads)[pairs.heads]
    longest = np.minimum((k + start) * links, _UNSPLIT_K + start).max(axis=1) * weights[:, 0]
    best = np.maximum(times.sum(axis=1), longest * (_ALONE * device.multiprocessors)).argmin()
    return candidates[best], times[best]


def _k_splits(pairs: Pairs, tile: Tile, device: Device) -> Integers | None:
    """Partial sums are for each chain or single pair that one worker would finish too late."""
    (m, n, k), heads = pairs.extents, pairs.head_indices()
    workers = device.multiprocessors * tile.blocks
    count = ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    rate = rates.of(pairs.arithmetic, True, device)
    each = rate.latency(k)
    chains, balanced = np.bincount(heads, each)[heads], _ALONE * (count @ each) / workers
    if chains.max() <= balanced + rates.LAUNCH:
        return None
    is_late = chains > balanced
    splits = ragged_launch.split_count(2 * workers, 1, int(count @ is_late))
    length = ragged_launch.split_length(ceil_div(int(count @ k), splits), _LEAST_SPLIT)
    k_splits: Integers = np.maximum(ceil_div(k, length), 1) * is_late
    k_splits[(k_splits == 1) & (np.bincount(heads)[heads] == 1)] = 0
    nbytes = (m * n * 1.0) @ k_splits * accumulator(pairs.operand).size
    traffic = 2 * nbytes * rate.element / pairs.operand.size
    pays = chains.max() > balanced + rates.LAUNCH + traffic
    return k_splits if pays and 0 < nbytes <= _MOST_PARTIAL_BYTES else None


def _layouts(pairs: Pairs) -> tuple[int, Any]:
    """Those that the kernel has to know, and each pair's."""
    (a, b), size = pairs.entries[[A, B], ROW_STRIDE : COLUMN_STRIDE + 1], pairs.operand.size
    (a_rows, a_k), (b_k, b_columns) = (np.array([a, b]) == size).all(axis=2).tolist()
    if (a_rows or a_k) and (b_k or b_columns):
        return 1 << (layout := layout_number(a_k, not b_columns)), layout
    return ANY_LAYOUT, layout_number(is_k_major(a[0], a[1], size), is_k_major(b[1], b[0], size))


def _launch(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    light = None if is_reused else light_tile_of(pairs, device)
    tile, (layouts, layout) = light or estimate(pairs, device)[0], _layouts(pairs)
    k_splits = None if light and pairs.heads is None else _k_splits(pairs, tile, device)
    fields = {"layout": layout} | ({} if k_splits is None else {"k_splits": k_splits})
    chosen = kernel(pairs.result, tile, layouts, k_splits is not None, device)
    return TableLaunch(pairs, chosen, (tile.rows, tile.columns), **fields)
