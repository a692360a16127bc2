"""Prepares the launches of a list, keeps them for the next list like it, and runs them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from ._arguments import lists, options
from ._arguments.lists import Listing
from ._arrays.library import Call, Packing, Results
from ._backends import cpu
from ._cuda import driver
from ._cuda.stream import Recording, Stream
from ._dispatch import device_of
from ._dtypes import FLOAT32
from ._list_choice import LIST_BACKENDS, choose
from ._locks import new_lock
from ._pairs import COLUMNS, KIND, OUT, ROWS, Values

# A cache is bounded in pairs, which take up to two kilobytes each.
_CACHED_PAIRS, _LEAST_CHARGE = 1 << 15, 64

_Entry = TypeVar("_Entry")


class Prepared(NamedTuple):
    results: Results
    launches: list[Callable[[Values, Any], None]]
    has_float32: bool

    def run(self, call: Call, values: Values) -> list[Any]:
        """Returns the new results, if there is no `out`."""

        def work(pointers: Any, stream: Stream | None) -> None:
            for step in self.steps(values, pointers, stream):
                step(stream)

        return call.run(self.results, work) if len(values) else []

    def steps(
        self, values: Values, pointers: Any, stream: Stream | None
    ) -> Sequence[Callable[[Any], None]]:
        """Does all that has to be done once, given the results' pointers, and returns the rest."""
        if len(pointers):
            values[:, OUT] = pointers
        if stream is None:
            return [partial(launch, values) for launch in self.launches]
        recording = Recording(stream)
        for launch in self.launches:
            launch(values, recording)
        return recording.close()


class Cache(Generic[_Entry]):
    """Starts afresh when it is full. A list that is too long for it stays alone, until the next."""

    def __init__(self) -> None:
        self.entries: dict[object, _Entry] = {}
        self._charge, self._lock = 0, new_lock()

    def add(self, key: object, entry: _Entry, pairs: int) -> None:
        with self._lock:
            if self._charge + pairs > _CACHED_PAIRS:
                self.entries, self._charge = {}, 0
            self.entries[key] = entry
            self._charge += max(pairs, _LEAST_CHARGE)


_cache: Cache[Prepared] = Cache()


def prepare(listing: Listing, backend: object, is_plan: bool, is_packed: bool = True) -> Prepared:
    call, (by_types, outs) = listing.call, lists.check(listing)
    device, results = device_of(call), Results()
    parts = choose(by_types, device, backend, is_plan).parts
    if OUT not in listing.roles and len(listing.values):
        packing = Packing.of(outs[ROWS], outs[COLUMNS], outs[KIND])
        if is_packed:
            results = call.library.packed_results(packing, call.device)
        else:
            results = call.library.results(packing.shapes, packing.dtypes, call.device)
    launches: list[Callable[[Values, Any], None]]
    if device is None:
        launches = [partial(cpu.run_list, pairs) for _, pairs in parts]
    else:
        with driver.context(device.index):
            launches = [LIST_BACKENDS[name].prepare(pairs, device) for name, pairs in parts]
    return Prepared(results, launches, any(pairs.operand is FLOAT32 for pairs in by_types))


def find(listing: Listing, backend: object, is_packed: bool = True) -> tuple[Prepared, bool]:
    """Also says whether a list like this has been seen before."""
    options.check_backend(backend)
    key = listing.key(), backend, is_packed
    if known := _cache.entries.get(key):
        return known, True
    prepared = prepare(listing, backend, False, is_packed)
    _cache.add(key, prepared, len(listing.values))
    return prepared, False
