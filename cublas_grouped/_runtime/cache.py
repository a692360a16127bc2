"""The one cache of plans. Whatever runs a plan holds it, so eviction frees nothing in use."""

from itertools import count
from typing import Any

from .._core.locks import new_lock

CAPACITY = 1 << 17  # in pairs of a list, which take about a kilobyte each
_LEAST_COST = 64

clock = count().__next__


class Entry:
    """Holds a plan, with its share of the capacity and the time of its last use."""

    __slots__ = ("cost", "plan", "used")

    def __init__(self, plan: Any, cost: int) -> None:
        self.plan, self.cost, self.used = plan, cost, clock()


# A hit stamps its entry. An ordered dictionary would hash the key a second time.
entries: dict[object, Entry] = {}
recent = [0] * 4093  # the hashes of keys
_lock, _total = new_lock(), 0


def is_repeated(key: object) -> bool:
    """Returns whether a key has been asked about lately, and notes it.

    Keeping a plan that is never wanted again would only cost time. A key with a NumPy array in it
    never counts as repeated.
    """
    try:
        number = hash(key)
    except TypeError:
        return False
    is_known, recent[number % len(recent)] = recent[number % len(recent)] == number, number
    return is_known


def find(key: object) -> Any:
    """Returns the plan under a key, or None, and marks it as used."""
    if (entry := entries.get(key)) is None:
        return None
    entry.used = clock()
    return entry.plan


def add(key: object, plan: Any, pairs: int = 0) -> None:
    """Keeps a plan.

    If the cache is full, the least recently used go, a quarter at a time. The newest always stays.
    """
    global _total
    cost = max(pairs, _LEAST_COST)
    with _lock:
        _total += cost - (entries[key].cost if key in entries else 0)
        entries[key] = Entry(plan, cost)
        if _total > CAPACITY:
            _total = sum(entry.cost for entry in entries.values())
            for old, entry in sorted(entries.items(), key=lambda item: item[1].used)[:-1]:
                if _total > CAPACITY * 3 // 4:
                    del entries[old]
                    _total -= entry.cost
