"""The method: whole calls back to back, in shuffled rounds, and the median of those."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle, islice

import torch

ROUNDS, ROUND_SECONDS = 7, 0.03
Calls = Sequence[Callable[[], object]]  # one for each draw of sizes, taken in turn


def _seconds_a_call(calls: Calls, count: int, wait: Callable[[], object]) -> float:
    sequence = list(islice(cycle(calls), count))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in sequence:
        call()
    wait()
    return (time.perf_counter() - start) / count


def measure(
    contenders: dict[str, Calls],
    round_seconds: float = ROUND_SECONDS,
    wait: Callable[[], object] = torch.cuda.synchronize,
) -> dict[str, float]:
    """Microseconds a call. The card runs at its power limit, so a fixed order would be unfair."""
    counts = {}
    for name, calls in contenders.items():
        _seconds_a_call(calls, len(calls), wait)
        turns = round_seconds / _seconds_a_call(calls, 2 * len(calls), wait) / len(calls)
        counts[name] = max(round(turns), 1) * len(calls)
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name in random.sample(list(contenders), len(contenders)):
            rounds[name].append(_seconds_a_call(contenders[name], counts[name], wait))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in rounds.items()}


def host_time(contenders: dict[str, Calls]) -> dict[str, float]:
    """Microseconds until a call returns, with too few in a round to fill the launch queue."""
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(51):
        for name in random.sample(list(contenders), len(contenders)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in contenders[name]:
                call()
            rounds[name].append((time.perf_counter() - start) / len(contenders[name]))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in rounds.items()}


@cache
def read_bandwidth() -> float:
    """Bytes a second, summing an array far larger than L2."""
    data = torch.rand(1 << 30, device="cuda")
    return data.nbytes / measure({"sum": [data.sum]})["sum"] * 1e6
