"""Keeps objects alive until the GPU is done with them, without ever waiting for it."""

import ctypes
import threading
from collections import deque
from functools import cache
from typing import Any

from . import driver

_lock = threading.Lock()
_queued: deque[tuple[Any, object]] = deque()  # an event, and what lives until it has passed
_captured: list[tuple[Any, object]] = []  # a semaphore, and what lives until it is posted
_libc = cache(lambda: ctypes.CDLL(None))
_SEMAPHORE = ctypes.c_uint64 * 4  # sem_t


def record_event(stream: int) -> Any:
    event = driver.call("cuEventCreate", driver.bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    driver.call("cuEventRecord", event, stream)
    return event


def hold_for_stream(stream: int, objects: object) -> None:
    """Until the work that is now on `stream` has run. Later calls do the releasing."""
    event = record_event(stream)
    with _lock, driver.outside_capture():
        while _queued and not driver.bindings().cuEventQuery(_queued[0][0])[0]:
            driver.call("cuEventDestroy", _queued.popleft()[0])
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
