"""CuPy arrays."""

import os
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

import cupy

from .._cuda.stream import LEGACY_STREAM, Stream
from .._dtypes import DType, from_numpy
from .._problem import View
from .library import Library, Matcher

_LAYOUT = attrgetter("dtype", "strides", "data.device_id")


class CuPy(Library):
    name = "CuPy"

    def view(self, array: Any) -> View:
        data, dtype = array.data, from_numpy(array.dtype)
        return View(array, data.ptr, array.shape, array.strides, dtype, data.device_id)

    def matcher(self, arrays: Sequence[Any], free_axes: Sequence[int]) -> Matcher | None:
        kept = [itemgetter(1 - axis) for axis in free_axes]  # only matrices have a free axis
        kept += [tuple] * (len(arrays) - len(kept))  # type: ignore[list-item]
        expected = [(_LAYOUT(x), keep, keep(x.shape)) for x, keep in zip(arrays, kept, strict=True)]

        def matches(*others: Any) -> bool:
            for x, (layout, keep, extents) in zip(others, expected, strict=True):
                if type(x) is not cupy.ndarray or _LAYOUT(x) != layout or keep(x.shape) != extents:
                    return False
            return True

        return Matcher(matches, attrgetter("data.ptr"))

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        array = cupy.ndarray(shape, dtype.numpy)
        return array, array.data.ptr

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        memory = cupy.cuda.alloc(nbytes)
        return memory, memory.ptr

    def current_stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr or LEGACY_STREAM

    def allows_tf32(self) -> bool:
        return int(os.environ.get("CUPY_TF32", "0")) > 0


LIBRARY = CuPy()
