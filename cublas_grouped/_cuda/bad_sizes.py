"""Raises the error for sizes that a kernel has had to clamp. See _kernels/bad_sizes.cuh.

Each GPU has one record in pinned memory, which its kernels write and the host reads without a wait.
"""

import os
from ctypes import Structure, c_int64, c_uint32, c_uint64
from enum import IntEnum

from .._core.locks import new_lock
from . import pools


class Fault(IntEnum):
    """Says what was wrong with the sizes. It mirrors the enum in bad_sizes.cuh."""

    NONE, NEGATIVE, PAST_THE_AXIS, FALLS, TOTAL_PAST_THE_AXIS = range(5)


class Record(Structure):
    """Holds what a kernel has found wrong with its sizes.

    It mirrors `BadSizes` in bad_sizes.cuh.
    """

    _fields_ = (
        ("value", c_uint64),
        ("limit", c_uint32),
        ("index", c_uint32, 24),
        ("fault", c_uint32, 8),
    )

    def description(self) -> str:
        entry = f"entry {self.index} was"
        if self.fault == Fault.NEGATIVE:
            return f"{entry} {c_int64(self.value).value}, but none may be negative"
        if self.fault == Fault.FALLS:
            return f"{entry} {self.value} after {self.limit}, but offsets may not fall"
        found = entry if self.fault == Fault.PAST_THE_AXIS else "they added up to"
        return f"{found} {self.value}, but the ragged axis had a length of only {self.limit}"


_lock = new_lock()
_records: dict[int, Record] = {}  # by device
_blocks: dict[int, pools.Block] = {}  # their memory

os.register_at_fork(after_in_child=_records.clear)  # a child has no pinned memory


def record_address(device: int) -> int:
    """Returns where this GPU's kernels report bad sizes. It stays for good, as graphs need."""
    with _lock:
        if device not in _records:
            _blocks[device] = block = pools.pinned.take(16)
            record = Record.from_address(block.pointer)
            record.fault = Fault.NONE
            _records[device] = record
        return _blocks[device].pointer


def raise_if_reported(device: int) -> None:
    """Raises a `ValueError`, once, if a kernel on this GPU has reported bad sizes."""
    if (record := _records.get(device)) is None or not record.fault:
        return
    with _lock:  # another thread may have come first
        reported = Record.from_buffer_copy(record)
        record.fault = Fault.NONE
    if reported.fault:
        raise ValueError(
            f"An earlier call on GPU {device} had bad group sizes or offsets: "
            f"{reported.description()}. They were clamped, so its result is not what was asked "
            "for. The present call has not run, and can be made again."
        )
