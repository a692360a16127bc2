"""Prepares and runs any list."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from .._arguments import lists
from .._arguments.list_options import Settings
from .._arguments.listing import Listing
from .._arrays.library import NO_RESULTS
from .._backends import select
from .._backends.common import ListLaunch
from .._backends.cpu import lists as cpu_lists
from .._core.columns import Column
from .._core.pairs import A, B, Values
from .._core.problem import HOST
from .._cuda import driver
from .._cuda.stream import Recording, Stream
from . import cache, like_list, warm_list


class Part(NamedTuple):
    """The share of a list that one backend runs in one go."""

    backend: str
    positions: Column | None  # of its pairs in the list, or None for all
    launch: ListLaunch


def prepare(listing: Listing, is_reused: bool = False) -> list[Part]:
    """Chooses the backends, and has them do all that does not depend on the pairs' values."""
    device = listing.call.gpu()
    if device and not (context := driver.context(device.index)).is_current():
        with context:
            return prepare(listing, is_reused)
    parts = []
    for name, pairs in select.for_list(listing.parts, device, listing.settings.backend, is_reused):
        if device:
            launch = select.GPU_BACKENDS[name].lists.prepare(pairs, device, is_reused)
        else:
            launch = partial(cpu_lists.run, pairs)
        parts.append(Part(name, pairs.positions, launch))
    return parts


def launch_all(parts: list[Part], values: Values, stream: Stream | None) -> None:
    for _, positions, launch in parts:
        launch(values.take(positions), stream)


def _one_launch(parts: list[Part]) -> ListLaunch:
    """Returns what makes all launches of a call that is no plan, given all pairs' `Values`."""
    if len(parts) == 1 and parts[0].positions is None:
        return parts[0].launch
    if not parts or parts[0].backend in ("cpu", "cublas"):  # which had better start at once
        return partial(launch_all, parts)

    def with_one_upload(values: Values, stream: Stream) -> None:
        launch_all(parts, values, recording := Recording(stream))
        for step in recording.close():
            step(stream)

    return with_one_upload


def run_warm(given: Sequence[Any], settings: Settings) -> list[Any] | None:
    """Returns the results of a list that repeats an earlier one or is like it, and otherwise None.

    It takes no list that a framework has to see.
    """
    if not (type(given[A]) is type(given[B]) is list and given[A] and given[B]):
        return None
    try:
        same = cache.find(warm_list.key_of(given, settings))
    except TypeError:  # an option is a list
        same = None
    return (same and same(given)) or like_list.run(given, settings)


def run(given: Sequence[Any], settings: Settings) -> Any:
    """Multiplies gathered arrays that have memory, and returns what `grouped_gemm` does."""
    listing = lists.parse(given, settings)
    call, new, by_types = listing.call, listing.new, listing.parts
    allocation = new.allocation(call) if new else NO_RESULTS

    # What keeps coming back keeps its launches. Totals and addresses tell that cheaply.
    is_kept = by_types and call.device != HOST
    if is_kept and cache.is_repeated(by_types[0].totals):
        launch = _find_or_prepare(listing)
    else:
        launch = _one_launch(prepare(listing))
    if is_kept and type(given[A]) is type(given[B]) is list:
        like_list.remember(listing)
        if cache.is_repeated((listing.a.addresses, listing.b.addresses, settings)):
            warm_list.remember(listing, allocation, launch)

    def work(made: Any, stream: Stream | None) -> None:
        launch(listing.values(made), stream)

    arrays = call.run(allocation, work) if by_types or allocation.shapes else []
    return new.returned(arrays) if new else lists.returned_out(given)


def _find_or_prepare(listing: Listing) -> ListLaunch:
    layouts = [pairs.layout() for pairs in listing.parts]
    key = listing.call.device, listing.settings.backend, *layouts
    try:
        launch = cache.find(key)
    except TypeError:  # the columns of many `Blocks` are arrays
        return _one_launch(prepare(listing))
    if launch is None:
        cache.add(key, launch := _one_launch(prepare(listing)), listing.count)
    return launch  # type: ignore[no-any-return]
