"""Locks that neither a fork nor an interrupt can leave in the way."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """Returns a lock that is free in a child process, to which the thread that held it does not
    come along.
    """
    _locks.add(lock := threading.RLock())
    return lock


def once(function: _Function) -> _Function:
    """Makes a function run once for each set of arguments, and return that result from then on.

    `functools.cache` alone lets two threads that call at the same time both run the function. Here
    the second waits for the first one's result.
    """
    cached, lock = cache(function), new_lock()

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        with lock:
            return cached(*arguments)

    return cast(_Function, wrapper)


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as the standard library does with its own


os.register_at_fork(after_in_child=_free_all)
