import json
import sys
from contextlib import nullcontext

import pytest
from processes import start

from benchmarks import gate, workloads


@pytest.mark.parametrize("workload", workloads.load(), ids=lambda workload: workload.label)
def test_sizes_fill_the_rows(workload):
    for sizes in workload.draws():
        assert len(sizes) == workload.groups and sizes.min() >= 0 and sizes.sum() == workload.rows


def test_filter():
    labels = [workload.label for workload in workloads.load("batch64")]
    assert labels == ["decode/qwen3-30b-batch64/nt", "decode/qwen3-30b-batch64/nn"]


def test_the_gate_compares_ratios():
    earlier = [{"workload": "other", "ratio": 9}, {"workload": "x", "ratio": 2, "plan_ratio": 1}]
    row = {"workload": "x", "ratio": 1.81, "plan_ratio": 0.89, "microseconds": 1e9}
    assert gate.losses(row, earlier) == {"plan_ratio": "x: plan_ratio is 0.89, down from 1"}
    assert not gate.losses(row | {"workload": "new"}, earlier)


@pytest.mark.parametrize(("ratios", "fails"), [([2], False), ([1, 1, 2], False), ([1] * 3, True)])
def test_a_suite_fails_on_a_loss_that_repeats(ratios, fails, monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    from benchmarks import report

    def rows():
        yield "x", lambda: {"ratio": next(left)}

    left, path = iter(ratios), tmp_path / "suite.json"
    path.write_text(json.dumps({"gpu": "H100", "rows": [{"workload": "x", "ratio": 2}]}))
    monkeypatch.setattr(gate, "RESULTS", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(report, "_machine", dict)
    monkeypatch.setattr(sys, "argv", ["suite", "--json", str(path)])
    with pytest.raises(SystemExit, match="ratio is 1, down from 2") if fails else nullcontext():
        report.main("suite", "", rows)
    assert json.loads(path.read_text())["rows"] == [{"workload": "x", "ratio": ratios[0]}]


def test_every_workload_has_a_committed_result():
    labels = [row["workload"] for row in gate.committed("peers")["results"]]
    assert labels == [workload.label for workload in workloads.load()]


@pytest.mark.gpu("portable")
@pytest.mark.parametrize(
    ("module", "pattern", "section", "names"),
    [
        ("benchmarks", "pyg.*nn", "results", {"ours", "cuBLAS grouped", "loop", "dense", "memory"}),
        ("benchmarks.lists", "eight", "workloads", {"plan", "CuPy loop", "cuBLAS grouped"}),
    ],
)
def test_one_row_end_to_end(tmp_path, module, pattern, section, names):
    """Other tests may share the GPU, so the gate's verdict means nothing here."""
    pytest.importorskip("torch")
    start("-m", module, pattern, "--json", tmp_path / "results.json").communicate()
    (result,) = json.loads((tmp_path / "results.json").read_text())[section]
    assert names <= set(result["microseconds"])
