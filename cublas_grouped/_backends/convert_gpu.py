"""Launches the kernel that converts weights. It needs no scratch memory for them."""

import ctypes
import math

import numpy as np

from .._cuda.compiler import Variant
from .._cuda.launch import Launcher
from .._cuda.stream import Stream
from .._dtypes import UINT8
from .._errors import BackendError
from .._formats import UNIT, UNIT_THREADS, Format, Quantization
from .._problem import ceil_div
from .._weights import Checkpoint, Plain, Units, Weights
from . import structs

_NO_FAULT = 0xFFFFFFFF
_RUN = 2  # units for each block, unless a scale needs more


def variant(format: Format, source: str, target: str) -> Variant:
    moves = "".join(f"MOVE{move}".replace(" ", "") for move in format.moves)
    return Variant.of("convert", FORMAT=format.name, SOURCE=source, TARGET=target, MOVES=moves)


def _describe(layout: Quantization, weights: Weights) -> tuple[str, ctypes.Structure]:
    """The struct in convert.cu: its name, and its contents."""
    if isinstance(weights, Plain):
        (view,) = weights
        alignment = math.gcd(16, view.pointer, *view.strides[:2])
        alignment = alignment if view.is_aligned(view.dtype.size) else 1
        return f"Plain<{view.dtype}>", structs.Plain((view.pointer, *view.strides), alignment)
    if isinstance(weights, Checkpoint):
        data, scales = weights
        step = data.strides[-1]
        strides = data.strides[:3] if len(data.shape) == 4 else (*data.strides[:2], 16 * step)
        arrays = (data.pointer, *strides), step, (scales.pointer, *(*scales.strides, 0)[:3])
        name = f"Checkpoint<{'PowerOfTwo' if scales.dtype is UINT8 else scales.dtype}>"
        return name, structs.Checkpoint(*arrays, layout.stored_bits)
    return "Units", structs.QuantizedWeights(weights.memory.pointer, layout.slices, layout.units)


def run(layout: Quantization, source: Weights, target: Weights, stream: Stream) -> int | None:
    """Returns the first group that has NaN or Inf, and so waits, unless the source is our own."""
    groups, faults = source[0].shape[0], np.array([_NO_FAULT], np.uint32)
    if not (groups and layout.n):
        return None
    is_checked = not isinstance(source, Units)
    if is_checked and stream.is_capturing():
        raise BackendError(
            "New weights are checked for NaN and Inf, which a CUDA graph cannot capture. "
            "Make them beforehand."
        )
    faults_at = stream.upload(faults.tobytes()) if is_checked else 0
    run = max(layout.format.scale_k // UNIT, _RUN) if isinstance(source, Plain) else _RUN
    (loads, old), (stores, new) = _describe(layout, source), _describe(layout, target)
    parameters = old, new, structs.ConvertJob(layout.k, layout.n, run, faults_at)
    blocks = groups * layout.slices * ceil_div(layout.units, run)
    kernel = variant(layout.format, loads, stores)
    Launcher(kernel, stream.device, parameters, blocks, UNIT_THREADS).step(stream)
    if is_checked:
        stream.download(faults_at, faults)
    return None if faults[0] == _NO_FAULT else int(faults[0])
