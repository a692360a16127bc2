"""What the host asks of the driver, seen through the stand-in for a GPU."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from checker import BF16, F16, F32

import cublas_grouped as cg
from cublas_grouped._arrays import borrowed
from cublas_grouped._cli import doctor
from cublas_grouped._cuda import compiler, device, driver, install
from cublas_grouped._cuda.stream import LEGACY_STREAM, Stream

pytestmark = pytest.mark.fake_gpu
cupy = pytest.importorskip("cupy")


def ones(*shape, dtype=F16):
    return cupy.asarray(np.ones(shape, dtype))


def sizes(*values):
    return cupy.asarray(np.array(values, np.int32))


def test_the_launch_of_an_expert_layer(fake):
    x, w, given = ones(1000, 72, dtype=BF16), ones(3, 520, 72, dtype=BF16), sizes(1, 0, 900)
    y = cg.ragged_matmul(x, w, given, trans_b=True, alpha=2)
    launch = fake.launches[-1]
    a, b, problem = launch.parameters
    assert (launch.name, *launch[3:]) == ("hopper_gemm", 132, 384, 227 * 1024, 1, LEGACY_STREAM, 0)
    assert (a.pointer, *a.shape[:3], a.strides[0]) == (x.data.ptr, 72, 1000, 1, 144)
    assert tuple(a.box) == (64, 32, 1, 0, 0)
    assert (b.pointer, *b.shape[:3], *b.strides[:2]) == (w.data.ptr, 72, 520, 3, 144, 74880)
    assert np.frombuffer(problem.tiling, np.uint32).tolist() == [
        128, 5, 32, 1 << 31, 1000, 520, 72, 256, 33, 0, 0, 0
    ]  # fmt: skip
    out, entries = problem.out, problem.sizes.entries
    assert (out.data, out.alpha.real, out.row_stride, out.column_stride) == (y.data.ptr, 2, 1040, 2)
    assert (entries.data, entries.stride, entries.max_positive) == (given.data.ptr, 4, 2**31 - 1)


def test_the_launches_of_a_long_weight_gradient(fake):
    x = ones(50_000, 16, dtype=F32)
    dw = cg.ragged_matmul(x.T, x, [49_000, 1000])
    gemm, total = list(fake.launches)[-2:]
    assert (gemm.name, gemm.blocks, gemm.threads) == ("portable_gemm", 5 * 132, 128)
    assert (total.name, total.blocks, total.overlaps) == ("sum_k_splits", 3 * 132, 1)
    assert gemm.parameters[2].sizes.listed[:3] == [0, 49_000, 50_000]
    assert bytes(gemm.parameters[2]) == bytes(total.parameters[0])
    assert dw.get()[:, 0, 0].tolist() == [49_000, 1000]


@pytest.mark.parametrize(("tiles", "last"), [(44, "sum_k_splits"), (45, "hopper_gemm")])
def test_k_is_split_only_if_two_waves_hold_three_splits(fake, tiles, last):
    x, dy = ones(1100, 8, dtype=BF16), ones(1100, 256 * tiles, dtype=BF16)
    cg.ragged_matmul(x.T, dy, sizes(1100), backend="hopper")
    assert fake.launches[-1].name == last


def test_a_weight_gradient_of_few_rows_has_small_tiles(fake):
    x = ones(300, 512)
    for rows, side, blocks in (256, 64, 4 * 132), (300, 128, 2 * 132), (8, 64, 4 * 132):
        dw = cg.ragged_matmul(x[:rows].T, x[:rows], sizes(*[rows // 8] * 8), backend="portable")
        gemm = next(x for x in reversed(fake.launches) if x.name == "portable_gemm")
        tiling = gemm.parameters[2].tiling
        assert (tiling.tile_columns, gemm.blocks, tiling.heavy_workers) == (side, blocks, blocks)
        assert (dw.get() == rows // 8).all()


def layer(rows, dtype=F16, groups=2):
    return ones(rows, 64, dtype=dtype), ones(groups, 64, 128, dtype=dtype)


def pairs(count):
    return [ones(40 + i, 64) for i in range(count)], [ones(64, 72)] * count


def quantized(rows, weights=[], **options):  # noqa: B006 - made once
    weights[:] = weights or [cg.quantize(layer(1)[1], "mxfp4")]
    return cg.ragged_matmul(ones(rows, 64), weights[0], sizes(3, 4), **options)


CALLS = {
    "hopper": lambda m: cg.ragged_matmul(*layer(m), sizes(3, 4), backend="hopper"),
    "portable": lambda m: cg.ragged_matmul(*layer(m, F32), sizes(3, 4)),
    "gradient": lambda m: cg.ragged_matmul(ones(m, 128).T, ones(m, 128), sizes(3, m - 3)),
    "host sizes": lambda m: cg.ragged_matmul(*layer(m, groups=99), np.full(99, m // 99)),
    "out": lambda m: cg.ragged_matmul(*layer(m), sizes(3, 4), out=ones(m, 128), beta=1),
    "copied": lambda m: cg.ragged_matmul(ones(m, 64), layer(m, F32)[1], sizes(3, 4)),
    "quantized": quantized,
    "dequantized": lambda m: quantized(m, backend="portable"),
    "short list": lambda m: cg.grouped_gemm(*pairs(3)),
    "long list": lambda m: cg.grouped_gemm(*pairs(50), backend="hopper"),
}

# Each of these only enqueues work, or reads what the driver knows on the host.
CHEAP = {
    "cuCtxGetCurrent", "cuCtxPopCurrent_v2", "cuCtxPushCurrent_v2", "cuEventQuery", "cuEventRecord",
    "cuLaunchKernelEx", "cuMemcpyHtoDAsync_v2", "cuStreamGetId", "cuStreamIsCapturing",
    "cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress", "cuThreadExchangeStreamCaptureMode",
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_a_warm_call_neither_builds_nor_asks_nor_waits(fake, name):
    for lengths in [500, 501, 502], [7, 300, 5003]:
        fake.log.clear()
        for length in lengths:
            CALLS[name](length)
            fake.synchronize()
    assert "cuLaunchKernelEx" in fake.log and set(fake.log) <= CHEAP
    if name in ("hopper", "portable", "gradient", "quantized"):  # nor is it validated again
        assert "cuCtxPushCurrent_v2" not in fake.log


@pytest.mark.parametrize("backend", ["hopper", "portable", "cublas"])
def test_arrays_on_a_gpu_that_is_not_current(fake, backend):
    """The stand-in refuses a kernel or memory of another GPU than the context's."""
    for index in 0, 0, 1, 1, 0:
        with driver.context(index):
            x, w, given = *layer(3000), sizes(2000, 1000)
            plan = cg.plan([x] * 30, [w[0]] * 30, backend=backend)
        results = [
            cg.ragged_matmul(x, w, given, backend=backend),
            cg.ragged_matmul(x.T, x, given, backend=backend),
            cg.grouped_gemm([x[:, :32]] * 30, [w[0, :32]] * 30, backend=backend)[0],
            plan.run()[0],
        ]
        assert [y.get().flat[0] for y in results] == [64, 2000, 32, 64]
        assert {y.data.device_id for y in results} == {index} and fake.contexts == [4096]


