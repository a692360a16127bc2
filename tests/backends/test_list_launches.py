"""A list gives the same results whichever way the host and the kernels take it."""

import gc
from itertools import product

import checker
import numpy as np
import pytest
from arrays import convert
from checker import BF16, C64, C128, F16, F32, F64
from harness import Runner, fetch, sample

import cublas_grouped as cg
from cublas_grouped._backends.portable import lists as portable
from cublas_grouped._runtime import list_parts

pytestmark = [pytest.mark.gpu("portable"), pytest.mark.fakeable]

types = pytest.mark.parametrize("dtype", [BF16, F32, F64, C64, C128], ids=str)


@pytest.fixture
def splits(monkeypatch, no_plans):
    """Each launch's `k_splits`, as a list."""
    found, decide = [], portable._k_splits

    def record(*arguments):
        found.append(None if (each := decide(*arguments)) is None else each.tolist())
        return each

    monkeypatch.setattr(portable, "_k_splits", record)
    return found


@types
@pytest.mark.parametrize(
    "options", [{}, {"trans_a": "H", "alpha": 0.3}, {"trans_b": True}], ids=str
)
def test_the_bits_do_not_depend_on_how_a_list_is_spelled(dtype, options):
    """Its columns are tuples for lists and arrays for `Blocks`, and options may be either."""
    runner = Runner("auto")
    m, n, k = runner.rng.integers(0, 90, (3, 25))
    shapes = (k, m) if "trans_a" in options else (m, k), (n, k) if "trans_b" in options else (k, n)
    a, b = (
        cg.Blocks(runner.put(sample(runner.rng, x @ y, dtype)), np.stack([x, y], 1))
        for x, y in shapes
    )
    for_each = {name: [value] * 25 for name, value in options.items()}
    expected = [fetch(y).tobytes() for y in cg.grouped_gemm(list(a), list(b), **options)]
    for operands, spelled in product(
        [(list(a), list(b)), (a, b), (a, list(b))], [options, for_each]
    ):
        assert [fetch(y).tobytes() for y in cg.grouped_gemm(*operands, **spelled)] == expected


@types
@pytest.mark.parametrize("trans_a", [False, "H"])
def test_a_long_k_is_split(dtype, trans_a, splits):
    shapes = [(9, 17, 30_001), (5, 5, 3), (40, 70, 9000), (1, 1, 20_000), (3, 4, 0), (0, 4, 9000)]
    epilogue = {"out": "odd pitch", "bias": "plain", "alpha": -0.5, "beta": [2, 0] * 3}
    for options in {}, epilogue:
        Runner("portable").check_list(shapes, dtype, trans_a=trans_a, **options)
    assert splits[0][0] > 8 and splits[0][1] == 0


