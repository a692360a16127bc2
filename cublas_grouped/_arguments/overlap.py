"""Refuses outputs that share memory with anything else in the call, or with themselves."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from .._core.problem import View

_MAX_WORK = 1 << 20  # deciding overlap exactly is NP-hard in general, and instant for real layouts


class _Entry(NamedTuple):
    """Holds one array of a call, with the addresses of its first byte and past its last."""

    start: int
    end: int
    is_written: bool
    name: str
    view: View


def span(view: View) -> tuple[int, int]:
    """Returns the address of an array's first byte, and that past its last."""
    reaches = [(extent - 1) * step for extent, step in zip(view.shape, view.strides, strict=True)]
    start = view.pointer + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + view.dtype.size


def _share_memory(first: View, second: View) -> bool:
    try:
        return bool(np.shares_memory(first.numpy(), second.numpy(), _MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
    """Returns whether two elements of an array share memory."""
    reach = view.dtype.size
    for step, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and step < reach:  # the axes interleave, so look closely
            # Any two entries meet as the first does with another.
            first, others = view.entry(0), view.rows(1, view.shape[0])
            return overlaps_itself(first) or _share_memory(first, others)
        reach += (extent - 1) * step
    return False


def quick_check(
    views: Sequence[View], steps: Sequence[int], length: int
) -> Callable[[int, Sequence[int]], bool] | None:
    """Returns a test of whether `out` is surely apart from the inputs, in calls like this one.

    The `views` are the inputs and then `out`. Each grows by its step, in bytes, for each unit that
    the call's `length` grows. The test takes another length, and the addresses of all those arrays.
    The result is None if the layouts need a closer look.
    """
    if any(min(view.strides, default=0) < 0 for view in views) or 0 in views[-1].shape:
        return None
    *spans, (_, out_bytes, out_step) = (
        (i, span(view)[1] - view.pointer - length * step, step)
        for i, (view, step) in enumerate(zip(views, steps, strict=True))
        if 0 not in view.shape
    )
    if out_step and out_bytes > 0:  # a row reaches past the start of the next
        return None

    def are_apart(length: int, pointers: Sequence[int]) -> bool:
        start = pointers[-1]
        end = start + out_bytes + length * out_step
        for i, nbytes, step in spans:
            if pointers[i] < end and start < pointers[i] + nbytes + length * step:
                return False
        return True

    return are_apart


def check(
    outputs: Iterable[tuple[str, View]],
    inputs: Iterable[tuple[str, View | None]],
    remedy: str = "Give each output its own memory.",
) -> None:
    """Sweeps the arrays in order of address, as if down the rows of one matrix.

    It looks closely only at those whose rows meet, and whose columns do too.
    """
    entries = []
    for name, out in outputs:
        if 0 not in out.shape:
            if overlaps_itself(out):
                raise ValueError(
                    f"{name} has shape {out.shape} and byte strides {out.strides}, so some of its "
                    "elements share memory. Pass an array that is not broadcast."
                )
            entries.append(_Entry(*span(out), True, name, out))
    device = entries[0].view.device if entries else None
    for name, view in inputs:
        if view is not None and view.device == device and 0 not in view.shape:
            entries.append(_Entry(*span(view), False, name, view))
    entries.sort(key=lambda entry: entry.start)

    pitches = (max(map(abs, _steps(view)), default=0) for *_, view in entries)
    pitch = math.gcd(*pitches) or 1
    passed = {True: _Passed(), False: _Passed()}  # by whether they are written
    for number, (start, end, written, name, view) in enumerate(entries):
        columns = _columns(view, start, pitch)
        for other_written in (True, False) if written else (True,):
            for other in passed[other_written].meeting(start, columns):
                *_, other_name, other_view = entries[other]
                if _share_memory(view, other_view):
                    first, second = (name, other_name) if written else (other_name, name)
                    raise ValueError(f"{first} overlaps {second} in memory. {remedy}")
        for interval in columns:
            passed[written].add(end, *interval, number)


def _steps(view: View) -> list[int]:
    """Returns the strides that lead from one run of elements to another."""
    axes = zip(view.shape, view.strides, strict=True)
    return [step for extent, step in axes if extent > 1 and abs(step) != view.dtype.size]


def _columns(view: View, start: int, pitch: int) -> list[tuple[int, int]]:
    """Returns intervals that hold all of an array's addresses modulo `pitch`."""
    axes = zip(view.shape, view.strides, strict=True)
    width = view.dtype.size + sum((extent - 1) * abs(step) for extent, step in axes if step % pitch)
    low = start % pitch
    if low + width <= pitch:
        return [(low, low + width)]
    return [(low, pitch), (0, min(low + width - pitch, low))]


class _Passed:
    """Holds the columns of the arrays whose span a sweep is within."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, int]] = []
        self._lows: list[int] = []
        self._highs: list[int] = []

    def add(self, end: int, low: int, high: int, number: int) -> None:
        heappush(self._heap, (end, low, high, number))
        insort(self._lows, low)
        insort(self._highs, high)

    def meeting(self, start: int, columns: list[tuple[int, int]]) -> Iterator[int]:
        """Returns the numbers of those that reach past `start`, and into one of the `columns`."""
        while self._heap and self._heap[0][0] <= start:
            _, low, high, _ = heappop(self._heap)
            del self._lows[bisect_left(self._lows, low)]
            del self._highs[bisect_left(self._highs, high)]
        for low, high in columns:
            if bisect_left(self._lows, high) > bisect_right(self._highs, low):
                yield from (n for _, left, right, n in self._heap if left < high and low < right)
