"""Lists on the portable kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.columns import FEW, Column, Integers, each, is_always
from ..._core.dtypes import COMPLEX, Arithmetic, DType, accumulator
from ..._core.pairs import Matrices, Pairs
from ..._core.problem import ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from .. import rates
from ..common import ListLaunch, list_launch, list_staging, ragged_launch
from ..common.list_launch import TableLaunch
from ..common.list_table import ListKernel
from ..common.structs import layout_number
from . import small_lists, unavailable_reason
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

MANY = 4096  # pairs, from where the time of very small ones shows beside the host's
_LEAST_SPLIT = 256
_MOST_PARTIAL_BYTES = 256 << 20

copies = list_staging.element_copies


def variant(result: DType, tile: Tile, layouts: int, has_partials: bool) -> Variant:
    """Returns a build of portable_list.cu.

    One that knows a single layout builds in a third of the time.
    """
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
    return ListKernel(gemm, device, tile.threads, workers, 1, tile.shared_bytes, reducer)


def unsupported_reason(pairs: Pairs, device: Device) -> str | None:
    return None


def prepare(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    return list_staging.prepare(_launch, pairs, copies(pairs), device, is_reused, True)


@cache
def tiles(arithmetic: Arithmetic, device: Device) -> list[Tile]:
    """Returns the tiles that a list may have, the largest first."""
    found = dict.fromkeys(choose(arithmetic, side, side, _LONG_K, device) for side in _SIDES)
    if not device.is_like_h100 or arithmetic.has_wgmma or arithmetic.operand in COMPLEX:
        return list(found)
    # Lists have odd widths, whose narrow loads gain more from a fourth block than from long stages.
    large, small = found
    return [replace(large, block_k=16, stages=3, blocks=4), replace(small, stages=2, blocks=4)]


def seconds(pairs: Pairs, device: Device) -> float:
    """Returns roughly how long the pairs would take if they filled the GPU."""
    rate = rates.of(pairs.arithmetic, True, device)
    return pairs.totals.work * rate.portable + pairs.totals.area * rate.element


@cache
def quick_rule(arithmetic: Arithmetic, device: Device) -> Callable[..., Tile | None]:
    """Returns a function that gives a list's tile from its totals, where estimates would not pay.

    That is the largest tile that an average pair fills, and that leaves no worker idle. The
    function takes the list's `sizes_of_products`, its number of pairs, the links of its longest
    chain, and whether other backends may have some of it. It gives None for a list that may be
    better off with one of those, with the kernel for vectors, or with partial sums.
    """
    if unavailable_reason(device):
        return lambda *_: None
    rate, least_tiles = rates.of(arithmetic, True, device), 2 * device.multiprocessors
    per_step, per_element, gain_of_cublas = rate.portable, rate.element, rate.portable - rate.cublas
    hopper_plan = rates.HOPPER_LIST_PLAN if arithmetic.has_wgmma else math.inf
    hidden_k = (rates.LIST_CALL - rate.latency(0)) / rate.step
    *larger, (_, smallest) = [(1.5 * x.rows * x.columns, x) for x in tiles(arithmetic, device)]

    def rule(sizes: Sequence[Any], count: int, links: int, has_rivals: bool) -> Tile | None:
        area, work, rows, width, k, _ = sizes
        has_vectors = rows == 1 or width == 1
        seconds = work * (_SIDES[-1] if has_vectors else 1) * per_step + area * per_element
        if seconds > rates.LIST_CALL:
            host = rates.LIST_CALL + rates.LIST_PAIR * count
            if seconds > host and (
                has_vectors or (count > FEW and seconds > host + rates.LIST_PLAN)
            ):
                return None
            gains = (
                work * gain_of_cublas > rates.CUBLAS_LIST_CALL
                and rows * width * k * gain_of_cublas > rates.CUBLAS_GAP
            )
            if has_rivals and (gains or seconds > host + hopper_plan):
                return None
        if links > 1 or k > hidden_k:  # one worker may be at it for longer than all else takes
            host = rates.LIST_CALL + rates.LIST_PAIR * min(count, rates.MOST_VISITED)
            if rate.latency(k) * links > host + seconds:
                return None
        share = area / (count if count > least_tiles else least_tiles)
        for size, tile in larger:
            if share >= size and 2 * rows > tile.rows and 2 * width > tile.columns:
                return tile
        return smallest

    return rule


def quick_tile(pairs: Pairs, device: Device, has_rivals: bool) -> Tile | None:
    """Applies the `quick_rule` to some pairs."""
    rule, totals = quick_rule(pairs.arithmetic, device), pairs.totals
    return rule(totals[:6], pairs.length, totals.most_links, has_rivals)


def estimate(pairs: Pairs, device: Device) -> tuple[Tile, NDArray[np.float64]]:
    """Returns the best tile, and each pair's time with it, in multiply-adds at the full rate.

    Large tiles waste less on loads, and small ones less on padding and idle multiprocessors.
    """
    candidates, (m, n, k) = tiles(pairs.arithmetic, device), map(pairs.array, pairs.extents)
    rows, columns = np.array([(tile.rows, tile.columns) for tile in candidates]).T[..., None]
    weights = rows * columns + _EDGE * (rows + columns)
    weights = weights * (rows[0] * columns[0] / weights[0])
    start = (2 * _START if pairs.operand.size == 2 else _START) / rows
    times = ceil_div(m, rows) * ceil_div(n, columns) * (k + start) * weights
    links = np.bincount(heads := pairs.head_array())[heads]
    longest = np.minimum((k + start) * links, _UNSPLIT_K + start).max(axis=1) * weights[:, 0]
    best = np.maximum(times.sum(axis=1), longest * (_ALONE * device.multiprocessors)).argmin()
    return candidates[best], times[best]


def _k_splits(pairs: Pairs, tile: Tile, device: Device) -> Integers | None:
    """Returns how many partial sums each pair writes, or None if none does.

    They are for each chain or single pair that one worker would finish too late.
    """
    (m, n, k), heads = map(pairs.array, pairs.extents), pairs.head_array()
    workers = device.multiprocessors * tile.blocks
    count = ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    rate = rates.of(pairs.arithmetic, True, device)
    latency = rate.latency(k)
    chains, balanced = np.bincount(heads, latency)[heads], _ALONE * (count @ latency) / workers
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


def layouts_of(a: Matrices, b: Matrices, size: int) -> tuple[int, Column]:
    """Returns a bit for each `Layout` that the kernel has to know, and each pair's layout."""
    a_by_rows, b_by_rows = is_always(a.column_strides, size), is_always(b.column_strides, size)
    a_is_alike = a_by_rows or is_always(a.row_strides, size)
    if a_is_alike and (b_by_rows or is_always(b.row_strides, size)):
        layout = layout_number(a_by_rows, not b_by_rows)
        return 1 << layout, layout
    a_is_k_major = each(is_k_major, a.row_strides, a.column_strides, size)
    b_is_k_major = each(is_k_major, b.column_strides, b.row_strides, size)
    return ANY_LAYOUT, each(layout_number, a_is_k_major, b_is_k_major)


