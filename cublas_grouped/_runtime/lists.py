"""Prepares and runs any list."""

from collections.abc import Sequence
from typing import Any

from .._arguments import lists
from .._arguments.list_options import Settings
from .._arguments.listing import Listing
from .._arrays.library import NO_RESULTS
from .._core.pairs import A, B
from .._cuda.stream import Stream
from . import cache, like_list, list_parts, warm_list
from .list_parts import Part


def prepare(listing: Listing) -> list[Part]:
    """Returns the parts of a list that is to be run many times."""
    return list_parts.prepare(listing.parts, listing.call.gpu(), listing.settings.backend, True)


def multiply_if_warm(given: Sequence[Any], settings: Settings) -> list[Any] | None:
    """Returns the results of a list that repeats an earlier one or is like it, and otherwise None.

    It takes no list that a framework has to see.
    """
    if not (type(given[A]) is type(given[B]) is list and given[A] and given[B]):
        return None
    try:
        same = cache.find(warm_list.key_of(given, settings))
    except TypeError:  # an option is a list
        same = None
    return (same and same(given)) or like_list.multiply_if_alike(given, settings)


def check_and_multiply(given: Sequence[Any], settings: Settings) -> Any:
    """Multiplies gathered arrays that have memory, and returns what `grouped_gemm` does."""
    listing = lists.parse(given, settings)
    call, new, by_types = listing.call, listing.new, listing.parts
    allocation = new.allocation(call) if new else NO_RESULTS
    launch = list_parts.launch_of_call(by_types, device := call.gpu(), settings.backend)
    if by_types and device and type(given[A]) is type(given[B]) is list:
        like_list.remember(listing)
        if cache.is_repeated((listing.a.addresses, listing.b.addresses, settings)):
            warm_list.remember(listing, allocation, launch)

    def work(made: Any, stream: Stream | None) -> None:
        launch(listing.values(made), stream)

    arrays = call.run(allocation, work) if by_types or allocation.shapes else []
    return new.returned(arrays) if new else lists.returned_out(given)
