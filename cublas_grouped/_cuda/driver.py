"""Calls into the CUDA driver, with failures turned into BackendError."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from .._core.errors import BackendError

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

Answer = ctypes.c_uint64 * 1  # for an entry point's result; cheaper than a reference to a scalar


@cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def failure(function: str, status: int) -> BackendError:
    return BackendError(f"{function} failed with {bindings().CUresult(status).name}.")


def call(function: str, *arguments: object) -> Any:
    """Returns what the function gives besides its status: one value bare, else a list."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        raise failure(function, status)
    return results[0] if len(results) == 1 else results


@cache
def entry_point(function: str, may_block: bool = False) -> Callable[..., int]:
    """Returns the bare C function, for the few calls of a warm launch: no conversions, and no
    check.

    A Python int is passed as a C int, so pointers have to be ctypes objects.
    """
    library = ctypes.CDLL if may_block else ctypes.PyDLL  # only the first releases Python's lock
    return getattr(library("libcuda.so.1"), function)  # type: ignore[no-any-return]


def address_of(function: str) -> int:
    return ctypes.cast(entry_point(function), ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def call_bare(function: str, *arguments: object) -> None:
    """Calls the driver through `entry_point`, in a third of the time of `call`."""
    if status := entry_point(function, True)(*arguments):
        raise failure(function, status)


class outside_capture:
    """Permits allocations and queries, which a graph capture on any thread otherwise forbids."""

    def __enter__(self) -> None:
        self._mode = Answer(_RELAXED_CAPTURE)
        call_bare("cuThreadExchangeStreamCaptureMode", self._mode)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        call_bare("cuThreadExchangeStreamCaptureMode", self._mode)


class Context:
    """Makes a device current within a `with` block, and restores what was current before."""

    def __init__(self, device: int) -> None:
        primary = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))
        self._handle = ctypes.c_void_p(int(primary))
        self._popped = ctypes.byref(ctypes.c_void_p())
        self._get_current = entry_point("cuCtxGetCurrent")
        self._push = entry_point("cuCtxPushCurrent_v2")
        self._pop = entry_point("cuCtxPopCurrent_v2")

    def is_current(self) -> bool:
        current = Answer()
        self._get_current(current)
        return bool(current[0] == self._handle.value)

    def restore(self) -> None:
        """Makes the device current again within the block, after code that may have left it."""
        call_bare("cuCtxSetCurrent", self._handle)

    def __enter__(self) -> None:
        if status := self._push(self._handle):
            raise failure("cuCtxPushCurrent", status)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._pop(self._popped)


context = cache(Context)
