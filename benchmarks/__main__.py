"""Times ragged_matmul beside its peers, on the rows of workloads.csv. Needs PyTorch and a GPU."""

import statistics
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import count
from operator import matmul
from typing import Any

import torch

import cublas_grouped as cg

from . import contenders, report, timing, workloads
from .case import Case
from .report import Job, Row


def _run(workload: workloads.Workload) -> Row:
    bandwidth, case, draws = timing.read_bandwidth(), Case(workload), workload.draws()
    calls = contenders.checked_calls(case, {"ours": contenders.ours, **contenders.PEERS})
    a, b, out = case.dense()
    calls["dense"] = [partial(torch.mm, a, b, out=out)]

    times = timing.measure(calls)
    times["memory"] = statistics.mean(map(case.bytes_moved, draws)) / bandwidth * 1e6
    best = contenders.best_peer(times)
    return {
        "family": workload.family,
        "dtype": workload.dtype,
        "backend": cg.explain(cg.ragged_matmul, *calls["ours"][0].args).backend,
        "best_peer": best,
        "ratio": round(times[best] / times["ours"], 3),
        "microseconds": report.rounded(times),
    }


def results() -> Iterator[Job]:
    return ((workload.label, partial(_run, workload)) for workload in workloads.load())


def _host_cost(library: str) -> Row:
    """Warm calls whose M and addresses keep changing, beside one small product of the library's."""
    convert = torch.as_tensor if library == "PyTorch" else import_module("cupy").from_dlpack

    def random(*shape: int, dtype: torch.dtype = torch.float16) -> Any:
        return convert(torch.randn(shape, dtype=dtype, device="cuda"))

    sizes, alphas = convert(torch.full((8,), 8, dtype=torch.int32, device="cuda")), count(1.0, 1e-6)
    pairs = [(random(64 + i, 64), random(8, 64, 64)) for i in range(200)]
    wide, multiply = random(8, 64, 64, dtype=torch.float32), cg.ragged_matmul
    calls = {
        "plain": [lambda x=x, w=w: multiply(x, w, sizes) for x, w in pairs],
        "out": [
            lambda x=x, w=w, y=y: multiply(x, w, sizes, out=y)
            for (x, w), y in ((pair, random(*pair[0].shape)) for pair in pairs)
        ],
        "new alpha": [lambda x=x, w=w: multiply(x, w, sizes, alpha=next(alphas)) for x, w in pairs],
        "two types": [lambda x=x: multiply(x, wide, sizes) for x, _ in pairs],
        "one matmul": [partial(matmul, pairs[0][0], pairs[0][1][0])] * len(pairs),
    }
    times = timing.host_time(calls)
    ratio = round(times["one matmul"] / times["plain"], 3)
    return {"ratio": ratio, "microseconds": report.rounded(times)}


def host_time() -> Iterator[Job]:
    return ((library, partial(_host_cost, library)) for library in ("PyTorch", "CuPy"))


def machine() -> Iterator[Job]:
    yield "bandwidth", lambda: {"terabytes_a_second": round(timing.read_bandwidth() / 1e12, 2)}


if __name__ == "__main__":
    report.main("peers", __doc__, machine, host_time, results)
