"""CuPy arrays."""

import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import repeat
from math import prod
from operator import attrgetter
from typing import Any

import cupy
from cupy import ndarray

from .._core.dtypes import TYPES, DType, from_numpy
from .._core.pairs import KINDS, Matrices
from .._core.problem import View
from .._cuda.stream import LEGACY_STREAM, Stream
from .library import Library, Matcher, Results, Shapes

_KINDS = {dtype.numpy: KINDS[dtype] for dtype in TYPES}
_SLAB_BYTES = 4 << 20  # the most that results share, and so that one keeps alive besides itself
_ALIGNMENT = 128  # of each

# The two steps of cupy.ndarray's constructor, of which the second is private. Called directly they
# take half of its time, which is otherwise most of a list's.
_new_array, _initialise = ndarray.__base__.__new__, getattr(ndarray, "_init", None)
_address = attrgetter("ptr")


def _slabs(bounds: list[int]) -> list[tuple[int, int, list[int]]]:
    """Divides consecutive results among allocations, given where each starts and the last ends.

    Returns:
        Each allocation's bytes, where it starts, and where its results do.
    """
    slabs, done = [], 0
    while done < len(bounds) - 1:
        stop = max(bisect_right(bounds, bounds[done] + _SLAB_BYTES) - 1, done + 1)
        slabs.append((bounds[stop] - bounds[done] or 1, bounds[done], bounds[done:stop]))
        done = stop
    return slabs


class CuPy(Library):
    """Adapts CuPy's arrays."""

    name = "CuPy"
    ordinary_types = frozenset([ndarray])

    def view(self, array: Any) -> View:
        data, dtype = array.data, from_numpy(array.dtype)
        return View(array, data.ptr, array.shape, array.strides, dtype, data.device_id)

    def device_of(self, array: Any) -> int:
        return array.data.device_id  # type: ignore[no-any-return]

    def listed(self, arrays: Sequence[Any], device: int, needs_addresses: bool) -> Matrices | None:
        if type(first := arrays[0]) is not ndarray:
            return None
        dtype, is_matrix, are_mixed = first.dtype, first.ndim == 2, False
        fields: tuple[list[int], ...] = [], [], [], [], []
        pointers, heights, widths, downs, acrosses = fields
        try:
            for x in arrays:
                if type(x) is not ndarray or (data := x.data).device_id != device:
                    return None
                if x.dtype is not dtype and x.dtype != dtype:
                    are_mixed = True
                height, width = x.shape if is_matrix else (1, *x.shape)
                down, across = x.strides if is_matrix else (0, *x.strides)
                pointers.append(data.ptr)
                heights.append(height)
                widths.append(width)
                downs.append(down)
                acrosses.append(across)
            kinds = tuple([_KINDS[x.dtype] for x in arrays]) if are_mixed else _KINDS[dtype]
        except (ValueError, KeyError):  # another rank, or a type that is not multiplied
            return None
        return Matrices.of(fields, kinds, 1 + is_matrix)

    def matcher(
        self, arrays: Sequence[Any], free_axes: Sequence[int | None], needs_gradients: bool = False
    ) -> Matcher | None:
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

    def recogniser(self, arrays: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
        def described(some: Sequence[Any]) -> list[object]:
            """Returns what tells each array apart. Its address also tells its device."""
            return [type(x) is ndarray and (x.data.ptr, x.shape, x.strides, x.dtype) for x in some]

        expected = described(arrays)
        return lambda others: described(others) == expected

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        array = ndarray(shape, dtype.numpy)
        return array, array.data.ptr

    def list_results(self, shapes: Shapes, dtypes: Sequence[DType], device: int) -> Results:
        """Returns what makes a list's results.

        Neighbours share an allocation, since one takes as long as all the rest of a pair.
        """
        if _initialise is None:
            return self.results(shapes, dtypes, device)
        starts, types, end = [], [], 0
        for shape, dtype in zip(shapes, dtypes):  # noqa: B905 - slower
            starts.append(end)
            types.append(dtype.numpy)
            end += (
                prod(shape) * dtype.size + _ALIGNMENT - 1 & -_ALIGNMENT
            )  # `round_up`, but quicker
        slabs = [(end or 1, 0, starts)] if end <= _SLAB_BYTES else _slabs([*starts, end])

        def allocate() -> tuple[list[Any], tuple[int, ...]]:
            places: list[Any] = []
            for nbytes, first, some in slabs:
                slab = cupy.cuda.alloc(nbytes)
                places += map((slab - first if first else slab).__add__, some)
            arrays = list(map(_new_array, repeat(ndarray, len(shapes))))
            any(map(_initialise, arrays, shapes, types, places))  # each gives None
            return arrays, tuple(map(_address, places))

        return Results(shapes, dtypes, allocate)

    def concatenate(self, arrays: list[Any]) -> Any:
        return cupy.concatenate(arrays)

    def watcher(self, arrays: Sequence[Any]) -> None:
        """Returns None, since a CuPy array keeps its memory for life."""

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        memory = cupy.cuda.alloc(nbytes)
        return memory, memory.ptr

    def current_stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr or LEGACY_STREAM

    def allows_tf32(self) -> bool:
        return int(os.environ.get("CUPY_TF32", "0")) > 0


LIBRARY = CuPy()
