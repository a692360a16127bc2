"""Converts weights on the host as _kernels/convert.cu does, a band of columns at a time.

Between a source and a target, a matrix has a code in each byte, and its stored scales.
"""

from itertools import product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..._core.problem import View, ceil_div
from ..._quant.formats import (
    FP6,
    FP8,
    MXFP4,
    THREAD_CODES,
    UNIT,
    UNIT_THREADS,
    Block,
    Format,
    Quantization,
)
from ..._quant.forms import AWQ_PLACES, Checkpoint, Coded, Codes, Plain, Repacked, Weights

_BAND = 128  # the most columns that share a stored scale


class Matrix(NamedTuple):
    """Holds one matrix as `Coded` does, but with its codes in a plain array, one to a byte."""

    codes: Any  # (N, K)
    scales: Any
    zeros: Any = None
    factors: Any = None


def convert(
    layout: Quantization,
    source: Weights,
    target: Weights,
    stream: None = None,
    block: Block | None = None,
) -> int | None:
    """Returns the first group that has NaN or Inf, if there is one. Plain values need a `block`."""
    store = _STORES[type(target)]
    sources, targets = ([view.numpy() for view in views] for views in (source, target))
    with np.errstate(all="ignore"):
        for group, start in product(range(len(sources[0])), range(0, layout.n, _BAND)):
            band = layout._replace(n=min(_BAND, layout.n - start))
            arrays = _band(layout, source, sources, group, start)
            if block is None:
                matrix = _LOADS[type(source)](band, *arrays)
            else:
                if start == 0:
                    most = _largest(sources[0][group]) if needs_largest(layout, block) else None
                if (matrix := _rounded(band, arrays[0], block, most)) is None:
                    return group
            if not (isinstance(source, Repacked) or _is_finite(band, matrix)):
                return group
            store(band, matrix, *_band(layout, target, targets, group, start))
    return None


def needs_largest(layout: Quantization, block: Block) -> bool:
    """Returns whether its scales depend on the largest magnitude in a whole matrix."""
    _, along_n = block
    return layout.format.has_factors or along_n < 0


def pack(layout: Quantization, source: Coded, memory: View, stream: None = None) -> bool:
    """Writes a matrix into one group's `memory`, and returns whether each code is a number."""
    codes = unpacked(source.codes, layout.k, layout.n) & (1 << layout.format.bits) - 1
    matrix = Matrix(codes, source.scales, source.zeros, source.factors)
    _store_repacked(layout, matrix, memory.numpy()[0])
    return _is_finite(layout, matrix)


