"""Copies the matrices of a list that a backend cannot use in place, and results back from there.

By default a copy is stored by rows, on 16-byte boundaries, which every backend can read.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from ..._core import columns
from ..._core.columns import Column, choose, each, take
from ..._core.dtypes import FLOAT32, DType
from ..._core.pairs import (
    BIAS,
    CONJUGATED,
    KINDS,
    OUT,
    A,
    B,
    Matrices,
    Movable,
    Pairs,
    Values,
    size_of,
    type_of,
)
from ..._core.problem import MAX_EXTENT, ceil_div, round_up
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from . import ListCopy, ListLaunch
from .blend import THREADS, TILE_ELEMENTS
from .list_launch import flag_column
from .list_table import Grid, ListKernel, Packer, complex_parts

_PACKER = Packer(
    "a.data", "out.data", "out.beta.real", "out.beta.imaginary",
    "a.outer_stride", "a.k_stride", "out.row_stride", "out.column_stride",
    "out.bias_has_result_type", "rows", "columns", "first_tiles",
)  # fmt: skip


def variant(target: DType, source: DType) -> Variant:
    return Variant.of("blend_list", TARGET=target, SOURCE=source)


@cache
def _kernel(target: DType, source: DType, device: Device) -> ListKernel:
    return ListKernel(variant(target, source), device, THREADS)


class Blends:
    """Computes `target = scale * target + source` for the pairs `where` a column says.

    It takes one launch for each type of source. The targets have one type, and none is empty.
    """

    def __init__(
        self, targets: Matrices, sources: Matrices, where: Column, count: int, device: Device
    ) -> None:
        self._launches: list[tuple[Column | None, ListKernel, tuple[Column, ...], Grid]] = []
        keys = each(lambda kind, is_so: choose(is_so, kind % CONJUGATED, -1), sources.kinds, where)
        for key in columns.distinct(keys):
            if key < 0:
                continue
            places, to, source, length = None, targets, sources, count
            if not columns.is_always(keys, key):
                places = columns.places_of(each(lambda x, key=key: x == key, keys), count)
                to, source, length = targets.take(places), sources.take(places), len(places)
            tiles = each(lambda m, n: ceil_div(m * n, TILE_ELEMENTS), to.rows, to.columns)
            first_tiles, blocks = columns.starts(tiles, length)
            strides = source.row_strides, source.column_strides, to.row_strides, to.column_strides
            conjugated = flag_column(source.kinds, 0, to.kinds, 0, 0, False)
            layout = *strides, conjugated, to.rows, to.columns, first_tiles
            kernel = _kernel(type_of(columns.entry(to.kinds, 0)), type_of(key), device)
            self._launches.append((places, kernel, layout, Grid(blocks, length)))

    def enqueue(self, targets: Column, sources: Column, scales: Column, stream: Stream) -> None:
        """Enqueues the launches, given each pair's addresses. A source at zero is all zeros."""
        for places, kernel, layout, grid in self._launches:
            values = Values(sources, 0, targets, 0, 1.0, scales).take(places)
            table = _PACKER.pack((values.a, values.out, *complex_parts(values.beta), *layout), grid)
            kernel.enqueue(table, stream)


def element_copies(pairs: Pairs) -> list[ListCopy]:
    """Returns the copies after which all elements are aligned, and of the types that are wanted.

    A 16-bit result that is a sum is formed in a copy too, so that it is rounded only once.
    """
    a, b, operand = pairs.a, pairs.b, pairs.arithmetic.operand
    kind, are_aligned = KINDS[operand], a.is_aligned and b.is_aligned and pairs.out.is_aligned
    if are_aligned and a.kinds == b.kinds == kind and pairs.heads is pairs.bias is None:
        return []
    copies = []
    if pairs.heads is not None and pairs.result.size == 2:
        copies.append(ListCopy(OUT, True, FLOAT32, "is a sum, and so is formed in float32"))
    for role, matrices in (A, pairs.a), (B, pairs.b), (OUT, pairs.out), (BIAS, pairs.bias):
        if matrices is None or (matrices.is_aligned and columns.is_always(matrices.kinds, kind)):
            continue
        wanted = pairs.result if role == OUT else operand
        for dtype in dict.fromkeys(map(type_of, columns.distinct(matrices.kinds))):
            if dtype is not wanted and not (role == BIAS and dtype is pairs.result):
                where = _having_type(matrices, dtype)
                copies.append(ListCopy(role, where, wanted, f"is cast from {dtype} to {wanted}"))
        if not matrices.is_aligned:
            strides = matrices.row_strides, matrices.column_strides
            shape = matrices.rows, matrices.columns
            where = each(_is_misaligned, matrices.addresses, *shape, *strides, matrices.kinds)
            reason = "has elements that are not aligned to their size"
            copies.append(ListCopy(role, where, pairs.result if role >= OUT else operand, reason))
    return copies and [copy for copy in copies if columns.is_ever(copy.where)]


