"""Turns a call into calls of the driver that need no Python, on whichever buffers they are given.

A program is an image of all their arguments. Whoever runs it copies that, adds an address to some
of its words, and makes the calls that start it. See _frameworks/xla_handler.ll.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_uint32, c_uint64
from itertools import accumulate

import numpy as np

from .._core.problem import round_down
from . import driver
from .compiler import Variant
from .device import Device
from .launch import Configuration, Launcher
from .tape import Block, Kernel, Table, Tape, Zeros

IMAGE, STREAM, FIRST_BUFFER = range(3)  # what is added to a word
WRITER = Variant("write_table")

_CHUNK_BYTES = 3968  # `Chunk` in write_table.cu. It parts no tensor map.
_FAR = 1 << 44  # where the buffers are said to lie, and then twice as far

Word = int | tuple[int, int]  # a constant, or what it counts from and how far


class Program:
    """Holds one call as calls of the driver.

    `run` makes that call on buffers at the given addresses, the last of which is for scratch.

    It is recorded twice, with all buffers moved. The words that move with them are addresses.
    """

    def __init__(
        self,
        run: Callable[[list[int], Tape], None],
        nbytes: Sequence[int],
        device: Device,
        has_counters: bool,
    ) -> None:
        self._starts = list(
            accumulate((round_down(n + 512, 256) for n in nbytes[:-1]), initial=_FAR)
        )
        self._image, self._device = bytearray(), device
        self._relocations: list[tuple[int, int]] = []
        self._calls: list[tuple[str, Sequence[Word]]] = []
        self._launchers: list[Launcher] = []

        def record(shift: int) -> list[Kernel | Zeros]:
            pointers = [start + shift for start in self._starts]
            run(pointers, tape := Tape(pointers[-1], nbytes[-1], has_counters))
            return list(self._without_tables(tape.steps))

        for step, moved in zip(record(0), record(_FAR), strict=True):
            if isinstance(step, Zeros):
                arguments = self._address(step.pointer), 0, step.nbytes, (STREAM, 0)
                self._calls.append(("cuMemsetD8Async", arguments))
            else:
                assert isinstance(moved, Kernel)
                self._launch(step, moved)

        words = [
            x for name, given in self._calls for x in (driver.address_of(name), *given, 0, 0)[:5]
        ]
        self.first_call, self.calls = self._words(words), len(self._calls)
        self.image = bytes(self._image) + bytes(-len(self._image) % 64)
        self.relocations = np.array(self._relocations, np.uint32).tobytes()

    def _without_tables(self, steps: Sequence[Kernel | Table | Zeros]) -> Iterator[Kernel | Zeros]:
        """Replaces each table with kernels that write it, since a graph keeps no host memory.

        A list's kernel reads its table before it waits for earlier grids, as it may after a copy.
        So the kernel that follows a writer does not overlap it.
        """
        follows_writer = False
        for step in steps:
            if isinstance(step, Table):
                yield from self._writers(step)
                follows_writer = True
            elif isinstance(step, Kernel) and follows_writer:
                configuration = Configuration.from_buffer_copy(step.configuration)
                configuration.attribute_count = 0
                yield step._replace(configuration=bytes(configuration))
                follows_writer = False
            else:
                yield step

    def _writers(self, table: Table) -> Iterator[Kernel]:
        """Returns the launches that take a table as their parameters, and store it."""
        data, maps = table.contents
        writer = Launcher(WRITER, self._device, [], 1, _CHUNK_BYTES // 16)
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            own = [(at - start, to) for at, to in maps if 0 <= at - start < _CHUNK_BYTES]
            rest = map(Block.of, (c_uint64(table.pointer + start), c_uint32(len(chunk))))
            parameters = [Block(chunk.ljust(_CHUNK_BYTES, b"\0"), own), *rest]
            yield Kernel(writer, bytes(writer.configuration), parameters)

    def _launch(self, kernel: Kernel, moved: Kernel) -> None:
        pairs = zip(kernel.parameters, moved.parameters, strict=True)
        parameters = self._words([(IMAGE, self._block(*pair)) for pair in pairs])
        configuration = self._place(kernel.configuration)
        self._relocate(configuration + Configuration.stream.offset, STREAM, 0)
        arguments = (IMAGE, configuration), kernel.launcher.function.value, (IMAGE, parameters)
        self._calls.append(("cuLaunchKernelEx", arguments))
        self._launchers.append(kernel.launcher)

    def _block(self, block: Block, moved: Block) -> int:
        """Places a parameter in the image, notes which of its words are addresses, and returns its
        offset.
        """
        start = self._place(block.data)
        here, there = (np.frombuffer(x.data, np.uint64, len(x.data) // 8) for x in (block, moved))
        is_address = (there - here == _FAR) & (here >= _FAR) & (here < 2 * _FAR)
        for offset, pointer in block.maps:  # which are the driver's own business
            is_address[offset // 8 :][:16] = False
            arguments = (IMAGE, start + offset), self._address(pointer)
            self._calls.append(("cuTensorMapReplaceAddress", arguments))
        for index in is_address.nonzero()[0].tolist():
            self._relocate(start + 8 * index, *self._address(int(here[index])))
        return start

    def _address(self, pointer: int) -> tuple[int, int]:
        index = bisect_right(self._starts, pointer) - 1
        return FIRST_BUFFER + index, pointer - self._starts[index]

    def _place(self, data: bytes) -> int:
        """Appends data to the image on the 64-byte boundary that tensor maps need, and returns its
        offset.
        """
        self._image += bytes(-len(self._image) % 64) + data
        return len(self._image) - len(data)

    def _relocate(self, offset: int, base: int, value: int) -> None:
        self._image[offset : offset + 8] = bytes(c_uint64(value))
        self._relocations.append((offset, base))

    def _words(self, words: Sequence[Word]) -> int:
        start = self._place(b"".join(bytes(c_uint64(x if type(x) is int else 0)) for x in words))
        for index, word in enumerate(words):
            if isinstance(word, tuple):
                self._relocate(start + 8 * index, *word)
        return start
