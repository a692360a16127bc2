"""What the list launches of our own kernels have in common: the pairs' columns, and their jobs."""

from functools import lru_cache
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from ..._core import columns
from ..._core.columns import Column, Integers, each, take
from ..._core.dtypes import accumulator
from ..._core.pairs import CONJUGATED, KINDS, Matrices, Pairs, Values
from ..._core.problem import ceil_div
from ..._cuda.stream import Stream
from .list_table import Grid, ListKernel, Packer, Table, complex_parts
from .structs import Conjugated, Output

_REDUCED = 32  # elements for each block of reduce_list.cu

PACKER = Packer(
    "a.data", "b.data", "out.data", "out.bias",
    "out.alpha.real", "out.alpha.imaginary", "out.beta.real", "out.beta.imaginary",
    "a.outer_stride", "a.k_stride", "b.outer_stride", "b.k_stride",
    "out.row_stride", "out.column_stride", "out.bias_column_stride", "out.bias_has_result_type",
    "rows", "columns", "k", "layout", "first_tiles", "order", "first_links",
    "partials", "k_splits", "reduced_first_links", "reduced_links", "reduced_first_blocks",
)  # fmt: skip

# The last word of `Output` holds its flags, each at the bit at which its field starts.
_HAS_VECTORS_BIT = 8 * (Output.has_vectors.offset % 8)
_A_BIT, _B_BIT, _OUT_BIT, _BIAS_BIT = (
    8 * (Output.conjugated.offset % 8 + getattr(Conjugated, name).offset)
    for name in ("a", "b", "out", "bias")
)


def _flags(a: Any, b: Any, out: Any, bias: Any, result_kind: int, has_vectors: Any) -> Any:
    """Returns the word of `Output` that has its flags, given the kinds of a pair's matrices."""
    return (
        (bias % CONJUGATED == result_kind)
        | has_vectors << _HAS_VECTORS_BIT
        | a // CONJUGATED << _A_BIT
        | b // CONJUGATED << _B_BIT
        | out // CONJUGATED << _OUT_BIT
        | bias // CONJUGATED << _BIAS_BIT
    )


_shared_flags = lru_cache(maxsize=256)(_flags)


def flag_column(
    a: Column, b: Column, out: Column, bias: Column, result_kind: int, has_vectors: Column
) -> Column:
    """Returns each pair's word of flags, given the columns of its four matrices' kinds."""
    if type(a) is type(b) is type(out) is type(bias) is int and has_vectors is False:
        return _shared_flags(a, b, out, bias, result_kind, False)
    return each(_flags, a, b, out, bias, result_kind, has_vectors)


class Jobs(NamedTuple):
    """Holds the runs of links that workers do, in the order in which they claim them.

    See table.cuh.
    """

    length: int
    order: Column
    first_links: Column
    heads: Column | None  # each job's first pair, or None if the jobs are the pairs in their order


def jobs_of(pairs: Pairs, is_sorted: bool, k_splits: Integers | None = None) -> Jobs:
    """Makes a job of each chain, and of each pair that has partial sums or is in no chain.

    If the jobs are to be sorted, the longest come first. Those with partial sums come last.
    """
    count, k = pairs.length, pairs.a.columns
    if pairs.heads is None and k_splits is None:
        if not is_sorted or columns.is_shared(k):
            return Jobs(count, range(count), range(count + 1), None)
        order = columns.descending_order(k, count)
        return Jobs(count, order, range(count + 1), order)
    if is_sorted or k_splits is not None:
        heads = pairs.head_array()
        keys = [heads, -np.bincount(heads, pairs.array(k))[heads]]
        order = np.lexsort(keys if k_splits is None else [*keys, k_splits > 0])
    else:
        order = columns.ascending_order(heads := pairs.heads)
    is_first = each(eq, take(heads, order), order)
    if k_splits is not None:
        is_first |= k_splits[order] > 0
    firsts = columns.places_of(is_first, count)
    return Jobs(
        len(firsts), order, columns.joined(firsts, len(firsts), count, 1), take(order, firsts)
    )


