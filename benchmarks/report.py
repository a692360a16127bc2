"""The command line of every suite: runs its rows, prints and saves them, and applies the gate."""

import argparse
import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import torch

import cublas_grouped as cg

from . import gate
from .gate import Row

Job = tuple[str, Callable[[], Row]]  # a workload's label, and what measures it
Section = Callable[[], Iterator[Job]]

_PACKAGES = (
    "torch", "cupy-cuda13x", "cupy-cuda12x", "jax", "sgl-deep-gemm", "sonic-moe", "quack-kernels",
    "humming-kernels",
)  # fmt: skip
_RETRIES = 2  # a loss counts only if it repeats, since one busy moment can slow a row


def rounded(times: dict[str, float]) -> dict[str, float]:
    return {name: round(float(time), 1) for name, time in times.items()}


def against(times: dict[str, float], peer: str = "theirs", digits: int = 2) -> Row:
    return {"ratio": round(times[peer] / times["ours"], digits), "microseconds": rounded(times)}


def _machine() -> Row:
    versions = {found.name.replace("_", "-"): found.version for found in metadata.distributions()}
    return {
        "gpu": torch.cuda.get_device_name(),
        "cublas": ".".join(map(str, cg.capabilities().cublas_version)),
        **{name: versions[name] for name in _PACKAGES if name in versions},
    }


def _lasting_losses(row: Row, measure: Callable[[], Row], earlier: list[Row]) -> list[str]:
    losses = gate.losses(row, earlier)
    for _ in range(_RETRIES):
        again = losses and gate.losses(row | measure(), earlier)
        losses = {key: text for key, text in losses.items() if key in again}
    return list(losses.values())


def _print_means(rows: list[Row]) -> None:
    ratios = defaultdict(list)
    for row in rows:
        for key in (key for key in row if key.endswith("ratio")):
            ratios[f"{row.get('family', '')} {key}".strip()].append(row[key])
    for name, values in ratios.items():
        print(f"{name}: mean {statistics.geometric_mean(values):.2f}, least {min(values):.2f}")


def main(suite: str, description: str, *sections: Section) -> None:
    names = [section.__name__ for section in sections]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("filter", nargs="?", default="", help="a regex for the workloads to run")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="sections to run")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    jobs = {
        name: [job for job in section() if re.search(arguments.filter, job[0])]
        for name, section in zip(names, sections, strict=True)
        if name in arguments.only
    }
    if not any(jobs.values()):
        parser.error(f"no workload matches {arguments.filter!r}")

    report, losses = _machine(), []
    earlier = gate.committed(suite) if (gate.RESULTS / f"{suite}.json").exists() else {}
    print(*(f"{key}: {value}" for key, value in report.items()), sep="\n")
    for name in filter(jobs.get, jobs):
        print(f"\n{name}")
        report[name] = rows = []
        for label, measure in jobs[name]:
            rows.append(row := {"workload": label, **measure()})
            print(label, *(f"{key}={row[key]}" for key in list(row)[1:]), flush=True)
            losses += _lasting_losses(row, measure, earlier.get(name, []))
        _print_means(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    if losses:
        sys.exit("\n  ".join([f"\nSlower than the results from an {earlier['gpu']}:", *losses]))
