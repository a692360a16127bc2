"""Lists on our own TMA and wgmma kernel."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import DType
from ..._core.locks import new_lock
from ..._core.pairs import (
    COLUMN_STRIDE,
    COLUMNS,
    OUT,
    POINTER,
    ROLE_NAMES,
    ROW_STRIDE,
    ROWS,
    A,
    Integers,
    Mask,
    Pairs,
    Values,
)
from ..._core.problem import ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.stream import Bytes
from ..._cuda.tensor_maps import MAP_BYTES, TensorMaps
from ..common import ListLaunch, list_launch
from ..common.list_launch import ListKernel, TableLaunch
from ..common.structs import has_vectors, layout_number
from . import ragged
from .ragged import TALL

_BOX_ROWS = 32  # `kRowStep` in hopper_list.cu

copies = list_launch.copies


def variant(operand: DType, result: DType, layouts: set[int]) -> Variant:
    return Variant.of("hopper_list", **ragged.macros(operand, result, layouts, result.size == 2))


class _Lines(NamedTuple):
    """How TMA would read each operand, by role and pair."""

    fit: Mask
    are_k_major: Mask
    length: Integers
    number: Integers
    pitch: Integers


def _lines(pairs: Pairs) -> _Lines:
    (a, b), size = pairs.entries[:OUT], pairs.operand.size
    outer, k, outer_stride, k_stride = np.stack(
        [
            a[[ROWS, COLUMNS, ROW_STRIDE, COLUMN_STRIDE]],
            b[[COLUMNS, ROWS, COLUMN_STRIDE, ROW_STRIDE]],
        ],
        1,
    )
    is_aligned = pairs.entries[:OUT, POINTER] % 16 == 0

    def fit(length: Integers, step: Integers, number: Integers, pitch: Integers) -> Mask:
        has_pitch = (pitch % 16 == 0) & (pitch >= length * size) & (pitch < 1 << 40)
        return is_aligned & ((step == size) | (length == 1)) & (has_pitch | (number == 1))

    along_k = fit(k, k_stride, outer, outer_stride) | (k == 0)
    across_k = fit(outer, outer_stride, k, k_stride)
    across_k[A] &= size == 2  # wgmma takes these in TF32 only with k contiguous
    length, number, pitch = np.where(along_k, [k, outer, outer_stride], [outer, k, k_stride])
    pitch = np.where(number == 1, ceil_div(length * size, 16) * 16, pitch)
    return _Lines(along_k | across_k, along_k, length, number, pitch)


def readable(pairs: Pairs) -> Mask:
    """By role and pair. What has to be copied anyway is copied to a layout that fits."""
    return _lines(pairs).fit | list_launch.are_copied(pairs)[:OUT]


def unsupported_reason(pairs: Pairs, device: Device) -> str | None:
    if reason := ragged.unsupported_type(pairs.arithmetic):
        return reason
    unreadable = np.argwhere(~readable(pairs).T)
    if not len(unreadable):
        return None
    index, role = unreadable[0]
    pointer, _, _, *strides, _ = pairs.entries[role, :, index].tolist()
    axis = "k" if role == A and pairs.operand.size == 4 else "one axis"
    return (
        f"{ROLE_NAMES[role]}[{pairs.positions[index]}] starts {pointer} bytes past a multiple of "
        f"16 and is multiplied with byte strides {tuple(strides)}, but TMA needs {axis} to be "
        "contiguous, and the start and the other stride to be multiples of 16"
    )


def prepare(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    return list_launch.prepare(partial(_Launch, device=device), pairs)


@cache
def _kernel(kernel: Variant, device: Device) -> ListKernel:
    grid = TALL.clusters(device), ragged.CLUSTER_BLOCKS
    return ListKernel(kernel, device, *grid, TALL.threads, TALL.shared_bytes)


class _Launch(TableLaunch):
    def __init__(self, pairs: Pairs, device: Device) -> None:
        (m, n, _), lines, size = pairs.extents, _lines(pairs), pairs.operand.size
        layouts, out = layout_number(*lines.are_k_major), pairs.entries[OUT]
        kernel = _kernel(variant(pairs.operand, pairs.result, set(layouts.tolist())), device)
        narrow = ragged.TILE_COLUMNS // 2
        fits_in_a_wave = ceil_div(m, TALL.rows) @ ceil_div(n, narrow) <= TALL.clusters(device)
        tile = TALL.rows, narrow if fits_in_a_wave else ragged.TILE_COLUMNS
        row_starts = out[POINTER] | out[ROW_STRIDE]
        vectors = has_vectors(row_starts, n, out[COLUMN_STRIDE], pairs.result.size, 8)
        super().__init__(pairs, kernel, tile, layout=layouts, has_vectors=vectors)

        self._lock = new_lock()
        block_k = np.full_like(lines.length, ragged.LINE_BYTES // size)
        box_lines = np.where(lines.are_k_major, [[_BOX_ROWS], [ragged.SLICE_COLUMNS]], block_k)
        maps = np.array([lines.length, lines.number, lines.pitch, block_k, box_lines]).T
        self._maps = TensorMaps(size, maps[self._order].reshape(2 * len(pairs), -1))

    def _parts(self, values: Values) -> list[Bytes]:
        parts = super()._parts(values)
        with self._lock:
            maps = self._maps.of(values[:, :OUT].flatten())
        return [*parts, bytes(-sum(map(len, parts)) % MAP_BYTES), maps]
