"""The plan of any list."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._arguments import lists
from .._arguments.lists import Listing
from .._arrays.library import Call, Results
from .._backends import cpu, select
from .._backends.common import ListLaunch
from .._core.dtypes import TYPES
from .._core.pairs import COLUMNS, KIND, OUT, ROWS, SIZES, Integers, Values
from .._cuda import driver
from .._cuda.stream import Recording, Stream
from . import cache


class ListPlan(NamedTuple):
    results: Results
    launches: list[ListLaunch]
    starts: Integers | None  # of the results in bytes, if they are one buffer

    def run(self, call: Call, values: Values) -> list[Any]:
        """Returns the new results, if there is no `out`."""

        def work(pointers: Any, stream: Stream | None) -> None:
            for step in self.steps(values, pointers, stream):
                step(stream)

        return call.run(self.results, work) if self.launches or self.results.shapes else []

    def steps(
        self, values: Values, pointers: Any, stream: Stream | None
    ) -> Sequence[Callable[[Any], None]]:
        """Does all that has to be done once, given the results' pointers, and returns the rest."""
        if pointers:
            values[:, OUT] = pointers if self.starts is None else self.starts + pointers[0]
        if stream is None:
            return [partial(launch, values) for launch in self.launches]
        recording = Recording(stream)
        for launch in self.launches:
            launch(values, recording)
        return recording.close()


def prepare(listing: Listing, backend: str, is_reused: bool) -> ListPlan:
    call, (by_types, outs) = listing.call, lists.check(listing)
    device, results, starts = call.gpu(), Results(), None
    parts = select.for_list(by_types, device, backend, is_reused)
    if OUT not in listing.roles:
        if (nbytes := (outs[ROWS] * outs[COLUMNS]) @ SIZES[outs[KIND]].astype(float)) >= 2**62:
            raise MemoryError(f"The results would take {nbytes:.3g} bytes.")
        if dtype := listing.buffer_type:
            starts = lists.starts_in_buffer(outs)
            shape = listing.stack_shape or (int(nbytes) // dtype.size,)
            results = call.library.results([shape], [dtype], call.device)
        else:
            shapes = list(zip(outs[ROWS].tolist(), outs[COLUMNS].tolist(), strict=True))
            dtypes = list(map(TYPES.__getitem__, outs[KIND].tolist()))
            results = call.library.results(shapes, dtypes, call.device)
    if device is None:
        return ListPlan(results, [partial(cpu.run_list, pairs) for _, pairs in parts], starts)
    with driver.context(device.index):
        methods = ((select.GPU_BACKENDS[name].lists, pairs) for name, pairs in parts)
        launches = [method.prepare(pairs, device, is_reused) for method, pairs in methods]
    return ListPlan(results, launches, starts)


def run(listing: Listing, backend: str) -> list[Any]:
    """`Blocks` are planned so quickly that their plans are not worth looking up."""
    key = None if listing.has_blocks else (listing.key(), backend)
    if (plan := cache.find(key)) is None:
        plan = prepare(listing, backend, is_reused=False)
        if key:
            cache.add(key, plan, len(listing.values))
    return plan.run(listing.call, listing.values)  # type: ignore[no-any-return]
