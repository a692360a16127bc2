"""Times the portable backend beside hopper. Run `python -m benchmarks.portable` on a Hopper GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import cublas_grouped as cg

from . import layers, report, timing, workloads
from .case import Case
from .report import Job, Row
from .workloads import Workload

_FORMATS = "fp8_e4m3", "fp6_e3m2", "mxfp4", "nvfp4", "int8", "int4"


def _compare(calls: list[Callable[..., Any]], is_decoding: bool) -> Row:
    both = {
        name: [partial(call, backend=backend) for call in calls]
        for name, backend in (("ours", "portable"), ("theirs", "hopper"))
    }
    got, expected = (some[0]().float() for some in both.values())
    assert (got - expected).norm() <= 0.002 * expected.norm(), "they differ"
    del got, expected
    return report.against(layers.in_graphs(both) if is_decoding else timing.measure(both), digits=3)


def _product(workload: Workload, format: str | None = None) -> Row:
    case = Case(workload)
    b = cg.quantize(case.b, format) if format else case.b
    draws = (torch.tensor(sizes, device="cuda") for sizes in workload.draws())
    calls = [partial(cg.ragged_matmul, case.a, b, sizes) for sizes in draws]
    return _compare(calls, workload.suite == "decode")


def train() -> Iterator[Job]:
    return ((each.label, partial(_product, each)) for each in workloads.load("train/"))


def decode() -> Iterator[Job]:
    for format in None, *_FORMATS:
        for each in workloads.load("decode/(qwen3.*64|mixtral.*)/nt"):
            yield f"decode/{each.name}/{format or 'bf16'}", partial(_product, each, format)


def _layer(layer: layers.Layer, is_decoding: bool) -> Row:
    matrices, draws = layer.weights(), [layer.inputs() for _ in range(4 if is_decoding else 1)]
    calls = [partial(cg.moe, x, *matrices, *routing, trans_b=True) for x, *routing in draws]
    return _compare(calls, is_decoding)


def moe() -> Iterator[Job]:
    for suite in "train", "decode":
        for layer in layers.load(suite):
            yield f"{suite}/{layer.name}", partial(_layer, layer, suite == "decode")


if __name__ == "__main__":
    report.main("portable", __doc__, train, decode, moe)
