"""Launches the short lists that _runtime/like_list.py takes, as `lists.prepare` would."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from ..._core.columns import FEW, Column, descending_order, take
from ..._core.pairs import KINDS, Matrices, Pairs
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..common.list_launch import PACKER, flag_column
from ..common.list_table import Grid, ListKernel, Table, complex_parts
from . import lists
from .tiles import Tile


class ShortLists:
    """Picks a tile for each of many short lists with the same types, and launches its kernel.

    Their columns have to be tuples. No two pairs may add to one result or need a copy.
    """

    def __init__(self, pairs: Pairs, device: Device) -> None:
        self._rule, self._device = lists.quick_rule(pairs.arithmetic, device), device
        self._result, self._result_kind = pairs.result, KINDS[pairs.result]
        self._operand_size, self._few_tiles = pairs.operand.size, device.multiprocessors
        self._earlier: dict[object, tuple[ListKernel, Callable[..., Table]]] = {}

    def tile_for(self, sizes: Sequence[Any], count: int) -> Tile | None:
        """Returns the tile of a list with those `sizes_of_products`, or None if it is not short."""
        _, _, _, _, _, has_empty = sizes
        return None if has_empty or count > lists.MANY else self._rule(sizes, count, 1, True)

    def launch(
        self,
        a: Matrices,
        b: Matrices,
        out: Matrices | None,
        bias: Matrices | None,
        factors: tuple[Column, Column] | None,
        tile: Tile,
        made: Column,
        stream: Stream,
    ) -> None:
        """Launches one list. Without an `out`, the results have been `made` at those addresses.

        The `factors` are alpha and beta, or None if no option is given.
        """
        m, n, size, kind = a.rows, b.columns, self._result.size, self._result_kind
        if out:
            made, pitches, size = out.addresses, out.row_strides, out.column_strides
        else:
            pitches = tuple([width * size for width in n])
        scalars, flags, biases, bias_strides = (1.0, 0.0, 0.0, 0.0), 0, 0, 0
        if factors:
            scalars = *complex_parts(factors[0]), *complex_parts(factors[1])
        if bias:
            biases, bias_strides = bias.addresses, bias.column_strides
        if factors or bias:
            flags = flag_column(a.kinds, b.kinds, kind, bias.kinds if bias else 0, kind, False)

        # Count the tiles, and put the longest first if that pays.
        count, down, across = len(m), -tile.rows, -tile.columns  # to round quotients away from zero
        counts: Column = [(rows // down) * (width // across) for rows, width in zip(m, n)]  # noqa: B905
        tiles = sum(counts)
        order: tuple[Column, ...] = ()
        if tiles > self._few_tiles and lists.is_worth_sorting(
            tiles * down * across, max(a.columns), count
        ):
            order = (descending_order(a.columns, count),)
            counts = take(tuple(counts), *order)

        first_tiles = tuple(accumulate(counts, initial=0))
        known, layouts = lists.layouts_of(a, b, self._operand_size)
        given = (
            a.addresses, b.addresses, made, biases, *scalars,
            a.row_strides, a.column_strides, b.column_strides, b.row_strides, pitches, size,
            bias_strides, flags, m, n, a.columns, layouts, first_tiles, *order,
        )  # fmt: skip

        # Without options, the table of as many pairs for the same kernel differs only in its words.
        key = (
            None if factors or bias or out or order or count > FEW else (count, down, across, known)
        )
        if earlier := self._earlier.get(key):
            kernel, repack = earlier
            return kernel.enqueue(repack(given, tiles), stream)
        grid = Grid(tiles, count, tile.columns)
        kernel = lists.kernel(self._result, tile, known, False, self._device)
        kernel.enqueue(PACKER.pack(given, grid), stream)
        if key:
            self._earlier[key] = kernel, PACKER.repacker(given, grid)
