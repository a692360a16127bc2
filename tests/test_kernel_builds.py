"""Every kernel variant builds with NVRTC, and the cache survives abuse. Neither needs a GPU."""

import re
import subprocess
import sys
from itertools import product

import pytest

from cublas_grouped._backends import blend, group_pointers, hopper
from cublas_grouped._cuda import compiler, install
from cublas_grouped._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS

pytestmark = pytest.mark.skipif(bool(install.nvrtc().fault), reason="needs NVRTC")

HOPPER = [
    hopper.variant(operand, result or operand, k_major, overlapped)
    for operand, k_major in product([BFLOAT16, FLOAT16], [True, False])
    for result, overlapped in [(None, True), (None, False), (FLOAT32, False)]
]
HELPERS = [group_pointers.VARIANT, *(blend.variant(*types) for types in product(FLOATS, FLOATS))]
SMALL = group_pointers.VARIANT, "sm_90a"


def assert_clean_build(variant, architecture):
    binary, report = compiler.build(variant, architecture)
    assert binary.startswith(b"\x7fELF")
    assert re.findall(r"(\d+) bytes (?:stack frame|spill)", report) == ["0"] * 3, report
    assert not re.search("serialized|Performance Loss|ignored|warning", report), report


@pytest.mark.parametrize("variant", HOPPER, ids=lambda variant: " ".join(variant.defines))
def test_hopper_neither_spills_nor_serialises(variant):
    assert_clean_build(variant, "sm_90a")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
def test_helpers_build(architecture):
    for variant in HELPERS:
        assert_clean_build(variant, architecture)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBLAS_GROUPED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_cached_kernel_is_not_built_again(cache, monkeypatch):
    binary = compiler.cubin(*SMALL)
    monkeypatch.delattr(compiler, "build")
    assert compiler.cubin(*SMALL) == binary


def test_the_key_covers_headers_and_architecture(cache, monkeypatch):
    compiler.cubin(*SMALL)
    compiler.cubin(group_pointers.VARIANT, "sm_80")
    edited = compiler.source("group_pointers").replace("kPerLane = 8", "kPerLane = 4")
    monkeypatch.setattr(compiler, "source", lambda name: edited)
    compiler.cubin(*SMALL)
    assert len(list(cache.iterdir())) == 3


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"\x55"])
def test_a_damaged_entry_is_replaced(cache, damage):
    binary = compiler.cubin(*SMALL)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert compiler.cubin(*SMALL) == binary
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file, so not even root can make the directory")
    assert compiler.cubin(*SMALL).startswith(b"\x7fELF")


def test_processes_share_an_empty_cache(cache):
    script = (
        "from cublas_grouped._cuda.compiler import *;"
        "print(hashlib.sha256(cubin(Variant('group_pointers'), 'sm_90a')).hexdigest())"
    )
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0] * 4
    assert len(list(cache.iterdir())) == 1
