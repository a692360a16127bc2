"""The table of a light, plain list, packed straight from its columns.

It gives the bits that `lists` would. But each call of NumPy costs as much as one pair in Python,
and that way needs hundreds.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, compress, repeat
from operator import mul
from typing import Any

import numpy as np

from ..._core.pairs import Integers, PlainList
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from .. import rates
from ..common.list_launch import PAIR
from ..common.structs import Pair, layout_number, packer
from . import lists
from .ragged import is_k_major
from .tiles import Tile

PlainLaunch = Callable[[Sequence[int], Stream], None]  # takes the results' addresses

_pack_pair = packer(
    Pair, "a.data", "a.outer_stride", "a.k_stride", "b.data", "b.outer_stride", "b.k_stride",
    "out.data", "out.bias", "out.alpha", "out.beta", "out.row_stride", "out.column_stride",
    "out.bias_column_stride", "out.conjugated", "rows", "columns", "k", "layout", is_whole=True,
).pack  # fmt: skip
_pack_scalar, _ZEROS = struct.Struct("dd").pack, repeat(0)


def prepare(plain: PlainList, device: Device) -> PlainLaunch | None:
    """None if the list is not light."""
    a, b, out, bias, m, n, k, alpha, beta, arithmetic, result = plain
    areas, count = list(map(mul, m, n)), len(k)
    live, longest_k = count, max(k)
    if 0 in areas:
        live, longest_k = count - areas.count(0), max(compress(k, areas), default=0)
    work = sum(map(mul, areas, k))
    tile = lists.light_rule(arithmetic, device)(live, sum(areas), work, longest_k)
    if tile is None or not live:
        return None
    layouts, layout = _layouts(plain)
    kernel = lists.kernel(result, tile, layouts, False, device)
    down, across = -tile.rows, -tile.columns  # two quotients that are rounded away from zero
    tiles, order = [(x // down) * (y // across) for x, y in zip(m, n)], None  # noqa: B905 - slower

    if live < count or _is_slow(sum(tiles), tile, longest_k, count):  # an empty result has no place
        order = sorted(compress(range(count), tiles), key=k.__getitem__, reverse=True)
        tiles = list(map(tiles.__getitem__, order))
    first_tiles = array("I", accumulate(tiles, initial=0))
    counts = live, live, 0, first_tiles.pop(), tile.columns, 0
    latest: Any = None, b""

    def launch(outs: Sequence[int], stream: Stream) -> None:
        nonlocal latest
        known, table = latest
        if outs != known:  # allocators tend to repeat addresses at each step
            sizes = repeat(result.size)
            rows: Any = map(
                _pack_pair, a.pointers, a.row_strides, a.column_strides,
                b.pointers, b.column_strides, b.row_strides,
                outs, bias.pointers if bias else _ZEROS,
                repeat(_pack_scalar(alpha.real, alpha.imag)),
                repeat(_pack_scalar(beta.real, beta.imag)),
                out.row_strides if out else map(mul, n, sizes), sizes,
                bias.column_strides if bias else _ZEROS,
                repeat(bytes((a.conjugated, b.conjugated))), m, n, k, layout,
            )  # fmt: skip
            rows = map(list(rows).__getitem__, order) if order else rows
            _, table = latest = outs, b"".join([*rows, first_tiles])
        kernel.run(table, counts, stream)

    return launch


def prepare_blocks(plain: PlainList, areas: Integers, device: Device) -> PlainLaunch | None:
    """The same, for columns that are arrays."""
    a, b, _, _, m, n, k, alpha, _, arithmetic, result = plain
    live, weights = int(np.count_nonzero(areas)), areas.astype(float)
    longest_k = int((k if live == len(k) else k * (areas > 0)).max())
    tile = lists.light_rule(arithmetic, device)(live, weights.sum(), weights @ k, longest_k)
    if tile is None or not live:
        return None
    layout = layout_number(type(a.column_strides) is int, type(b.row_strides) is int)
    kernel = lists.kernel(result, tile, 1 << layout, False, device)
    shared = _pack_scalar(alpha.real, alpha.imag), b"", 0, result.size, 0
    template = _pack_pair(*[0] * 8, *shared, bytes((a.conjugated, b.conjugated)), 0, 0, 0, 0)

    def launch(outs: Any, stream: Stream) -> None:
        table = np.frombuffer(bytearray(template) * len(k), PAIR)
        left, right, out = table["a"], table["b"], table["out"]
        left["data"], left["outer_stride"], left["k_stride"] = a.pointers, *a[3:5]
        right["data"], right["k_stride"], right["outer_stride"] = b.pointers, *b[3:5]
        out["data"], out["row_stride"] = outs, n * result.size
        table["rows"], table["columns"], table["k"] = m, n, k
        tiles = (m // -tile.rows) * (n // -tile.columns)
        if live < len(k) or _is_slow(int(tiles.sum()), tile, longest_k, len(k)):
            order = np.where(tiles, -k, 1).argsort(kind="stable")[:live]
            table, tiles = table.take(order), tiles[order]
        ends = tiles.cumsum()
        parts = [table.view(np.uint8).data, (ends - tiles).astype(np.uint32).tobytes()]
        kernel.enqueue(parts, (live, live, 0, int(ends[-1]), tile.columns, 0), 0, stream)

    return launch


def _is_slow(tiles: int, tile: Tile, longest_k: int, count: int) -> bool:
    """The order matters only if the GPU outlasts the host."""
    return tiles * longest_k * tile.rows * tile.columns > rates.HIDDEN_WORK * (count + 8)


def _layouts(plain: PlainList) -> tuple[int, Any]:
    """As `lists._layouts`. If there is only one, the pairs need not name it."""
    a, b, size, count = plain.a, plain.b, plain.a.dtype.size, len(plain.k)
    a_k, b_columns = a.column_strides.count(size) == count, b.column_strides.count(size) == count
    a_is_alike = a_k or a.row_strides.count(size) == count
    if a_is_alike and (b_columns or b.row_strides.count(size) == count):
        return 1 << layout_number(a_k, not b_columns), _ZEROS
    left = map(is_k_major, a.row_strides, a.column_strides, repeat(size))
    right = map(is_k_major, b.column_strides, b.row_strides, repeat(size))
    return lists.ANY_LAYOUT, list(map(layout_number, left, right))
