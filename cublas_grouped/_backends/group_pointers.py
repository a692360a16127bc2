"""Launches the kernel that builds cuBLAS's pointer arrays from group sizes on the GPU."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._cuda import compiler
from .._cuda.launch import Launcher
from .._cuda.stream import Stream
from .._problem import Product
from . import sizes

VARIANT = compiler.Variant("group_pointers")
_ARGUMENTS = struct.Struct(f"{sizes.SIZES_FORMAT} 9q QQ")
_THREADS = 32


class Walk(NamedTuple):
    """Where one matrix of each group starts."""

    base: int
    group_stride: int
    row_stride: int

    def at(self, group: int, row: int) -> int:
        return self.base + group * self.group_stride + row * self.row_stride


@cache
def _raw_kernel() -> Any:
    import cupy

    return cupy.RawKernel(compiler.source(VARIANT.name), VARIANT.name, ("-std=c++17",))


def build(product: Product, walks: Sequence[Walk], stream: Stream) -> tuple[int, list[int]]:
    """Returns the address of the three arrays, and the clamped offsets, for which it waits."""
    groups = product.b.shape[0]
    offsets = np.empty(groups + 1, np.int32)
    table = stream.scratch(24 * groups + offsets.nbytes)
    arguments = _ARGUMENTS.pack(
        sizes.address(product, stream), *sizes.layout(product), product.a.shape[0],
        *chain(*walks), table, table + 24 * groups,
    )  # fmt: skip
    if stream.owner.name == "CuPy":
        _raw_kernel()((1,), (_THREADS,), (np.frombuffer(arguments, f"V{len(arguments)}"),))
    else:  # the other libraries' users need not have CuPy
        parameter = ctypes.create_string_buffer(arguments)
        Launcher(VARIANT, stream.device, [parameter], 1, _THREADS).launch(stream.handle)
    stream.download(table + 24 * groups, offsets)
    return table, offsets.tolist()
