"""Lists on cuBLAS."""

from itertools import repeat
from operator import gt
from typing import Any

from ..._core import columns
from ..._core.columns import Column, choose, each
from ..._core.dtypes import FLOAT32
from ..._core.errors import BackendError
from ..._core.pairs import CONJUGATED, OUT, A, B, Matrices, Pairs, Values, link_numbers
from ..._core.problem import MAX_EXTENT, ceil_div
from ..._cuda.cublas import Types
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..common import ListCopy, ListLaunch, list_staging
from . import ragged
from .ragged import Stored


def unsupported_reason(pairs: Pairs, device: Device) -> str | None:
    return ragged.unsupported_type(pairs.operand, device)


def _pitches(matrices: Matrices, size: int) -> Column:
    """Returns each matrix's leading dimension, in elements.

    It is negative for a matrix that is stored by columns, and zero for one that BLAS cannot read.
    """
    widths, downs = matrices.columns, matrices.row_strides
    if (
        columns.is_always(matrices.column_strides, size)
        and 0 < columns.smallest(downs) <= columns.largest(downs) <= MAX_EXTENT
    ):
        pitches = each(lambda down: down // size, downs)
        if not columns.is_ever(each(gt, widths, pitches)):  # all lie by rows, as is usual
            return pitches

    def along(length: Any, step: Any, lines: Any, pitch: Any) -> Any:
        pitch = choose(lines > 1, pitch, ceil_div(length * size, 16) * 16) // size
        return pitch * (
            ((step == size) | (length == 1)) & (length <= pitch) & (pitch <= MAX_EXTENT)
        )

    def of_matrix(rows: Any, width: Any, down: Any, across: Any) -> Any:
        by_rows = along(width, across, rows, down)
        return choose(by_rows > 0, by_rows, -along(rows, down, width, across))

    return each(
        of_matrix, matrices.rows, matrices.columns, matrices.row_strides, matrices.column_strides
    )


def copies(pairs: Pairs) -> list[ListCopy]:
    needed, size = list_staging.element_copies(pairs), pairs.operand.size
    if pairs.result.size == 2 and (pairs.bias or columns.is_ever(pairs.reads_out)):
        reason = "is summed in float32, since cuBLAS may round to 16 bits before it adds"
        needed.insert(0, ListCopy(OUT, True, FLOAT32, reason))

    def add(role: int, where: Column, reason: str) -> None:
        if columns.is_ever(where):
            copied = list_staging.where_copied(needed, role)
            k = 1 if role == OUT else pairs.a.columns
            where = each(lambda is_so, was, k: is_so & (was == 0) & (k > 0), where, copied, k)
            if columns.is_ever(where):
                dtype = pairs.result if role == OUT else pairs.operand
                needed.append(ListCopy(role, where, dtype, reason))

    def add_unreadable(role: int, pitches: Column) -> None:
        if columns.has_zero(pitches):
            add(role, each(lambda pitch: pitch == 0, pitches), "is neither row- nor column-major")

    out_pitches = _pitches(pairs.out, pairs.result.size)
    add(OUT, each(_is_conjugated, pairs.out.kinds), "is conjugated, which cuBLAS cannot write")
    add_unreadable(OUT, out_pitches)
    for role, matrices in (A, pairs.a), (B, pairs.b):
        pitches = _pitches(matrices, size)
        add_unreadable(role, pitches)
        if columns.largest(matrices.kinds) >= CONJUGATED:
            is_out_copied = list_staging.where_copied(needed, OUT)
            where = each(_is_merely_conjugated, matrices.kinds, pitches, out_pitches, is_out_copied)
            add(role, where, "is conjugated, which cuBLAS does only together with a transpose")
    return needed


def _is_conjugated(kind: Any) -> Any:
    return kind >= CONJUGATED


def _is_merely_conjugated(kind: Any, pitch: Any, out_pitch: Any, is_out_copied: Any) -> Any:
    """Returns whether an operand is conjugated, and lies as `out` does. A copy lies by rows."""
    return (kind >= CONJUGATED) & ((pitch < 0) == ((out_pitch < 0) & (is_out_copied == 0)))


def prepare(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    return list_staging.prepare(_in_rounds, pairs, copies(pairs), device, is_reused)


def _in_rounds(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    """cuBLAS may run a call's products side by side, so each call has one link of each chain."""
    if pairs.heads is None:
        return _launch(pairs, device)
    links = link_numbers(pairs.head_array())
    places = [(links == link).nonzero()[0] for link in range(pairs.totals.most_links)]
    rounds = [(some, _launch(pairs.take(some), device)) for some in places]

    def launch(values: Values, stream: Stream) -> None:
        for some, launch_round in rounds:
            launch_round(values.take(some), stream)

    return launch


def _launch(pairs: Pairs, device: Device) -> ListLaunch:
    count, k, types = pairs.length, pairs.a.columns, Types(pairs.arithmetic, pairs.result)
    extents = list(zip(*(columns.entries(x, count) for x in pairs.extents), strict=True))

    def stored(matrices: Matrices, size: int) -> list[Any]:
        """Returns all fields of each matrix's `Stored` but its pointer, by columns."""
        pitches = columns.entries(_pitches(matrices, size), count)
        if 0 in pitches and any(
            not pitch and k for pitch, (_, _, k) in zip(pitches, extents, strict=True)
        ):
            raise BackendError("cuBLAS cannot index a matrix of this list with 32 bits.")
        conjugated = columns.entries(each(_is_conjugated, matrices.kinds), count)
        return [[pitch < 0 for pitch in pitches], list(map(abs, pitches)), conjugated]

    sizes = pairs.operand.size, pairs.operand.size, pairs.result.size
    described = list(map(stored, (pairs.a, pairs.b, pairs.out), sizes))

    # cuBLAS has no bias, and is given no empty sum. There `beta * out + bias` is written first.
    has_bias = pairs.bias.rows if pairs.bias else 0
    is_filled = each(lambda rows, k: (rows > 0) | (k == 0), has_bias, k)
    fill = None
    if columns.is_ever(is_filled):
        repeated = (pairs.bias or pairs.out)._replace(row_strides=0)
        fill = list_staging.Blends(pairs.out, repeated, is_filled, count, device)

    def launch(values: Values, stream: Stream) -> None:
        betas = values.beta
        if fill:
            fill.enqueue(values.out, values.bias, betas, stream)
            betas = each(choose, is_filled, 1.0, betas)
        matrices = (
            map(Stored, columns.entries(addresses, count), *fields)
            for addresses, fields in zip(values, described, strict=False)
        )
        factors = (columns.entries(x, count) for x in (values.alpha, betas))
        gemms = map(ragged.gemm_of, repeat(types), *matrices, extents, *factors)
        ragged.multiply([gemm for gemm in gemms if gemm.shape.k], stream)

    return launch
