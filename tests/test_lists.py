"""Conformance of grouped_gemm, for each backend by name."""

from itertools import product

import checker
import numpy as np
import pytest
from checker import BF16, F16, F32, F64
from harness import LAYOUTS, fetch, nans, sample

import cublas_grouped as cg

TINY = list(product([0, 1, 2, 3, 5, 9], repeat=3))
MIXED = [(33, 17, 65), (8, 16, 32), (128, 64, 256), (8, 16, 32), (1, 200, 7), (70, 8, 24)] * 2
types = pytest.mark.parametrize(
    ("dtype", "precision"),
    [(BF16, None), (F16, None), (F32, "highest"), (F32, "tf32"), (F64, None)],
    ids=str,
)


@types
@pytest.mark.parametrize(("trans_a", "trans_b"), list(product([False, True], repeat=2)))
def test_tiny_sizes_with_every_option(list_runner, dtype, precision, trans_a, trans_b):
    alpha, beta = list_runner.rng.choice([0, 1, -0.5], (2, len(TINY)))
    list_runner.check_list(
        TINY, dtype, out="odd pitch", alpha=alpha, beta=beta.tolist(), trans_a=trans_a,
        trans_b=trans_b, precision=precision,
    )  # fmt: skip


@types
def test_mixed_sizes(list_runner, dtype, precision):
    flags = list_runner.rng.random((2, len(MIXED))) < 0.5
    list_runner.check_list(MIXED, dtype, precision=precision)
    list_runner.check_list(
        MIXED, dtype, precision=precision, trans_a=flags[0], trans_b=flags[1].tolist()
    )


@pytest.mark.parametrize("beta", [0, 1.5])
@pytest.mark.parametrize(("dtype", "result"), [(BF16, None), (F16, F32), (F64, None)], ids=str)
def test_bias(list_runner, dtype, result, beta):
    shapes = [*MIXED, (4, 4, 0), (0, 4, 4)]
    list_runner.check_list(shapes, dtype, result=result, out="plain", bias="plain", beta=beta)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("role", ["a", "b", "out"])
@pytest.mark.parametrize(("dtype", "precision"), [(F16, None), (F32, "tf32")], ids=str)
def test_layouts(list_runner, dtype, precision, role, layout):
    options = {"out": "plain", role: layout}
    list_runner.check_list(MIXED, dtype, beta=[0, 1] * 6, precision=precision, **options)


def test_large_and_tall_among_small(list_runner):
    list_runner.check_list([(1200, 1200, 1200), *MIXED, (16, 16, 20000)], BF16)


def test_types_promote_pair_by_pair(list_runner):
    pairs = [(F16, F16, F16), (F16, BF16, F32), (F32, BF16, F32), (BF16, F64, F64)] * 4
    lefts = [sample(list_runner.rng, (5, 8), a, exact=True) for a, _, _ in pairs]
    rights = [sample(list_runner.rng, (8, 3), b, exact=True) for _, b, _ in pairs]
    operands = ([list_runner.put(x) for x in side] for side in (lefts, rights))
    results = cg.grouped_gemm(*operands, backend=list_runner.backend)
    assert [result.dtype for result in results] == [promoted for _, _, promoted in pairs]
    for a, b, result in zip(lefts, rights, results, strict=True):
        checker.assert_exact(fetch(result), checker.reference(a, b)[0])


def test_stacks_stand_for_lists(list_runner):
    a, b, bias = (sample(list_runner.rng, s, F32, True) for s in [(5, 4, 8), (5, 8, 3), (5, 3)])
    put, out = list_runner.put, list_runner.place(nans((5, 4, 3), F32))
    results = cg.grouped_gemm(put(a), tuple(put(b)), bias=put(bias), out=out.array)
    checker.assert_exact(out.result(), a @ b + bias[:, None])
    checker.assert_exact(fetch(results[4]), a[4] @ b[4] + bias[4])


def test_a_pair_may_have_no_bias(list_runner):
    ones = list_runner.put(np.ones((2, 2), F32))
    results = cg.grouped_gemm([ones] * 2, [ones] * 2, bias=[None, ones[0]])
    assert [fetch(result)[1, 1] for result in results] == [2, 3]


def test_outputs_may_be_blocks_of_one_matrix(list_runner):
    a, b = (
        sample(list_runner.rng, (6, 8), F16, True),
        sample(list_runner.rng, (8, 9), F16, True),
    )
    out = list_runner.place(nans((6, 9), F16))
    blocks = [(slice(i, i + 3), slice(j, j + 3)) for i in (0, 3) for j in (0, 3, 6)]
    cg.grouped_gemm(
        [list_runner.put(a[rows]) for rows, _ in blocks],
        [list_runner.put(b[:, columns]) for _, columns in blocks],
        out=[out.array[block] for block in blocks],
    )
    checker.assert_exact(out.result(), checker.reference(a, b)[0])


@pytest.mark.parametrize("backend", ["auto", "cpu", "cublas"])
def test_empty_lists(backend):
    assert cg.grouped_gemm([], (), backend=backend) == []
    assert cg.grouped_gemm(np.ones((0, 2, 2)), [], out=[], alpha=[]) == []


def test_16_bit_sums_are_rounded_once(list_runner):
    """257 is no bfloat16, so rounding before `out` or the bias is added would give 256."""
    a, b = np.ones((8, 32), BF16), np.zeros((32, 16), BF16)
    b[0], b[1] = 256, 1
    lefts, rights = [list_runner.put(a)] * 6, [list_runner.put(b)] * 6
    outs = [list_runner.put(np.ones((8, 16), BF16)) for _ in lefts]
    bias = [list_runner.put(np.ones(16, BF16))] * 6
    for options in {"out": outs, "beta": 1}, {"bias": bias}:
        for result in cg.grouped_gemm(lefts, rights, **options):
            checker.assert_exact(fetch(result), np.full((8, 16), 258))
