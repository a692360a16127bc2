"""The stream that one call works on, with the memory that the call borrows."""

import ctypes
from ctypes import c_void_p
from typing import Any, Protocol

from numpy.typing import NDArray

from . import driver, lifetime, pools
from .device import Device

LEGACY_STREAM = 1  # the default stream, under the handle that no compiler setting redefines

_counters: dict[tuple[int, int], pools.Block] = {}


def _query(function: str, stream: c_void_p) -> Any:
    answer = driver.Answer()
    if status := driver.entry_point(function)(stream, answer):
        raise driver.failure(function, status)
    return answer[0]


def shared_counters(device: int, stream: int) -> int | None:
    """See `Stream.counters`. None while the stream is capturing, which the default one never is."""
    identity = -1
    if stream != LEGACY_STREAM:
        handle = c_void_p(stream)
        if _query("cuStreamIsCapturing", handle):
            return None
        identity = _query("cuStreamGetId", handle)  # unlike a handle, it is never reused
    key = device, identity
    return (_counters.get(key) or _counters.setdefault(key, pools.zeros(device).take(64))).pointer


class Owner(Protocol):
    """The array library whose stream it is."""

    name: str

    def scratch(self, nbytes: int, stream: "Stream") -> tuple[object, int]: ...


class Stream:
    """Its device has to be current. Call `finish` after the last launch."""

    __slots__ = ("_held", "_scratch", "device", "handle", "owner")

    def __init__(self, handle: int, device: Device, owner: Owner) -> None:
        self.handle = handle
        self.device = device
        self.owner = owner
        self._scratch: list[object] = []
        self._held: list[object] = []

    def is_capturing(self) -> bool:
        return bool(_query("cuStreamIsCapturing", c_void_p(self.handle)))

    def hold(self, value: object) -> None:
        """Keeps `value` alive for as long as this call's work may run."""
        self._held.append(value)

    def scratch(self, nbytes: int) -> int:
        """Memory from the caller's allocator, which reuses it only in this stream's order."""
        memory, pointer = self.owner.scratch(nbytes, self)
        self._scratch.append(memory)
        return pointer

    def upload(self, data: bytes) -> int:
        """Copies `data` to scratch memory, asynchronously."""
        block, pointer = pools.pinned.take(len(data)), self.scratch(len(data))
        ctypes.memmove(block.pointer, data, len(data))
        self.hold(block)
        driver.call("cuMemcpyHtoDAsync", pointer, block.pointer, len(data), self.handle)
        return pointer

    def download(self, pointer: int, array: NDArray[Any]) -> None:
        """Fills `array`, and so waits for the stream."""
        driver.call("cuMemcpyDtoHAsync", array.ctypes.data, pointer, array.nbytes, self.handle)
        driver.call("cuStreamSynchronize", self.handle)

    def counters(self) -> int:
        """64 bytes of zeros that no concurrent launch uses, and that a kernel leaves as zeros.

        Launches on one stream share them. A graph may run on any stream, so it gets its own.
        """
        if pointer := shared_counters(self.device.index, self.handle):
            return pointer
        block = pools.zeros(self.device.index).take(64)
        self.hold(block)
        return block.pointer

    def finish(self) -> None:
        if self._held or self._scratch:
            if self.is_capturing():
                lifetime.hold_for_graph(self.handle, (self._held, self._scratch))
            elif self._held:
                lifetime.hold_for_stream(self.handle, self._held)


def order(earlier: int, later: int) -> None:
    """Makes the stream `later` wait for the work that is now on the stream `earlier`."""
    event = lifetime.record_event(earlier)
    driver.call("cuStreamWaitEvent", later, event, 0)
    driver.call("cuEventDestroy", event)
