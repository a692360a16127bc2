"""A long run: nothing grows, processes share a cache, and running out of memory is survived."""

import math
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, F16, F32
from harness import fetch
from processes import output_of, run, start

import cublas_grouped as cg
from cublas_grouped._cuda import driver, launch, stream

CALLS, BATCH = 100_000, 100


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def changing_calls(xp):
    """Gives results, with their values. Each layer comes four times, and so gets warm."""
    rng, ones = np.random.default_rng(0), xp.asarray(np.ones(1 << 19, F16 if xp is not np else F32))

    def matrix(*shape):
        return ones[: math.prod(shape)].reshape(shape)

    while True:
        groups, k, n = rng.integers(2, 8), *(8 * rng.integers(9, 25, 2))
        sizes = rng.integers(1, 9, groups)
        on_device, w = xp.asarray(sizes), matrix(groups, k, n)
        for rows in sizes.sum() + rng.integers(0, 100, 4):
            column = k * (np.arange(rows) < sizes.sum())[:, None]
            yield cg.ragged_matmul(matrix(rows, k), w, on_device), column
            yield cg.ragged_matmul(matrix(rows, k).T, matrix(rows, n), sizes), sizes[:, None, None]
        shapes = rng.integers(1, 30, (rng.integers(1, 26), 3)).tolist()
        lefts, rights = ([matrix(s[i], s[j]) for s in shapes] for i, j in ((0, 2), (2, 1)))
        yield cg.grouped_gemm(lefts, rights)[-1], shapes[-1][2]
        yield cg.ragged_matmul(matrix(rows, k), w, sizes, out=xp.empty((rows, n), w.dtype)), column


def measure_growth(device):
    """The most that each half of the run took. A quarter as many calls fill the caches first."""
    xp, made, call = np if device == "cpu" else __import__("cupy"), Counter(), driver.call
    driver.call = lambda name, *arguments: made.update([name]) or call(name, *arguments)
    calls, peaks = changing_calls(xp), []
    for count in CALLS // 4, CALLS // 2, CALLS // 2:
        peaks.append(peak := Counter())
        for _ in range(count // BATCH):
            for _ in range(BATCH):
                y, expected = next(calls)
            assert (fetch(y) == expected).all()
            now = Counter(resident=resident_bytes(), objects=sys.getallocatedblocks())
            now["pool"] = 0 if xp is np else xp.get_default_memory_pool().total_bytes()
            now["driver"] = sum(count for name, count in made.items() if "Alloc" in name)
            now["kernels"] = launch._load.cache_info().currsize
            peak |= now
    return list(map(dict, peaks[1:]))


@pytest.mark.exhaustive
def test_nothing_grows_in_100_000_calls(device):
    script = f"from runtime import test_endurance; print(test_endurance.measure_growth({device!r}))"
    first, second = eval(run("-c", script))
    # The caches' joint peak is not the same in both halves. A leak of one object a call is more.
    allowed = {"resident": 16 << 20, "objects": CALLS // 4, "pool": 1 << 20}
    assert all(second[key] - first[key] <= allowed.get(key, 0) for key in second), (first, second)


@pytest.mark.gpu("portable")
def test_a_new_stream_for_each_call(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(stream, "_MOST_SHARED", most := len(stream._counters) + 5)
    x, w, sizes = cupy.ones((9000, 64), F32), cupy.ones((2, 64, 512), F32), cupy.array([1, 8999])
    cupy.cuda.Device().synchronize()
    for _ in range(30):
        with cupy.cuda.Stream(non_blocking=True):
            assert all((cg.ragged_matmul(x, w, sizes).get() == 64).all() for _ in range(2))
    assert len(stream._counters) == most


@pytest.mark.gpu("portable")
def test_eight_processes_compute_from_one_empty_cache(tmp_path):
    script = """
import cupy, numpy, cublas_grouped as cg
x, w = (cupy.asarray(numpy.ones(shape, "float16")) for shape in [(300, 256), (2, 256, 4096)])
print(cg.ragged_matmul(x, w, [100, 200]).get().min())
"""
    processes = [start("-c", script, CUBLAS_GROUPED_CACHE_DIR=str(tmp_path)) for _ in range(8)]
    assert list(map(output_of, processes)) == ["256.0\n"] * 8
    assert all(path.is_file() for path in tmp_path.iterdir())


def out_of_memory(library):
    module = pytest.importorskip(library)
    if library == "jax":
        return pytest.raises(module.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED")
    return pytest.raises(
        (module.cuda if library == "torch" else module.cuda.memory).OutOfMemoryError
    )


@pytest.mark.parametrize("library", ["cupy", "torch", "jax"])
def test_running_out_of_memory(gpu_runner, library):
    cupy = pytest.importorskip("cupy")

    def ones(*shape, dtype=BF16):
        return convert(np.ones(shape, dtype), library, True)

    tall, wide, w = ones(1 << 20, 8), ones(8, 1 << 20), ones(1, 8, 1 << 20)
    broadcast = cupy.broadcast_to(cupy.asarray(np.ones(1, BF16)), (1, 1 << 20, 1 << 20))
    for _ in range(2):  # the second time, the layer is warm
        for too_large in (
            lambda: gpu_runner.ragged(tall, w, [5]),
            lambda: gpu_runner.grouped([tall], [wide]),
            lambda: gpu_runner.ragged(
                ones(2, 1 << 20, dtype=F32), broadcast, [2], precision="tf32"
            ),
        ):
            with out_of_memory(library):
                too_large()
            assert (to_numpy(gpu_runner.ragged(ones(5, 8), w, [5])) == 8).all()
