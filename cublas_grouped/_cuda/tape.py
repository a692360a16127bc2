"""Records a call's work in place of doing it, for `program` to make something that repeats it."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.errors import BackendError
from .._core.problem import round_up
from .tensor_maps import maps_in

_ALIGNMENT = 256


class Block(NamedTuple):
    """Holds a copy of a parameter or a table, and each of its tensor maps' offset and address."""

    data: bytes
    maps: list[tuple[int, int]]

    @classmethod
    def of(cls, *parts: Any) -> "Block":
        data, maps = bytearray(), []
        for part in parts:
            maps += [(len(data) + offset, pointer) for offset, pointer in maps_in(part)]
            data += bytes(part)
        return cls(bytes(data), maps)


class Kernel(NamedTuple):
    """Records one launch."""

    launcher: Any  # which has the function, and keeps the launch's attributes
    configuration: bytes
    parameters: list[Block]


class Table(NamedTuple):
    """Records one upload."""

    pointer: int
    contents: Block


class Zeros(NamedTuple):
    """Records that some memory is cleared."""

    pointer: int
    nbytes: int


class Tape(int):
    """Stands for the handle of a stream that is not capturing. Its scratch memory is given to it.

    Without `has_counters` a ragged kernel takes its tiles in turn, which saves clearing any.
    """

    steps: list[Kernel | Table | Zeros]
    _next: int
    _end: int
    _counters: int | None

    def __new__(cls, scratch: int, nbytes: int, has_counters: bool) -> "Tape":
        tape = super().__new__(cls, 1)
        tape.steps, tape._next, tape._end = [], scratch, scratch + nbytes
        tape._counters = None if has_counters else 0
        return tape

    @property
    def spare_bytes(self) -> int:
        return self._end - self._next

    def scratch(self, nbytes: int) -> int:
        if nbytes > self.spare_bytes:
            raise BackendError(
                f"This call needs {nbytes} bytes of scratch memory, but its program has only "
                f"{self.spare_bytes}. Compile or export the program again."
            )
        pointer = self._next
        self._next += round_up(nbytes, _ALIGNMENT)
        return pointer

    def counters(self) -> int:
        if self._counters is None:
            self._counters = self.scratch(64)
            self.steps.append(Zeros(self._counters, 64))
        return self._counters

    def upload(self, parts: Sequence[Any]) -> int:
        contents = Block.of(*parts)
        pointer = self.scratch(round_up(len(contents.data), 16))
        self.steps.append(Table(pointer, contents))
        return pointer

    def launch(self, launcher: Any, configuration: ctypes.Structure, parameters: Any) -> None:
        self.steps.append(Kernel(launcher, bytes(configuration), list(map(Block.of, parameters))))
