import os

import formats
import pytest
from harness import Runner

import cublas_grouped as cg

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU here


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests that would otherwise be skipped"
    )
    parser.addoption("--cases", type=int, default=600, help="random calls on the CPU, and the GPU")
    parser.addoption("--seed", type=int, default=0, help="for those calls")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        backend = marker.args[0] if marker.args else "cublas"
        usable = cg.capabilities().backends
        if backend in usable:
            continue
        reason = f"no GPU for the {backend} backend; see python -m cublas_grouped doctor"
        other_gpu = backend == "hopper" and cg.capabilities().compute_capability not in (
            None,
            (9, 0),
        )
        if item.config.getoption("--require-gpu") and not other_gpu:
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


CPU = "cpu"
CUBLAS = pytest.param("cublas", marks=pytest.mark.gpu)
HOPPER = pytest.param("hopper", marks=pytest.mark.gpu("hopper"))
PORTABLE = pytest.param("portable", marks=pytest.mark.gpu("portable"))


@pytest.fixture(params=[CPU, CUBLAS, HOPPER, PORTABLE])
def runner(request):
    """Each backend, by name."""
    return Runner(request.param)


@pytest.fixture(params=[CPU, CUBLAS, PORTABLE])
def general_runner(request):
    """Each backend that takes every type and layout."""
    return Runner(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu("portable"))])
def device(request):
    """As PyTorch and JAX name it."""
    return request.param


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)])
def on_gpu(request):
    return request.param


@pytest.fixture(params=formats.ELEMENTS)
def format(request):
    return request.param


@pytest.fixture(params=[CUBLAS, HOPPER, PORTABLE])
def gpu_runner(request):
    return Runner(request.param)


@pytest.fixture(params=[HOPPER, PORTABLE])
def own_runner(request):
    """Each backend that leaves sizes on the GPU."""
    return Runner(request.param)
