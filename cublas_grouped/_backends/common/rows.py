"""Rounds rows to e4m3 and back, on either device. See _kernels/convert_rows.cu."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.dtypes import FLOAT32, UINT8, DType
from ..._core.problem import HOST, Product, ScaledRows, View, round_down, round_up
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..._quant import rows as reference
from . import Copy, Launch, RaggedMethod, passes, structs

Rows = View | ScaledRows

_PIECE, _BATCH = 8, 2  # the columns and the rows that a thread has
_BLOCK_ROWS = 32


def scratch_bytes(rows: int, columns: int) -> int:
    """Returns how much memory `scaled_at` needs for so many rows and their scales."""
    return rows * (round_up(columns, 16) + 4 * reference.blocks(columns))  # type: ignore[no-any-return]


def scaled_at(pointer: int, rows: int, columns: int, device: int) -> ScaledRows:
    """Lays scaled rows out in `scratch_bytes` of memory, as hopper reads them fastest."""
    pitch, blocks = round_up(columns, 16), reference.blocks(columns)
    return ScaledRows(
        View(True, pointer, (rows, columns), (pitch, 1), UINT8, device),
        View(True, pointer + rows * pitch, (rows, blocks), (4, 4 * rows), FLOAT32, device),
    )


def scales_parameter(scales: View) -> structs.RowScales:
    return structs.RowScales(scales.pointer, *scales.strides)


def _parameter(rows: Rows) -> bytes:
    view, scales = (
        (rows, structs.RowScales())
        if isinstance(rows, View)
        else (rows.codes, scales_parameter(rows.scales))
    )
    size, (pitch, step) = view.dtype.size, view.strides
    has_vectors = structs.has_vectors(view.pointer | pitch, view.shape[1], step, size, _PIECE)
    return bytes(structs.Rows(view.pointer, pitch, step, scales, has_vectors))


def stored_type(rows: Rows) -> DType:
    """Returns the type of the rows' elements, which is uint8 for scaled ones."""
    return rows.dtype if isinstance(rows, View) else UINT8


class Converter:
    """Converts rows between two types, of which uint8 stands for scaled rows.

    The target's columns have to be contiguous.
    """

    def __init__(self, device: Device, source: DType, target: DType) -> None:
        types = ("u8" if dtype is UINT8 else dtype for dtype in (source, target))
        self._kernel = passes.kernel(device, "convert_rows", SOURCE=next(types), TARGET=next(types))

    def launch(
        self, stream: Stream, source: Rows, target: Rows, places: int = 0, top_k: int = 1
    ) -> None:
        """Converts the rows. With `places`, each goes to those of its `top_k` slots."""
        rows, columns = source.shape
        pieces = reference.blocks(columns) * (reference.BLOCK // _PIECE)
        if threads := round_up(rows, _BLOCK_ROWS) // _BATCH * pieces:
            arrays = _parameter(source), _parameter(target), places
            self._kernel.launch(stream, threads, *arrays, top_k, rows, columns)


def convert(source: Rows, target: Rows, stream: Stream | None) -> None:
    """Converts rows on the GPU, or without a stream on the host."""
    if stream is not None:
        return Converter(stream.device, stored_type(source), stored_type(target)).launch(
            stream, source, target
        )
    if isinstance(source, View):
        codes, scales = reference.quantize(source.numpy())
    else:
        codes, scales = source.codes.numpy(), source.scales.numpy()
    if isinstance(target, View):
        with np.errstate(all="ignore"):
            target.numpy()[...] = reference.dequantize(codes, scales)
    else:
        target.codes.numpy()[...], target.scales.numpy()[...] = codes, scales


def source_of(product: Product) -> Callable[[int, Any], Rows]:
    """Returns a function that gives the rows of a launch, from its length and its `a`."""
    (_, columns), strides, dtype, device = (
        product.a.shape,
        product.a.strides,
        product.a.dtype,
        product.a.device,
    )
    if product.scaled:
        return lambda _, rows: rows
    return lambda length, pointer: View(True, pointer, (length, columns), strides, dtype, device)


def unscaled(product: Product, dtype: DType) -> Product:
    """Returns the product with its rows as they lie once they are rounded into scratch memory."""
    pitch = round_up(product.a.shape[1] * dtype.size, 16)
    a = View(
        True,
        round_down(product.b.pointer, 256),
        product.a.shape,
        (pitch, dtype.size),
        dtype,
        product.a.device,
    )
    return replace(product, a=a, is_fp8=False, scaled=None)


def rounding(prepare: Callable[[Product], Launch], product: Product, dtype: DType) -> Launch:
    """Returns the launch of a backend without FP8 arithmetic, after a pass that rounds the rows."""
    source, rounded = source_of(product), unscaled(product, dtype)
    multiply, a = prepare(rounded), rounded.a

    def launch(length: int, given: Any, *rest: Any) -> None:
        nbytes, stream = length * a.strides[0], rest[-1]
        if a.device == HOST:
            pointer = (_memory := np.empty(nbytes, np.uint8)).ctypes.data
        else:
            _memory, pointer = stream.owner.intermediate(max(nbytes, 16), stream)
        convert(source(length, given), a.at(pointer, a.device).rows(0, length), stream)
        multiply(length, pointer, *rest)

    return launch


class Rounding:
    """Runs another backend's products on rows that it rounds to e4m3 first."""

    def __init__(self, backend: RaggedMethod) -> None:
        self._backend = backend

    def copies(self, product: Product) -> list[Copy]:
        dtype = product.operand
        reason = f"is {'' if product.scaled else 'rounded to e4m3, and '}dequantized to {dtype}"
        return [Copy("a", dtype, reason), *self._backend.copies(unscaled(product, dtype))]

    def unsupported_reason(self, product: Product, device: Device) -> str | None:
        return self._backend.unsupported_reason(unscaled(product, product.operand), device)

    def prepare(self, product: Product, device: Device) -> Launch:
        return rounding(lambda rest: self._backend.prepare(rest, device), product, product.operand)
