"""The disk cache of built kernels survives abuse. It needs no GPU."""

import pytest
from processes import output_of, start

from cublas_grouped._backends.cublas import group_pointers
from cublas_grouped._cuda import compiler, install

pytestmark = pytest.mark.skipif(bool(install.nvrtc().error), reason="needs NVRTC")

SMALL = group_pointers.VARIANT, "sm_90a"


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
    edited = compiler.source("group_pointers").replace("? 1 : 8", "? 1 : 4")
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


@pytest.mark.exhaustive
def test_processes_share_an_empty_cache(cache):
    script = (
        "from cublas_grouped._cuda.compiler import *;"
        "print(hashlib.sha256(cubin(Variant('group_pointers'), 'sm_90a')).hexdigest())"
    )
    processes = [start("-c", script) for _ in range(8)]
    assert len(set(map(output_of, processes))) == 1
    assert len(list(cache.iterdir())) == 1
