"""Launches the kernel that converts weights. It needs no scratch memory for them."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.dtypes import UINT8
from ..._core.errors import BackendError
from ..._core.problem import View, ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from ..._quant.formats import ALL_K, UNIT, UNIT_THREADS, Block, Format, Quantization
from ..._quant.forms import Checkpoint, Coded, Plain, Repacked, Weights
from . import structs
from .convert_cpu import needs_largest

_NO_GROUP = 0xFFFFFFFF
_RUN = 2  # units for each block, unless a scale needs more


class _Form(NamedTuple):
    """Holds a struct of convert.cu."""

    name: str
    contents: ctypes.Structure


def variant(format: Format, source: str, target: str) -> Variant:
    moves = "".join(f"MOVE{move}".replace(" ", "") for move in format.moves)
    return Variant.of("convert", FORMAT=format.name, SOURCE=source, TARGET=target, MOVES=moves)


def _describe(layout: Quantization, weights: Weights) -> _Form:
    """Returns the struct through which the kernel reads or writes these weights."""
    if isinstance(weights, Plain):
        (view,) = weights
        alignment = math.gcd(16, view.pointer, *view.strides[:2])
        alignment = alignment if view.is_aligned(view.dtype.size) else 1
        return _Form(
            f"Plain<{view.dtype}>", structs.Plain((view.pointer, *view.strides), alignment)
        )
    if isinstance(weights, Checkpoint):
        data, scales = weights
        step = data.strides[-1]
        strides = data.strides[:3] if len(data.shape) == 4 else (*data.strides[:2], 16 * step)
        arrays = (data.pointer, *strides), step, (scales.pointer, *(*scales.strides, 0)[:3])
        name = f"Checkpoint<{'PowerOfTwo' if scales.dtype is UINT8 else scales.dtype}>"
        return _Form(name, structs.Checkpoint(*arrays, layout.stored_bits))
    memory = structs.QuantizedWeights(weights.memory.pointer, layout.slices, layout.units)
    return _Form("Repacked", memory)


def convert(
    layout: Quantization,
    source: Weights,
    target: Weights,
    stream: Stream,
    block: Block | None = None,
) -> int | None:
    """Returns the first group that has NaN or Inf, and so waits, unless the source is our own."""
    forms = _describe(layout, source), _describe(layout, target)
    return _launch(layout, source[0].shape[0], *forms, stream, block)


def pack(layout: Quantization, source: Coded, memory: View, stream: Stream) -> bool:
    """Writes a matrix into one group's `memory`.

    It returns whether each code is a number, and so waits.
    """
    _require_waiting(stream)

    def uploaded(array: Any) -> int:
        return 0 if array is None or not array.size else stream.upload(array.tobytes())

    data, *settings = source.codes
    if not isinstance(data, View):
        data = View.contiguous(True, uploaded(data), data.shape, UINT8, memory.device)
    arrays = (
        (data.pointer, *data.strides),
        *map(uploaded, (source.scales, source.zeros, source.factors)),
    )
    coded = _Form("Coded", structs.Coded(*arrays, data.shape[2], *settings))
    return _launch(layout, 1, coded, _describe(layout, Repacked(memory)), stream, None) is None


def _require_waiting(stream: Stream) -> None:
    if stream.is_capturing():
        raise BackendError(
            "New weights are checked for NaN and Inf, which a CUDA graph cannot capture. "
            "Make them beforehand."
        )


def _launch(
    layout: Quantization,
    groups: int,
    source: _Form,
    target: _Form,
    stream: Stream,
    block: Block | None,
) -> int | None:
    """Converts the groups, and returns the first with NaN or Inf, if the source may have any."""
    if not (groups and layout.n):
        return None
    job, bad_group = structs.ConvertJob(layout.k, layout.n, _RUN), np.array([_NO_GROUP], np.uint32)
    if source.name != "Repacked":
        _require_waiting(stream)
        job.bad_group = stream.upload(bad_group.tobytes())
    if block:
        along_k, _ = block
        job.block_k = ALL_K if along_k < 0 else along_k
        job.run = max(job.block_k // UNIT, _RUN)
        job.largest = stream.upload(bytes(4 * groups)) if needs_largest(layout, block) else 0
    blocks = groups * layout.slices * ceil_div(layout.units, job.run)
    kernel, parameters = (
        variant(layout.format, source.name, target.name),
        (source.contents, target.contents, job),
    )
    launcher = Launcher(kernel, stream.device, parameters, blocks, UNIT_THREADS)
    for _ in range(2 if job.largest else 1):
        launcher.step(stream)
    if job.bad_group:
        stream.download(job.bad_group, bad_group)
    return None if bad_group[0] == _NO_GROUP else int(bad_group[0])
