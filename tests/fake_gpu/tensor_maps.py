"""Tensor maps in a format of our own, under the rules that the driver's manual gives."""

import ctypes
from ctypes import c_uint32, c_uint64

from . import memory

_SIZES = {0: 1, 1: 2, 11: 4}  # of CU_TENSOR_MAP_DATA_TYPE_UINT8, _UINT16 and _TFLOAT32


class TensorMap(ctypes.Structure):
    _fields_ = (
        ("pointer", c_uint64),
        ("size", c_uint64),
        ("shape", c_uint64 * 5),
        ("strides", c_uint64 * 4),
        ("box", c_uint32 * 5),
        ("padding", c_uint32 * 5),
    )

    def read(self, box, dtype, device):
        """The whole tensor, outermost axis first. The kernel counts on boxes of this shape."""
        rank = len(box)
        assert tuple(self.box) == (*box, 0, 0)[:5] and self.size == dtype.itemsize, (*self.box, box)
        shape, strides = self.shape[:rank][::-1], (*self.strides[: rank - 1][::-1], self.size)
        return memory.array(self.pointer, tuple(shape), strides, dtype, device)


def _at(where):
    address = ctypes.cast(where, ctypes.c_void_p).value
    assert address % 64 == 0
    return TensorMap.from_address(address)


def encode(where, kind, rank, pointer, shape, strides, box, steps, interleave, swizzle, _, fill):
    shape, strides, box, steps = (tuple(array._obj) for array in (shape, strides, box, steps))
    assert (steps, interleave, swizzle, fill) == ((1,) * rank, 0, 3, 0) and rank == len(shape) <= 5
    assert all(0 < extent <= 1 << 32 for extent in shape) and all(0 < n <= 256 for n in box)
    assert all(stride % 16 == 0 and stride < 1 << 40 for stride in strides)
    assert box[0] * _SIZES[kind] <= 128
    tensor = _at(where)
    tensor.size, tensor.shape, tensor.strides, tensor.box = _SIZES[kind], shape, strides, box
    replace_address(where, pointer)


def replace_address(where, pointer):
    assert pointer.value % 16 == 0 and _at(where).size
    _at(where).pointer = pointer.value