@pytest.mark.parametrize(
    ("dtype", "result"), [(BF16, BF16), (F16, F32), (F32, F32), (F64, F64), (C64, C64)], ids=str
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_parallel_products_are_added_as_in_a_chain(dtype, result, has_bias, splits, monkeypatch):
    runner, count = Runner("portable"), 330
    rng, shapes = runner.rng, [(32, 32), (7, 45), (70, 3)]
    owners, depths = [0, 1, 2, *rng.choice(2, count - 3, p=[0.6, 0.4])], rng.integers(0, 40, count)
    each = [
        ((m, k), (k, n), n) for (m, n), k in zip(np.take(shapes, owners, 0), depths, strict=True)
    ]
    a, b, bias = ([runner.put(sample(rng, x[i], dtype)) for x in each] for i in range(3))
    olds, alpha = [sample(rng, shape, result) for shape in shapes], rng.standard_normal(count)

    def sums():
        outs = [runner.place(old, "odd pitch") for old in olds]
        options = {"alpha": alpha, "beta": [0.7, 0] + [1] * (count - 2)}
        options["bias"] = bias if has_bias else None
        runner.grouped(a, b, out=[outs[i].array for i in owners], function=cg.plan, **options).run()
        return [out.result().tobytes() for out in outs]

    side_by_side = sums()
    assert splits[0][:3] == [1, 1, 0]
    monkeypatch.setattr(portable, "_k_splits", lambda *_: None)
    assert sums() == side_by_side


def test_a_chain_of_long_products(splits):
    runner = Runner("portable")
    x = [sample(runner.rng, (k, 12), F64, exact=True) for k in (20_000, 7, 0, 9000)]
    given, out = list(map(runner.put, x)), runner.place(np.ones((12, 12)))
    runner.grouped(given, given, trans_a=True, out=[out.array] * 4, beta=1)
    assert splits[0][0] > splits[0][3] > splits[0][1] == 1
    checker.assert_exact(out.result(), 1 + sum(each.T @ each for each in x))


def test_a_result_keeps_at_most_four_mebibytes_alive():
    x, large = (convert(np.ones((side, 1)), "cupy", True) for side in (64, 900))
    operands = [x] * 100 + [large] + [x] * 100
    results = cg.grouped_gemm(operands, operands, trans_b=True)
    assert len({y.data.mem for y in results}) < 12
    for y in results:
        assert y.data.mem.size <= max(4 << 20, y.nbytes + 512) and y.flags.c_contiguous
    kept = results[150]
    del results, y
    gc.collect()
    cg.grouped_gemm(operands, operands, trans_b=True, alpha=7)
    checker.assert_exact(kept.get(), np.ones((64, 64)))


def test_a_repeated_list_with_out_notices_every_change(no_plans):
    whole = convert(np.arange(256.0).reshape(4, 8, 8) % 5, "cupy", True)
    values, out = whole.get(), convert(np.zeros((2, 8, 8)), "cupy", True)
    first, last = whole[0], whole[3]  # by which a list is looked up
    changes = [(1, {}), (2, {}), (2, {"alpha": 3}), (2, {"trans_a": True})]
    for pick, options in [each for each in changes for _ in range(3)] + changes:
        cg.grouped_gemm([first, whole[pick]], [last] * 2, out=list(out), **options)
        left = values[pick].T if "trans_a" in options else values[pick]
        checker.assert_exact(out.get()[1], options.get("alpha", 1) * left @ values[3])
    assert no_plans.entries
    with pytest.raises(ValueError, match=r"out\[1\] overlaps A_list\[1\]"):
        cg.grouped_gemm([first, out[1]], [last] * 2, out=list(out))


def test_a_heavy_list_is_planned_once_for_any_addresses(monkeypatch, no_plans):
    memory = convert(np.arange(60_004.0) % 3, "cupy", True)

    def check(start):
        x = memory[start : start + 60_000].reshape(-1, 2)
        for _ in range(3):
            checker.assert_exact(cg.grouped_gemm([x.T], [x])[0].get(), x.get().T @ x.get())

    check(0), check(1)
    assert len(no_plans.entries) >= 2
    monkeypatch.delattr(list_parts, "prepare")
    check(2), check(3)


@types
@pytest.mark.parametrize("trans_a", [True, "H"])
@pytest.mark.slow
def test_gram_matrices_and_their_near_misses(dtype, trans_a, splits):
    runner = Runner("portable")
    values = sample(runner.rng, (40_000, 150), dtype, exact=True)
    sides = [
        lambda x: (x[:20_000, :131], x[:20_000, :131]),
        lambda x: (x[:20_000, :70], x[:20_000, :131]),
        lambda x: (x[:20_000, :131], x[:20_000, 1:132]),
        lambda x: (x[:20_000, :70], x[:20_000, :140:2]),
        lambda x: (x[:20_000, :70], x[::2, :70]),
    ]
    whole, result = runner.put(values), F32 if dtype == BF16 else dtype
    lefts, rights = zip(*(side(whole) for side in sides), strict=True)
    got = runner.grouped(lefts, rights, trans_a=trans_a, out_dtype=result)
    if "hopper" in cg.capabilities().backends:  # a smaller GPU is full without splitting
        assert min(splits[0]) > 1
    for y, (a, b) in zip(got, (side(values.astype(result)) for side in sides), strict=True):
        checker.assert_exact(fetch(y), (a.conj() if trans_a == "H" else a).T @ b)
