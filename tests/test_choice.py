"""Which backend takes a problem, decided for made-up devices from the layouts of host arrays."""

from dataclasses import replace

import numpy as np
import pytest
from checker import BF16, F16, F32
from harness import Runner

import cublas_grouped as cg
from cublas_grouped import _dispatch
from cublas_grouped._arguments import lists, ragged
from cublas_grouped._cuda.device import Device
from cublas_grouped._cuda.install import Component

H100 = Device(0, (9, 0), 132, Component((13, 1, 0)), Component((13, 0)))
DEFAULTS = {"out": None, "bias": None, "alpha": 1.0, "beta": 0.0, "trans_a": False}
DEFAULTS |= {"trans_b": False, "out_dtype": None, "precision": None}


def arguments(runner, dtype=BF16, a="plain", b="plain", k=64):
    return runner.put(np.ones((8, k), dtype), a), runner.put(np.ones((2, k, 32), dtype), b)


def choose(device=H100, backend="auto", **layouts):
    call = ragged.parse(*arguments(Runner("cpu"), **layouts), [3, 5], None, **DEFAULTS)
    name, refused = _dispatch.choose(call.products, device, backend)
    return name, refused, [copy.role for copy in _dispatch.GPU_BACKENDS[name].copies(call.products)]


@pytest.mark.parametrize(
    ("problem", "copied"),
    [
        ({}, []),
        ({"dtype": F16, "a": "padded", "b": "column"}, []),
        ({"k": 0}, []),
        ({"k": 3, "a": "padded"}, []),
        ({"a": "strided", "b": "reversed"}, ["a", "b"]),
    ],
    ids=str,
)
def test_hopper_takes_16_bit_experts(problem, copied):
    name, refused, copies = choose(**problem)
    assert (name, copies) == ("hopper", copied)
    assert set(refused) == {"portable", "cpu"}


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        ({"dtype": F32}, "not float32"),
        ({"a": "column"}, "a is column-major"),
        ({"b": "offset"}, "b starts 2 bytes past"),
        ({"k": 3}, "strides (6, 2)"),
        ({"device": replace(H100, compute_capability=(8, 0))}, "not 8.0"),
        ({"device": replace(H100, compute_capability=(10, 0))}, "not 10.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cublas_takes_the_rest_in_place(problem, reason):
    name, refused, copies = choose(**problem)
    assert (name, copies) == ("cublas", [])
    assert reason in refused["hopper"]
    with pytest.raises(cg.BackendError, match="backend='hopper' cannot"):
        choose(backend="hopper", **problem)


def test_lists_go_to_cublas():
    call = lists.parse(np.ones((2, 8, 8), BF16), np.ones((2, 8, 8), BF16), **DEFAULTS)
    assert _dispatch.choose(call.products, H100, "auto")[0] == "cublas"


def test_a_missing_library_is_named():
    device = replace(H100, cublas=Component(fault="cuBLAS could not be loaded"))
    assert choose(device)[0] == "hopper"
    with pytest.raises(cg.BackendError, match="cublas: cuBLAS could not be loaded"):
        choose(device, dtype=F32)


def test_explain_computes_nothing(runner):
    out = runner.place(np.zeros((8, 32), BF16))
    options = {"out": out.array, "backend": runner.backend}
    found = cg.explain(cg.ragged_matmul, *arguments(runner), runner.put([3, 5]), **options)
    assert (found.backend, found.copies) == (runner.backend, [])
    assert found.syncs == (runner.backend == "cublas")
    assert f"backend: {runner.backend}" in str(found) and "refused: portable" in str(found)
    out.assert_unchanged()


def test_explain_names_each_copy(gpu_runner):
    a, b = arguments(gpu_runner, a="strided")
    found = cg.explain(cg.ragged_matmul, a, b, [3, 5], backend=gpu_runner.backend)
    assert [copy.split()[0] for copy in found.copies] == ["a"] and not found.syncs
    found = cg.explain(cg.grouped_gemm, [gpu_runner.put(np.ones((8, 64), F32))], [b[0]])
    assert found.copies == ["B_list[0] is cast from bfloat16 to float32"]


def test_explain_takes_only_our_functions():
    with pytest.raises(TypeError, match="must be grouped_gemm or ragged_matmul"):
        cg.explain(np.matmul)


def test_capabilities():
    assert cg.capabilities() is cg.capabilities()
    assert cg.capabilities("cpu").backends == ("cpu",)
    with pytest.raises(ValueError, match="device is 'tpu'"):
        cg.capabilities("tpu")


@pytest.mark.gpu
def test_capabilities_of_a_gpu():
    import cupy

    device = cupy.cuda.Device(0)
    found = cg.capabilities(device)
    assert found is cg.capabilities(0) is cg.capabilities("cuda:0")
    assert "{}{}".format(*found.compute_capability) == device.compute_capability
    assert found.cublas_version >= (12, 5)
    with pytest.raises(ValueError, match="GPU 99"):
        cg.capabilities(99)
