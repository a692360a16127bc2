"""NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.dtypes import TYPES, DType, from_numpy
from .._core.pairs import KINDS, Matrices
from .._core.problem import HOST, View
from .library import Library, Results, Shapes, UnusableArray

_KINDS = {dtype.numpy: KINDS[dtype] for dtype in TYPES}


class NumPy(Library):
    """Adapts NumPy's arrays."""

    name = "NumPy"

    def view(self, array: Any) -> View:
        if isinstance(array, np.ma.MaskedArray):
            raise UnusableArray("is a masked array, whose mask would be lost. Pass its filled().")
        dtype = from_numpy(array.dtype)
        return View(array, array.ctypes.data, array.shape, array.strides, dtype, HOST)

    def device_of(self, array: Any) -> int:
        return HOST

    def listed(self, arrays: Sequence[Any], device: int, needs_addresses: bool) -> Matrices | None:
        """Reads a list of arrays, without their addresses unless it `needs_addresses`.

        NumPy takes longer to tell an array's address than to multiply two small ones.
        """
        if device != HOST or {*map(type, arrays)} != {np.ndarray}:
            return None
        dtypes, ranks = {x.dtype for x in arrays}, {x.ndim for x in arrays}
        if len(dtypes) > 1 or ranks not in ({1}, {2}) or not dtypes <= _KINDS.keys():
            return None
        (dtype,), (rank,) = dtypes, ranks
        shapes, strides = [x.shape for x in arrays], [x.strides for x in arrays]
        if rank == 1:
            shapes, strides = [(1, *x) for x in shapes], [(0, *x) for x in strides]
        fields = *zip(*shapes, strict=True), *zip(*strides, strict=True)
        if not needs_addresses:
            return Matrices._make((tuple(arrays), *fields, _KINDS[dtype], rank, True, None))
        pointers = tuple([x.ctypes.data for x in arrays])
        return Matrices.of((pointers, *fields), _KINDS[dtype], rank)

    def list_results(self, shapes: Shapes, dtypes: Sequence[DType], device: int) -> Results:
        """Returns what makes a list's results, and gives each array in place of its address."""

        def allocate() -> tuple[list[Any], tuple[Any, ...]]:
            arrays = list(map(np.empty, shapes, [dtype.numpy for dtype in dtypes]))
            return arrays, tuple(arrays)

        return Results(shapes, dtypes, allocate)

    def are_writable(self, arrays: Sequence[Any]) -> bool:
        return all([x.flags.writeable for x in arrays])

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        array = np.empty(shape, dtype.numpy)
        return array, array.ctypes.data

    def concatenate(self, arrays: list[Any]) -> Any:
        return np.concatenate(arrays)

    def is_writable(self, view: View) -> bool:
        return bool(view.array.flags.writeable)


LIBRARY = NumPy()
