"""Keeps objects alive until the GPU is done with them, without ever waiting for it."""

import ctypes
import threading
from collections import defaultdict, deque
from functools import cache
from typing import Any

from . import driver

_lock = threading.Lock()
_queued: deque[tuple["Event", object]] = deque()  # an event, and what lives until it has passed
_captured: list[tuple[Any, object]] = []  # a semaphore, and what lives until it is posted
_idle_events: defaultdict[int, list[ctypes.c_void_p]] = defaultdict(list)  # by device
_libc = cache(lambda: ctypes.CDLL(None))
_SEMAPHORE = ctypes.c_uint64 * 4  # sem_t


class Event:
    """The end of the work that is on a stream now. Its device has to be current."""

    def __init__(self, device: int, stream: int) -> None:
        idle = _idle_events[device]
        try:
            self._handle = idle.pop()
        except IndexError:
            flags = driver.bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._handle = ctypes.c_void_p(int(driver.call("cuEventCreate", flags)))
        self._idle = idle
        driver.call_bare("cuEventRecord", self._handle, ctypes.c_void_p(stream))

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._idle.append(self._handle)

    def has_passed(self) -> bool:
        return not driver.entry_point("cuEventQuery")(self._handle)

    def precede(self, stream: int, from_outside_capture: bool = False) -> None:
        """Makes the stream's later work wait for it."""
        handle = ctypes.c_void_p(stream)
        driver.call_bare("cuStreamWaitEvent", handle, self._handle, from_outside_capture)


def hold_for_stream(device: int, stream: int, objects: object) -> None:
    """Until the work that is now on `stream` has run. Later calls do the releasing."""
    event = Event(device, stream)
    with _lock, driver.outside_capture():
        while _queued and _queued[0][0].has_passed():
            _queued.popleft()
        _queued.append((event, objects))


def hold_for_graph(stream: int, objects: object) -> None:
    """Until the graph that `stream` is capturing, and every executable made of it, is destroyed.

    CUDA reports that from a thread of its own, which must not wait for Python's lock. So the
    callback is the C library's sem_post, and later captures poll the semaphores.
    """
    names, semaphore = driver.bindings(), _SEMAPHORE()
    _libc().sem_init(semaphore, 0, 0)
    with _lock:
        _captured[:] = [entry for entry in _captured if _libc().sem_trywait(entry[0])]
        _captured.append((semaphore, objects))
    post = names.CUhostFn(ctypes.cast(_libc().sem_post, ctypes.c_void_p).value)
    unordered = names.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    token = driver.call("cuUserObjectCreate", ctypes.addressof(semaphore), post, 1, unordered)
    graph = driver.call("cuStreamGetCaptureInfo", stream)[2]
    move = names.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    driver.call("cuGraphRetainUserObject", graph, token, 1, move)
