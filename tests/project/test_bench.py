"""python -m cublas_grouped bench"""

import json
import math
import re
from functools import partial

import pytest
from devices import OTHERS
from processes import start

import cublas_grouped as cg
from cublas_grouped._cli import survey, timing, work


def bench(arguments, device="cpu"):
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    process = start("-m", "cublas_grouped", "bench", *arguments.split(), **environment)
    return *process.communicate(), process.returncode


@pytest.mark.real_card
@pytest.mark.parametrize(
    ("arguments", "title", "tolerance"),
    [
        ("", "8 groups, 2048 rows, k = 512, n = 512, form nn, float32", 1e-5),
        ("--sizes 3,0,70 --k 64 --n 40 --form nt --dtype bfloat16", "3 groups, 73 rows", 1e-2),
        ("--groups 3 --rows 99 --k 9 --n 7 --form wgrad --dtype complex64", "99 rows", 1e-5),
        ("--rows 16 --k 64 --dtype float16 --quantize fp6_e3m2", "16 rows", 0.1),
        ("--shapes 8x16x24 0x8x8 64x8x32 --dtype tf32", "3 pairs, tf32", 1e-2),
    ],
)
@pytest.mark.slow
def test_a_table_of_every_backend(device, arguments, title, tolerance):
    table, progress, status = bench(arguments, device)
    assert status == 0 and "round 5 of 5" in progress, progress
    assert title in table and ("fp6_e3m2" in table) == ("fp6" in arguments)
    names = {"cpu"} if device == "cpu" else {"auto", *cg.capabilities().backends} - {"cpu"}
    assert {re.match(r"\w+", line)[0] for line in table.splitlines()[2:]} == {"loop", *names}
    errors = re.findall(r"\S+e[-+]\d+$", table, re.MULTILINE)
    assert errors and max(map(float, errors)) < tolerance


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sizes 3,-1", "'3,-1' is not made of whole numbers"),
        ("--groups 0", "--groups: '0' is not a whole number from 1 up"),
        ("--shapes 8x8", "MxNxK"),
        ("--dtype int8", "bfloat16"),
        ("--form wgrad --quantize mxfp4", "has no weights"),
        ("--rows 9999999999 --k 9999999", "allocate"),
        ("--report", "needs a GPU"),
    ],
)
@pytest.mark.slow
def test_bad_arguments(arguments, message):
    table, errors, status = bench(arguments)
    assert status == 2 and message in errors and "Traceback" not in errors and not table


@pytest.fixture
def small_survey(monkeypatch):
    def shrunk(make):
        small = {"k": 64, "n": 40, "sizes": [5, 0, 9], "tokens": 9, "hidden": 32, "inner": 16}
        return partial(make, **{name: small[name] for name in small.keys() & make.keywords})

    cases = [(dtype, shrunk(make)) for dtype, make in survey.cases()]
    monkeypatch.setattr(survey, "cases", lambda: cases)
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    return cases


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(timing, "gpu_backends", list)
    monkeypatch.setattr(survey, "current_device", int)
    monkeypatch.setattr(survey, "probe", lambda index: OTHERS[1])


@pytest.mark.slow
def test_a_report_has_the_card_and_every_case(device, small_survey, tmp_path, request):
    if device == "cpu":
        request.getfixturevalue("on_cpu")
    (said,) = survey.write(path := tmp_path / "report.json")
    report = json.loads(text := path.read_text())
    assert str(path) in said and "/" not in text and report["card"]["multiprocessors"]
    assert report["versions"]["cublas_grouped"] == cg.__version__
    assert len(report["cases"]) == len(small_survey)
    for case in report["cases"]:
        assert {call["is_right"] for call in case["calls"].values()} == {True}, case


@pytest.mark.parametrize("fault", [1.001, math.nan])
def test_a_report_tells_of_wrong_numbers_and_failures(small_survey, on_cpu, tmp_path, fault):
    def wrong(xp, dtype):
        x = xp.ones(3, "float32")
        return work.Work("planted", 1, {"": lambda **_: x * fault}, lambda: x)

    def failing(xp, dtype):
        raise cg.BackendError("a launch failed")

    small_survey[:] = ("float32", failing), ("float32", wrong)
    failure, error, _ = survey.write(path := tmp_path / "report.json")
    assert "a launch failed" in failure and "planted, float32: wrong on cpu" in error
    assert "a launch failed" in path.read_text() and '"is_right": false' in path.read_text()


def test_a_report_replaces_no_file(tmp_path):
    (path := tmp_path / "mine").write_text("kept")
    for each in path, tmp_path / "no" / "folder":
        with pytest.raises(ValueError, match="must be a new file"):
            list(survey.write(each))
    assert path.read_text() == "kept"
