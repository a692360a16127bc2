"""Launches the kernel that writes cuBLAS's pointer arrays and shapes from sizes on the GPU."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..._core.locks import new_lock
from ..._core.problem import Product, round_up
from ..._cuda import compiler
from ..._cuda.cublas import Shape
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from ..common.sizes import group_sizes
from ..common.structs import PointerJob
from .layout import Layout

VARIANT = compiler.Variant("group_pointers")
_THREADS = 32
_FIRST_EXTENT = Shape._fields.index("m")  # `PointerJob::extents` has the fields from this one on


@cache
def _raw_kernel() -> Any:
    import cupy

    return cupy.RawKernel(compiler.source(VARIANT.name), VARIANT.name, ("-std=c++17",))


class Tables(NamedTuple):
    """Holds the addresses of the arrays that the kernel writes."""

    pointers: range  # to each entry's A, B and C
    extents: range  # each entry's m, n, k and three leading dimensions
    offsets: int  # the clamped boundaries of all groups


class GroupPointers:
    """Writes an entry for each group that is multiplied, and the offsets of all groups.

    Args:
        layout: None if only the offsets are wanted.
        has_gaps: Whether two more entries, with k = 0, take the rows before and after the groups.
    """

    def __init__(
        self, product: Product, layout: Layout | None, device: Device, has_gaps: bool = False
    ) -> None:
        self._job, self._lock = PointerJob(sizes=group_sizes(product)), new_lock()
        job, self._has_sizes_on_gpu = self._job, product.has_sizes_on_gpu
        if layout:
            job.first_group, job.groups = layout.matrices.start, len(layout.matrices)
            job.extents = layout.shape[_FIRST_EXTENT:]
            job.ragged = (layout.ragged or len(layout.shape)) - _FIRST_EXTENT
            job.has_gaps = has_gaps
            for matrix, walk in zip(job.matrices, layout.walks, strict=True):
                matrix.group_stride, matrix.step = walk
        self.entries: int = job.groups + 2 * has_gaps
        self._pitch = job.pitch = round_up(self.entries + 1, 4)  # for 16-byte boundaries
        self._nbytes = (3 * 8 + 6 * 4) * self._pitch + 4 * (product.groups + 1)
        self._matrices, self._sizes = list(job.matrices), job.sizes
        self._entries, self._listed = job.sizes.entries, memoryview(job.sizes.listed).cast("B")
        self._bytes = np.frombuffer(memoryview(job), f"V{ctypes.sizeof(job)}")
        self._launcher = cache(lambda: Launcher(VARIANT, device, [job], 1, _THREADS))

    def write(
        self,
        length: int,
        arrays: Sequence[int],
        sizes: int | bytes,
        stream: Stream,
        skips_empty_sums: bool = False,
    ) -> Tables:
        """Writes the tables to scratch memory, given the `arrays` of A, B and C.

        With `skips_empty_sums`, cuBLAS is to leave the results of entries with k = 0 alone.
        """
        memory = stream.scratch(self._nbytes)
        extents = memory + 3 * 8 * self._pitch
        offsets = extents + 6 * 4 * self._pitch
        if type(sizes) is bytes and len(sizes) > len(self._listed):
            sizes = stream.upload(sizes)
        with self._lock:
            self._job.tables, self._sizes.length = memory, length
            if type(sizes) is bytes:
                self._listed[: len(sizes)] = sizes
            else:
                self._entries.data = sizes
            self._job.skips_empty_sums = skips_empty_sums
            for matrix, address in zip(self._matrices, arrays, strict=False):
                matrix.base = address
            if self._has_sizes_on_gpu and stream.owner.name == "CuPy":
                _raw_kernel()((1,), (_THREADS,), (self._bytes,))
            else:  # this takes 20 µs less, and the other libraries' users need not have CuPy
                self._launcher().launch(stream.handle)
        return Tables(
            range(memory, extents, 8 * self._pitch),
            range(extents, offsets, 4 * self._pitch),
            offsets,
        )
