"""Conformance of the form whose groups cut k: the weight gradient."""

import numpy as np
import pytest
from checker import BF16, F16, F32, F64, assert_exact
from harness import fetch, nans

import cublas_grouped as cg

pytestmark = pytest.mark.fakeable(exhaustive=True)


def test_every_group_length(runner):
    runner.check_ragged(list(range(200)), 24, 72, BF16, form="k", out="plain")


@pytest.mark.parametrize("m", [8, 72, 256, 264, 600])
@pytest.mark.parametrize("n", [8, 120, 264])
def test_tile_remainders(runner, m, n):
    runner.check_ragged([130, 0, 5, 64, 300], m, n, BF16, form="k", out="padded", first=1)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_accumulating_in_float32(runner, dtype):
    runner.check_ragged(
        [70, 0, 3000, 9], 264, 136, dtype, form="k", result=F32, out="plain", beta=1
    )


@pytest.mark.parametrize("term", [0, 2.0**-130, 2.0**-110, 2.0**-100, 1])
def test_accumulating_keeps_subnormal_numbers(runner, term):
    """The sum is exact, whether the old value, the new one or only their total is subnormal."""
    x, dy = np.zeros((2, 64), BF16), np.full((2, 64), 2.0**-60, BF16)
    x[0] = term * 2.0**60
    old = np.resize(np.array([2.0**-140, -(2.0**-127), 2.0**-133 - term, 1], F32), (1, 64, 64))
    out = runner.put(old)
    runner.ragged(runner.put(x).T, runner.put(dy), [2], beta=1, out=out)
    assert_exact(fetch(out), old + F32.type(term))


def test_more_tiles_than_the_gpu_holds(runner):
    sizes = runner.rng.permutation([2500, 700, *runner.rng.integers(0, 100, 22)])
    runner.check_ragged(sizes, 520, 776, BF16, form="k", bias="plain")


@pytest.mark.parametrize("out", ["plain", "column"])
@pytest.mark.parametrize(("m", "n"), [(8, 8), (136, 264)])
@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_long_groups_are_split(runner, dtype, m, n, out):
    sizes = [1025, 0, 400_000 // m, 1024, 3, 2049, 257, 256, 9000]
    options = {"out": out, "bias": "plain", "alpha": 0.5, "beta": -1, "refused": dtype != BF16}
    runner.check_ragged(sizes, m, n, dtype, form="k", first=7, after=3000, **options)


def test_split_groups_among_many(runner):
    sizes = runner.rng.choice([0, 1, 30, 1500], 600, p=[0.3, 0.3, 0.38, 0.02])
    runner.check_ragged(sizes, 16, 24, BF16, form="k", result=F32)


@pytest.mark.parametrize("longest", [3, 700, 900], ids=["short", "short and split", "past short"])
def test_a_few_rows_in_all(runner, longest):
    sizes = [longest, *runner.rng.integers(0, 6, 27)]
    runner.check_ragged(sizes, 136, 200, BF16, form="k", bias="plain", out="padded", beta=1)


def test_infinite_alpha_leaves_empty_groups_zero(runner):
    x, out = runner.put(np.ones((4, 8), BF16)), runner.put(nans((2, 8, 8), BF16))
    runner.ragged(x.T, x, [0, 4], alpha=np.inf, out=out)
    assert fetch(out).astype(F32)[:, 0, 0].tolist() == [0, np.inf]


def test_one_layer_at_changing_lengths(runner):
    x = runner.put(np.ones((5000, 8), BF16))
    for length in 40, 5000, 1, 0, 2, 1500:
        for sizes in [length // 2, 0, length // 4], runner.put([length // 2, 0, length // 4]):
            dw = runner.ragged(x[:length].T, x[:length], sizes, out_dtype=F32)
            assert_exact(fetch(dw)[:, 7, 7], [length // 2, 0, length // 4])


@pytest.mark.gpu("portable")
@pytest.mark.fakeable(False)
def test_scratch_does_not_grow_with_the_rows():
    torch = pytest.importorskip("torch")

    def peak(rows):
        x, sizes = torch.ones(rows, 32, device="cuda"), torch.tensor([rows], device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert (cg.ragged_matmul(x.T, x, sizes) == rows).all()
        return torch.cuda.max_memory_allocated() - before

    assert peak(16_000_000) <= 1.2 * peak(2_000_000)
