"""Runs lists on cuBLAS, straight from their columns."""

from collections import Counter
from collections.abc import Sequence
from operator import floordiv, gt
from typing import Any, NamedTuple

from ..._core import columns
from ..._core.columns import Column, choose, each
from ..._core.dtypes import COMPLEX, FLOAT32
from ..._core.errors import BackendError
from ..._core.pairs import CONJUGATED, OUT, A, B, Matrices, Pairs, Values, link_numbers
from ..._core.problem import MAX_EXTENT, round_up
from ..._cuda import cublas
from ..._cuda.cublas import Shape
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..common import ListCopy, ListLaunch, list_staging
from . import ragged
from .division import describe_calls, divide
from .gemms import Gemms, Operand, in_blas_terms


def unsupported_reason(pairs: Pairs, device: Device) -> str | None:
    return ragged.unsupported_type(pairs.operand, device)


def _row_pitches(matrices: Matrices, size: int) -> Column | None:
    """Returns each matrix's leading dimension if all lie by rows, and otherwise None."""
    widths, downs = matrices.columns, matrices.row_strides
    if not columns.is_always(matrices.column_strides, size):
        return None
    dense = columns.times(widths, size)
    if type(dense) is type(downs) is tuple and dense == downs and 0 not in dense:
        return widths
    pitches = each(floordiv, downs, size)
    if not 0 < columns.smallest(pitches) <= columns.largest(pitches) <= MAX_EXTENT:
        return None
    return None if columns.is_ever(each(gt, widths, pitches)) else pitches


def _pitches(matrices: Matrices, size: int) -> Column:
    """Returns each matrix's leading dimension, in elements.

    It is negative for a matrix that is stored by columns, and zero for one that BLAS cannot read.
    One that can be read both ways, as a vector may, counts as stored by rows.
    """
    has_vectors = min(columns.smallest(matrices.rows), columns.smallest(matrices.columns)) <= 1
    if not has_vectors and (pitches := _row_pitches(matrices.transposed(), size)) is not None:
        return columns.times(pitches, -1)

    def along(length: Any, step: Any, lines: Any, pitch: Any) -> Any:
        pitch = choose(lines > 1, pitch, round_up(length * size, 16)) // size
        return pitch * (
            ((step == size) | (length == 1)) & (length <= pitch) & (pitch <= MAX_EXTENT)
        )

    def of_matrix(rows: Any, width: Any, down: Any, across: Any) -> Any:
        by_rows = along(width, across, rows, down)
        return choose(by_rows > 0, by_rows, -along(rows, down, width, across))

    return each(
        of_matrix, matrices.rows, matrices.columns, matrices.row_strides, matrices.column_strides
    )


class _Pitches(NamedTuple):
    """Holds the `_pitches` of each role's matrices."""

    a: Column
    b: Column
    out: Column
    are_by_rows: bool  # whether all matrices are, as is usual

    @classmethod
    def of(cls, pairs: Pairs) -> "_Pitches":
        size, result_size = pairs.arithmetic.operand.size, pairs.result.size
        a, b = _row_pitches(pairs.a, size), _row_pitches(pairs.b, size)
        out = _row_pitches(pairs.out, result_size)
        return cls(
            _pitches(pairs.a, size) if a is None else a,
            _pitches(pairs.b, size) if b is None else b,
            _pitches(pairs.out, result_size) if out is None else out,
            a is not None and b is not None and out is not None,
        )


def copies(pairs: Pairs) -> list[ListCopy]:
    """Returns the copies after which BLAS can read and write all matrices."""
    return _copies(pairs, _Pitches.of(pairs))


def _copies(pairs: Pairs, pitches: _Pitches) -> list[ListCopy]:
    needed = list_staging.element_copies(pairs)
    if pairs.result.size == 2 and (pairs.bias or columns.is_ever(pairs.reads_out)):
        reason = "is summed in float32, since cuBLAS may round to 16 bits before it adds"
        needed.insert(0, ListCopy(OUT, True, FLOAT32, reason))

    is_complex = pairs.result in COMPLEX
    if pitches.are_by_rows and not is_complex:
        return needed

    def add(role: int, where: Column, reason: str) -> None:
        if columns.is_ever(where):
            copied = list_staging.where_copied(needed, role)
            k = 1 if role == OUT else pairs.a.columns
            where = each(lambda is_so, was, k: is_so & (was == 0) & (k > 0), where, copied, k)
            if columns.is_ever(where):
                dtype = pairs.result if role == OUT else pairs.operand
                needed.append(ListCopy(role, where, dtype, reason))

    if is_complex:
        add(OUT, _are_conjugated(pairs.out), "is conjugated, which cuBLAS cannot write")
    for role in OUT, A, B:
        if columns.has_zero(own := pitches[role]):
            add(role, each(lambda pitch: pitch == 0, own), "is neither row- nor column-major")
        if is_complex and role != OUT and (conjugated := _are_conjugated(pairs[role])) is not False:  # type: ignore[arg-type]
            is_out_copied = list_staging.where_copied(needed, OUT)
            where = each(_is_merely_conjugated, conjugated, own, pitches.out, is_out_copied)
            add(role, where, "is conjugated, which cuBLAS does only together with a transpose")
    return needed


