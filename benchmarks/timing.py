"""The method: whole calls back to back, in shuffled rounds, and the median of those."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import cycle, islice

import torch

ROUNDS, ROUND_SECONDS = 7, 0.03
Calls = Sequence[Callable[[], object]]  # one for each draw of sizes, taken in turn
Draw = Callable[[], Sequence[object]]  # gives new arguments


def _seconds_a_call(calls: Calls, count: int, wait: Callable[[], object]) -> float:
    sequence = list(islice(cycle(calls), count))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in sequence:
        call()
    wait()
    return (time.perf_counter() - start) / count


def _medians(seconds: Callable[[str], float], names: list[str], count: int) -> dict[str, float]:
    """In microseconds. The card runs at its power limit, so a fixed order would be unfair."""
    rounds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(count):
        for name in random.sample(names, len(names)):
            rounds[name].append(seconds(name))
    return {name: 1e6 * statistics.median(times) for name, times in rounds.items()}


def measure(
    contenders: dict[str, Calls],
    round_seconds: float = ROUND_SECONDS,
    wait: Callable[[], object] = torch.cuda.synchronize,
) -> dict[str, float]:
    """Microseconds a call."""
    counts = {}
    for name, calls in contenders.items():
        _seconds_a_call(calls, len(calls), wait)
        turns = round_seconds / _seconds_a_call(calls, 2 * len(calls), wait) / len(calls)
        counts[name] = max(round(turns), 1) * len(calls)
    return _medians(
        lambda name: _seconds_a_call(contenders[name], counts[name], wait), list(counts), ROUNDS
    )


def on_new_inputs(contenders: dict[str, tuple[Callable[..., object], Draw]]) -> dict[str, float]:
    """As `measure`, for functions whose arguments are drawn before each round, and used once."""

    def seconds(name: str, count: int) -> float:
        function, draw = contenders[name]
        calls = [partial(function, *draw()) for _ in range(count)]
        return _seconds_a_call(calls, count, torch.cuda.synchronize)

    counts = {
        name: max(round(ROUND_SECONDS / min(seconds(name, 2) for _ in range(3))), 1)
        for name in contenders
    }
    return _medians(lambda name: seconds(name, counts[name]), list(contenders), ROUNDS)


def host_time(contenders: dict[str, Calls]) -> dict[str, float]:
    """Microseconds until a call returns, with too few in a round to fill the launch queue."""
    return _medians(
        lambda name: _seconds_a_call(contenders[name], len(contenders[name]), lambda: None),
        list(contenders),
        51,
    )


@cache
def read_bandwidth() -> float:
    """Bytes a second, summing an array far larger than L2."""
    data = torch.rand(1 << 30, device="cuda")
    return data.nbytes / measure({"sum": [data.sum]})["sum"] * 1e6
