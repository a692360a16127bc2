"""The stream that one call works on, with the memory that the call borrows."""

from collections.abc import Callable
from ctypes import c_char, c_uint64, c_void_p
from typing import Any, Protocol

from numpy.typing import NDArray

from . import driver, lifetime, pools
from .device import Device
from .tape import Tape

LEGACY_STREAM = 1  # the default stream, under the handle that no compiler setting redefines

NO_ADDRESSES = range(0)

_TABLE_ALIGNMENT = 128  # tensor maps need 64
_MOST_SHARED = 4096  # nothing tells when a stream is gone, so its counters stay for good

Bytes = bytes | memoryview

_counters: dict[tuple[int, int | None], pools.Block] = {}


def _query(function: str, stream: c_void_p) -> Any:
    answer = driver.Answer()
    if status := driver.entry_point(function)(stream, answer):
        raise driver.failure(function, status)
    return answer[0]


def identity(stream: int) -> int | None:
    """Returns a number for the stream that, unlike its handle, is never reused, or None while it is
    capturing.
    """
    if stream == LEGACY_STREAM:  # it cannot capture
        return -1
    handle = c_void_p(stream)
    return None if _query("cuStreamIsCapturing", handle) else int(_query("cuStreamGetId", handle))


class Owner(Protocol):
    """States what a stream needs of the array library that it belongs to."""

    name: str

    def scratch(self, nbytes: int, stream: "Stream") -> tuple[object, int]: ...

    def intermediate(self, nbytes: int, stream: "Stream") -> tuple[object, int]: ...

    def reserves_scratch(self) -> bool: ...


