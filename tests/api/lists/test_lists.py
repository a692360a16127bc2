"""Conformance of grouped_gemm, for each backend by name."""

from itertools import product

import checker
import numpy as np
import pytest
from checker import BF16, C64, C128, F16, F32, F64
from harness import LAYOUTS, Runner, fetch, nans, sample

import cublas_grouped as cg
from cublas_grouped._backends.portable import lists as portable_list
from cublas_grouped._runtime import list_parts

pytestmark = pytest.mark.fakeable(exhaustive=True)

TINY = list(product([0, 1, 2, 3, 5, 9], repeat=3))
MIXED = [(33, 17, 65), (8, 16, 32), (128, 64, 256), (8, 16, 32), (1, 200, 7), (70, 8, 24)] * 2
types = pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (BF16, None),
        (F16, None),
        (F32, "highest"),
        (F32, "tf32"),
        (F64, None),
        (C64, None),
        (C128, None),
    ],
    ids=str,
)


@types
@pytest.mark.parametrize(("trans_a", "trans_b"), list(product([False, True], repeat=2)))
def test_tiny_sizes_with_every_option(general_runner, dtype, precision, trans_a, trans_b):
    alpha, beta = general_runner.rng.choice([0, 1, -0.5], (2, len(TINY)))
    general_runner.check_list(
        TINY, dtype, out="odd pitch", alpha=alpha, beta=beta.tolist(), trans_a=trans_a,
        trans_b=trans_b, precision=precision,
    )  # fmt: skip


@types
def test_mixed_sizes(general_runner, dtype, precision):
    flags = general_runner.rng.random((2, len(MIXED))) < 0.5
    general_runner.check_list(MIXED, dtype, precision=precision)
    general_runner.check_list(
        MIXED, dtype, precision=precision, trans_a=flags[0], trans_b=flags[1].tolist()
    )


@pytest.mark.parametrize("beta", [0, 1.5])
@pytest.mark.parametrize(
    ("dtype", "result"), [(BF16, None), (F16, F32), (F64, None), (C64, None), (C128, None)], ids=str
)
def test_bias(general_runner, dtype, result, beta):
    shapes = [*MIXED, (4, 4, 0), (0, 4, 4)]
    general_runner.check_list(shapes, dtype, result=result, out="plain", bias="plain", beta=beta)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("role", ["a", "b", "out"])
@pytest.mark.parametrize(("dtype", "precision"), [(F16, None), (F32, "tf32")], ids=str)
def test_layouts(general_runner, dtype, precision, role, layout):
    options = {"out": "plain", role: layout}
    general_runner.check_list(MIXED, dtype, beta=[0, 1] * 6, precision=precision, **options)


def test_large_and_tall_among_small(general_runner):
    general_runner.check_list([(1200, 1200, 1200), *MIXED, (16, 16, 20000)], BF16)


def test_types_promote_pair_by_pair(general_runner):
    pairs = [(F16, F16, F16), (F16, BF16, F32), (F32, BF16, F32), (BF16, F64, F64)] * 4
    pairs += [(F16, C64, C64), (C64, F64, C128), (C128, BF16, C128), (C64, C128, C128)]
    lefts = [sample(general_runner.rng, (5, 8), a, exact=True) for a, _, _ in pairs]
    rights = [sample(general_runner.rng, (8, 3), b, exact=True) for _, b, _ in pairs]
    operands = ([general_runner.put(x) for x in side] for side in (lefts, rights))
    results = cg.grouped_gemm(*operands, backend=general_runner.backend)
    assert [result.dtype for result in results] == [promoted for _, _, promoted in pairs]
    for a, b, result in zip(lefts, rights, results, strict=True):
        checker.assert_exact(fetch(result), checker.reference(a, b)[0])


def test_stacks_stand_for_lists(general_runner):
    a, b, bias = (sample(general_runner.rng, s, F32, True) for s in [(5, 4, 8), (5, 8, 3), (5, 3)])
    put, out = general_runner.put, general_runner.place(nans((5, 4, 3), F32))
    results = general_runner.grouped(put(a), tuple(put(b)), bias=put(bias), out=out.array)
    checker.assert_exact(out.result(), a @ b + bias[:, None])
    checker.assert_exact(fetch(results[4]), a[4] @ b[4] + bias[4])


