"""Checks and times a piece of work on every backend, and as a plain loop."""

import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from .._api.capabilities import capabilities
from .._api.explain import explain
from .._core.errors import BackendError
from .work import Work

_ROUNDS, _ROUND_SECONDS = 5, 0.03

_Call = Callable[[], Any]


class Timings(NamedTuple):
    """Holds what was measured, by the name of each call. The plain loop's name is "loop"."""

    seconds: dict[str, float]
    errors: dict[str, float]  # the largest difference from the loop, over its largest result
    refused: dict[str, str]


def gpu_backends() -> list[str]:
    return [name for name in capabilities().backends if name != "cpu"]


def array_library() -> Any:
    return import_module("cupy") if gpu_backends() else np


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def check_and_time(work: Work, precision: str) -> Timings:
    """Compares each backend's result with the loop's, and then times them all."""
    backends, xp = gpu_backends(), array_library()
    expected, calls, errors, refused = _flat(work.loop(), xp), {"loop": work.loop}, {}, {}
    for suffix, function in work.calls.items():
        for backend in ["auto", *backends] if backends else ["cpu"]:
            name, call = backend + suffix, partial(function, backend=backend, precision=precision)
            progress(f"building and checking {name}")
            try:
                difference = abs(_flat(call(), xp) - expected).max()
            except BackendError as error:
                refused[name] = str(error).rpartition(f"{backend}: ")[2]
                continue
            if backend == "auto":
                told = explain(call.func, *call.args, **call.keywords)
                name = f"auto ({told.backend}){suffix}"
            calls[name], errors[name] = call, float(difference and difference / abs(expected).max())
    wait = xp.cuda.Device().synchronize if backends else lambda: None
    return Timings(_measure(calls, wait), errors, refused)


def _seconds(call: _Call, count: int, wait: _Call) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def _measure(calls: dict[str, _Call], wait: _Call) -> dict[str, float]:
    """Times the calls in shuffled rounds, since a GPU at its power limit favours whichever comes
    first.
    """
    counts = {
        name: int(_ROUND_SECONDS / _seconds(call, 1, wait)) + 1 for name, call in calls.items()
    }
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(_ROUNDS):
        progress(f"timing, round {number + 1} of {_ROUNDS}")
        for name in random.sample(list(calls), len(calls)):
            rounds[name].append(_seconds(calls[name], counts[name], wait))
    return {name: statistics.median(seconds) for name, seconds in rounds.items()}


def _flat(results: Any, xp: Any) -> Any:
    parts = results if isinstance(results, list) else [results]
    wide = (x.astype("float32") if x.itemsize == 2 else x for x in parts)
    return xp.concatenate([xp.zeros(1, "float32"), *(x.ravel() for x in wide)])
