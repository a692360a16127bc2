"""The arguments of `quantize` and `from_packed`, and quantized weights as an operand."""

import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from .._arrays.library import Call, Results
from .._core.dtypes import COMPLEX, REAL_NAMES, UINT8, DType
from .._core.errors import BackendError
from .._core.problem import HOST, MAX_EXTENT, View
from .._cuda.stream import Stream
from .._quant.formats import (
    BLOCKS,
    FP6,
    FP8,
    MXFP4,
    Block,
    Format,
    Quantization,
    format_for,
)
from .._quant.forms import Checkpoint, Plain, stand_in
from . import operands, options, overlap, product

_BYTES = "uint8", "int8"
_DATA_TYPES = {FP8: (*_BYTES, "float8_e4m3fn"), FP6: _BYTES, MXFP4: (*_BYTES, "float4_e2m1fn_x2")}
_DATA_SHAPES = {FP8: "(G, N, K)", FP6: "(G, K, ceil(6 N / 8))", MXFP4: "(G, N, K / 32, 16)"}


def format_name(name: Any, among: Collection[str] = BLOCKS) -> str:
    """Returns the name of a format, and raises unless it is `among` those."""
    if isinstance(name, str) and name in among:
        return str(name)
    raise ValueError(f"format is {name!r}, but must be one of {tuple(among)}.")


def integer_pair(block: Any, name: str) -> tuple[int, int]:
    try:
        first, second = map(operator.index, block)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {block!r}, but must be two integers.") from None
    return first, second


def on_host(array: Any, name: str) -> Any:
    """Returns the array's values as a NumPy array. It waits for the GPU."""
    call, view = begin(array, name)
    if view.device == HOST or 0 in view.shape:
        return view.numpy()
    start, end = overlap.span(view)
    copy = np.empty(end - start, np.uint8)

    def work(_: object, stream: Stream) -> None:
        if stream.is_capturing():
            raise BackendError(f"{name} has to be read, which a CUDA graph cannot capture.")
        stream.download(start, copy)

    call.run(Results(), work)
    return np.ndarray(view.shape, view.dtype.numpy, copy, view.pointer - start, view.strides)


def detached(array: Any) -> Any:
    """Returns the array apart from its history.

    Weights are frozen, so no gradient is lost by that.
    """
    return array.detach() if hasattr(array, "detach") else array


def begin(array: Any, name: str) -> tuple[Call, View]:
    """Starts a call with an array of weights, and returns that one's view too."""
    return operands.begin_with(detached(array), name)


def read_values(b: Any, format: Any, block: Any) -> tuple[Call, Quantization, Plain, Block]:
    """Checks the arguments of `quantize`, and returns what the conversion needs."""
    blocks = BLOCKS[format := format_name(format)]
    if (block := blocks[0] if block is None else integer_pair(block, "block")) not in blocks:
        raise ValueError(f"block is {block}, but for {format} must be one of {blocks}.")
    name, (call, view) = format_for(format, block).name, begin(b, "b")
    if len(view.shape) != 3:
        raise ValueError(
            f"b has shape {view.shape}, but must be (G, K, N). For one matrix, pass b[None]."
        )
    operands.check_type_among(view.dtype.name, "b", REAL_NAMES)
    operands.count_groups(view.shape[0], "b")
    return call, Quantization(name, *view.shape[1:]), Plain(operands.matrices(view, "b", 0)), block


def read_packed(data: Any, scales: Any, format: Any) -> tuple[Call, Quantization, Checkpoint]:
    """Checks the arguments of `from_packed`, and returns what the conversion needs."""
    kinds = {kind.public_name: kind for kind in _DATA_TYPES}
    kind, (call, data) = kinds[format := format_name(format, kinds)], begin(data, "data")
    scales = operands.read(call, detached(scales), "scales")
    operands.check_type_among(data.dtype.name, "data", _DATA_TYPES[kind])
    operands.check_type_among(
        scales.dtype.name,
        "scales",
        ("uint8", "float8_e8m0fnu") if kind is MXFP4 else ("float16", "bfloat16", "float32"),
    )
    layout = _layout_of(kind, data.shape, scales.shape)
    if layout is None:
        raise ValueError(
            f"data has shape {data.shape}, but {format} is stored as {_DATA_SHAPES[kind]}."
        )
    needed = operands.count_groups(data.shape[0], "data"), *layout.scales_shape
    if scales.shape != needed:
        raise ValueError(
            f"scales has shape {scales.shape}, but {format} data of shape {data.shape} needs "
            f"shape {needed}."
        )
    scales = replace(scales, dtype=UINT8) if kind is MXFP4 else scales
    return call, layout, Checkpoint(replace(data, dtype=UINT8), scales)


def _layout_of(
    format: Format, data: tuple[int, ...], scales: tuple[int, ...]
) -> Quantization | None:
    """Returns the layout that packed arrays of these shapes hold, or None if they hold none."""
    if len(data) < 3 or max(data) > MAX_EXTENT // 32:
        return None
    if format is FP6:  # three bytes hold three columns or four, which only the scales can tell
        most = data[2] * 8 // 6
        layout = Quantization(
            format.name, data[1], most - (most % 4 == 0 and most - 1 in scales[1:])
        )
    else:
        layout = Quantization(format.name, data[2] * (32 if len(data) == 4 else 1), data[1])
    return layout if layout.data_shape == data[1:] else None


def value_type(dtype: Any) -> DType:
    """Returns the real type that a value spells."""
    result = options.result_type(dtype, "dtype")
    if result is None or result in COMPLEX:
        raise TypeError(f"dtype is {dtype!r}, but must be one of {REAL_NAMES}.")
    return result


def check_memory(memory: View, layout: Quantization, name: str) -> None:
    """Raises unless the array can hold weights in that layout.

    A pytree's leaf can be replaced by anything.
    """
    shape = (*memory.shape[:1], *layout.shape)
    is_dense = 0 in shape or memory.is_contiguous()
    is_aligned = memory.device == HOST or memory.pointer % 16 == 0
    if not (memory.dtype is UINT8 and memory.shape == shape and is_dense and is_aligned):
        raise ValueError(
            f"The array in {name} is {memory.dtype} of shape {memory.shape} with strides "
            f"{memory.strides}, but must be C-contiguous uint8 of shape (G, {shape[-2]}, "
            f"{shape[-1]}). Map over the groups alone."
        )


def as_operand(memory: View, layout: Quantization, a: View, names: product.Names) -> View:
    """Returns a view that stands for quantized weights in a product. They take the type of `a`."""
    check_memory(memory, layout, names.b)
    operands.check_type(a.dtype, names.a)
    if a.dtype in COMPLEX:
        raise TypeError(f"{names.a} has type {a.dtype}, but quantized weights need a real type.")
    return stand_in(memory, layout, a.dtype)
