"""Memory that only a live allocation may be read or written in."""

from bisect import bisect_left, bisect_right, insort
from ctypes import c_char

import numpy as np

_starts, _blocks = [], {}  # the bytes and the device of each, with None for pinned memory
_lent = []


def allocate(nbytes, device, fill=0xFF):
    raw = np.full(nbytes + 512, fill, np.uint8)
    skip = -raw.ctypes.data % 512
    pointer = raw.ctypes.data + skip
    _blocks[pointer] = raw[skip : skip + nbytes], device
    insort(_starts, pointer)
    return pointer


def lend(buffers, device):
    """Adds somebody else's addresses and sizes, in place of those that were lent before."""
    while _lent:
        free(_lent.pop())
    for pointer, nbytes in dict(sorted(buffers)).items():
        if nbytes:
            _blocks[pointer] = np.frombuffer((c_char * nbytes).from_address(pointer), "B"), device
            insort(_starts, pointer)
            _lent.append(pointer)


def adopt(pointer, nbytes, device):
    """Adds memory that another allocator owns. If it is new, returns what removes it again."""
    if not nbytes or (pointer in _blocks and len(_blocks[pointer][0]) == nbytes):
        return None
    for stale in _starts[bisect_left(_starts, pointer) : bisect_left(_starts, pointer + nbytes)]:
        free(stale)  # a storage that has been resized
    block = np.frombuffer((c_char * nbytes).from_address(pointer), "B"), device
    _blocks[pointer] = block
    insort(_starts, pointer)
    return lambda: _blocks.get(pointer) is block and free(pointer)


def free(pointer):
    del _blocks[pointer], _starts[bisect_right(_starts, pointer) - 1]


def device_of(pointer):
    return _blocks[_starts[bisect_right(_starts, pointer) - 1]][1]


def device_bytes():
    return sum(len(block) for block, device in _blocks.values() if device is not None)


def array(pointer, shape, strides, dtype, device=None):
    """`device` is the one that touches it, if any does."""
    if 0 in shape:
        return np.empty(shape, dtype)
    start = _starts[bisect_right(_starts, pointer) - 1]
    block, owner = _blocks[start]
    assert device is None or owner == device, f"GPU {device} touches memory of GPU {owner}"
    try:
        return np.ndarray(shape, dtype, block, pointer - start, strides)
    except (TypeError, ValueError):
        raise AssertionError(f"{shape} at {pointer:#x} lies in no live allocation") from None


def raw(pointer, nbytes, device=None):
    return array(pointer, (nbytes,), (1,), np.uint8, device)