class Stream:
    """Lends memory to one call's launches.

    Its device has to be current. Call `finish` after the last launch.
    """

    __slots__ = ("_held", "_scratch", "_workspace", "device", "handle", "idle", "owner")

    def __init__(self, handle: int, device: Device, owner: Owner) -> None:
        self.handle = handle
        self.device = device
        self.owner = owner
        self.idle = NO_ADDRESSES  # memory of the call's that holds nothing for now
        self._scratch: list[object] = []
        self._held: list[object] = []
        self._workspace = 0

    def is_capturing(self) -> bool:
        return identity(self.handle) is None

    def hold(self, value: object) -> None:
        """Keeps `value` alive for as long as this call's work may run."""
        lifetime.in_progress[id(self._held)] = self._held
        self._held.append(value)

    def hold_if_capturing(self, value: object) -> None:
        """Keeps `value` alive for as long as the graph that is being captured, if there is one.

        It is for another library's temporary array. Outside a capture, that library reuses its
        memory only in the order of its stream, which is safe.
        """
        if self.is_capturing():
            self.hold(value)

    def scratch(self, nbytes: int) -> int:
        """Returns memory from the caller's allocator, which reuses it in this stream's order."""
        if type(self.handle) is Tape:
            return self.handle.scratch(nbytes)
        memory, pointer = self.owner.scratch(nbytes, self)
        self._scratch.append(memory)
        return pointer

    def brief_scratch(self, nbytes: int) -> int:
        """Returns memory that only the next product uses, from the `idle` if there is enough."""
        return self.idle.start if nbytes <= len(self.idle) else self.scratch(nbytes)

    def can_spare(self, nbytes: int) -> bool:
        """Returns whether there is room for scratch memory that would only save time."""
        return type(self.handle) is not Tape or nbytes <= self.handle.spare_bytes

    def workspace(self, nbytes: int) -> int:
        """Returns scratch memory that all of this call's steps may use in turn.

        Its size never changes.
        """
        self._workspace = self._workspace or self.scratch(nbytes)
        return self._workspace

    def upload(self, *parts: Bytes, to: int = 0) -> int:
        """Copies the parts end to end and asynchronously, by default to scratch memory."""
        if type(self.handle) is Tape:
            return self.handle.upload(parts)
        nbytes = sum(map(len, parts))
        block, pointer = pools.pinned.take(nbytes), to or self.scratch(nbytes)
        pinned = memoryview((c_char * block.nbytes).from_address(block.pointer)).cast("B")
        for part in parts:
            pinned[: len(part)], pinned = part, pinned[len(part) :]
        self.hold(block)
        arguments = map(c_uint64, (pointer, block.pointer, nbytes, self.handle))
        driver.call_bare("cuMemcpyHtoDAsync_v2", *arguments)
        return pointer

    def table(self, *parts: Bytes) -> c_uint64:
        """Uploads a table.

        Unlike that of `upload`, its address has to be right only once an enqueued step runs.
        """
        return c_uint64(self.upload(*parts))

    def enqueue(self, step: "Step") -> None:
        step(self)

    def download(self, pointer: int, array: NDArray[Any]) -> None:
        """Fills `array`, and so waits for the stream."""
        driver.call("cuMemcpyDtoHAsync", array.ctypes.data, pointer, array.nbytes, self.handle)
        driver.call("cuStreamSynchronize", self.handle)

    def counters(self) -> int:
        """Returns 64 bytes of zeros that no concurrent launch uses, and that a kernel leaves as
        zeros.

        Launches on one stream share them. A graph may run on any stream, so it gets its own,
        as does a launch on a stream that came too late for shared ones.
        """
        if type(self.handle) is Tape:
            return self.handle.counters()
        number = -1 if self.handle == LEGACY_STREAM else identity(self.handle)
        if block := _counters.get(key := (self.device.index, number)):
            return block.pointer
        block = pools.zeros(self.device.index).take(64)
        if number is not None and len(_counters) < _MOST_SHARED:
            return _counters.setdefault(key, block).pointer
        self.hold(block)
        return block.pointer

    @property
    def memory(self) -> list[object]:
        """The owners of all scratch memory so far."""
        return self._scratch

    def finish(self) -> None:
        """Hands what the call has borrowed to what outlives its work: the stream, or a graph."""
        if self._held or self._scratch:
            if self.is_capturing():
                scratch = None if self.owner.reserves_scratch() else self._scratch
                lifetime.hold_for_graph(self.handle, (self._held, scratch))
            elif self._held:
                lifetime.hold_for_stream(self.device.index, self.handle, self._held)
            lifetime.in_progress.pop(id(self._held), None)
        if lifetime.graphs:
            lifetime.release_graphs()


Step = Callable[[Stream], None]  # launches work, and allocates and uploads nothing


class Recording(Stream):
    """Keeps steps for later, so that all their tables travel in one upload and they can repeat."""

    __slots__ = ("_addresses", "_nbytes", "_parts", "_steps")

    def __init__(self, stream: Stream) -> None:
        self.handle, self.device, self.owner = stream.handle, stream.device, stream.owner
        self._scratch, self._held = stream._scratch, stream._held
        self._workspace, self.idle = stream._workspace, stream.idle
        self._steps: list[Step] = []
        self._parts: list[Bytes] = []
        self._addresses: list[c_uint64] = []  # from the start of the upload, until it is made
        self._nbytes = 0

    def table(self, *parts: Bytes) -> c_uint64:
        gap = -self._nbytes % _TABLE_ALIGNMENT
        self._parts += bytes(gap), *parts
        self._addresses.append(address := c_uint64(self._nbytes + gap))
        self._nbytes += gap + sum(map(len, parts))
        return address

    def enqueue(self, step: Step) -> None:
        self._steps.append(step)

    def close(self) -> list[Step]:
        """Uploads the tables. The steps need `memory` for as long as they may run."""
        if self._parts:
            pointer = self.upload(*self._parts)
            for address in self._addresses:
                address.value += pointer
        return self._steps


def order(device: int, earlier: int, later: int) -> None:
    """Makes the stream `later` wait for the work that is now on the stream `earlier`."""
    lifetime.Event(device, earlier).precede(later)
