"""Times ragged_matmul beside its peers, on the rows of workloads.csv. Needs PyTorch and a GPU."""

import argparse
import json
import statistics
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import cublas_grouped as cg

from . import contenders, timing, workloads
from .case import Case


def run(workload: workloads.Workload, bandwidth: float) -> dict[str, Any]:
    case, draws = Case(workload), workload.draws()
    torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
    calls = {}
    for name, prepare in {"ours": contenders.ours, **contenders.PEERS}.items():
        entries = [prepare(case, sizes) for sizes in draws]
        if all(entries):
            case.check(name, entries[0].result(), draws[0], slack=0 if name == "ours" else 0.25)
            calls[name] = [entry.call for entry in entries]
    a, b, out = case.dense()
    calls["dense"] = [partial(torch.mm, a, b, out=out)]

    times = timing.measure(calls)
    times["memory"] = statistics.mean(map(case.bytes_moved, draws)) / bandwidth * 1e6
    best = min((name for name in times if name in contenders.PEERS), key=times.get)
    return {
        "workload": workload.label,
        "dtype": workload.dtype,
        "backend": cg.explain(cg.ragged_matmul, *calls["ours"][0].args).backend,
        "best_peer": best,
        "ratio": round(times[best] / times["ours"], 3),
        "microseconds": {name: round(float(time), 1) for name, time in times.items()},
    }


def host_cost() -> dict[str, float]:
    """Warm calls whose M and addresses keep changing, beside one small torch.mm."""
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    sizes = torch.full((8,), 8, dtype=torch.int32, device="cuda")
    pairs = [
        (torch.randn(64 + i, 64, **options), torch.randn(8, 64, 64, **options)) for i in range(200)
    ]
    x, w = pairs[0]
    calls = {
        "ours": [partial(cg.ragged_matmul, *pair, sizes) for pair in pairs],
        "torch.mm": [partial(torch.mm, x, w[0])] * len(pairs),
    }
    return {name: round(time, 1) for name, time in timing.host_time(calls).items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex for suite/name/form")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    chosen = workloads.load(arguments.filter)
    if not chosen:
        parser.error(f"no workload matches {arguments.filter!r}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    bandwidth = timing.read_bandwidth()
    report = {
        "gpu": torch.cuda.get_device_name(),
        "cublas": ".".join(map(str, cg.capabilities().cublas_version)),
        "torch": torch.__version__,
        "deep_gemm_installed": bool(find_spec("deep_gemm")),
        "read_terabytes_a_second": round(bandwidth / 1e12, 2),
        "host_microseconds": host_cost(),
    }
    print(*(f"{key}: {value}" for key, value in report.items()), sep="\n")
    print(
        f"\n{'µs a call':<36}{'ours':>8}{'peer':>8}{'dense':>8}{'memory':>8}{'ratio':>7}  best peer"
    )
    report["results"], ratios = [], defaultdict(list)
    for workload in chosen:
        result = run(workload, bandwidth)
        times = result["microseconds"]
        shown = (times[name] for name in ("ours", result["best_peer"], "dense", "memory"))
        figures = "".join(f"{time:8.1f}" for time in shown)
        print(
            f"{workload.label:<36}{figures}{result['ratio']:7.2f}  {result['best_peer']}",
            flush=True,
        )
        ratios[workload.family].append(result["ratio"])
        report["results"].append(result)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print()
    for family, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{family}: mean {mean:.2f}, least {min(values):.2f}")


if __name__ == "__main__":
    main()
