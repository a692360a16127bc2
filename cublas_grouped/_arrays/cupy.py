"""CuPy arrays."""

import os
from typing import Any

import cupy

from .._cuda.stream import LEGACY_STREAM, Stream
from .._dtypes import DType, from_numpy
from .._problem import View
from .library import Library


class CuPy(Library):
    name = "CuPy"

    def view(self, array: Any) -> View:
        data, dtype = array.data, from_numpy(array.dtype)
        return View(array, data.ptr, array.shape, array.strides, dtype, data.device_id)

    def signature(self, array: Any) -> tuple[int, tuple[int, ...], object]:
        data = array.data
        return data.ptr, array.shape, (array.dtype, array.strides, data.device_id)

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
