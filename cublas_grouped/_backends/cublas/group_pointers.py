"""Launches the kernel that builds cuBLAS's pointer arrays from group sizes on the GPU."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..._core.problem import Product
from ..._cuda import compiler
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from ..common.sizes import group_sizes
from ..common.structs import PointerJob

VARIANT = compiler.Variant("group_pointers")
_THREADS = 32


class Walk(NamedTuple):
    """Where one matrix of each group starts."""

    base: int
    group_stride: int
    step: int  # along the ragged axis

    def at(self, group: int, start: int) -> int:
        return self.base + group * self.group_stride + start * self.step


@cache
def _raw_kernel() -> Any:
    import cupy

    return cupy.RawKernel(compiler.source(VARIANT.name), VARIANT.name, ("-std=c++17",))


def build(product: Product, walks: Sequence[Walk], stream: Stream) -> tuple[int, list[int]]:
    """Returns the address of the three arrays, and the clamped offsets, for which it waits."""
    assert product.sizes is not None
    offsets = np.empty(product.groups + 1, np.int32)
    table = stream.scratch(24 * product.groups + offsets.nbytes)
    arguments = PointerJob(tuple(walks), table, table + 24 * product.groups, group_sizes(product))
    arguments.sizes.entries.data = product.sizes.pointer
    if stream.owner.name == "CuPy":
        packed = np.frombuffer(bytes(arguments), f"V{ctypes.sizeof(arguments)}")
        _raw_kernel()((1,), (_THREADS,), (packed,))
    else:  # the other libraries' users need not have CuPy
        Launcher(VARIANT, stream.device, [arguments], 1, _THREADS).launch(stream.handle)
    stream.download(arguments.offsets, offsets)
    return table, offsets.tolist()
