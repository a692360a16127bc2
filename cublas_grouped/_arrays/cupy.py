"""CuPy arrays."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, repeat
from operator import add
from typing import Any

import cupy
from cupy import ndarray

from .._core.dtypes import TYPES, DType, from_numpy
from .._core.pairs import Columns
from .._core.problem import View
from .._cuda.stream import LEGACY_STREAM, Stream
from .library import Allocate, Extents, Library, Matcher

_DTYPES = {dtype.numpy: dtype for dtype in TYPES}
_SLAB_BYTES = 4 << 20  # the most that results share, and so that one keeps alive besides itself
_ALIGNMENT = 128  # of each

# The two steps of cupy.ndarray's constructor, of which the second is private. Called directly they
# take half of its time, which is otherwise most of a list's.
_new_array, _initialise = ndarray.__base__.__new__, getattr(ndarray, "_init", None)


class CuPy(Library):
    name = "CuPy"

    def view(self, array: Any) -> View:
        data, dtype = array.data, from_numpy(array.dtype)
        return View(array, data.ptr, array.shape, array.strides, dtype, data.device_id)

    def columns(self, arrays: Sequence[Any], rank: int) -> Columns | None:
        if type(first := arrays[0]) is not ndarray:
            return None
        kind, device, is_matrix = first.dtype, first.data.device_id, rank == 2
        pointers, heights, widths, downs, acrosses = [], [], [], [], []
        try:
            for x in arrays:
                if type(x) is not ndarray or (x.dtype is not kind and x.dtype != kind):
                    return None
                if (data := x.data).device_id != device:
                    return None
                height, width = x.shape if is_matrix else (1, *x.shape)
                down, across = x.strides if is_matrix else (0, *x.strides)
                pointers.append(data.ptr)
                heights.append(height)
                widths.append(width)
                downs.append(down)
                acrosses.append(across)
        except ValueError:  # another rank
            return None
        dtype = _DTYPES.get(kind)
        return Columns(pointers, heights, widths, downs, acrosses, dtype, device) if dtype else None

    def matcher(self, arrays: Sequence[Any], free_axes: Sequence[int | None]) -> Matcher | None:
        # With its strides known, an array is told by the extents that are not free.
        kept = (
            None if axis is None else slice(1) if axis else slice(1, None) for axis in free_axes
        )
        expected = [
            (keep, x.shape[keep] if keep else x.shape, x.strides, x.dtype)
            for x, keep in zip(arrays, kept, strict=True)
        ]
        device = arrays[0].data.device_id

        def match(others: Sequence[Any]) -> list[int] | None:
            pointers = []
            for x, (keep, shape, strides, dtype) in zip(others, expected):  # noqa: B905 - slower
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
        array = ndarray(shape, dtype.numpy)
        return array, array.data.ptr

    def matrices(self, rows: Extents, columns: Extents, dtype: DType, device: int) -> Allocate:
        """Neighbours share an allocation, since one takes as long as all the rest of a pair."""
        if _initialise is None:
            return super().matrices(rows, columns, dtype, device)
        size, shapes = dtype.size, list(zip(rows, columns))  # noqa: B905 - slower
        spans = [m * n * size + _ALIGNMENT - 1 & -_ALIGNMENT for m, n in shapes]
        starts, done, slabs = list(accumulate(spans, initial=0)), 0, []
        while done < len(shapes):
            stop = max(bisect_right(starts, starts[done] + _SLAB_BYTES) - 1, done + 1)
            slabs.append((starts[stop] - starts[done] or 1, starts[done], starts[done:stop]))
            done = stop

        def allocate() -> tuple[list[Any], list[int]]:
            places: list[Any] = []
            for nbytes, first, some in slabs:
                places += map(add, repeat(cupy.cuda.alloc(nbytes) - first), some)
            arrays = list(map(_new_array, repeat(ndarray, len(shapes))))
            any(map(_initialise, arrays, shapes, repeat(dtype.numpy), places))  # each gives None
            return arrays, [place.ptr for place in places]

        return allocate

    def concatenate(self, arrays: list[Any]) -> Any:
        return cupy.concatenate(arrays)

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
