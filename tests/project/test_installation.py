"""The package as a fresh process meets it, whole or with parts missing."""

import re

import pytest
from processes import python

from cublas_grouped._cuda import install

DOCTOR = (
    "import runpy; sys.argv[1:] = ['doctor']; runpy.run_module('cublas_grouped', None, '__main__')"
)


def test_import_loads_no_framework_and_no_cuda():
    loaded = python(
        "import cublas_grouped.compat, cublas_grouped.integrations; print(*sys.modules)"
    ).split()
    assert not {"cupy", "torch", "jax", "cuda", "cuda.bindings"} & set(loaded)


def test_doctor_on_a_broken_install():
    report = python(DOCTOR, without=["cuda", "cupy"])
    for component in "cuda-bindings", "cuBLAS", "NVRTC":
        assert re.search(f"{component} could not be loaded.*cuda13 extra", report)
    assert re.search("backend cpu +ready", report)
    assert re.search("backend hopper +unavailable", report)


def test_doctor_without_a_gpu():
    assert re.search("GPU +none usable", python(DOCTOR, CUDA_VISIBLE_DEVICES=""))


@pytest.mark.gpu
def test_doctor_with_a_gpu():
    report = python(DOCTOR)
    assert re.search(r"cuBLAS +[\d.]+ from /.*libcublas", report)
    assert re.search("GPU 0 +NVIDIA", report) and re.search("backend cublas +ready", report)


def test_an_old_library_names_what_to_install():
    fault = install._found("cuBLAS", (12, 4, 5), "libcublas.so.12", oldest=(12, 5)).error
    assert re.match(r"cuBLAS is 12\.4\.5, but 12\.5 or later is needed\. Install", fault)


def test_quick_start_says_when_it_runs_on_the_cpu():
    output = python("import runpy; runpy.run_path('examples/quick_start.py')", ["cuda", "cupy"])
    assert "running on the CPU" in output and output.count("matches") == 2


@pytest.mark.gpu
def test_quick_start_on_a_gpu_without_torch():
    output = python("import runpy; runpy.run_path('examples/quick_start.py')", ["torch", "jax"])
    assert "on the CPU" not in output and output.count("matches") == 2


def test_the_block_sparse_example():
    assert "both match" in python("import runpy; runpy.run_path('examples/block_sparse.py')")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("imports", "without"), [("cupy, torch", []), ("torch, cupy", []), ("torch", ["cupy"])]
)
def test_import_order(imports, without):
    pytest.importorskip("torch")
    script = f"""
import cublas_grouped as cg, {imports}
x, w = (torch.ones(s, dtype=torch.bfloat16).cuda() for s in [(8, 16), (4, 16, 8)])
for backend in "auto", "cublas":
    print(cg.ragged_matmul(x, w, torch.tensor([1, 2, 2, 2]).cuda(), backend=backend)[:, 0].tolist())
"""
    assert python(script, without, PATH="").splitlines() == [str([16.0] * 7 + [0.0])] * 2
