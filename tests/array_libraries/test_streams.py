"""Ordering: streams, threads and CUDA graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import checker
import numpy as np
import pytest
from checker import BF16, F32
from harness import fetch, sample

import cublas_grouped as cg
from cublas_grouped._cuda import compiler, launch, lifetime

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

SIZES = [[128, 256, 0], [0, 128, 256], [384, 0, 0], [1, 2, 3]]


@cache
def spin_kernel():
    body = "for (long long start = clock64(); clock64() - start < cycles;) {}"
    return cupy.RawKernel(f'extern "C" __global__ void spin(long long cycles) {{ {body} }}', "spin")


def spin(milliseconds=50):
    spin_kernel()((1,), (1,), (np.int64(milliseconds * 2_000_000),))


def late_ones(x, ones):
    """Zeros until the current stream has spun for a while."""
    x.data.memset_async(0, x.nbytes, cupy.cuda.get_current_stream())
    cupy.cuda.Device().synchronize()
    spin()
    x.data.copy_from_device_async(ones.data, x.nbytes, cupy.cuda.get_current_stream())


def small(runner):
    w = np.repeat([1, 2], 16 * 8).reshape(2, 16, 8).astype(BF16)
    ones = np.ones((8, 16), BF16)
    return runner.put(ones), runner.put(ones), runner.put(w), runner.put([3, 5])


def assert_small(y):
    assert y.astype(F32)[:, 0].tolist() == [16] * 3 + [32] * 5


def test_work_goes_on_the_current_stream(gpu_runner):
    x, ones, w, sizes = small(gpu_runner)
    for given in [sizes, [3, 5]] * 2:
        with cupy.cuda.Stream(non_blocking=True):
            late_ones(x, ones)
            assert_small(gpu_runner.ragged(x, w, given).get())


@pytest.mark.parametrize("other", ["torch", "jax"])
@pytest.mark.parametrize("cupy_leads", [False, True])
def test_libraries_wait_for_each_other(gpu_runner, other, cupy_leads):
    torch = pytest.importorskip("torch")
    x, ones, w, _ = small(gpu_runner)
    if other == "torch":
        theirs = torch.ones(8, 16, dtype=torch.bfloat16, device="cuda")
    else:
        theirs = pytest.importorskip("jax.numpy").ones((8, 16), BF16).block_until_ready()
    weights, out = w.copy(), gpu_runner.put(np.zeros((8, 8), BF16))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the second time, nothing is slow enough to hide a race
            if not cupy_leads:
                late_ones(weights, w)
                gpu_runner.ragged(theirs, weights, [3, 5], out=out)
                assert_small(out.get())
            elif other == "torch":
                late = torch.zeros(2, 16, 8, dtype=torch.bfloat16, device="cuda")
                result = torch.zeros_like(late[0, :8])
                torch.cuda._sleep(100_000_000)
                late[0], late[1] = 1, 2
                gpu_runner.ragged(ones, late, [3, 5], out=result)
                assert_small(result.float().cpu().numpy())
            else:
                late_ones(x, ones)
                stack = theirs.T[None] * theirs[:2, :1, None].cumsum(axis=0)
                assert_small(gpu_runner.ragged(x, stack, [3, 5]).get())


def test_tables_are_not_reused_while_queued(gpu_runner):
    x, _, w, _ = small(gpu_runner)
    lefts = [x[i : i + 1] for i in range(8)] * 4  # too many for kernel parameters
    cupy.cuda.Device().synchronize()

    def calls(i):
        rights = [w[(i >> bit) % 2] for bit in range(8)] * 4
        return gpu_runner.ragged(x, w, [i % 9, 8 - i % 9]), gpu_runner.grouped(lefts, rights)

    with cupy.cuda.Stream(non_blocking=True):
        calls(0)
        spin(150)
        results = [calls(i) for i in range(250)]
        for i, (y, products) in enumerate(results):
            assert y.get().astype(F32)[:, 0].tolist() == [16] * (i % 9) + [32] * (8 - i % 9)
            assert [float(p.get()[0, 0]) for p in products] == 4 * [
                16 << (i >> b) % 2 for b in range(8)
            ]


def test_own_kernels_neither_wait_nor_recompile(own_runner, monkeypatch):
    x, w = cupy.zeros((40_000, 64), BF16), cupy.zeros((3, 64, 64), BF16)
    sizes = cupy.asarray([0, 1, 0])
    cupy.cuda.Device().synchronize()  # the stream below does not wait for that upload

    def layer(rows):
        for given in sizes, [0, 1, 0]:
            own_runner.ragged(x[-rows:], w, given)
            own_runner.ragged(x[-rows:].T, x[-rows:], given)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        layer(10)
        monkeypatch.delattr(compiler, "build")
        monkeypatch.delattr(launch, "cubin")
        spin(500)
        for rows in 1, 7, 300, 40_000:
            layer(rows)
        assert not stream.done
        stream.synchronize()


def test_each_call_reads_the_one_before(gpu_runner):
    """Kernels overlap their predecessors' ends, and must not read early."""
    start = sample(gpu_runner.rng, (3000, 256), BF16, exact=True)
    x = gpu_runner.put(start)
    w = gpu_runner.put(np.stack([np.roll(np.eye(256), 1, axis=1)] * 4).astype(BF16))
    sizes = gpu_runner.put([2000, 7, 893, 100])
    for _ in range(200):
        x = gpu_runner.ragged(x, w, sizes)
    checker.assert_exact(fetch(x), np.roll(start, 200, axis=1))


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize(("rows", "k", "n"), [(256, 512, 2048), (6000, 128, 264)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_no_block_leaves_before_its_last_signal(rows, k, n, order):
    """Signals between a cluster's blocks are slowest behind heavy loads and scattered stores."""
    x, w = cupy.ones((rows, k), F32), cupy.ones((16, k, n), F32)
    sizes, out = cupy.full(16, rows // 16), cupy.empty((rows, n), F32, order)
    for _ in range(2000):
        cg.ragged_matmul(x, w, sizes, out=out, precision="tf32", backend="hopper")
    assert (out.get() == k).all()


def test_threads_on_their_own_streams(gpu_runner):
    x, w = (sample(gpu_runner.rng, shape, BF16, True) for shape in [(900, 64), (6, 64, 520)])
    operands = gpu_runner.put(x), gpu_runner.put(w)
    cupy.cuda.Device().synchronize()

    def work(thread):
        sizes = np.random.default_rng(thread).multinomial(900, [1 / 6] * 6)
        with cupy.cuda.Stream(non_blocking=True):
            given = cupy.asarray(sizes) if thread % 2 else sizes
            results = [gpu_runner.ragged(*operands, given) for _ in range(30)]
            expected, _ = checker.ragged_reference(x, w, np.cumsum([0, *sizes]))
            assert len({result.get().tobytes() for result in results}) == 1
            checker.assert_exact(results[0].get(), expected)

    cupy.cuda.Device().synchronize()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_threads_have_their_own_scratch(own_runner):
    x = sample(own_runner.rng, (20_000, 72), BF16, exact=True)
    on_gpu = own_runner.put(x)
    cupy.cuda.Device().synchronize()

    def work(thread):
        sizes = np.random.default_rng(thread).multinomial(len(x), [1 / 3] * 3)
        with cupy.cuda.Stream(non_blocking=True) if thread > 1 else cupy.cuda.Stream.null:
            results = [own_runner.ragged(on_gpu.T, on_gpu, sizes, out_dtype=F32) for _ in range(30)]
            expected, _ = checker.gradient_reference(x, x, np.cumsum([0, *sizes]))
            for result in results:
                checker.assert_exact(result.get(), expected)

    cupy.cuda.Device().synchronize()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def capture(library, function):
    """Returns what `function` returned while it was captured, and a function that replays it."""
    function()
    cupy.cuda.Device().synchronize()
    if library == "torch":
        torch = pytest.importorskip("torch")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return function(), graph.replay
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            result = function()
        finally:
            graph = stream.end_capture()
    return result, graph.launch


def shared(library, *arrays):
    """The same memory, as arrays of `library`."""
    return arrays if library == "cupy" else map(pytest.importorskip("torch").from_dlpack, arrays)


def values(array):
    return array.get() if isinstance(array, cupy.ndarray) else array.float().cpu().numpy()


@pytest.mark.parametrize("scale", [1, 20], ids=["whole groups", "split groups"])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_replay_follows_sizes_on_the_gpu(own_runner, library, scale):
    shapes = [(384 * scale, 128), (384 * scale, 128), (3, 128, 128)]
    x, dy, w = host = [sample(own_runner.rng, shape, BF16) for shape in shapes]
    sizes = cupy.asarray([100, 100, 100])
    operands = tuple(shared(library, *map(cupy.asarray, host), sizes))

    def layer(x, dy, w, sizes):
        y, dx = own_runner.ragged(x, w, sizes), own_runner.ragged(dy, w, sizes, trans_b=True)
        return y, dx, own_runner.ragged(x.T, dy, sizes)

    results, replay = capture(library, lambda: layer(*operands))
    for now in scale * np.array(SIZES):
        sizes.set(now)
        replay()
        offsets = np.cumsum([0, *now])
        references = (
            checker.ragged_reference(x, w, offsets),
            checker.ragged_reference(dy, w.swapaxes(1, 2), offsets),
            checker.gradient_reference(x, dy, offsets),
        )
        for result, eager, expected in zip(results, layer(*operands), references, strict=True):
            assert values(result).tobytes() == values(eager).tobytes()
            checker.assert_close(values(result).astype(BF16), *expected)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_tables_and_scratch_live_as_long_as_the_graph(gpu_runner, library):
    x, w, bias = (sample(gpu_runner.rng, s, BF16, True) for s in [(40, 16), (6, 16, 8), (6, 8)])
    memory = gpu_runner.put(np.zeros((40, 32), BF16))
    wide, b, shift = shared(library, memory, gpu_runner.put(w), gpu_runner.put(bias))

    def calls(sizes):
        lefts = [wide[: size + 1, ::2] for size in sizes]
        return gpu_runner.ragged(wide[:, ::2], b, sizes, bias=shift), cg.grouped_gemm(lefts, b)

    sizes = [3, 9, 0, 11, 5, 8]
    (y, products), replay = capture(library, lambda: calls(sizes))
    for _ in range(20):
        calls([1, 2, 3, 4, 5, 6])
        gc.collect(0)
    capture(library, lambda: calls([6, 5, 4, 3, 2, 1]))
    memory.set(np.repeat(x, 2, axis=1))
    replay()
    expected, _ = checker.ragged_reference(x, w, np.cumsum([0, *sizes]), bias=bias)
    checker.assert_exact(values(y), expected)
    for size, weights, product in zip(sizes, w, products, strict=True):
        checker.assert_exact(values(product), checker.reference(x[: size + 1], weights)[0])


@pytest.mark.parametrize("count", [4, 700])
@pytest.mark.parametrize("is_plan", [False, True])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_lists_and_plans_can_be_captured(gpu_runner, library, is_plan, count):
    memory = gpu_runner.put(np.zeros((count, 16, 16), BF16))
    (stack,) = shared(library, memory)
    if is_plan:
        results, replay = capture(library, gpu_runner.grouped(stack, stack, function=cg.plan).run)
    else:
        results, replay = capture(library, lambda: gpu_runner.grouped(stack, stack))
    gc.collect()
    for _ in range(2):
        gpu_runner.grouped(stack, stack, alpha=3)
        now = sample(gpu_runner.rng, memory.shape, BF16, exact=True)
        memory.set(now)
        replay()
        checker.assert_exact(np.stack(list(map(values, results))).astype(BF16), now @ now)


def test_a_plan_runs_on_the_current_stream(gpu_runner):
    """Its upload is still queued on another stream, and it is gone before it has run."""
    ones = gpu_runner.put(np.ones((600, 16, 16), BF16))  # too many for a kernel parameter
    x, out = ones.copy(), list(ones.copy())
    gpu_runner.grouped(x, ones, out=out, function=cg.plan).run()
    late_ones(x, ones)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        spin(100)
        plan = gpu_runner.grouped(x, ones, out=out, alpha=2, function=cg.plan)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        plan.run()
        del plan
        assert not stream.done
        assert all((matrix.get() == 32).all() for matrix in out)


def test_threads_share_a_list_layout(gpu_runner):
    def work(thread):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.asarray(np.full((5 if thread % 2 else 900, 16, 16), thread, BF16))
            results = [gpu_runner.grouped(x, x)[-1] for _ in range(20)]
            assert all((result.get() == 16 * thread**2).all() for result in results)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_destroyed_graph_gives_its_memory_back(gpu_runner):
    x, _, w, _ = small(gpu_runner)
    for _ in range(40):
        capture("cupy", lambda: gpu_runner.ragged(x[:7], w, [3, 3]))
    assert len(lifetime.graphs) < 20


def test_what_cannot_be_captured_says_so():
    torch = pytest.importorskip("torch")
    x, w, sizes = cupy.zeros((8, 16), F32), cupy.zeros((2, 16, 8), F32), cupy.asarray([3, 5])
    with pytest.raises(cg.BackendError, match="read sizes on the GPU back"):
        capture("cupy", lambda: cg.ragged_matmul(x, w, sizes, backend="cublas"))
    theirs = torch.from_dlpack(w)
    with pytest.raises(cg.BackendError, match="different stream"):
        capture("cupy", lambda: cg.ragged_matmul(x, theirs, [3, 5]))
    with pytest.raises(cg.BackendError, match="Capture only its run"):
        capture("cupy", lambda: cg.plan([x], [w[0]]))
    assert not cg.ragged_matmul(x, w, sizes).get().any()
