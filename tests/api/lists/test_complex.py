"""Complex products, and every way to conjugate an array."""

from itertools import product

import checker
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, C64, C128, F64
from harness import FORMS, fetch, sample

import cublas_grouped as cg

pytestmark = pytest.mark.fakeable(exhaustive=True)

SIZES = [70, 0, 1, 300, 17]
both = pytest.mark.parametrize("dtype", [C64, C128], ids=str)


@both
@pytest.mark.parametrize("form", FORMS)
def test_every_form(general_runner, form, dtype):
    general_runner.check_ragged(SIZES, 70, 75, dtype, form=form)
    options = {"out": "padded", "bias": "plain", "alpha": 0.5 - 2j, "beta": 1j, "b": "column"}
    general_runner.check_ragged(SIZES, 70, 72, dtype, form=form, first=3, after=9, **options)


@both
@pytest.mark.parametrize(("k", "n"), list(product([9, 24, 56], repeat=2)))
def test_every_tile_shape(general_runner, dtype, k, n):
    for form, sizes in ("rows", [4500, 0, 3]), ("rows", [2, 0, 17]), ("k", [3000, 0, 3]):
        general_runner.check_ragged(sizes, k, n, dtype, form=form)


@pytest.mark.parametrize(("a", "b", "result"), [(BF16, C64, C64), (C64, F64, C128)], ids=str)
def test_real_operands_promote(general_runner, a, b, result):
    general_runner.check_ragged(SIZES, 24, 40, a, b_dtype=b, result=result, bias="plain")


@both
@pytest.mark.parametrize("layout", ["plain", "column", "strided", "byte offset"])
def test_lists_with_every_flip(general_runner, dtype, layout):
    trans_a, trans_b = zip(*product([False, True, "H"], repeat=2), strict=True)
    general_runner.check_list(
        [(33, 17, 65), (1, 70, 8), (64, 1, 1)] * 3, dtype, a=layout, out=layout, bias=layout,
        trans_a=trans_a, trans_b=trans_b, alpha=[1, 2j, 1 - 1j] * 3, beta=0.5j,
    )  # fmt: skip


def test_ragged_adjoints(general_runner):
    x, w = (sample(general_runner.rng, shape, C64, True) for shape in [(9, 5), (2, 7, 5)])
    put, ragged = general_runner.put, general_runner.ragged
    for flip, weights in 2 * [(True, w), ("H", w.conj())]:
        expected, _ = checker.ragged_reference(x, weights.swapaxes(1, 2), [0, 4, 9])
        checker.assert_exact(fetch(ragged(put(x), put(w), [4, 5], trans_b=flip)), expected)
    gram = ragged(put(x), put(x), [4, 5], trans_a="H")
    checker.assert_exact(fetch(gram), [x[:4].conj().T @ x[:4], x[4:].conj().T @ x[4:]])


@both
@pytest.mark.fakeable(False)
def test_lazily_conjugated_tensors(general_runner, dtype):
    shapes = [(6, 5), (5, 7), (6, 7), (7,)]
    host = [sample(general_runner.rng, shape, dtype, True) for shape in shapes]
    options = {"alpha": 1 + 2j, "beta": 1j, "backend": general_runner.backend}
    for flags in product([False, True], repeat=4):
        a, b, old, bias = (x.conj() if flag else x for x, flag in zip(host, flags, strict=True))
        expected, _ = checker.reference(a, b, 1 + 2j, 1j, old, bias)
        for is_list in False, True:
            tensors = (convert(x.copy(), "torch", general_runner.on_gpu) for x in host)
            a, b, out, bias = (x.conj() if f else x for x, f in zip(tensors, flags, strict=True))
            if is_list:
                cg.grouped_gemm([a], [b], out=[out], bias=[bias], **options)
            else:
                cg.ragged_matmul(a, b[None], [6], out=out, bias=bias[None], **options)
            checker.assert_exact(to_numpy(out), expected)


@pytest.mark.gpu("portable")
@pytest.mark.fakeable(False)
def test_conjugating_copies_nothing_and_is_noticed_by_warm_calls():
    x, w = (convert(np.full(shape, 1j, C64), "torch", True) for shape in [(8, 4), (1, 4, 4)])
    for weights, value in 2 * [(w, -4), (w.conj(), 4)]:
        assert cg.explain(cg.ragged_matmul, x, weights, [8]).copies == []
        assert cg.explain(cg.grouped_gemm, [x], list(weights), trans_b="H").copies == []
        assert (cg.ragged_matmul(x, weights, [8]) == value).all()
        assert (cg.grouped_gemm([x], list(weights), trans_b="H")[0] == -value).all()


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("library", ["jax", "foreign"])
def test_other_libraries(library, on_gpu):
    values = sample(np.random.default_rng(0), (5, 5), C64, True)
    x = convert(values, library, on_gpu)
    (result,) = cg.grouped_gemm([x], [x], trans_a="H")
    checker.assert_exact(to_numpy(result), values.conj().T @ values)
