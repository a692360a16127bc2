"""Times ragged_matmul beside its peers, on the rows of workloads.csv. Needs PyTorch and a GPU."""

import statistics
from collections.abc import Iterator
from functools import partial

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


def machine() -> Iterator[Job]:
    yield "bandwidth", lambda: {"terabytes_a_second": round(timing.read_bandwidth() / 1e12, 2)}


if __name__ == "__main__":
    report.main("peers", __doc__, machine, results)
