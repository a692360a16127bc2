"""Describes arrays to Hopper's tensor memory accelerator."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from .._core.columns import Integers
from . import driver

MAP_BYTES = 128


class _Parameter(ctypes.c_char * MAP_BYTES):  # type: ignore[misc]
    """Holds one map as a kernel's parameter, with the address that it describes."""

    pointer: c_void_p


class _TwoParameters(ctypes.c_char * (2 * MAP_BYTES)):  # type: ignore[misc]
    """Holds two maps as one parameter."""

    parts: Sequence[_Parameter]


def _aligned(kind: Any) -> Any:
    """Returns a new parameter that starts on the boundary which the driver asks of a map."""
    memory = ctypes.create_string_buffer(ctypes.sizeof(kind) + 63)
    return kind.from_buffer(memory, -ctypes.addressof(memory) % 64)


class _Maps(bytes):
    """Holds many maps as part of a table, with the addresses that they describe."""

    pointers: Integers  # zero where there is no map


def maps_in(part: object) -> list[tuple[int, int]]:
    """Returns the offset and the address of each that a kernel's parameter, or a part of a table,
    has.
    """
    if isinstance(part, _Parameter):
        pointers = [part.pointer.value]
    elif isinstance(part, _TwoParameters):
        pointers = [each.pointer.value for each in part.parts]
    else:
        pointers = part.pointers.tolist() if isinstance(part, _Maps) else []
    return [(index * MAP_BYTES, pointer) for index, pointer in enumerate(pointers) if pointer]


class TensorMap:
    """Describes an array of bytes, or of 16-bit or TF32 data, to TMA, with the 128-byte swizzle.

    Axes run from the contiguous one, which has no stride, outwards. `shape`, `strides` and `box`
    may be changed in place before `encode`, which fills `parameter`.
    """

    def __init__(
        self, size: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int],
        parameter: _Parameter | None = None,
    ) -> None:  # fmt: skip
        rank, names = len(shape), driver.bindings()
        types = names.CUtensorMapDataType
        kind = {
            1: types.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4: types.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,  # which rounds, where wgmma would truncate
        }
        self.parameter = _aligned(_Parameter) if parameter is None else parameter
        self.shape = (c_uint64 * rank)(*shape)
        self.strides = (c_uint64 * (rank - 1))(*strides)
        self.box = (c_uint32 * rank)(*box)
        self._pointer = self.parameter.pointer = c_void_p()
        self._arguments = (
            ctypes.byref(self.parameter),
            int(kind[size]),
            rank,
            self._pointer,
            ctypes.byref(self.shape),
            ctypes.byref(self.strides),
            ctypes.byref(self.box),
            ctypes.byref((c_uint32 * rank)(*[1] * rank)),
            int(names.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(names.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
            # With 256 bytes, weights that are read only once arrive 4% more slowly.
            int(names.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(names.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        self._encode = driver.entry_point("cuTensorMapEncodeTiled")
        self._replace_address = driver.entry_point("cuTensorMapReplaceAddress")

    def encode(self, pointer: int) -> None:
        self._pointer.value = pointer
        if status := self._encode(*self._arguments):
            raise driver.failure("cuTensorMapEncodeTiled", status)

    def move(self, pointer: int) -> None:
        """Gives the map another address.

        That is quicker than `encode`, which has to have come first.
        """
        self._pointer.value = pointer
        if status := self._replace_address(self.parameter, self._pointer):
            raise driver.failure("cuTensorMapReplaceAddress", status)


class TwoMaps:
    """Describes two arrays that have one layout, as `TwoMaps` in hopper/stage.cuh takes them."""

    def __init__(
        self, size: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
    ) -> None:
        self.parameter = both = _aligned(_TwoParameters)
        both.parts = [_Parameter.from_buffer(both, start) for start in (0, MAP_BYTES)]
        self._first, self._second = (TensorMap(size, shape, strides, box, x) for x in both.parts)

    def encode(self, pointer: int) -> None:
        """Fills both maps in, with one address until they are moved."""
        self._first.encode(pointer)
        self._second.encode(pointer)

    def move(self, pointers: tuple[int, int]) -> None:
        first, second = pointers
        self._first.move(first)
        self._second.move(second)


class TensorMaps:
    """Holds many maps of one matrix each, side by side. It is not thread-safe."""

    def __init__(self, size: int, layouts: Integers) -> None:
        """Takes a row of `layouts` for each map: a line's length, the lines, their pitch, and a
        box's length and lines.
        """
        memory = np.zeros(len(layouts) * MAP_BYTES + 63, np.uint8)
        self._maps = memory[-memory.ctypes.data % 64 :][: len(layouts) * MAP_BYTES]
        self._is_used: Any = layouts[:, :2].all(axis=1)  # an empty matrix can have no map
        self._pointers: Integers | None = None
        self._size, self._layouts = size, layouts

    def of(self, pointers: Integers) -> bytes:
        """Returns the maps for these addresses. Only those that have moved are updated."""
        earlier, self._pointers = self._pointers, None  # an interrupt leaves the maps unknown
        if earlier is None:
            self._encode(pointers)
        else:
            replace, first = driver.entry_point("cuTensorMapReplaceAddress"), self._maps.ctypes.data
            (moved,) = (self._is_used & (pointers != earlier)).nonzero()
            for index, pointer in zip(moved.tolist(), pointers[moved].tolist(), strict=True):
                if status := replace(c_void_p(first + index * MAP_BYTES), c_void_p(pointer)):
                    raise driver.failure("cuTensorMapReplaceAddress", status)
        self._pointers = pointers
        maps = _Maps(self._maps.data)
        maps.pointers = pointers * self._is_used
        return maps

    def _encode(self, pointers: Integers) -> None:
        one, first = TensorMap(self._size, (1, 1, 1), (0, 0), (1, 1, 1)), self._maps.ctypes.data
        shape, strides, box = one.shape, one.strides, one.box
        (used,) = self._is_used.nonzero()
        columns = used.tolist(), pointers[used].tolist(), self._layouts[used].tolist()
        for index, pointer, layout in zip(*columns, strict=True):
            shape[0], shape[1], strides[0], box[0], box[1] = layout
            one.encode(pointer)
            ctypes.memmove(first + index * MAP_BYTES, one.parameter, MAP_BYTES)
