"""python -m cublas_grouped bench"""

import re

import pytest
from processes import start

import cublas_grouped as cg


def bench(arguments, device="cpu"):
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    process = start("-m", "cublas_grouped", "bench", *arguments.split(), **environment)
    return *process.communicate(), process.returncode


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
    ],
)
def test_bad_arguments(arguments, message):
    table, errors, status = bench(arguments)
    assert status == 2 and message in errors and "Traceback" not in errors and not table
