"""Launches the elementwise kernel that copies, casts, scales and fills strided arrays."""

from collections import defaultdict
from ctypes import c_uint32, c_uint64
from dataclasses import replace
from typing import NamedTuple

from ..._core.dtypes import DType
from ..._core.locks import new_lock
from ..._core.problem import MAX_EXTENT, View, ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from .structs import BlendJob

THREADS, TILE_ELEMENTS = 256, 2048


class Blend(NamedTuple):
    """`target = scale * target + source`. With a scale of zero the target is not read.

    A conjugated target must have no scale.
    """

    target: View
    source: View | None
    scale: complex = 0.0


def variant(target: DType, source: DType) -> Variant:
    return Variant.of("blend", TARGET=target, SOURCE=source)


def run(blends: list[Blend], stream: Stream) -> None:
    """One launch for each pair of types."""
    by_types = defaultdict(list)
    for blend in blends:
        if 0 not in blend.target.shape:
            by_types[blend.target.dtype, (blend.source or blend.target).dtype].append(blend)
    for types, alike in by_types.items():
        table, tiles = bytearray(), 0
        for blend in alike:
            job, planes = _job(blend, tiles)
            table += bytes(job)
            tiles += planes * _tiles(job)
        jobs = stream.table(bytes(table)) if len(alike) > 1 else c_uint64()
        parameters = job, jobs, c_uint32(len(alike))
        stream.enqueue(Launcher(variant(*types), stream.device, parameters, tiles, THREADS).step)


class Copier:
    """One copy that is prepared for any addresses, and any length of its ragged `axis`."""

    def __init__(self, target: View, source: View, axis: int | None, device: Device) -> None:
        shape = tuple(MAX_EXTENT if i == axis else n for i, n in enumerate(target.shape))
        views = replace(target, shape=shape), replace(source, shape=shape)
        self._job, self._planes = job, _ = _job(Blend(*views), 0)
        self._ragged = "" if axis is None else "rows" if job.rows == MAX_EXTENT else "columns"
        self._target, self._source, self._lock = job.target, job.source, new_lock()
        kernel, parameters = variant(target.dtype, source.dtype), (job, c_uint64(), c_uint32(1))
        self._launcher = Launcher(kernel, device, parameters, 0, THREADS)

    def launch(self, length: int, target: int, source: int, stream: int) -> None:
        with self._lock:
            self._target.data, self._source.data = target, source
            if self._ragged:
                setattr(self._job, self._ragged, length)
            self._launcher.configuration.blocks = self._planes * _tiles(self._job)
            self._launcher.launch(stream)


def _tiles(job: BlendJob) -> int:
    """In one plane."""
    width = job.tile_columns
    return ceil_div(job.rows, TILE_ELEMENTS // width) * ceil_div(job.columns, width)  # type: ignore[no-any-return]


def _job(blend: Blend, first_tile: int) -> tuple[BlendJob, int]:
    """Also returns its number of planes."""
    target, source = blend.target, blend.source or blend.target
    while len(target.shape) < 3:
        target, source = target.repeated(1), source.repeated(1)
    if abs(target.strides[1]) < abs(target.strides[2]):  # neighbouring threads write neighbours
        target, source = target.transposed(), source.transposed()
    planes, rows, columns = target.shape
    tile_columns = min(1 << (columns - 1).bit_length(), TILE_ELEMENTS)
    aligned = target.is_aligned(target.dtype.size) and source.is_aligned(source.dtype.size)
    job = BlendJob(
        (target.pointer, *target.strides),
        (source.pointer if blend.source else 0, *source.strides),
        (blend.scale.real, blend.scale.imag), rows, columns, tile_columns, first_tile, aligned,
        source.conjugated != target.conjugated,
    )  # fmt: skip
    return job, planes
