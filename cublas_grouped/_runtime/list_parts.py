"""Shares the pairs of a checked list out among the backends, and prepares their launches."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from .._backends import select
from .._backends.common import ListLaunch
from .._core.columns import Column, places_of
from .._core.pairs import ROLE_NAMES, Pairs, Values
from .._core.spec import BACKENDS
from .._cuda import driver
from .._cuda.device import Device
from .._cuda.stream import Recording, Stream
from . import cache
from .planning import Description


class Part(NamedTuple):
    """Holds the share of a list that one backend runs in one go."""

    backend: str
    positions: Column | None  # of its pairs in the list, or None for all
    launch: ListLaunch


def prepare(
    by_types: Sequence[Pairs], device: Device | None, backend: str, is_reused: bool
) -> list[Part]:
    """Chooses the backends, and has them do all that does not depend on the pairs' values."""
    if device and not (context := driver.context(device.index)).is_current():
        with context:
            return prepare(by_types, device, backend, is_reused)
    return [
        Part(name, pairs.positions, select.prepare_list(name, pairs, device, is_reused))
        for name, pairs in select.for_list(by_types, device, backend, is_reused)
    ]


def launch_all(parts: list[Part], values: Values, stream: Stream | None) -> None:
    """Launches each part with the values of its own pairs."""
    for _, positions, launch in parts:
        launch(values.take(positions), stream)


def launch_of_call(by_types: Sequence[Pairs], device: Device | None, backend: str) -> ListLaunch:
    """Returns what makes all launches of a call that is no plan, given all pairs' `Values`.

    Shapes that keep coming back keep their launches. Their totals tell that cheaply.
    """
    if not (device and by_types and cache.is_repeated(by_types[0].totals)):
        return _joined(prepare(by_types, device, backend, False))
    key = device, backend, *[pairs.layout() for pairs in by_types]
    try:
        launch = cache.find(key)
    except TypeError:  # the columns of many `Blocks` are arrays
        return _joined(prepare(by_types, device, backend, False))
    if launch is None:
        launch = _joined(prepare(by_types, device, backend, False))
        cache.add(key, launch, sum(pairs.length for pairs in by_types))
    return launch  # type: ignore[no-any-return]


def _joined(parts: list[Part]) -> ListLaunch:
    """Returns one launch for all parts, whose tables travel together if that is worth a wait."""
    if len(parts) == 1 and parts[0].positions is None:
        return parts[0].launch
    if not parts or parts[0].backend in ("cpu", "cublas"):  # which had better start at once
        return partial(launch_all, parts)

    def with_one_upload(values: Values, stream: Stream) -> None:
        launch_all(parts, values, recording := Recording(stream))
        for step in recording.close():
            step(stream)

    return with_one_upload


def describe(
    by_types: Sequence[Pairs], device: Device | None, backend: str, is_reused: bool
) -> Description:
    """Returns what the parts that `prepare` makes would do."""
    parts = select.for_list(by_types, device, backend, is_reused)
    refused = select.refused(list(by_types), device)
    if device is None or not parts:
        names = BACKENDS if backend == "auto" else [backend]
        return Description(next((name for name in names if name not in refused), names[0]), refused)

    works = [pairs.totals.work for _, pairs in parts]
    main, _ = parts[works.index(max(works))]
    copies = [
        f"{ROLE_NAMES[copy.role]}[{pairs.position(place)}] {copy.reason}"
        for name, pairs in parts
        for copy in select.GPU_BACKENDS[name].lists.copies(pairs)
        for place in places_of(copy.where, pairs.length)
    ]
    helpers = [f"{name}, for {pairs.length} of the pairs" for name, pairs in parts if name != main]
    of_cublas = [pairs for name, pairs in parts if name == "cublas"]
    calls = [call for pairs in of_cublas for call in select.cublas_calls(pairs, device)]
    used = frozenset(name for name, _ in parts)
    return Description(main, refused, copies, False, helpers, calls, used)