def test_scratch_for_jax_is_freed_on_its_own_gpu(fake):
    with driver.context(1):
        stream = Stream(LEGACY_STREAM, device.probe(1), borrowed.LIBRARY)
        stream.scratch(100)
    freed, free = [], fake.cuMemFreeAsync
    fake.cuMemFreeAsync = lambda *arguments: freed.append(fake.device) or free(*arguments)
    del stream, fake.cuMemFreeAsync
    assert freed == [1]


def test_pytorch_allocates_on_the_operands_gpu(fake, monkeypatch):
    """While a process uses only cuda:1, that context is current, and PyTorch's device is 0."""
    torch = pytest.importorskip("torch")
    from cublas_grouped._arrays import torch_private
    from cublas_grouped._arrays.torch import LIBRARY

    def empty(shape, dtype, device):
        places.append(device)
        fake.cuCtxSetCurrent(ctypes.c_void_p(4096))  # as its device guard may on leaving
        return torch.zeros(shape)

    places = []
    monkeypatch.setattr(torch_private, "current_gpu", lambda: 0)
    monkeypatch.setattr(torch, "empty", empty)
    with driver.context(1):
        Stream(LEGACY_STREAM, device.probe(1), LIBRARY).scratch(8)
        assert places == ["cuda:1"] and fake.device == 1


def test_calls_on_two_streams_share_no_cublas_workspace(fake, monkeypatch):
    fake.cublas.calls.clear()
    for stream in 8192, 8193:
        monkeypatch.setattr(fake, "stream", stream)
        cg.ragged_matmul(*layer(8, F32), [3, 5], backend="cublas")
    (first, one), (second, other) = sorted(set(fake.cublas.calls))
    assert (first, second) == (8192, 8193) and one != other


def test_doctor_multiplies_on_each_backend_that_it_calls_ready(fake, monkeypatch):
    from fake_gpu.ragged import Ragged

    fake.log.clear()
    monkeypatch.setattr(Ragged, "portable_gemm", lambda *_: None)
    report = "\n".join(" ".join(line.split()) for line in doctor.report())
    assert report.count("backend hopper ready") == report.count("backend cublas ready") == 2
    assert report.count("backend portable unavailable: it gave a wrong product") == 2
    assert "cublasLtMatmul, grouped" in fake.log


def test_a_gpu_that_is_too_old_for_nvrtc():
    assert "CUDA 12" in install.nvrtc_for((3, 5)).error and not install.nvrtc_for((8, 6)).error


def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(monkeypatch):
    monkeypatch.setattr(install, "_targets", lambda: [(8, 0), (8, 6), (9, 0), (10, 0), (12, 0)])
    expected = {(8, 6): "sm_86", (9, 0): "sm_90a", (10, 3): "compute_100", (99, 0): "compute_120"}
    assert {each: install.architecture(each) for each in expected} == expected
    assert not install.nvrtc_for((99, 0)).error
    text, _ = compiler.build(compiler.Variant("write_table"), "compute_120")
    assert b".target sm_120" in text and text.endswith(b"\0")


def test_libraries_of_a_later_cuda_than_the_drivers():
    later = replace(install.cublas(), version=(14, 0))
    assert "new virtual environment" in install.for_gpu("cuBLAS", later).error
