"""Packs the columns of a list into the table that table.cuh reads, and launches kernels on it."""

import struct
from collections.abc import Callable, Sequence
from ctypes import c_int64, sizeof
from functools import partial
from itertools import accumulate, chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..._core import columns
from ..._core.columns import Column
from ..._core.locks import new_lock
from ..._core.pairs import Movable
from ..._core.problem import round_up
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.stream import Bytes, Stream
from ..._cuda.tape import Tape
from ..._cuda.tensor_maps import MAP_BYTES
from .structs import LISTED_BYTES, List, Pair, locate, packer

_WORD = 8
_FURTHER_COLUMNS = (  # the enum that follows `Pair`
    "order", "first_links", "first_tiles",
    "reduced_first_links", "reduced_links", "reduced_first_blocks",
)  # fmt: skip
_COLUMNS = sizeof(Pair) // _WORD + len(_FURTHER_COLUMNS)
_STORED = 1 << 62  # `kStored`
_REDUCER_THREADS = 256
UNLIMITED = 1 << 32  # as the workers of a kernel that has a block for each tile


def _number(name: str) -> int:
    """Returns a column's number, given its path in `Pair` or its name in the enum."""
    if name in _FURTHER_COLUMNS:
        return sizeof(Pair) // _WORD + _FURTHER_COLUMNS.index(name)
    return locate(Pair, name)[0] // _WORD


_FLOATS = {_number(f"out.{x}.{y}") for x in ("alpha", "beta") for y in ("real", "imaginary")}
_COUNTING = {_number("order"), _number("first_links")}  # by default, so that each pair is a job
_CODES = "".join("d" if number in _FLOATS else "q" for number in range(_COLUMNS))
_pack_head = struct.Struct(f"=6I12x{_CODES}{_COLUMNS}q").pack  # `List`, from `jobs` to `steps`
_pack_start = packer(List, "counters", "uploaded", "partials", "tiles").pack_into
_pack_word = struct.Struct("q").pack_into


class Grid(NamedTuple):
    """Says how a table's work is divided. These are the fields of `List`, in their order."""

    tiles: int
    jobs: int
    tile_columns: int = 0
    reductions: int = 0
    team: int = 0
    k_lanes: int = 0
    link_lanes: int = 0


class Table(NamedTuple):
    head: bytes  # `List`, from `jobs` to `steps`
    parts: list[Bytes]  # the stored columns
    nbytes: int  # of those
    tiles: int
    movable: list[tuple[int, int, c_int64]]  # an offset in `List`, its value, and a buffer to add


def complex_parts(factors: Column) -> tuple[Column, Column]:
    """Returns the real and the imaginary parts of alpha or beta, which have a column each."""
    if type(factors) is float or not columns.is_complex(factors):
        return factors, 0.0
    return columns.each(attrgetter("real"), factors), columns.each(attrgetter("imag"), factors)


class _Arrangement(NamedTuple):
    """Says how columns of certain forms are packed.

    All three count places among the given columns.
    """

    tuples: Callable[[Any], Sequence[Column]]  # picks those that are tuples of integers
    others: list[int]  # those that are neither such tuples nor single numbers
    head: Callable[[Any], Sequence[Any]]  # picks each column's `first`, and then each one's `step`


