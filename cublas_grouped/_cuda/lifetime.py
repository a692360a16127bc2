"""Keeps objects alive until the GPU is done with them, without ever waiting for it."""

import ctypes
from collections import defaultdict, deque
from functools import cache
from typing import Any

from .._core.locks import new_lock
from . import driver

_lock = new_lock()
_queued: deque[tuple["Event", object]] = deque()  # an event, and what lives until it has passed
_idle_events: defaultdict[int, list[ctypes.c_void_p]] = defaultdict(list)  # by device
_libc = cache(lambda: ctypes.PyDLL(None))

# What calls hold that have not ended yet. If one is interrupted its entry stays, since nothing
# tells what it had enqueued by then.
in_progress: dict[int, object] = {}

# By capture: a semaphore that is posted once the graph is gone, and what lives until then.
graphs: dict[int, tuple[Any, list[object]]] = {}


class Event:
    """Marks the end of the work that is on a stream now. Its device has to be current."""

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
    """Keeps objects alive until the work that is now on `stream` has run.

    Later calls do the releasing.
    """
    event = Event(device, stream)
    with _lock, driver.outside_capture():
        while _queued and _queued[0][0].has_passed():
            _queued.popleft()
        _queued.append((event, objects))


def hold_for_graph(stream: int, objects: object) -> None:
    """Keeps objects alive until the graph that `stream` is capturing, and every executable made of
    it, is destroyed.

    CUDA reports that from a thread of its own, which must not wait for Python's lock. So the
    callback is the C library's sem_post, and `release_graphs` looks at the semaphores.
    """
    names = driver.bindings()
    post = names.CUhostFn(ctypes.cast(_libc().sem_post, ctypes.c_void_p).value)
    unordered = names.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    move = names.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    _, capture, graph, *_ = driver.call("cuStreamGetCaptureInfo", stream)
    with _lock:
        if int(capture) not in graphs:
            graphs[int(capture)] = (own := _semaphore()), []
            for semaphore in own, _destroyed():
                token = driver.call(
                    "cuUserObjectCreate", ctypes.addressof(semaphore), post, 1, unordered
                )
                driver.call("cuGraphRetainUserObject", graph, token, 1, move)
        graphs[int(capture)][1].append(objects)


def release_graphs() -> None:
    """Lets go of what destroyed graphs held. If there are none, it costs one call of C."""
    if _libc().sem_trywait(_destroyed()):
        return
    with _lock:
        gone = [capture for capture, (own, _) in graphs.items() if not _libc().sem_trywait(own)]
        for capture in gone:
            del graphs[capture]
            _unmatched[0] += 1
        if _unmatched[0]:
            _unmatched[0] -= 1
        else:  # the graph's own semaphore is about to be posted
            _libc().sem_post(_destroyed())


def _semaphore() -> Any:
    _libc().sem_init(semaphore := (ctypes.c_uint64 * 4)(), 0, 0)
    return semaphore


_destroyed = cache(_semaphore)  # posted once for each graph
_unmatched = [0]  # graphs that were released before their post there was taken
