"""Recognises the very same list again, so that it need not be read and checked once more."""

from collections.abc import Sequence
from typing import Any

from .._arguments.list_options import Settings
from .._arguments.listing import Listing
from .._arrays.library import Call, Results
from .._backends.common import ListLaunch
from .._core.dtypes import FLOAT32
from .._core.pairs import OUT, A
from .._cuda.stream import Stream
from . import cache, guard


def key_of(given: Sequence[Any], settings: Settings) -> object:
    """Returns what a list is looked up by. Both operands have to be lists that are not empty."""
    lefts, rights, outs, biases = given
    spellings = type(outs), type(biases), type(settings.trans_a), type(settings.trans_b)
    return id(lefts[0]), id(rights[-1]), spellings, settings


def _flat(given: Sequence[Any]) -> list[Any] | None:
    """Returns all arrays in one list, or None if the roles have different numbers of them."""
    lefts, rights, outs, biases = given
    if len(rights) != len(lefts) or (biases is not None and len(biases) != len(lefts)):
        return None
    return [*lefts, *rights, *(biases or ()), *(outs or ())]


def remember(listing: Listing, allocation: Results, launch: ListLaunch) -> None:
    """Caches a function that takes the arrays of this call, and returns its results or else None.

    No array is kept alive.
    """
    given, library, device = listing.given, listing.call.library, listing.call.device
    if not all(x is None or type(x) is list for x in given):
        return
    if type(listing.settings.sum_into) not in (type(None), tuple, range):  # a tensor may change
        return
    arrays = _flat(given) or []
    has_float32 = any(pairs.operand is FLOAT32 for pairs in listing.parts)
    are_the_same = guard.same_arrays(listing.call, arrays, has_float32, listing.settings.precision)
    if are_the_same is None:
        return
    lengths = len(given[A]), len(arrays)
    new, count = listing.new, len(allocation.shapes)
    latest = (0,) * count, listing.values((0,) * count)

    def work(made: Any, stream: Stream) -> None:
        """Launches into the results that were `made`, with the last `Values` if they still fit.

        Allocators tend to repeat addresses, and the very same `Values` are not packed again.
        """
        nonlocal latest
        addresses, values = latest
        if new and made != addresses:
            _, values = latest = made, values.with_out(new.addresses(made))
        launch(values, stream)

    def run_if_same(now: Sequence[Any]) -> list[Any] | None:
        flat = _flat(now)
        if not (flat and (len(now[A]), len(flat)) == lengths and are_the_same(flat)):
            return None
        call = Call(library, device)
        if new:
            return call.run(allocation, work)
        call.outputs.append((library, now[OUT]))
        call.run(allocation, work)
        return list(now[OUT])

    cache.add(key_of(given, listing.settings), run_if_same, len(given[A]))
