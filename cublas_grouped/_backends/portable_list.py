"""Lists on our own mma.sync and FMA kernel."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from .._cuda.compiler import Variant
from .._cuda.device import Device
from .._dtypes import DType
from .._pairs import COLUMN_STRIDE, ROW_STRIDE, A, B, Pairs
from .._problem import ceil_div
from . import own_list, portable_tiles
from .own_list import Kernel, Launch, ListLaunch
from .portable import is_k_major
from .portable_tiles import Tile
from .structs import layout_number

_SIDES = 128, 64, 32
_LONG_K = 1 << 20

# A tile's time is (k + its start) × (its area + _EDGE × half its perimeter).
_EDGE = 32
_START = 4096  # over its rows, and twice that in 16 bits
_ALONE = 2  # how much longer a tile takes than its share, with a multiprocessor to itself

copies = own_list.copies


def variant(result: DType, tile: Tile) -> Variant:
    return Variant.of("portable_list", **tile.macros(result))


def refusal(pairs: Pairs, device: Device) -> str | None:
    return None


def prepare(pairs: Pairs, device: Device) -> Launch:
    return own_list.prepare(_launch, pairs, device)


@cache
def tiles(operand: DType, tf32: bool, device: Device) -> list[Tile]:
    """That a list may have."""
    chosen = (portable_tiles.choose(operand, tf32, side, side, _LONG_K, device) for side in _SIDES)
    return list(dict.fromkeys(chosen))


def estimate(pairs: Pairs, device: Device) -> tuple[Tile, NDArray[np.float64]]:
    """The best tile, and each pair's time with it, in multiply-adds at the kernel's full rate.

    Large tiles waste less on loads, and small ones less on padding and idle multiprocessors.
    """
    candidates, (m, n, k) = tiles(pairs.operand, pairs.tf32, device), pairs.extents
    rows, columns = np.array([(tile.rows, tile.columns) for tile in candidates]).T[..., None]
    weights = rows * columns + _EDGE * (rows + columns)
    start = (2 * _START if pairs.operand.size == 2 else _START) / rows
    each = (k + start) * (weights * (rows[0] * columns[0] / weights[0]))
    times = ceil_div(m, rows) * ceil_div(n, columns) * each
    links = 1 if pairs.heads is None else np.bincount(pairs.heads)[pairs.heads]
    longest = (each * links).max(axis=1) * (_ALONE * device.multiprocessors)
    best = np.maximum(times.sum(axis=1), longest).argmin()
    return candidates[best], times[best]


def _launch(pairs: Pairs, device: Device) -> Launch:
    tile, size, a, b = (
        estimate(pairs, device)[0],
        pairs.operand.size,
        pairs.entries[A],
        pairs.entries[B],
    )
    layouts = layout_number(
        is_k_major(a[ROW_STRIDE], a[COLUMN_STRIDE], size),
        is_k_major(b[COLUMN_STRIDE], b[ROW_STRIDE], size),
    )
    kernel = Kernel(
        variant(pairs.result, tile),
        tile.rows,
        tile.columns,
        workers=device.multiprocessors * tile.blocks,
        worker_blocks=1,
        threads=tile.threads,
        shared_bytes=tile.shared_bytes,
        vector=4,
    )
    return ListLaunch(pairs, layouts, kernel, device)