def _having_type(matrices: Matrices, dtype: DType) -> Column:
    """Returns which matrices have that type, which one of them does, and are not empty."""
    kinds, rows, widths, wanted = matrices.kinds, matrices.rows, matrices.columns, KINDS[dtype]
    if type(kinds) is int and not (columns.has_zero(rows) or columns.has_zero(widths)):
        return True
    return each(lambda kind, m, n: (kind % CONJUGATED == wanted) & (m * n > 0), kinds, rows, widths)


def _is_misaligned(address: Any, rows: Any, width: Any, down: Any, across: Any, kind: Any) -> Any:
    bits = address | down * (rows > 1) | across * (width > 1)
    return (bits % size_of(kind) != 0) & (rows * width > 0)


def where_copied(copies: list[ListCopy], role: int) -> Column:
    """Returns which pairs have their matrix of that role copied, for any of these reasons."""
    masks = [copy.where for copy in copies if copy.role == role] or [False]
    return reduce(lambda first, second: each(or_, first, second), masks)


class _Staged(NamedTuple):
    """Holds the copies of one role's matrices."""

    role: int
    where: Column  # True if the copies take the place of all
    starts: Column  # in the role's scratch memory
    nbytes: int
    matrices: Matrices  # of all pairs, whether or not theirs is copied
    before: Blends
    after: Blends | None
    first: int | None = None  # if a span of a buffer is copied as a whole, its offset from pair 0


def _is_one_matrix(matrices: Matrices) -> bool:
    """Returns whether all pairs share one matrix."""
    return all(map(columns.is_shared, matrices.placement))


def _stage_span(own: Matrices, role: int, dtype: DType, device: Device) -> _Staged | None:
    """Copies the part of a contiguous buffer that many blocks lie in, unless it is mostly gaps.

    That needs no table, and blocks that repeat are copied once.
    """
    buffer, size = own.whole, dtype.size
    if type(own.addresses) is not np.ndarray or type(own.kinds) is not int or role == OUT:
        return None
    if not buffer or buffer.strides != (step := buffer.dtype.size,):
        return None
    lowest = columns.smallest(own.addresses)
    length = (columns.largest(own.spans()[1]) - lowest) // step
    if not 0 < length <= min(2 * columns.dot(own.rows, own.columns, 0), MAX_EXTENT):
        return None
    source, target = (
        Matrices(0, 1, length, 0, step, own.kinds),
        Matrices(0, 1, length, 0, size, KINDS[dtype]),
    )
    growth = size // step
    strides = own.row_strides * growth, own.column_strides * growth
    starts = (own.addresses - lowest) * growth
    copies = Matrices(starts, own.rows, own.columns, *strides, KINDS[dtype])
    before = Blends(target, source, True, 1, device)
    return _Staged(
        role, True, starts, length * size, copies, before, None, lowest - own.addresses.item(0)
    )


def _copy_pitches(own: Matrices, dtype: DType) -> Column:
    """Returns the bytes between the rows of each matrix's copy."""
    return each(lambda width: round_up(width * dtype.size, 16), own.columns)


def _merged(where: Column, copies: Matrices, own: Matrices) -> Matrices:
    """Returns the `copies` where a column says, and elsewhere the pairs' `own` matrices."""
    fields = zip(copies.placement, own.placement, strict=True)
    return Matrices(*[each(choose, where, *both) for both in fields])


def _types_of(copies: list[ListCopy]) -> dict[int, DType]:
    """Returns the type of each role's copies, which the first of them decides."""
    return {copy.role: copy.dtype for copy in reversed(copies)}


