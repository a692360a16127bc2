"""Times FP8 arithmetic beside DeepGEMM's and our own bfloat16. Run `python -m benchmarks.fp8`."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

import cublas_grouped as cg

from . import contenders, layers, report, timing, workloads
from .case import Case
from .report import Job, Row
from .workloads import Workload

_ROWS = "train/(mixtral-up|deepseek-v3-ep8-up|qwen3-30b-up|qwen3-30b-down)/nt"


def deep_gemm(rows: Any, weights: Any, sizes: np.ndarray) -> contenders.Entry:
    """On rows that are already padded, with their scales as it reads them."""
    import deep_gemm

    places, layout = contenders.padded_layout(sizes)
    codes = rows.data.new_zeros(len(layout), rows.shape[1])
    scales = rows.scales.new_ones(rows.scales.shape[1], len(layout)).T
    codes[places], scales[places] = rows.data, rows.scales
    a, b = ((x.view(torch.float8_e4m3fn), y) for x, y in ((codes, scales), weights.to_packed()))
    out = codes.new_empty(len(layout), weights.shape[2], dtype=torch.bfloat16)
    function = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
    call = partial(function, a, b, out, layout, disable_ue8m0_cast=True)
    return contenders.Entry(call, lambda: (call(), out[places])[1])


def error_of(rows: Any, weights: Any, sizes: np.ndarray) -> Callable[[Any], float]:
    """Against float64 on the quantized values, for the end rows of each group."""
    a, b, ends = rows.dequantize("float32"), weights.dequantize("float32"), sizes.cumsum()
    picked = {g: [int(ends[g] - sizes[g]), int(ends[g] - 1)] for g in sizes.nonzero()[0]}
    exact = torch.cat([a[some].double() @ b[g].double() for g, some in picked.items()])

    def error(y: Any) -> float:
        found = ((torch.cat([y[x] for x in picked.values()]) - exact).norm() / exact.norm()).item()
        assert found < 0.002, f"a product is wrong by {found}"
        return round(found, 6)

    return error


def _product(workload: Workload) -> Row:
    case, (sizes,) = Case(workload), workload.draws()
    rows, weights = cg.quantize_rows(case.a), cg.quantize(case.b, "fp8_e4m3")
    multiply = partial(cg.ragged_matmul, b=weights, group_sizes=torch.tensor(sizes, device="cuda"))
    calls = contenders.checked_calls(case, {"bfloat16": contenders.ours})
    calls |= {
        "ours": [partial(multiply, rows)],
        "rounding": [partial(multiply, case.a, precision="fp8")],
    }
    error = error_of(rows, weights, sizes)
    errors = {name: error(calls[name][0]()) for name in ("ours", "rounding")}
    if find_spec("deep_gemm"):
        peer = deep_gemm(rows, weights, sizes)
        calls["DeepGEMM"], errors["DeepGEMM"] = [peer.call], error(peer.result())
    best = "DeepGEMM" if "DeepGEMM" in calls else "bfloat16"
    return report.against(timing.measure(calls), best, 3) | {"best_peer": best, "errors": errors}


def products() -> Iterator[Job]:
    return ((each.label, partial(_product, each)) for each in workloads.load(_ROWS))


def _layer(layer: layers.Layer) -> Row:
    """The rows are quantized within the timed call."""
    dense, (x, ids, weights) = layer.weights(), layer.inputs()
    matrices = [cg.quantize(w.mT, "fp8_e4m3") for w in dense]
    calls = {
        "ours": partial(cg.moe, x, *matrices, ids, weights, precision="fp8"),
        "bfloat16": partial(cg.moe, x, *dense, ids, weights, trans_b=True),
    }
    unrounded = cg.moe(x, *matrices, ids, weights).float()
    error = ((calls["ours"]() - unrounded).norm() / unrounded.norm()).item()
    assert error < 0.05, f"the layer is wrong by {error}"
    times = timing.measure({name: [call] for name, call in calls.items()})
    return report.against(times, "bfloat16", 3) | {"error": round(error, 4)}


def forward() -> Iterator[Job]:
    return ((layer.name, partial(_layer, layer)) for layer in layers.load("train"))


if __name__ == "__main__":
    report.main("fp8", __doc__, products, forward)
