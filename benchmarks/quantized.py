"""Times quantized weights beside 16-bit ones. Run `python -m benchmarks.quantized`."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch

import cublas_grouped as cg

from . import contenders, report, timing, workloads
from .case import Case
from .report import Job, Row
from .tables import FORMATS
from .workloads import Workload

_KINDS = {"int8": None, "fp8_e4m3": (-1, 1), "int4": None, "nvfp4": None}  # with their blocks


def _calls(case: Case, format: str, block: tuple[int, int] | None = None) -> timing.Calls:
    weights, draws = cg.quantize(case.b, format, block=block), case.workload.draws()
    on_gpu = [torch.tensor(sizes, dtype=torch.int32, device="cuda") for sizes in draws]
    calls = [partial(cg.ragged_matmul, case.a, weights, sizes) for sizes in on_gpu]
    reference = copy.copy(case)  # some scales meet the sums, so those weights are never rounded
    reference.b = weights.dequantize(torch.float32 if format in ("fp6_e3m2", "nvfp4") else None)
    slack = 0.01 * (format == "int4")  # a weight that is next to a tie may round the other way
    reference.check(format, calls[0](), draws[0], slack)
    return calls


def _run(workload: Workload, rivals: dict[str, Callable[..., object]]) -> Row:
    case = Case(workload)
    calls = contenders.checked_calls(case, rivals)
    times = timing.measure(calls | {format: _calls(case, format) for format in FORMATS})
    best = min(calls, key=times.get)
    ratios = {f"{format}_ratio": round(times[best] / times[format], 3) for format in FORMATS}
    return {"best_peer": best, **ratios, "microseconds": report.rounded(times)}


def _by_column(workload: Workload) -> Row:
    case = Case(workload)
    calls = contenders.checked_calls(case, {"16 bits": contenders.ours})
    times = timing.measure(calls | {name: _calls(case, name, x) for name, x in _KINDS.items()})
    ratios = {f"{name}_ratio": round(times["16 bits"] / times[name], 3) for name in _KINDS}
    return {**ratios, "microseconds": report.rounded(times)}


def by_column() -> Iterator[Job]:
    """The formats whose columns have their own scales, against our product in 16 bits."""
    for workload in workloads.load(r"(decode/.*batch64|train/(mixtral|qwen3-30b)-up)/nt"):
        yield workload.label, partial(_by_column, workload)


def decode() -> Iterator[Job]:
    for workload in workloads.load(r"decode/.*(?<!batch1)/nt"):
        yield workload.label, partial(_run, workload, contenders.PEERS)


def one_matrix() -> Iterator[Job]:
    for rows in 1, 2, 4, 8, 16:
        workload = Workload("dense", f"m={rows}", "nt", "f16", 1, rows, 8192, 57344, "even")
        yield workload.label, partial(_run, workload, {"torch.mm": contenders.loop})


def train() -> Iterator[Job]:
    for workload in workloads.load("train/.*/nt"):
        yield workload.label, partial(_run, workload, {"ours in 16 bits": contenders.ours})


if __name__ == "__main__":
    report.main("quantized", __doc__, decode, one_matrix, train, by_column)
