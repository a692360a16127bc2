"""Checks two rules on shapes beyond the tables. Run `python -m benchmarks.rules`.

With sizes on the host, "auto" should be within a tenth of the best backend. And ten times the rows,
or the groups, should cost at most eleven times the time.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import numpy as np
import torch

import cublas_grouped as cg

from . import report, timing
from .case import Case
from .report import Job, Row
from .workloads import Workload

_ROUND_SECONDS = 0.01
_SHAPES = [  # groups, rows, k, n
    (4, 64, 4096, 1024),
    (48, 400, 1024, 2048),
    (6, 3000, 200, 136),
    (40, 20_000, 384, 320),
    (3, 12_000, 1536, 2560),
    (5, 6000, 1001, 777),
    (3, 20_000, 1533, 2047),
    (12, 30_000, 4096, 16),
    (12, 30_000, 16, 4096),
    (9, 400_000, 48, 64),
    (200, 1_500_000, 64, 40),
    (500, 300_000, 96, 96),
]
_GROWING = [("f32", 32, 32), ("bf16", 128, 128)]


def _workload(dtype: str, form: str, *shape: int, sizes: str = "routed") -> Workload:
    return Workload(dtype, "x".join(map(str, shape)), form, dtype, *shape, sizes)


def _choice(workload: Workload) -> Row:
    case, (sizes,) = Case(workload), workload.draws()
    arguments = case.a, case.b, sizes.tolist()
    precision = "tf32" if case.tf32 else "highest"
    chosen = cg.explain(cg.ragged_matmul, *arguments, precision=precision)
    call = partial(cg.ragged_matmul, *arguments, precision=precision)
    case.check("auto", call(), sizes)
    names = [name for name in cg.capabilities().backends if name not in chosen.refused]
    times = timing.measure({n: [partial(call, backend=n)] for n in names}, _ROUND_SECONDS)
    over_best = round(times[chosen.backend] / min(times.values()), 2)
    return {"chosen": chosen.backend, "over_best": over_best, "microseconds": report.rounded(times)}


def choices() -> Iterator[Job]:
    for dtype, form, shape in product(["bf16", "tf32", "f32", "f64"], ["nn", "wgrad"], _SHAPES):
        workload = _workload(dtype, form, *shape)
        yield workload.label, partial(_choice, workload)


def _time(workload: Workload, on_host: bool = False) -> float:
    case, (sizes,) = Case(workload), workload.draws()
    offsets = torch.tensor(np.cumsum([0, *sizes]), device="cpu" if on_host else "cuda")
    call = partial(cg.ragged_matmul, case.a, case.b, offsets=offsets)
    return round(timing.measure({"ours": [call]}, _ROUND_SECONDS)["ours"], 1)


def _growth(base: Workload, axis: str, values: tuple[int, ...]) -> Row:
    times = [_time(replace(base, **{axis: value})) for value in values]
    step = round(max(later / earlier for earlier, later in pairwise(times)), 1)
    return {axis: values, "microseconds": times, "largest_step": step}


def growth() -> Iterator[Job]:
    for (dtype, k, n), form in product(_GROWING, ["nn", "wgrad"]):
        base = _workload(dtype, form, 100, 1_000_000, k, n, sizes="zipf")
        for axis, values in ("groups", (100, 1000, 10**4, 10**5)), ("rows", (10**5, 10**6, 10**7)):
            yield f"{dtype}, {k} × {n}, {form}/{axis}", partial(_growth, base, axis, values)


def _both_places(workload: Workload) -> Row:
    return {"microseconds": {"host": _time(workload, on_host=True), "gpu": _time(workload)}}


def offsets_on_the_host() -> Iterator[Job]:
    for form in "nn", "wgrad":
        workload = _workload("f32", form, 20, 10_000, 64, 64, sizes="cuts")
        yield workload.label, partial(_both_places, workload)


if __name__ == "__main__":
    report.main("rules", __doc__, offsets_on_the_host, growth, choices)