def staged(pairs: Pairs, copies: list[ListCopy]) -> Pairs:
    """Returns the pairs as they are after copies by rows, and prepares nothing."""
    types, changes = _types_of(copies), dict[str, Any]()
    for role, dtype in types.items():
        own: Matrices = pairs[role]  # type: ignore[assignment]
        strides = _copy_pitches(own, dtype), dtype.size
        packed = Matrices(0, own.rows, own.columns, *strides, KINDS[dtype])
        changes[Pairs._fields[role]] = _merged(where_copied(copies, role), packed, own)
    return pairs._replace(**changes, result=types.get(OUT, pairs.result))


def _stage(pairs: Pairs, role: int, where: Column, dtype: DType, device: Device) -> _Staged:
    own: Matrices = pairs[role]  # type: ignore[assignment]
    count, size = pairs.length, dtype.size

    # Pairs that have the same matrix have one copy, which the first of them makes.
    heads = pairs.heads if role == OUT else (0,) * count if _is_one_matrix(own) else None
    is_maker = where
    if heads is not None:
        is_maker = each(lambda is_so, head, i: is_so & (head == i), where, heads, range(count))
    pitches = _copy_pitches(own, dtype)
    sizes = each(lambda rows, pitch, is_so: rows * pitch * is_so, own.rows, pitches, is_maker)
    starts, nbytes = columns.starts(sizes, count)
    if heads is not None:
        starts = take(starts, heads)

    packed = Matrices(0, own.rows, own.columns, pitches, size, KINDS[dtype])
    is_read = each(lambda x, y: x & y, is_maker, pairs.reads_out) if role == OUT else is_maker
    before = Blends(packed, own, is_read, count, device)
    after = Blends(own, packed, is_maker, count, device) if role == OUT else None

    # An empty matrix may be said to lie anywhere, but an absent bias has to stay at zero.
    is_moved = where
    if role != BIAS:
        is_moved = each(lambda is_so, m, n: is_so | (m * n == 0), where, own.rows, own.columns)
    if columns.is_always(is_moved, True):
        where = True
    else:
        packed = _merged(where, packed, own)
    return _Staged(role, where, starts, nbytes, packed, before, after)


def _first_moved(addresses: Column, distance: int) -> Column:
    """Returns the address that lies that far from the first pair's."""
    if type(addresses) is Movable:
        return Movable(_first_moved(addresses.starts, distance), addresses.buffer)
    return columns.entry(addresses, 0) + distance


def prepare(
    launch_for: Callable[[Pairs, Device, bool], ListLaunch],
    pairs: Pairs,
    copies: list[ListCopy],
    device: Device,
    is_reused: bool,
    takes_any_strides: bool = False,
) -> ListLaunch:
    """Prepares the copies, and between them the launch for the pairs as they are after them.

    The first of a role's `copies` says which type all of them get. For a backend that
    `takes_any_strides`, they may keep the layout that they have.
    """
    if not copies:
        return launch_for(pairs, device, is_reused)
    types = _types_of(copies)
    stages = [
        (takes_any_strides and _stage_span(pairs[role], role, dtype, device))  # type: ignore[arg-type]
        or _stage(pairs, role, where_copied(copies, role), dtype, device)
        for role, dtype in types.items()
    ]
    changes: dict[str, Any] = {Pairs._fields[stage.role]: stage.matrices for stage in stages}
    copied = pairs._replace(**changes, result=types.get(OUT, pairs.result))
    multiply = launch_for(copied, device, is_reused)

    def launch(values: Values, stream: Stream) -> None:
        now = list(values)
        for stage in stages:
            scratch = columns.shifted(stage.starts, start := stream.scratch(stage.nbytes))
            if stage.first is None:
                stage.before.enqueue(scratch, values[stage.role], 0.0, stream)
            else:
                stage.before.enqueue(
                    start, _first_moved(values[stage.role], stage.first), 0.0, stream
                )
            is_whole = stage.where is True
            now[stage.role] = (
                scratch if is_whole else each(choose, stage.where, scratch, values[stage.role])
            )
        multiply(Values._make(now), stream)
        for stage in stages:
            if stage.after:
                stage.after.enqueue(values.out, now[OUT], 0.0, stream)

    return launch