class Packer:
    """Packs the columns that have these names. It may be given only the first few of them.

    A column that is not given is all zeros, except that each pair is a job, in the list's order.
    """

    def __init__(self, *names: str) -> None:
        self._numbers = list(map(_number, names))
        self._arrangements: dict[tuple[type, ...], _Arrangement] = {}

    def pack(self, given: Sequence[Column], grid: Grid) -> Table:
        forms = tuple(map(type, given))
        pick_tuples, others, pick_head = self._arrangements.get(forms) or self._arrange(forms)

        # Tuples are stored by one call, which is what makes a short list quick.
        stored = pick_tuples(given)
        *steps, end = accumulate(map(len, stored), initial=_STORED)
        parts: list[Bytes] = [struct.pack(f"{end - _STORED}q", *chain(*stored))]

        movable: list[tuple[int, int, c_int64]] = []
        for place in others:
            column, number = given[place], self._numbers[place]
            first, step, data = _describe(
                column.starts if type(column) is Movable else column, number
            )
            steps += first, end if data else step
            parts.append(data)
            end += len(data) // _WORD
            if type(column) is Movable:
                movable.append((List.firsts.offset + number * _WORD, first, column.buffer))
        head = _pack_head(*grid[1:], *pick_head((0, 1, *given, *steps)))
        return Table(head, parts, (end - _STORED) * _WORD, grid.tiles, movable)

    def repacker(
        self, given: Sequence[Column], grid: Grid
    ) -> Callable[[Sequence[Column], int], Table]:
        """Returns a quicker `pack`, for columns that differ from these only in what tuples hold.

        It takes them, and the number of tiles. All other columns have to be single numbers.
        """
        head, _, nbytes, _, _ = self.pack(given, grid)
        pick = self._arrangements[tuple(map(type, given))].tuples
        pack_words = struct.Struct(f"{nbytes // _WORD}q").pack
        return lambda now, tiles: Table(head, [pack_words(*chain(*pick(now)))], nbytes, tiles, [])

    def _arrange(self, forms: tuple[type, ...]) -> _Arrangement:
        """Works out where in `(0, 1, *given, *steps)` of `pack` each word of the head is."""
        numbers = dict(enumerate(self._numbers[: len(forms)]))
        tuples = [i for i in numbers if forms[i] is tuple and numbers[i] not in _FLOATS]
        others = [i for i in numbers if forms[i] not in (int, bool, float) and i not in tuples]
        firsts, steps = [0] * _COLUMNS, [int(number in _COUNTING) for number in range(_COLUMNS)]
        after_given = 2 + len(forms)
        for place, number in numbers.items():
            if place in tuples:
                steps[number] = after_given + tuples.index(place)
            elif place in others:
                firsts[number] = after_given + len(tuples) + 2 * others.index(place)
                steps[number] = firsts[number] + 1
            else:
                firsts[number], steps[number] = 2 + place, 0
        pick = itemgetter(*tuples) if len(tuples) > 1 else lambda given: [given[i] for i in tuples]
        arrangement = self._arrangements[forms] = _Arrangement(
            pick, others, itemgetter(*firsts, *steps)
        )
        return arrangement


def _describe(column: Column, number: int) -> tuple[Any, int, Bytes]:
    """Returns a column's `first` and `step`, or else the data that it has to store."""
    if type(column) is range:
        return column.start, column.step, b""
    if columns.is_shared(column):
        return column, 0, b""
    return 0, 0, np.ascontiguousarray(column, _CODES[number]).data.cast("B")


class ListKernel:
    """Runs any table. A worker is `cluster` blocks, and the `reducer` adds up partial sums."""

    def __init__(
        self,
        variant: Variant,
        device: Device,
        threads: int,
        workers: int = UNLIMITED,
        cluster: int = 1,
        shared_bytes: int = 0,
        reducer: Variant | None = None,
    ) -> None:
        self._list, self._lock = List(), new_lock()
        self._workers, self._cluster = workers, cluster
        self._contents = memoryview(self._list).cast("B")[List.jobs.offset :]
        launcher = partial(Launcher, device=device, parameters=[self._list], blocks=0, use_pdl=True)
        self._main = launcher(variant, threads=threads, shared_bytes=shared_bytes)
        self._reducer = reducer and launcher(reducer, threads=_REDUCER_THREADS)

    def enqueue(
        self,
        table: Table,
        stream: Stream,
        maps: bytes = b"",
        partials: int = 0,
        reducer_blocks: int = 0,
    ) -> None:
        """Uploads the table, unless it fits in the parameters, and enqueues the launch.

        The tensor `maps` follow the stored columns. `partials` is where the partial sums go.
        """
        head, parts, nbytes, tiles, movable = table
        maps_start, uploaded = 0, None
        if maps:
            maps_start = round_up(nbytes, MAP_BYTES)
            parts, nbytes = [*parts, bytes(maps_start - nbytes), maps], maps_start + len(maps)
        if nbytes > LISTED_BYTES or (maps and type(stream.handle) is Tape):  # which looks for maps
            uploaded = stream.table(*parts)
        else:
            head = b"".join([head, *parts])

        def launch(stream: Stream) -> None:
            counters = stream.counters() if tiles > self._workers else 0
            with self._lock:
                self._contents[: len(head)] = head
                _pack_start(
                    self._list, 0, counters, uploaded.value if uploaded else 0, partials, tiles
                )
                if maps_start:
                    self._list.maps = maps_start
                for offset, first, buffer in movable:
                    _pack_word(self._list, offset, first + buffer.value)
                self._main.configuration.blocks = min(tiles, self._workers) * self._cluster
                self._main.launch(stream.handle)
                if self._reducer:
                    self._reducer.configuration.blocks = reducer_blocks
                    self._reducer.launch(stream.handle)

        stream.enqueue(launch)