def is_worth_sorting(area: float, longest_k: int, count: int) -> bool:
    """Returns whether the GPU may outlast the host, for only then does the order matter."""
    return (area + count * _SIDES[-1] ** 2) * longest_k > rates.HIDDEN_WORK * (count + 8)


def _launch(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    # Choose the kernel.
    k_splits, tile = None, None if is_reused else quick_tile(pairs, device, False)
    if not (tile and pairs.length <= MANY) and (team := small_lists.team_for(pairs, device)):
        return small_lists.prepare(pairs, team, device, is_reused)
    if not tile:
        tile, _ = estimate(pairs, device)
        k_splits = _k_splits(pairs, tile, device)
    known, layouts = layouts_of(pairs.a, pairs.b, pairs.operand.size)
    chosen = kernel(pairs.result, tile, known, k_splits is not None, device)

    # Divide the work.
    is_sorted = is_reused or is_worth_sorting(
        pairs.totals.area, pairs.totals.longest_k, pairs.length
    )
    jobs = list_launch.jobs_of(pairs, is_sorted, k_splits)
    counts = list_launch.tile_counts(pairs.a, pairs.b, tile.rows, tile.columns)
    if k_splits is not None:
        counts = pairs.array(counts) * np.maximum(k_splits, 1)
    grid, first_tiles = list_launch.tiled(counts, tile.columns, jobs)
    launch = TableLaunch(pairs, chosen, jobs, grid, first_tiles, is_reused, layouts)
    if k_splits is not None:
        launch.add_partial_sums(pairs, jobs, k_splits)
    return launch
