"""Rounds rows to e4m3 and back, on either device. See _kernels/convert_rows.cu."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.dtypes import FLOAT32, UINT8, DType
from ..._core.problem import HOST, Product, ScaledRows, View, ceil_div
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..._quant import rows as reference
from . import Copy, Launch, RaggedMethod, passes, structs

Rows = View | ScaledRows

_PIECE, _BATCH = 8, 2  # the columns and the rows that a thread has
_BLOCK_ROWS = 32


def scratch_bytes(rows: int, columns: int) -> int:
    return rows * (ceil_div(columns, 16) * 16 + 4 * reference.blocks(columns))  # type: ignore[no-any-return]


def scaled_at(pointer: int, rows: int, columns: int, device: int) -> ScaledRows:
    """In `scratch_bytes`, as hopper reads them fastest."""
    pitch, blocks = ceil_div(columns, 16) * 16, reference.blocks(columns)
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
    return rows.dtype if isinstance(rows, View) else UINT8


class Converter:
    """Either type is uint8 for scaled rows. The target's columns have to be contiguous."""

    def __init__(self, device: Device, source: DType, target: DType) -> None:
        types = ("u8" if dtype is UINT8 else dtype for dtype in (source, target))
        self._kernel = passes.kernel(device, "convert_rows", SOURCE=next(types), TARGET=next(types))

    def launch(
        self, stream: Stream, source: Rows, target: Rows, places: int = 0, top_k: int = 1
    ) -> None:
        """With `places`, each row goes to those of its `top_k` slots."""
        rows, columns = source.shape
        pieces = reference.blocks(columns) * (reference.BLOCK // _PIECE)
        if threads := ceil_div(rows, _BLOCK_ROWS) * _BLOCK_ROWS // _BATCH * pieces:
            arrays = _parameter(source), _parameter(target), places
            self._kernel.launch(stream, threads, *arrays, top_k, rows, columns)


def convert(source: Rows, target: Rows, stream: Stream | None) -> None:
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
    """What gives the rows of a launch, from its length and its `a`."""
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
    pitch = ceil_div(product.a.shape[1] * dtype.size, 16) * 16
    a = View(
        True,
        product.b.pointer & -256,
        product.a.shape,
        (pitch, dtype.size),
        dtype,
        product.a.device,
    )
    return replace(product, a=a, is_fp8=False, scaled=None)


def rounding(prepare: Callable[[Product], Launch], product: Product, dtype: DType) -> Launch:
    """The launch of a backend without FP8 arithmetic, after a pass that rounds the rows."""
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
