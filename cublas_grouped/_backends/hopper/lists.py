"""Lists on our own TMA and wgmma kernel."""

from functools import cache
from operator import or_
from typing import NamedTuple

import numpy as np

from ..._core.columns import Integers, Mask, each, entry
from ..._core.dtypes import DType
from ..._core.locks import new_lock
from ..._core.pairs import ROLE_NAMES, A, B, Pairs, Values
from ..._core.problem import round_up
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..._cuda.tensor_maps import TensorMaps
from ..common import ListLaunch, list_launch, list_staging
from ..common.list_launch import TableLaunch
from ..common.list_table import ListKernel
from ..common.structs import has_vectors, layout_number
from . import ragged
from .ragged import TALL

_BOX_ROWS = 32  # `kRowStep` in hopper_list.cu

copies = list_staging.element_copies


def variant(operand: DType, result: DType, layouts: set[int]) -> Variant:
    return Variant.of("hopper_list", **ragged.macros(operand, result, layouts, result.size == 2))


class _Lines(NamedTuple):
    """Says how TMA would read each operand, by role and pair."""

    fit: Mask
    are_k_major: Mask
    length: Integers
    number: Integers
    pitch: Integers


def _lines(pairs: Pairs) -> _Lines:
    a, b, size = pairs.a, pairs.b, pairs.operand.size
    both = (
        (a.rows, b.columns), (a.columns, b.rows), (a.row_strides, b.column_strides),
        (a.column_strides, b.row_strides), (a.addresses, b.addresses),
    )  # fmt: skip
    outer, k, outer_stride, k_stride, addresses = (np.stack([*map(pairs.array, x)]) for x in both)
    is_aligned = addresses % 16 == 0

    def fit(length: Integers, step: Integers, number: Integers, pitch: Integers) -> Mask:
        has_pitch = (pitch % 16 == 0) & (pitch >= length * size) & (pitch < 1 << 40)
        return is_aligned & ((step == size) | (length == 1)) & (has_pitch | (number == 1))

    along_k = fit(k, k_stride, outer, outer_stride) | (k == 0)
    across_k = fit(outer, outer_stride, k, k_stride)
    across_k[A] &= size == 2  # wgmma takes these in TF32 only with k contiguous
    length, number, pitch = np.where(along_k, [k, outer, outer_stride], [outer, k, k_stride])
    pitch = np.where(number == 1, round_up(length * size, 16), pitch)
    return _Lines(along_k | across_k, along_k, length, number, pitch)


def readable(pairs: Pairs) -> Mask:
    """Returns by role and pair what TMA can read. What is copied anyway gets a layout that fits."""
    needed = copies(pairs)
    are_copied = [pairs.array(list_staging.where_copied(needed, role)) for role in (A, B)]
    return _lines(pairs).fit | are_copied


def unsupported_reason(pairs: Pairs, device: Device) -> str | None:
    if reason := ragged.unsupported_type(pairs.arithmetic):
        return reason
    unreadable = np.argwhere(~readable(pairs).T)
    if not len(unreadable):
        return None
    index, role = unreadable[0]
    layouts = pairs.a if role == A else pairs.b
    pointer = entry(layouts.addresses, index) % 16
    strides = entry(layouts.row_strides, index), entry(layouts.column_strides, index)
    axis = "k" if role == A and pairs.operand.size == 4 else "one axis"
    return (
        f"{ROLE_NAMES[role]}[{pairs.position(index)}] starts {pointer} bytes past a multiple of "
        f"16 and is multiplied with byte strides {strides}, but TMA needs {axis} to be "
        "contiguous, and the start and the other stride to be multiples of 16"
    )


def prepare(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    return list_staging.prepare(_launch, pairs, copies(pairs), device, is_reused)


@cache
def _kernel(kernel: Variant, device: Device) -> ListKernel:
    workers = TALL.clusters(device), ragged.CLUSTER_BLOCKS
    return ListKernel(kernel, device, TALL.threads, *workers, TALL.shared_bytes)


def _launch(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    # Choose the kernel and the width of its tiles.
    lines, size, out = _lines(pairs), pairs.operand.size, pairs.out
    layouts = layout_number(*lines.are_k_major)
    kernel = _kernel(variant(pairs.operand, pairs.result, set(layouts.tolist())), device)
    narrow = ragged.TILE_COLUMNS // 2
    narrow_tiles = pairs.array(list_launch.tile_counts(pairs.a, pairs.b, TALL.rows, narrow)).sum()
    width = narrow if narrow_tiles <= TALL.clusters(device) else ragged.TILE_COLUMNS

    # Pack the table.
    jobs = list_launch.jobs_of(pairs, is_sorted=True)
    counts = list_launch.tile_counts(pairs.a, pairs.b, TALL.rows, width)
    grid, first_tiles = list_launch.tiled(counts, width, jobs)
    row_starts = each(or_, out.addresses, out.row_strides)
    vectors = each(has_vectors, row_starts, out.columns, out.column_strides, pairs.result.size, 8)
    table = TableLaunch(pairs, kernel, jobs, grid, first_tiles, is_reused, layouts, vectors)

    # Describe both operands of each pair to TMA.
    block_k = np.full_like(lines.length, ragged.LINE_BYTES // size)
    box_lines = np.where(lines.are_k_major, [[_BOX_ROWS], [ragged.SLICE_COLUMNS]], block_k)
    described = np.array([lines.length, lines.number, lines.pitch, block_k, box_lines]).T
    maps, lock = TensorMaps(size, described.reshape(2 * pairs.length, -1)), new_lock()

    def launch(values: Values, stream: Stream) -> None:
        addresses = np.empty((pairs.length, 2), np.int64)
        addresses[:, A], addresses[:, B] = values.a, values.b
        with lock:
            moved = maps.of(addresses.ravel())
        table(values, stream, moved)

    return launch
