"""Small blocks of the two kinds of memory that no array library offers: pinned, and left zero."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from .._core.locks import new_lock
from . import driver


class Block:
    """Returns to its pool once nothing refers to it."""

    def __init__(self, free: list[int], nbytes: int) -> None:
        self._free, self.nbytes = free, nbytes
        self.pointer = free.pop()

    def __del__(self) -> None:
        if hasattr(self, "pointer"):
            self._free.append(self.pointer)


class Pool:
    """Cuts slabs into blocks whose size is a power of two. Slabs are never freed."""

    def __init__(self, allocate: Callable[[int], int], slab_bytes: int) -> None:
        self._allocate, self._slab_bytes = allocate, slab_bytes
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._lock = new_lock()

    def take(self, nbytes: int) -> Block:
        """Returns a block of at least that size, and allocates another slab if none is free."""
        size = max(1 << (nbytes - 1).bit_length(), 64)
        with self._lock:
            free = self._free[size]
            if not free:
                slab_bytes = max(size, self._slab_bytes)
                with driver.outside_capture():
                    slab = self._allocate(slab_bytes)
                free.extend(range(slab, slab + slab_bytes, size))
            return Block(free, size)


def _allocate_pinned(nbytes: int) -> int:
    return int(driver.call("cuMemHostAlloc", nbytes, driver.bindings().CU_MEMHOSTALLOC_PORTABLE))


def _allocate_zeros(nbytes: int) -> int:
    """Allocates and clears a slab on a stream of its own, so that it neither waits for the caller's
    work nor is captured.
    """
    slab = driver.call("cuMemAlloc", nbytes)
    stream = driver.call("cuStreamCreate", driver.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)
    driver.call("cuMemsetD8Async", slab, 0, nbytes, stream)
    driver.call("cuStreamSynchronize", stream)
    driver.call("cuStreamDestroy", stream)
    return int(slab)


pinned = Pool(_allocate_pinned, slab_bytes=1 << 20)


@cache
def zeros(device: int) -> Pool:
    """Returns the pool of device memory that each user has to leave as zeros again."""
    return Pool(_allocate_zeros, slab_bytes=1 << 16)
