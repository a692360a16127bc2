import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import workloads


@pytest.mark.parametrize("workload", workloads.load(), ids=lambda workload: workload.label)
def test_sizes_fill_the_rows(workload):
    for sizes in workload.draws():
        assert len(sizes) == workload.groups and sizes.min() >= 0 and sizes.sum() == workload.rows


def test_filter():
    labels = [workload.label for workload in workloads.load("batch64")]
    assert labels == ["decode/qwen3-30b-batch64/nt", "decode/qwen3-30b-batch64/nn"]


@pytest.mark.gpu
def test_one_list_end_to_end(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "benchmarks.lists", "eight", "--json", tmp_path / "lists.json"]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    (result,) = json.loads((tmp_path / "lists.json").read_text())["workloads"]
    assert {"plan", "grouped_gemm", "CuPy loop", "cuBLAS grouped"} <= set(result["microseconds"])


@pytest.mark.gpu
def test_one_row_end_to_end(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "benchmarks", "pyg", "--json", tmp_path / "results.json"]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    forward, gradient = json.loads((tmp_path / "results.json").read_text())["results"]
    for result in forward, gradient:
        assert {"ours", "cuBLAS grouped", "loop", "dense", "memory"} <= set(result["microseconds"])
