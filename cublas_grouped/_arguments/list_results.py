"""The new results of a list that has no `out`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.library import Call, Results
from .._core import columns
from .._core.columns import Column, each, entries, take
from .._core.dtypes import TYPES, DType
from .._core.pairs import A, B, Matrices, Totals, size_of
from . import blocks, list_options, stacks
from .blocks import Blocks
from .listing import Listing
from .sums import check_alike

_MOST_BYTES = 2**62
SAFE_AREA = 1 << 50  # elements of all results, up to which their bytes need not be counted


class NewResults(NamedTuple):
    """Describes the arrays that a list has to allocate for its results.

    Each result is an array, or else they follow one another in one, as `Blocks` or as a stack.
    """

    shapes: Sequence[tuple[int, ...]]  # of the arrays
    dtypes: Sequence[DType]
    targets: Column | None = None  # each pair's array, if that is not its own
    starts: Column | None = None  # of each pair's result in the one array, in bytes
    blocks: Blocks | None = None  # without their buffer

    def allocation(self, call: Call) -> Results:
        if self.starts is None:
            return call.library.list_results(self.shapes, self.dtypes, call.device)
        return call.library.results(self.shapes, self.dtypes, call.device)

    def addresses(self, pointers: Sequence[int]) -> Column:
        """Returns where each pair's result lies, given where the arrays do."""
        if self.starts is not None:
            return columns.shifted(self.starts, pointers[0])
        return tuple(pointers) if self.targets is None else take(tuple(pointers), self.targets)

    def returned(self, arrays: list[Any]) -> Any:
        """Returns the arrays in the form that the caller gets."""
        if self.starts is None:
            return arrays
        return arrays[0] if self.blocks is None else blocks.with_buffer(self.blocks, arrays[0])


def describe(listing: Listing, kinds: Column, totals: Totals) -> None:
    """Gives the listing its new results, which are contiguous and of those `kinds`."""
    m, n, count = listing.a.rows, listing.b.columns, listing.count
    if listing.sums:
        check_alike(listing.sums, count, "shape", m, n, listing.a.ranks, listing.b.ranks)
        check_alike(listing.sums, count, "type. Cast their operands to one", kinds)
    out = contiguous(m, n, kinds)
    nbytes = columns.dot(m, out.row_strides, count) if totals.area > SAFE_AREA else 0
    if nbytes >= _MOST_BYTES:
        raise MemoryError(f"The results would take {nbytes:.3g} bytes.")
    new = listing.a.whole and listing.b.whole and in_one_array(listing, TYPES[kinds])
    listing.new = new or _separate(listing, kinds)
    listing.out = out._replace(addresses=new.starts) if new else out


def contiguous(m: Column, n: Column, kinds: Column) -> Matrices:
    """Returns new results of those shapes, each as aligned as an allocation is."""
    sizes = TYPES[kinds].size if type(kinds) is int else each(size_of, kinds)
    return Matrices(0, m, n, columns.times(n, sizes), sizes, kinds)


def shapes_of(a: Matrices, b: Matrices, count: int) -> list[tuple[int, ...]]:
    """Returns each product's shape. It lacks the axis that a vector among its operands has."""
    shapes: Any = list(zip(entries(a.rows, count), entries(b.columns, count)))  # noqa: B905 - slower
    if a.ranks == b.ranks == 2:
        return shapes  # type: ignore[no-any-return]
    ranks = entries(a.ranks, count), entries(b.ranks, count)
    return [shape[2 - left : right] for shape, left, right in zip(shapes, *ranks, strict=True)]


def _separate(listing: Listing, kinds: Column) -> NewResults:
    """Describes an array for each result."""
    a, b, count, added = listing.a, listing.b, listing.count, listing.sums
    if added:
        a, b, kinds = a.take(added.firsts), b.take(added.firsts), take(kinds, added.firsts)
        count = added.results
    dtypes = (
        [TYPES[kinds]] * count if type(kinds) is int else [TYPES[x] for x in entries(kinds, count)]
    )
    return NewResults(shapes_of(a, b, count), dtypes, listing.targets)


def in_one_array(listing: Listing, dtype: DType) -> NewResults | None:
    """Describes the results if both operands are `Blocks`, or both are stacks."""
    given, settings, added = listing.given, listing.settings, listing.sums
    m, n, count, layout = listing.a.rows, listing.b.columns, listing.count, None
    if added:
        m, n, count = take(m, added.firsts), take(n, added.firsts), added.results
    if stacks.are_given(given):
        ops_a = list_options.ops(settings.trans_a, "trans_a", listing.count)
        ops_b = list_options.ops(settings.trans_b, "trans_b", listing.count)
        _, rows, width = stacks.result_shape(given, ops_a, ops_b)
        shape: tuple[int, ...] = count, rows, width
        starts, _ = columns.starts(rows * width * dtype.size, count)
    elif isinstance(given[A], Blocks) and isinstance(given[B], Blocks):
        offsets, length = columns.starts(columns.times(m, n), count)
        shapes, starts = np.array((m, n), np.int64).T, columns.times(offsets, dtype.size)
        shape, layout = (
            (length,),
            blocks.unchecked(None, length, shapes, np.asarray(offsets, np.int64)),
        )
    else:
        return None
    return NewResults(
        [shape], [dtype], None, take(starts, added.targets) if added else starts, layout
    )
