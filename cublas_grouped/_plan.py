"""A list of products that is checked, allocated and uploaded once, to be run many times."""

import threading
from typing import Any

from . import _list_dispatch
from ._arguments.lists import Listing
from ._arrays.library import Results
from ._cuda import lifetime
from ._cuda.stream import Stream, identity
from ._errors import BackendError

_NO_RESULTS = Results()


class Plan:
    """What `plan` returns. It keeps its operands alive."""

    __module__ = "cublas_grouped"

    def __init__(self, listing: Listing, backend: object, out: list[Any] | None) -> None:
        prepared = _list_dispatch.prepare(listing, backend, is_plan=True)
        self._call = call = listing.call
        self._memory: list[object] = []
        self._lock = threading.Lock()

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
        self._results = results if out is None else out
        kept = (library.retain(arrays) for library, arrays in call.inputs + call.outputs)
        self._checks = list(filter(None, kept))

    def run(self) -> list[Any]:
        """Multiplies what the operands hold now, on the stream that is current now.

        Returns:
            The same output arrays each time.
        """
        for check in self._checks:
            check()
        self._call.run(_NO_RESULTS, self._work)
        return self._results.copy()

    def _work(self, pointers: Any, stream: Stream | None) -> None:
        # Tables and scratch were made in the order of one stream, and will be freed in it.
        if stream is not None and self._memory and identity(stream.handle) != self._home:
            self._uploaded.precede(stream.handle, stream.is_capturing())
            stream.hold((self._memory, self._uploaded))
        with self._lock:
            for step in self._steps:
                step(stream)