def _are_conjugated(matrices: Matrices) -> Column:
    """Returns which matrices stand for their conjugates, or False if none does."""
    kinds = matrices.kinds
    return columns.largest(kinds) >= CONJUGATED and each(lambda kind: kind >= CONJUGATED, kinds)


def _is_merely_conjugated(is_conjugated: Any, pitch: Any, out_pitch: Any, is_copied: Any) -> Any:
    """Returns whether an operand is conjugated, and lies as `out` does. A copy lies by rows."""
    return is_conjugated & ((pitch < 0) == ((out_pitch < 0) & (is_copied == 0)))


def prepare(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    pitches = _Pitches.of(pairs)
    needed = _copies(pairs, pitches)
    if needed or pairs.heads is not None:
        return list_staging.prepare(_in_rounds, pairs, needed, device, is_reused)
    return _launch(pairs, pitches, device)


def _rounds(pairs: Pairs) -> list[tuple[Column | None, Pairs]]:
    """Returns the places and the pairs of each call, or None in place of all places.

    cuBLAS may run a call's products side by side, so each call has one link of each chain.
    """
    if pairs.heads is None:
        return [(None, pairs)]
    links = link_numbers(pairs.head_array())
    places = [(links == link).nonzero()[0] for link in range(pairs.totals.most_links)]
    return [(some, pairs.take(some)) for some in places]


def _in_rounds(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    rounds = [(at, _launch(some, _Pitches.of(some), device)) for at, some in _rounds(pairs)]

    def launch(values: Values, stream: Stream) -> None:
        for places, launch_round in rounds:
            launch_round(values.take(places), stream)

    return launch


def _shapes(pairs: Pairs, pitches: _Pitches) -> tuple[Shape, Column]:
    """Returns the shapes of pairs that need no copy, and which have their operands swapped."""
    m, n, k = pairs.extents
    *stored, are_by_rows = pitches
    if are_by_rows:  # and so none is conjugated
        as_stored = cublas.operations().as_stored
        return Shape(as_stored, as_stored, n, m, k, pitches.b, pitches.a, pitches.out), True
    if any(map(columns.has_zero, stored)):
        # An operand with k = 0 is never read, but cuBLAS still checks its pitch.
        stored = [each(lambda pitch, n, k: pitch + n * (pitch | k == 0), x, n, k) for x in stored]
        if any(map(columns.has_zero, stored)):
            raise BackendError("cuBLAS cannot index a matrix of this list with 32 bits.")
    a, b, out = map(Operand, stored, map(_are_conjugated, (pairs.a, pairs.b, pairs.out)))
    return in_blas_terms(a, b, out, m, n, k)


def _pointers(is_swapped: Column, a: Column, b: Column, out: Column) -> Sequence[Column]:
    """Returns the addresses of cuBLAS's A, B and C."""
    return (b, a, out) if is_swapped is True else (*columns.swapped(is_swapped, a, b), out)


def _launch(pairs: Pairs, pitches: _Pitches, device: Device) -> ListLaunch:
    count, k = pairs.length, pairs.a.columns
    shapes, is_swapped = _shapes(pairs, pitches)
    aligned = _pointers(is_swapped, pairs.a.addresses, pairs.b.addresses, pairs.out.addresses)
    calls = Gemms(pairs.arithmetic, pairs.result, shapes, aligned, count, device)

    # cuBLAS has no bias, and is given no empty sum. There `beta * out + bias` is written first.
    fill = None
    if pairs.bias or columns.has_zero(k):
        has_bias = pairs.bias.rows if pairs.bias else 0
        is_filled = each(lambda rows, k: (rows > 0) | (k == 0), has_bias, k)
        repeated = (pairs.bias or pairs.out)._replace(row_strides=0)
        fill = list_staging.Blends(pairs.out, repeated, is_filled, count, device)

    def launch(values: Values, stream: Stream) -> None:
        betas = values.beta
        if fill:
            fill.enqueue(values.out, values.bias, betas, stream)
            betas = each(choose, is_filled, 1.0, betas)
        pointers = _pointers(is_swapped, values.a, values.b, values.out)
        calls.enqueue(pointers, values.alpha, betas, stream)

    return launch


def describe(pairs: Pairs, device: Device) -> list[str]:
    """Returns a line for each cuBLAS call that the pairs go to, for `explain`."""
    lines = []
    for _, some in _rounds(list_staging.staged(pairs, copies(pairs))):
        shapes, is_swapped = _shapes(some, _Pitches.of(some))
        pointers = _pointers(is_swapped, some.a.addresses, some.b.addresses, some.out.addresses)
        division = divide(some.arithmetic, some.result, shapes, pointers, some.length)
        lines += describe_calls(some.arithmetic, division, some.length, device)
    return [line if n == 1 else f"{n} times {line}" for line, n in Counter(lines).items()]