def test_a_pair_may_have_no_bias(general_runner):
    ones = general_runner.put(np.ones((2, 2), F32))
    results = general_runner.grouped([ones] * 2, [ones] * 2, bias=[None, ones[0]])
    assert [fetch(result)[1, 1] for result in results] == [2, 3]


def test_outputs_may_be_blocks_of_one_matrix(general_runner):
    a, b = (
        sample(general_runner.rng, (6, 8), F16, True),
        sample(general_runner.rng, (8, 9), F16, True),
    )
    out = general_runner.place(nans((6, 9), F16))
    blocks = [(slice(i, i + 3), slice(j, j + 3)) for i in (0, 3) for j in (0, 3, 6)]
    general_runner.grouped(
        [general_runner.put(a[rows]) for rows, _ in blocks],
        [general_runner.put(b[:, columns]) for _, columns in blocks],
        out=[out.array[block] for block in blocks],
    )
    checker.assert_exact(out.result(), checker.reference(a, b)[0])


@pytest.mark.parametrize("backend", ["auto", "cpu", "cublas"])
def test_empty_lists(backend):
    assert cg.grouped_gemm([], (), backend=backend) == []
    assert cg.grouped_gemm(np.ones((0, 2, 2)), [], out=[], alpha=[]) == []


def test_16_bit_sums_are_rounded_once(general_runner):
    """257 is no bfloat16, so rounding before `out` or the bias is added would give 256."""
    a, b = np.ones((8, 32), BF16), np.zeros((32, 16), BF16)
    b[0], b[1] = 256, 1
    lefts, rights = [general_runner.put(a)] * 6, [general_runner.put(b)] * 6
    outs = [general_runner.put(np.ones((8, 16), BF16)) for _ in lefts]
    bias = [general_runner.put(np.ones(16, BF16))] * 6
    for options in {"out": outs, "beta": 1}, {"bias": bias}:
        for result in general_runner.grouped(lefts, rights, **options):
            checker.assert_exact(fetch(result), np.full((8, 16), 258))