class TableLaunch:
    """Has the columns that the pairs' layouts decide. A call adds their values, and launches.

    Args:
        first_tiles: The number of each job's first tile.
        is_reused: Whether it pays to look for columns that need not be stored.
        layouts: Each pair's number of a `Layout`.
        has_vectors: Where `out` suits the kernel's widest stores, if the host has to say that.
    """

    _partial_bytes = _reducer_blocks = 0
    _latest: tuple[Values, Table] | None = None

    def __init__(
        self,
        pairs: Pairs,
        kernel: ListKernel,
        jobs: Jobs,
        grid: Grid,
        first_tiles: Column,
        is_reused: bool,
        layouts: Column = 0,
        has_vectors: Column = False,
    ) -> None:
        a, b, out, bias = pairs.a, pairs.b, pairs.out, pairs.bias
        bias_kinds, bias_strides = (bias.kinds, bias.column_strides) if bias else (0, 0)
        flags = flag_column(
            a.kinds, b.kinds, out.kinds, bias_kinds, KINDS[pairs.result], has_vectors
        )
        self._columns: tuple[Column, ...] = (
            a.row_strides, a.column_strides, b.column_strides, b.row_strides,
            out.row_strides, out.column_strides, bias_strides, flags,
            a.rows, b.columns, a.columns, layouts, first_tiles,
        )  # fmt: skip
        if jobs.heads is not None:
            self._columns += jobs.order, jobs.first_links
        if is_reused:
            self._columns = tuple(map(columns.compacted, self._columns))
        self._kernel, self._grid = kernel, grid

    def add_partial_sums(self, pairs: Pairs, jobs: Jobs, k_splits: Integers) -> None:
        """Gives each pair that has `k_splits` its place in scratch, and each chain a reduction."""
        areas, heads = pairs.array(columns.times(pairs.a.rows, pairs.b.columns)), pairs.head_array()
        partials, elements = columns.starts(areas * k_splits, pairs.length)
        (first_links,) = ((heads[jobs.order] == jobs.order) & (k_splits[jobs.order] > 0)).nonzero()
        firsts = jobs.order[first_links]
        first_blocks, blocks = columns.starts(ceil_div(areas[firsts], _REDUCED), len(firsts))
        links = np.bincount(heads)[firsts]
        self._columns += partials, k_splits, first_links, links, first_blocks
        self._grid, self._reducer_blocks = self._grid._replace(reductions=len(firsts)), blocks
        self._partial_bytes = elements * accumulator(pairs.operand).size

    def __call__(self, values: Values, stream: Stream, maps: bytes = b"") -> None:
        latest = self._latest
        if not (latest and values is latest[0]):
            a, b, out, bias, alpha, beta = values
            given = a, b, out, bias, *complex_parts(alpha), *complex_parts(beta), *self._columns
            latest = self._latest = values, PACKER.pack(given, self._grid)
        partials = self._partial_bytes and stream.scratch(self._partial_bytes)
        self._kernel.enqueue(latest[1], stream, maps, partials, self._reducer_blocks)


def tile_counts(a: Matrices, b: Matrices, rows: int, width: int) -> Column:
    """Returns how many tiles of that many rows and columns each pair's result has."""
    return each(lambda m, n: (m // -rows) * (n // -width), a.rows, b.columns)


def tiled(tiles: Column, tile_columns: int, jobs: Jobs) -> tuple[Grid, Column]:
    """Returns the grid in which each pair has that many `tiles`, and each job's first tile."""
    of_jobs = tiles if jobs.heads is None else take(tiles, jobs.heads)
    first_tiles, count = columns.starts(of_jobs, jobs.length)
    return Grid(count, jobs.length, tile_columns), first_tiles
