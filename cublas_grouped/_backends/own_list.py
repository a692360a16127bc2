"""What the list launches of our own kernels have in common: the table that list.cuh reads."""

import ctypes
from collections.abc import Callable
from ctypes import c_uint64
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._cuda.compiler import Variant
from .._cuda.device import Device
from .._cuda.launch import Launcher
from .._cuda.stream import Bytes, Stream
from .._locks import new_lock
from .._pairs import (
    BIAS,
    COLUMN_STRIDE,
    CONJUGATED,
    KIND,
    KINDS,
    OUT,
    POINTER,
    ROW_STRIDE,
    ROWS,
    SIZES,
    A,
    B,
    Integers,
    Mask,
    Pairs,
    Values,
    entry_of,
)
from .._problem import HOST, Product, ceil_div
from . import own_launch, staging
from .staging import Copy
from .structs import LISTED_BYTES, List, Matrices, Output, Pair, has_vectors

Launch = Callable[[Values, Stream], None]

_PAIR = np.dtype(Pair)
# The 8-byte words of a pair that a row of `Values` fills: its first two, and the rest.
_OPERAND_WORDS = slice(Pair.a.offset // 8, Pair.out.offset // 8, ctypes.sizeof(Matrices) // 8)
_OUTPUT_WORDS = slice(Pair.out.offset // 8, (Pair.out.offset + Output.group_stride.offset) // 8)


class Kernel(NamedTuple):
    variant: Variant
    rows: int  # of a tile
    columns: int
    workers: int
    worker_blocks: int
    threads: int
    shared_bytes: int
    vector: int  # the elements of its widest store


class ListLaunch:
    """`layouts` has each pair's `layout_number`."""

    def __init__(self, pairs: Pairs, layouts: Integers, kernel: Kernel, device: Device) -> None:
        m, n, k = pairs.extents
        self._order, heads, followers = _schedule(pairs, k)
        self._positions = pairs.positions[self._order]
        table = _table(pairs, kernel.vector)
        table["follower_and_layout"] = followers | layouts << 30
        self._words = table.view(np.int64).reshape(len(table), -1).take(self._order, axis=0)
        tiles = (ceil_div(m, kernel.rows) * ceil_div(n, kernel.columns))[self._order[:heads]]
        ends = tiles.cumsum()
        self._first_tiles = (ends - tiles).astype(np.uint32).tobytes()

        self._list = List(0, 0, len(pairs), heads, ends[-1], kernel.columns)
        self._listed = memoryview(self._list).cast("B")[List.listed.offset :]
        self._claims = self._list.tiles > kernel.workers
        self._latest: tuple[bytes, list[Bytes], bytes] = b"", [], b""
        self._lock = new_lock()
        self._launcher = Launcher(
            kernel.variant,
            device,
            [self._list],
            min(self._list.tiles, kernel.workers) * kernel.worker_blocks,
            kernel.threads,
            kernel.shared_bytes,
            starts_early=True,
        )

    def _parts(self, values: Values) -> list[Bytes]:
        """Of the table. `values` are in its order."""
        words = self._words.copy()
        words[:, _OPERAND_WORDS], words[:, _OUTPUT_WORDS] = values[:, :OUT], values[:, OUT:]
        return [words.data.cast("B"), self._first_tiles]

    def __call__(self, values: Values, stream: Stream) -> None:
        now, (latest, parts, listed) = values.tobytes(), self._latest
        if now != latest:  # allocators tend to repeat addresses at each step
            parts = self._parts(values.take(self._positions, axis=0))
            listed = b"".join(parts) if sum(map(len, parts)) <= LISTED_BYTES else b""
            self._latest = now, parts, listed
        stream.enqueue(partial(self._start, listed, None if listed else stream.table(*parts)))

    def _start(self, listed: bytes, uploaded: c_uint64 | None, stream: Stream) -> None:
        counters = stream.counters() if self._claims else 0
        with self._lock:
            self._list.counters, self._list.uploaded = counters, uploaded or 0
            self._listed[: len(listed)] = listed
            self._launcher.launch(stream.handle)


def _schedule(pairs: Pairs, k: Integers) -> tuple[Integers, int, Integers | int]:
    """The pairs' order in the table, the number of heads, and each pair's follower in the table."""
    if pairs.heads is None:
        return (-k).argsort(kind="stable"), len(k), 0
    heads = pairs.positions.searchsorted(pairs.heads)
    is_head = heads == np.arange(len(k))
    order = np.where(is_head, -np.bincount(heads, k, len(k)), 1).argsort(kind="stable")
    chains = heads.argsort(kind="stable")
    followers = np.zeros_like(heads)
    followers[chains[:-1]] = order.argsort()[chains[1:]] * ~is_head[chains[1:]]
    return order, int(is_head.sum()), followers


def _table(pairs: Pairs, vector: int) -> np.ndarray[tuple[int], np.dtype[np.void]]:
    """All of each pair that its layout decides, but for the last field."""
    a, b, out, bias = pairs.entries
    table, size = np.zeros(len(pairs), _PAIR), pairs.result.size
    output = table["out"]
    table["a"]["outer_stride"], table["a"]["k_stride"] = a[ROW_STRIDE:KIND]
    table["b"]["k_stride"], table["b"]["outer_stride"] = b[ROW_STRIDE:KIND]
    output["row_stride"], output["column_stride"] = out[ROW_STRIDE:KIND]
    output["bias_column_stride"] = bias[COLUMN_STRIDE]
    output["bias_has_result_type"] = bias[KIND] % CONJUGATED == KINDS[pairs.result]
    for name, kinds in zip(("a", "b", "out", "bias"), pairs.entries[:, KIND], strict=True):
        output["conjugated"][name] = kinds >= CONJUGATED
    table["rows"], table["columns"], table["k"] = _, n, _ = pairs.extents
    row_starts = out[POINTER] | out[ROW_STRIDE]
    output["has_vectors"] = has_vectors(row_starts, n, out[COLUMN_STRIDE], size, vector)
    return table


def are_copied(pairs: Pairs) -> Mask:
    """By role and pair: what `own_launch.element_copies` may name."""
    entries = pairs.entries
    kinds, extents = entries[:, KIND] & ~CONJUGATED, entries[:, ROWS:ROW_STRIDE]
    strides = entries[:, ROW_STRIDE:KIND] * (extents > 1)
    is_misaligned = (entries[:, POINTER] | strides[:, 0] | strides[:, 1]) & SIZES[kinds] - 1 != 0
    is_cast = kinds != KINDS[pairs.operand]
    is_cast[OUT:] &= kinds[OUT:] != KINDS[pairs.result]
    return (is_cast | is_misaligned) & extents.all(axis=1)


def copies(pairs: Pairs, values: Values) -> list[tuple[int, Copy]]:
    needy = pairs[are_copied(pairs).any(axis=0)]
    products = zip(needy.positions.tolist(), needy.products(values, HOST), strict=True)
    return [(i, copy) for i, product in products for copy in own_launch.element_copies(product)]


def prepare(kind: Callable[[Pairs, Device], Launch], pairs: Pairs, device: Device) -> Launch:
    copied = are_copied(pairs)
    if not copied.any():
        return kind(pairs, device)
    turns = pairs.turns() if copied[OUT].any() else [pairs]  # or each would add to its own copy

    def launch(values: Values, stream: Stream) -> None:
        for turn in turns:
            _run_staged(kind, turn, values, stream)

    return launch


def _run_staged(
    kind: Callable[[Pairs, Device], Launch], pairs: Pairs, values: Values, stream: Stream
) -> None:
    is_needy = are_copied(pairs).any(axis=0)
    products = pairs[is_needy].products(values, stream.device.index)

    def launch(staged: list[Product], stream: Stream) -> None:
        entries, now = pairs.entries.copy(), values.copy()
        for index, product in zip(is_needy.nonzero()[0], staged, strict=True):
            for role, view in zip(
                (A, B, OUT, BIAS), (product.a, product.b, product.out, product.bias), strict=True
            ):
                if view:
                    entries[role, :, index] = entry_of(view)
                    now[pairs.positions[index], role] = view.pointer
        kind(replace(pairs, entries=entries), stream.device)(now, stream)

    staging.run(products, list(map(own_launch.element_copies, products)), stream, launch)