def random_shapes(rng, count, most, step=1):
    return (rng.integers(0, most // step + 1, (count, 3)) * step).tolist()


@pytest.mark.gpu("portable")
@types
@pytest.mark.parametrize("tile", range(3))
def test_every_portable_tile(dtype, precision, tile, monkeypatch, no_plans):
    tiles = portable_list.tiles
    monkeypatch.setattr(portable_list, "tiles", lambda *args: tiles(*args)[: tile + 1][-1:])
    monkeypatch.setattr(portable_list, "quick_rule", portable_list.quick_rule.__wrapped__)
    runner = Runner("portable")
    shapes = [shape for step in (1, 2, 8) for shape in random_shapes(runner.rng, 12, 300, step)]
    flips = runner.rng.random((2, len(shapes))) < 0.5
    runner.check_list(shapes, dtype, precision=precision, trans_a=flips[0], trans_b=flips[1])


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("dtype", [F32, C64], ids=str)
def test_float32_units_as_on_other_gpus(dtype, another_gpu):
    runner = Runner("portable")
    for shapes in MIXED, random_shapes(runner.rng, 60, 300):
        flips = runner.rng.choice(np.array([False, True, "H"], object), (2, len(shapes)))
        runner.check_list(shapes, dtype, trans_a=flips[0], trans_b=flips[1])


@pytest.mark.parametrize("count", [10, 11, 33, 40, 1100])
def test_more_pairs_than_fit_in_parameters_or_on_the_gpu(runner, count):
    shapes = random_shapes(runner.rng, count - 2, 40, 8)
    runner.check_list([(600, 520, 72), *shapes, (304, 8, 16)], BF16, a="padded", b="padded")


@pytest.mark.parametrize(
    ("dtype", "result", "precision"),
    [(BF16, None, None), (F16, F32, None), (F32, None, "tf32")],
    ids=str,
)
@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.slow
def test_odd_sizes_in_aligned_rows(runner, dtype, result, precision, count):
    """Every layout and epilogue that the hopper kernel takes, side by side."""
    rng = runner.rng
    shapes = [(1, 1, 1), (1, 64, 200), (300, 1, 9), (5, 8, 0), (257, 264, 65)][-count:]
    shapes += random_shapes(rng, count // 2, 700) + random_shapes(rng, count // 2, 700, 8)
    trans_a, trans_b, has_beta = rng.random((3, len(shapes))) < 0.5
    options = {"a": "padded", "b": "padded", "result": result, "precision": precision}
    options |= {"trans_a": trans_a & (precision is None), "trans_b": trans_b}
    runner.check_list(shapes, dtype, **options)
    epilogue = {"out": "padded", "bias": "strided", "alpha": -0.5, "beta": 2.0 * has_beta}
    runner.check_list(shapes, dtype, **options, **epilogue)


def test_nan_stays_in_its_pair(runner):
    a, b = np.ones((3, 40, 24), BF16), np.ones((3, 24, 16), BF16)
    a[1] = b[1] = np.nan
    first, _, last = runner.grouped(runner.put(a), runner.put(b))
    checker.assert_exact(np.stack([fetch(first), fetch(last)]), np.full((2, 40, 16), 24))


@pytest.mark.parametrize("moves", [False, True])
def test_a_list_like_an_earlier_one_has_its_own_values(runner, moves, monkeypatch, no_plans):
    """Whether the addresses repeat decides the route, so it is not left to the allocator."""
    kept = []

    def call(scale, alpha):
        if moves or not kept:
            kept.append([runner.place(np.zeros((8 * i, 16), BF16)) for i in range(1, 30)])
        for placed in kept[-1]:
            placed.set(scale)
        lefts = [placed.array for placed in kept[-1]]
        results = runner.grouped(lefts, [lefts[1]] * len(lefts), alpha=alpha)
        return {float(value) for result in results for value in fetch(result).ravel()}

    for _ in range(2):  # each route prepares the launch once
        assert call(1, 2.0) == call(1, 2.0) == call(2, 0.5) == {32}
    if runner.on_gpu:  # host arrays need not repeat their alignment
        monkeypatch.delattr(list_parts, "prepare")
    assert call(2, 0.5) == {32} and call(3, -1) == {-144}


@pytest.mark.gpu("hopper")
def test_auto_may_part_a_list():
    runner = Runner("auto")
    shapes = [(1024, 1024, 512)] * 12 + [(33, 17, 65), (16, 8, 400_000)]
    lefts = [runner.put(np.ones((m, k), BF16)) for m, _, k in shapes]
    rights = [runner.put(np.ones((k, n), BF16)) for _, n, k in shapes]
    assert "also:" in str(cg.explain(cg.plan, lefts, rights))
    for (m, n, k), result in zip(shapes, cg.plan(lefts, rights).run(), strict=True):
        checker.assert_exact(fetch(result), np.full((m, n), k))


@pytest.mark.gpu("portable")
@pytest.mark.fakeable(False)
def test_one_upload_and_a_launch_for_each_type():
    torch = pytest.importorskip("torch")
    matrices = [
        torch.ones(size, size, dtype=dtype, device="cuda")
        for size in range(1, 60)
        for dtype in (torch.float16, torch.float64)
    ]

    def events(matrices):
        cg.grouped_gemm(matrices, matrices, trans_a=[x.shape[0] % 2 for x in matrices])
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            results = cg.grouped_gemm(
                matrices, matrices, trans_a=[x.shape[0] % 2 for x in matrices]
            )
            torch.cuda.synchronize()
        assert len(results) == len(matrices)
        return [event.name for event in profile.events() if event.device_type.name == "CUDA"]

    assert events(matrices) == ["Memcpy HtoD (Pinned -> Device)", "portable_list", "portable_list"]
    assert events(matrices[:20:2]) == ["portable_list"]
