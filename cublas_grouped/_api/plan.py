"""A list of products that is checked, allocated and uploaded once, to be run many times."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .._arguments import list_arrays, lists, operands, vectors
from .._arrays.library import Library, Results, UnusableArray
from .._core.errors import BackendError
from .._core.locks import new_lock
from .._core.pairs import OUT
from .._cuda import lifetime
from .._cuda.stream import Stream, identity
from .._runtime import lists as plans

_NO_RESULTS = Results()


class Plan:
    """What `plan` returns. It keeps its operands alive."""

    def __init__(self, given: Sequence[Any], settings: tuple[Any, ...]) -> None:
        given = list_arrays.gather(given)
        matrices, finish = vectors.as_matrices(given, *settings[2:4])
        listing = lists.parse(matrices, settings, is_plan=True)
        prepared = plans.prepare(listing, settings[-1], is_reused=True)
        self._call = call = listing.call
        self._memory: list[object] = []
        self._lock = new_lock()

        def record(pointers: Any, stream: Stream | None) -> None:
            if stream is not None and stream.is_capturing():
                raise BackendError(
                    "A plan cannot be made during a capture. Capture only its run()."
                )
            self._steps = prepared.steps(listing.values, pointers, stream)
            if stream is not None and stream.memory:
                self._memory, self._home = stream.memory, identity(stream.handle)
                self._uploaded = lifetime.Event(call.device, stream.handle)

        results = call.library.run(call, prepared.results, record)
        if results:
            call.outputs.append((call.library, results))
        self._results = listing.returned(results, matrices[OUT])
        if finish:  # the launch has views of the vectors, which would stay behind if those moved
            self._results = finish(self._results)
            for x in (x for some in (*given, self._results) for x in list_arrays.arrays_in(some)):
                if x is not None:
                    library, view = operands.inspect(x, "A vector")
                    call.inputs.append((library, [view.array]))
        by_library: defaultdict[Library, list[Any]] = defaultdict(list)
        for library, arrays in call.inputs + call.outputs:
            by_library[library] += arrays
        watchers = (library.watcher(arrays) for library, arrays in by_library.items())
        self._watchers = list(filter(None, watchers))

    def run(self) -> Any:
        """Multiplies what the operands hold now, on the stream that is current now.

        Returns:
            The same output arrays each time, in the form that `grouped_gemm` gives them.

        Raises:
            TypeError: If an array has come to need a gradient, or has lost its memory.
            ValueError: If one has been given other memory, or another shape or type.
        """
        try:
            for is_in_place in self._watchers:
                if not is_in_place():
                    raise ValueError(
                        "An array of this plan has moved in memory, or changed its shape or type. "
                        "Plan again."
                    )
        except UnusableArray as reason:
            raise TypeError(f"An array of this plan {reason} Then plan again.") from None
        self._call.run(_NO_RESULTS, self._work)
        return list(self._results) if type(self._results) is list else self._results

    def _work(self, pointers: Any, stream: Stream | None) -> None:
        # Tables and scratch were made in the order of one stream, and will be freed in it.
        if stream is not None and self._memory and identity(stream.handle) != self._home:
            self._uploaded.precede(stream.handle, stream.is_capturing())
            stream.hold((self._memory, self._uploaded))
        with self._lock:
            for step in self._steps:
                step(stream)
