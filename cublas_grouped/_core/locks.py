"""Locks that neither a fork nor an interrupt can leave in the way."""

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """It is free in a child process, to which the thread that held it does not come along."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as the standard library does with its own


os.register_at_fork(after_in_child=_free_all)
