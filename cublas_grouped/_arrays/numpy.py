"""NumPy arrays."""

from typing import Any

import numpy as np

from .._core.dtypes import DType, from_numpy
from .._core.problem import HOST, View
from .library import Library, UnusableArray


class NumPy(Library):
    name = "NumPy"

    def view(self, array: Any) -> View:
        if isinstance(array, np.ma.MaskedArray):
            raise UnusableArray("is a masked array, whose mask would be lost. Pass its filled().")
        dtype = from_numpy(array.dtype)
        return View(array, array.ctypes.data, array.shape, array.strides, dtype, HOST)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        array = np.empty(shape, dtype.numpy)
        return array, array.ctypes.data

    def concatenate(self, arrays: list[Any]) -> Any:
        return np.concatenate(arrays)

    def is_writable(self, view: View) -> bool:
        return bool(view.array.flags.writeable)


LIBRARY = NumPy()
