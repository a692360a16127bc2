"""Launches the elementwise kernel that copies, casts, scales and fills strided arrays."""

import ctypes
from collections import defaultdict
from typing import NamedTuple

from .._cuda.compiler import Variant
from .._cuda.launch import Launcher
from .._cuda.stream import Stream
from .._dtypes import DType
from .._problem import View, ceil_div
from .structs import BlendJob

_THREADS, _TILE_ELEMENTS = 256, 2048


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
            job, count = _job(blend, tiles)
            table += job
            tiles += count
        parameters = stream.table(bytes(table)), ctypes.c_int(len(alike))
        stream.enqueue(Launcher(variant(*types), stream.device, parameters, tiles, _THREADS).step)


def _job(blend: Blend, first_tile: int) -> tuple[bytes, int]:
    """The table entry, and its number of tiles."""
    target, source = blend.target, blend.source or blend.target
    while len(target.shape) < 3:
        target, source = target.repeated(1), source.repeated(1)
    if abs(target.strides[1]) < abs(target.strides[2]):  # neighbouring threads write neighbours
        target, source = target.transposed(), source.transposed()
    planes, rows, columns = target.shape
    tile_columns = min(1 << (columns - 1).bit_length(), _TILE_ELEMENTS)
    tiles = (
        planes * ceil_div(rows, _TILE_ELEMENTS // tile_columns) * ceil_div(columns, tile_columns)
    )
    aligned = target.is_aligned(target.dtype.size) and source.is_aligned(source.dtype.size)
    job = BlendJob(
        (target.pointer, *target.strides),
        (source.pointer if blend.source else 0, *source.strides),
        (blend.scale.real, blend.scale.imag), rows, columns, tile_columns, first_tile, aligned,
        source.conjugated != target.conjugated,
    )  # fmt: skip
    return bytes(job), tiles
