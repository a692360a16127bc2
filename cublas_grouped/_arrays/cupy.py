"""CuPy arrays."""

import os
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import cupy

from .._cuda.stream import LEGACY_STREAM, Stream
from .._dtypes import TYPES, DType, from_numpy
from .._pairs import ENTRY, KINDS
from .._problem import View
from .library import Library, Matcher, Packing, Results

_NUMPY = {dtype: dtype.numpy for dtype in TYPES}
_KINDS = {dtype.numpy: kind for dtype, kind in KINDS.items()}

# The two steps of cupy.ndarray's constructor. Called directly and given the strides, they take a
# third of its time, which is otherwise most of a list's.
_new_array, _initialise = cupy.ndarray.__base__.__new__, cupy.ndarray._init


class CuPy(Library):
    name = "CuPy"

    def view(self, array: Any) -> View:
        data, dtype = array.data, from_numpy(array.dtype)
        return View(array, data.ptr, array.shape, array.strides, dtype, data.device_id)

    def entries(self, arrays: Sequence[Any], rank: int, device: int) -> bytes | None:
        packed, pack, kinds, is_matrix = [], ENTRY.pack, _KINDS, rank == 2
        try:
            for x in arrays:
                data = x.data
                rows, columns = x.shape if is_matrix else (1, *x.shape)
                down, across = x.strides if is_matrix else (0, *x.strides)
                if data.device_id != device:
                    return None
                packed.append(pack(data.ptr, rows, columns, down, across, kinds[x.dtype]))
        except (KeyError, ValueError):  # another type or rank
            return None
        return b"".join(packed)

    def matcher(self, arrays: Sequence[Any], free_axes: Sequence[int]) -> Matcher | None:
        # With its strides known, a matrix is told by the extent that is not free.
        expected: list[Any] = [
            (keep := slice(1 - axis, 2 - axis), x.shape[keep], x.strides, x.dtype)
            for x, axis in zip(arrays, free_axes, strict=False)
        ]
        layouts: dict[object, object] = {}  # a long list has few, so each is kept once
        for x in arrays[len(free_axes) :]:
            layout = None, x.shape, x.strides, x.dtype
            expected.append(layouts.setdefault(layout, layout))
        device, ndarray = arrays[0].data.device_id, cupy.ndarray

        def match(others: Sequence[Any]) -> list[int] | None:
            pointers = []
            for x, (keep, shape, strides, dtype) in zip(others, expected, strict=True):
                if type(x) is not ndarray or (x.shape[keep] if keep else x.shape) != shape:
                    return None
                data = x.data
                if x.strides != strides or data.device_id != device:
                    return None
                if x.dtype is not dtype and x.dtype != dtype:
                    return None
                pointers.append(data.ptr)
            return pointers

        return match

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        array = cupy.ndarray(shape, dtype.numpy)
        return array, array.data.ptr

    def packed_results(self, packing: Packing, device: int) -> Results:
        shapes, dtypes, sizes, columns, starts, nbytes = packing
        offsets, types = starts.tolist(), list(map(_NUMPY.get, dtypes))
        strides = list(zip((columns * sizes).tolist(), sizes.tolist(), strict=True))

        def allocate() -> tuple[list[Any], Any]:
            whole = cupy.cuda.alloc(nbytes)
            parts = map(whole.__add__, offsets)
            arrays = list(map(_new_array, repeat(cupy.ndarray, len(offsets))))
            deque(map(_initialise, arrays, shapes, types, parts, strides), 0)
            return arrays, starts + whole.ptr

        return Results(shapes, dtypes, allocate)

    def watcher(self, arrays: Sequence[Any]) -> None:
        """An array keeps its memory for life."""

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        memory = cupy.cuda.alloc(nbytes)
        return memory, memory.ptr

    def current_stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr or LEGACY_STREAM

    def allows_tf32(self) -> bool:
        return int(os.environ.get("CUPY_TF32", "0")) > 0


LIBRARY = CuPy()