def unpacked(codes: Codes, k: int, n: int) -> Any:
    """Returns the codes as an (n, k) array, with one in each byte."""
    data = codes.data.numpy() if isinstance(codes.data, View) else codes.data
    lines = data.reshape(len(data), data.shape[1] * data.shape[2]) ^ np.uint8(codes.flip)
    if codes.bits == 4:
        lines = np.stack([lines & 15, lines >> 4], -1).reshape(len(lines), 2 * lines.shape[1])
    if codes.is_awq:
        lines = lines.reshape(k, n // 8, 8)[..., AWQ_PLACES].reshape(k, n).T
    return lines[:n, :k]


def _band(layout: Quantization, form: Weights, arrays: list[Any], group: int, start: int) -> Any:
    """Returns the part of each array that is about `_BAND` columns of a group."""

    def columns(count: int, entries: int = 1) -> slice:
        """Returns the band's part of an axis that has `entries` for each `count` columns."""
        return slice(start * entries // count, (start + _BAND) * entries // count)

    if isinstance(form, Plain):
        return [arrays[0][group, :, columns(1)]]
    if isinstance(form, Repacked):
        return [arrays[0][group, columns(UNIT)]]
    data, scales = (array[group] for array in arrays)
    data = data[:, columns(8, 6)] if layout.format is FP6 else data[columns(1)]
    return data, scales[columns(layout.format.scale_columns)]


def _is_finite(layout: Quantization, matrix: Matrix) -> bool:
    is_code = (matrix.codes >> layout.format.bits - 1 <= 1).all()
    return bool(
        is_code
        and np.isfinite(layout.format.values[matrix.codes]).all() & np.isfinite(matrix.scales).all()
    )


def _padded(array: Any, shape: tuple[int, ...], value: int = 0) -> Any:
    extra = [(0, whole - part) for whole, part in zip(shape, array.shape, strict=True)]
    return np.pad(array, extra, constant_values=value)


def _for_each_weight(layout: Quantization, grid: Any) -> Any:
    format = layout.format
    by_column = grid[np.arange(layout.n) // format.scale_columns]
    return by_column[:, np.arange(layout.k) // format.scale_k]


def _largest(matrix: Any) -> Any:
    return np.max([abs(row.astype(np.float32)).max() for row in matrix], initial=np.float32(0))


def _codes_of(format: Format, values: Any) -> Any:
    held = values.clip(-(largest := np.nanmax(format.values)), largest)
    if format.element is None:
        return (np.rint(held) - format.values[0]).astype(np.uint8)
    return held.astype(format.element).view(np.uint8)


def _rounded(layout: Quantization, matrix: Any, block: Block, of_all: Any) -> Matrix | None:
    """Quantizes a band as _kernels/rounding.cuh does. It returns None if a value is not finite."""
    format, values, factors = layout.format, matrix.T.astype(np.float32), None
    if not np.isfinite(values).all():
        return None
    along_k, along_n = block
    k, columns = max(layout.k, 1) if along_k < 0 else along_k, max(along_n, 1)
    across, down = ceil_div(layout.n, columns), max(ceil_div(layout.k, k), 1)
    blocks = _padded(abs(values), (across * columns, down * k)).reshape(across, columns, down, k)
    most, largest, factor = blocks.max((1, 3)), np.nanmax(format.values), np.float32(1)
    if format is MXFP4:
        floor = (most.view(np.uint32) & 0x7F800000).view(np.float32)
        scales = np.maximum(floor / 4, np.float32(2.0**-127))
    elif format.has_factors:
        if of_all != 0:
            factor = np.maximum(of_all / (largest * np.nanmax(FP8.values)), np.float32(2.0**-117))
        rounded = FP8.values[_codes_of(FP8, most / (largest * factor)).clip(1)]
        scales = np.where(most == 0, 1, rounded)
        factors = np.broadcast_to(np.array([factor, 1], np.float32), (layout.n, 2))
    else:
        most = most if of_all is None else np.full_like(most, of_all)
        scales = np.where(most == 0, 1, np.maximum(most / largest, np.float32(2.0**-126)))
    scales = scales[:, np.arange(layout.grid[1]) * format.scale_k // k]
    codes = _codes_of(format, values / _for_each_weight(layout, scales * factor))
    return Matrix(codes, scales, None, factors)


def _store_values(layout: Quantization, matrix: Matrix, to: Any) -> None:
    (codes, scales, zeros, factors), values = matrix, layout.format.values
    counts = (
        values[codes] if zeros is None else values[codes] - _for_each_weight(layout, values[zeros])
    )
    scales = scales if factors is None else scales * factors[:, :1] / factors[:, 1:]
    to.T[...] = counts * _for_each_weight(layout, scales)


def _widened(layout: Quantization, scales: Any) -> Any:
    kind = ml_dtypes.float8_e4m3fn if layout.format.has_factors else ml_dtypes.float8_e8m0fnu
    return (scales.view(kind) if scales.dtype == np.uint8 else scales).astype(np.float32)


def _narrowed(layout: Quantization, scales: Any) -> Any:
    if layout.format.has_factors:
        return scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return (scales.view(np.uint32) >> 23).astype(np.uint8) if layout.format is MXFP4 else scales


def _lines(layout: Quantization) -> tuple[int, int]:
    """Returns how many lines a checkpoint's matrix has, and how many codes are in each."""
    return (layout.k, layout.n) if layout.format is FP6 else (layout.n, layout.k)


def _load_checkpoint(layout: Quantization, data: Any, scales: Any) -> Matrix:
    (lines, length), bits = _lines(layout), layout.stored_bits
    codes = data.reshape(lines, ceil_div(length * bits, 8))
    if bits < 8:
        stream = np.unpackbits(codes, 1, length * bits, "little").reshape(lines, length, bits)
        codes = sum(stream[..., bit] << bit for bit in range(bits))
    return Matrix(
        codes.T if layout.format is FP6 else codes, _widened(layout, scales).reshape(layout.grid)
    )


def _store_checkpoint(layout: Quantization, matrix: Matrix, data: Any, to: Any) -> None:
    codes, scales, _, _ = matrix
    (lines, length), bits = _lines(layout), layout.stored_bits
    codes = codes.T if layout.format is FP6 else codes
    if bits < 8:
        stream = np.stack([codes >> bit & 1 for bit in range(bits)], -1)
        codes = np.packbits(stream.reshape(lines, length * bits), 1, "little")
    data[...], to[...] = codes.reshape(data.shape), _narrowed(layout, scales).reshape(to.shape)


def _by_thread(layout: Quantization, codes: Any) -> Any:
    """Returns a view of padded codes.

    Three axes number a thread's, two the unit and three the thread.
    """
    split = codes.reshape(layout.slices, 4, 2, 8, layout.units, 8, 4, 2)
    return split.transpose(5, 2, 7, 0, 4, 1, 3, 6)


def _cores(layout: Quantization, codes: Any, memory: Any) -> tuple[Any, Any]:
    """Returns views of padded codes, and of the same ones in memory that has them k-major."""
    format, outer = layout.format, (layout.slices, layout.units)
    units = memory[:, layout.header_bytes :].reshape(*outer, format.unit_bytes)
    split = codes.reshape(layout.slices, 8, 8, layout.units, 4, 16).transpose(0, 3, 1, 4, 2, 5)
    return split, units[..., : UNIT * UNIT].reshape(split.shape)


def _parts(layout: Quantization, memory: Any) -> tuple[list[Any], Any, Any, Any]:
    """Returns views of each word of every thread, and of the scales, zeros and factors, columns
    first.
    """
    format, outer = layout.format, (layout.slices, layout.units)
    header, units = np.split(memory, [layout.header_bytes], 1)
    codes, rest = np.split(
        units.reshape(*outer, format.unit_bytes), [UNIT_THREADS * 4 * format.bits], -1
    )
    if format.header_step:
        rest = header[:, : layout.units * format.header_step].reshape(*outer, -1)
    width = 2 if format.bits % 4 else 4
    vectors = codes.view(np.uint32).reshape(*outer, -1, 4, 8, 4, width)
    words = [vectors[:, :, word // width, ..., word % width] for word in range(format.bits)]
    if format is MXFP4:  # as (slice, column // 16, column // 8 % 2, column % 8, unit, half)
        return words, rest.reshape(*outer, 4, 8, 2, 2).transpose(0, 2, 4, 3, 1, 5), None, None
    if format.scale_columns > 1 or format is FP6:
        return words, (header if format is FP6 else rest[..., :4]).view(np.float32), None, None

    def by_column(part: Any) -> Any:
        return part.reshape(*outer, 4, 8, -1, 2).transpose(0, 2, 5, 3, 1, 4)

    scales, zeros = np.split(rest, [UNIT * UNIT // format.scale_k * format.scale.size], -1)
    return (
        words,
        by_column(scales.view(format.scale.numpy)),
        by_column(zeros) if format.has_zeros else None,
        header.view(np.float32) if format.has_factors else None,
    )


def _turned(bits: Any, left: int) -> Any:
    return bits << left if left > 0 else bits >> -left


def load_repacked(layout: Quantization, memory: Any) -> Matrix:
    """Reads one group's matrix from the layout that our kernels read."""
    (words, scales, zeros, factors), (across, down) = _parts(layout, memory), layout.grid
    codes = np.zeros((layout.slices * UNIT, layout.units * UNIT), np.uint8)
    threads = _by_thread(layout, codes)
    if layout.format.is_k_major:
        np.copyto(*_cores(layout, codes, memory))
    else:
        for code, word, shift, mask in layout.format.moves:
            threads[code // 4, code // 2 % 2, code % 2] |= _turned(words[word], -shift) & mask
    scales = (
        scales[::2, ::2, 0] if layout.format.scale_columns > 1 else scales.reshape(len(codes), -1)
    )
    return Matrix(
        codes[: layout.n, : layout.k],
        _widened(layout, scales[:across, :down]),
        None if zeros is None else zeros.reshape(len(codes), -1)[:across, :down],
        None if factors is None else factors.reshape(-1, 2)[:across],
    )


def _store_repacked(layout: Quantization, matrix: Matrix, memory: Any) -> None:
    """Writes one group's matrix in the layout that our kernels read."""
    memory[...] = 0
    (words, to, zeros, factors), columns = _parts(layout, memory), layout.slices * UNIT
    codes, scales = _padded(matrix.codes, (columns, layout.units * UNIT)), matrix.scales
    if layout.format.is_k_major:
        np.copyto(*_cores(layout, codes, memory)[::-1])
    else:
        held = _by_thread(layout, codes).astype(np.uint32).reshape(THREAD_CODES, *words[0].shape)
        for code, word, shift, mask in layout.format.moves:
            words[word] |= _turned(held[code] & mask, shift)
    if has_blocks := layout.format.scale_columns > 1:
        scales = scales.repeat(2, 0).repeat(2, 1)[: layout.slices, : layout.units]
    shape = to.shape[:2] if has_blocks else (columns, to.size // columns)
    to[...] = _narrowed(layout, _padded(scales, shape, 1)).reshape(to.shape)
    if zeros is not None:
        zeros[...] = _padded(matrix.zeros, shape).reshape(zeros.shape)
    if factors is not None:
        factors[...] = _padded(matrix.factors, (columns, 2), 1).reshape(factors.shape)


_LOADS: dict[type, Any] = {
    Checkpoint: _load_checkpoint,
    Repacked: load_repacked,
}
_STORES: dict[type, Any] = {
    Plain: _store_values,
    Checkpoint: _store_checkpoint,
    Repacked: _store_repacked,
}
