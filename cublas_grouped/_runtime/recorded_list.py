"""The launches of a `Plan`, whose tables are uploaded once."""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from functools import partial
from typing import Any

from .._core import columns
from .._core.errors import BackendError
from .._core.locks import new_lock
from .._core.pairs import Movable, Values
from .._cuda import lifetime
from .._cuda.stream import Recording, Stream, identity
from .list_parts import Part, launch_all


class RecordedList:
    """Records the launches of some parts, and makes them again on any stream.

    Args:
        buffers: The address of each role's buffer, for those that may be replaced. Only `portable`
            reads addresses on the GPU, so with any other backend none `is_movable`.
    """

    def __init__(
        self, parts: list[Part], values: Values, buffers: dict[int, int], stream: Stream | None
    ) -> None:
        self._lock, self._memory = new_lock(), list[object]()
        self.is_movable = stream is not None and all(part.backend == "portable" for part in parts)
        self._buffers = {role: c_int64() for role in buffers} if self.is_movable else {}
        self._steps: Sequence[Callable[[Any], None]] = [partial(launch_all, parts, values)]
        if stream is None:
            return
        if stream.is_capturing():
            raise BackendError(
                "A plan cannot be made during a capture. Capture only its run(), after one like it."
            )
        described = list(values)
        for role, cell in self._buffers.items():
            starts = columns.compacted(columns.shifted(values[role], -buffers[role]))
            described[role] = Movable(starts, cell)
        launch_all(parts, Values._make(described), recording := Recording(stream))
        self._steps = recording.close()
        if stream.memory:
            self._memory, self._home = stream.memory, identity(stream.handle)
            self._uploaded = lifetime.Event(stream.device.index, stream.handle)

    def replay(self, buffers: dict[int, int], stream: Stream | None) -> None:
        """Makes the recorded launches, given the address of each role's buffer for this run."""
        # Tables and scratch were made in the order of one stream, and will be freed in it.
        if stream is not None and self._memory and identity(stream.handle) != self._home:
            self._uploaded.precede(stream.handle, stream.is_capturing())
            stream.hold((self._memory, self._uploaded))
        with self._lock:
            for role, cell in self._buffers.items():
                cell.value = buffers[role]
            for step in self._steps:
                step(stream)
