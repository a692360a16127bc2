"""Refuses outputs that share memory with anything else in the call, or with themselves."""

from collections.abc import Iterable

import numpy as np

from .._problem import View

_MAX_WORK = 1 << 20  # deciding overlap exactly is NP-hard in general, and instant for real layouts


def _span(view: View) -> tuple[int, int]:
    reaches = [(extent - 1) * step for extent, step in zip(view.shape, view.strides, strict=True)]
    start = view.pointer + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + view.dtype.size


def _share_memory(first: View, second: View) -> bool:
    try:
        return bool(np.shares_memory(first.numpy(), second.numpy(), _MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(view: View) -> bool:
    span = view.dtype.size
    for step, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and step < span:  # the axes interleave, so look closely
            # Any two entries meet as the first does with another.
            first, others = view.entry(0), view.rows(1, view.shape[0])
            return _overlaps_itself(first) or _share_memory(first, others)
        span += (extent - 1) * step
    return False


def check(
    outputs: Iterable[tuple[str, View]],
    inputs: Iterable[tuple[str, View | None]],
    remedy: str = "Give each output its own memory.",
) -> None:
    """Sweeps the arrays in order of address, and looks closely only where their spans meet."""
    entries = []
    for name, out in outputs:
        if 0 not in out.shape:
            if _overlaps_itself(out):
                raise ValueError(
                    f"{name} has shape {out.shape} and byte strides {out.strides}, so some of its "
                    "elements share memory. Pass an array that is not broadcast."
                )
            entries.append((*_span(out), True, name, out))
    device = entries[0][-1].device if entries else None
    for name, view in inputs:
        if view is not None and view.device == device and 0 not in view.shape:
            entries.append((*_span(view), False, name, view))
    entries.sort(key=lambda entry: entry[0])

    passed: dict[bool, list[tuple[int, str, View]]] = {True: [], False: []}  # by whether written
    for start, end, written, name, view in entries:
        for other_written in (True, False) if written else (True,):
            others = passed[other_written] = [o for o in passed[other_written] if o[0] > start]
            for _, other_name, other in others:
                if _share_memory(view, other):
                    first, second = (name, other_name) if written else (other_name, name)
                    raise ValueError(f"{first} overlaps {second} in memory. {remedy}")
        passed[written].append((end, name, view))
