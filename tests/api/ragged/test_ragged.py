"""Conformance of ragged_matmul, for each backend by name."""

import checker
import numpy as np
import pytest
from checker import BF16, C64, F16, F32, F64
from harness import FORMS, LAYOUTS, Runner, fetch, integers, nans, sample

pytestmark = pytest.mark.fakeable(exhaustive=True)

SIZES = [70, 0, 1, 300, 17, 0, 256, 9]
TYPES = [(BF16, None), (F16, None), (F32, "tf32"), (F32, "highest"), (F64, None)]
halves = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
either_way = pytest.mark.parametrize("b", ["plain", "column"])
every_form = pytest.mark.parametrize("form", FORMS)


@halves
@either_way
@pytest.mark.parametrize("host_sizes", [False, True])
def test_16_bits(runner, dtype, b, host_sizes):
    runner.check_ragged(SIZES, 200, 328, dtype, b=b, host_sizes=host_sizes)


@either_way
@pytest.mark.parametrize(("dtype", "precision"), [(F32, "highest"), (F32, "tf32"), (F64, None)])
def test_wide_types(general_runner, dtype, precision, b):
    general_runner.check_ragged(SIZES, 72, 40, dtype, b=b, precision=precision)


@either_way
@pytest.mark.parametrize("form", ["rows", "batch"])
@pytest.mark.parametrize(("k", "n"), [(4, 8), (200, 328), (1056, 100)])
def test_tf32(runner, k, n, form, b):
    runner.check_ragged(SIZES, k, n, F32, form=form, b=b, precision="tf32", bias="plain", alpha=2)


@every_form
@pytest.mark.parametrize("host_sizes", [False, True])
@pytest.mark.parametrize(("dtype", "precision"), TYPES, ids=str)
def test_every_form_and_type(runner, form, dtype, precision, host_sizes):
    refused = dtype.itemsize > 2 and (precision != "tf32" or form == "k")
    options = {"form": form, "precision": precision, "host_sizes": host_sizes, "refused": refused}
    runner.check_ragged(SIZES, 136, 152, dtype, **options)
    epilogue = {"out": "padded", "bias": "plain", "alpha": -0.5, "beta": 2}
    runner.check_ragged(SIZES, 136, 152, dtype, first=3, after=70, **options, **epilogue)


@pytest.mark.parametrize("form", ["rows", "k"])
@pytest.mark.parametrize(
    ("k", "n"), [(1, 1), (16, 11), (32, 32), (7, 64), (64, 64), (150, 8), (8, 150)]
)
@pytest.mark.parametrize(("dtype", "precision"), TYPES[1:], ids=str)
def test_narrow_layers(general_runner, dtype, precision, k, n, form):
    sizes = [5000, 0, 3, 129, 700]
    general_runner.check_ragged(sizes, k, n, dtype, form=form, precision=precision, after=1)
    general_runner.check_ragged([2, 0, 17], k, n, dtype, form=form, precision=precision)


@pytest.mark.parametrize("k", [16, 24, 56, 104])
@pytest.mark.parametrize("n", [16, 24, 56, 104])
@pytest.mark.parametrize(("dtype", "precision"), TYPES[1:], ids=str)
def test_every_tile_shape(general_runner, dtype, precision, k, n):
    for form, sizes in ("rows", [4500, 0, 3]), ("rows", [2, 0, 17]), ("k", [1300, 0, 3]):
        general_runner.check_ragged(sizes, k, n, dtype, form=form, precision=precision)


@pytest.mark.parametrize(
    ("start", "pitch", "n"),
    [(8, 144, 136), (4, 144, 136), (0, 140, 136), (0, 144, 132)],
    ids=["aligned", "its start", "its pitch", "its width"],
)
def test_an_out_that_is_8_bytes_from_being_aligned(general_runner, start, pitch, n):
    x, w = integers([(4500, 24), (1, 24, n)], BF16)
    whole = general_runner.put(np.ones((len(x), pitch), BF16))
    out = whole[:, start : start + n]
    general_runner.ragged(*map(general_runner.put, (x, w)), [len(x)], out=out, alpha=-0.5)
    expected = np.ones(whole.shape)
    expected[:, start : start + n] = -0.5 * x.astype(F64) @ w[0].astype(F64)
    assert np.array_equal(fetch(whole).astype(F64), expected)


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_row_keeps_its_bits_in_every_batch(dtype):
    runner = Runner("hopper")
    x, w = (runner.put(sample(runner.rng, s, dtype)) for s in [(9000, 520), (2, 520, 392)])

    def row_5(before, size):
        y = runner.ragged(x[5 - before : 5 + size], w, [before, size], precision="tf32")
        return fetch(y[before]).tobytes()

    assert len({row_5(*sizes) for sizes in [(0, 1), (5, 9), (3, 200), (1, 8000)]}) == 1


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("form", ["rows", "k"])
@pytest.mark.parametrize("b", ["plain", "column"])
@pytest.mark.parametrize(("k", "n"), [(16, 11), (32, 32), (64, 64), (136, 152), (8, 150)])
def test_float32_as_on_other_gpus(k, n, b, form, another_gpu):
    for sizes in [5000, 0, 3, 129, 700], [2, 0, 17]:
        for dtype in F32, C64:
            Runner("portable").check_ragged(sizes, k, n, dtype, form=form, b=b, out="plain")


@pytest.mark.parametrize("rows", [1, 9, 257, 2100])
def test_batches(runner, rows):
    runner.check_ragged([rows] * 5, 72, 264, BF16, form="batch", b="column", bias="plain")


@pytest.mark.parametrize(
    ("dtype", "b_dtype", "result"), [(F16, BF16, F32), (BF16, F32, F32), (F64, F16, F64)], ids=str
)
@every_form
def test_unequal_types_promote(general_runner, dtype, b_dtype, result, form):
    general_runner.check_ragged(
        SIZES, 24, 40, dtype, form=form, b_dtype=b_dtype, result=result, bias="plain"
    )


@either_way
@pytest.mark.parametrize("result", [None, F32], ids=str)
@pytest.mark.parametrize("bias", [None, "plain"])
@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (-0.5, 0), (2, 1), (1, -0.25), (0, 2)])
def test_epilogue(runner, alpha, beta, bias, result, b):
    runner.check_ragged(
        SIZES, 72, 136, BF16, b=b, out="padded", alpha=alpha, beta=beta, bias=bias, result=result,
        first=5, after=270,
    )  # fmt: skip


@halves
@pytest.mark.parametrize("bias_dtype", [None, F32], ids=str)
def test_bias_of_either_type(runner, dtype, bias_dtype):
    runner.check_ragged(SIZES, 64, 72, dtype, bias="strided", bias_dtype=bias_dtype, result=F32)
    runner.check_ragged(SIZES, 64, 72, dtype, bias="reversed", out="plain", beta=1)


def test_every_group_length(runner):
    runner.check_ragged(list(range(1, 270)), 72, 72, BF16, out="plain")


@either_way
@pytest.mark.parametrize("k", [8, 64, 136, 320, 1096])
@pytest.mark.parametrize("n", [8, 120, 264, 776])
def test_tile_remainders(runner, k, n, b):
    runner.check_ragged([257, 255, 3, 513, 40], k, n, BF16, b=b, out="padded")


@either_way
@pytest.mark.slow
def test_more_tiles_than_the_gpu_holds(runner, b):
    sizes = runner.rng.permutation([5000, 1500, 700, *runner.rng.integers(0, 200, 40)])
    runner.check_ragged(sizes, 328, 1032, BF16, b=b, bias="plain", after=600)


def test_few_rows_and_a_long_k(runner):
    runner.check_ragged([0, 1, 0, 2, 1, 0, 0, 3], 4104, 392, BF16, b="column")


@either_way
@pytest.mark.parametrize("k", [0, 1, 2, 3, 5, 9])
@pytest.mark.parametrize("n", [0, 1, 2, 3, 5, 9])
def test_tiny_axes(runner, k, n, b):
    b = "padded" if b == "plain" else b
    runner.check_ragged(
        [2, 0, 1, 5], k, n, BF16, a="padded", b=b, out="plain", bias="plain", after=1
    )


@every_form
@pytest.mark.parametrize(("k", "n"), [(0, 8), (8, 0), (1, 8), (8, 1), (3, 5)])
def test_tiny_axes_in_every_form(general_runner, form, k, n):
    general_runner.check_ragged([2, 0, 1, 5], k, n, F32, form=form, bias="plain")
    general_runner.check_ragged([1], k, n, F32, form=form, out="plain", beta=2)


@pytest.mark.parametrize("form", ["rows", "k", "columns"])
@pytest.mark.parametrize("sizes", [[], [0, 0], [1], [0, 1, 0]], ids=str)
@pytest.mark.parametrize("after", [0, 3])
def test_next_to_no_rows(runner, sizes, after, form):
    runner.check_ragged(sizes, 16, 8, BF16, after=after, form=form)


@every_form
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("role", ["a", "b", "out", "bias"])
def test_layouts(runner, role, layout, form):
    unfit = ["odd pitch", "offset"] + ["column"] * (role == "a" or form == "k")
    options = {"out": "plain", role: layout, "refused": role in "ab" and layout in unfit}
    runner.check_ragged(SIZES, 48, 40, BF16, form=form, after=2, **options)
    runner.check_ragged(SIZES, 48, 40, BF16, form=form, beta=2, host_sizes=True, **options)


@pytest.mark.parametrize("form", ["rows", "k"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "precision"), TYPES[2:], ids=str)
def test_layouts_of_wide_types(general_runner, dtype, precision, layout, form):
    options = dict.fromkeys(["a", "b", "out", "bias"], layout) | {"precision": precision}
    general_runner.check_ragged(SIZES, 32, 24, dtype, form=form, beta=1, **options)


@pytest.mark.parametrize("axis", ["rows", "groups", "groups and k"])
def test_broadcast_operands(runner, axis):
    xp = pytest.importorskip("cupy") if runner.on_gpu else np
    a = sample(runner.rng, (1 if axis == "rows" else 9, 16), BF16, exact=True)
    shape = {"rows": (3, 16, 8), "groups": (1, 16, 8), "groups and k": (1, 1, 8)}[axis]
    b = sample(runner.rng, shape, BF16, exact=True)
    got = runner.ragged(
        xp.broadcast_to(runner.put(a), (9, 16)),
        xp.broadcast_to(runner.put(b), (3, 16, 8)),
        [2, 3, 4],
    )
    a, b = np.broadcast_to(a, (9, 16)), np.broadcast_to(b, (3, 16, 8))
    checker.assert_exact(fetch(got), checker.ragged_reference(a, b, [0, 2, 5, 9])[0])


@pytest.mark.parametrize("flag", [True, "H"])
def test_transpose_flags(runner, flag):
    a, b = sample(runner.rng, (8, 16), F16, True), sample(runner.rng, (2, 16, 24), F16, True)
    expected, _ = checker.ragged_reference(a, b, [0, 3, 8])
    stored_a, stored_b = runner.put(a.T), runner.put(b.swapaxes(1, 2))
    got = runner.ragged(runner.put(a), stored_b, [3, 5], trans_b=flag)
    checker.assert_exact(fetch(got), expected)
    got = runner.ragged(stored_a, runner.put(b), [3, 5], trans_a=flag, refused=True)
    checker.assert_exact(fetch(got), expected)


@pytest.mark.parametrize("layout", ["plain", "strided", "reversed", "byte offset"])
@pytest.mark.parametrize("kind", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_sizes_of_any_width_and_stride(runner, kind, layout):
    sizes = np.array([3, 0, np.iinfo(kind).max if "8" in kind else 300, 5], kind)
    offsets = np.cumsum([0, *sizes.tolist()])
    a = sample(runner.rng, (offsets[-1], 16), BF16, exact=True)
    b = sample(runner.rng, (4, 16, 8), BF16, exact=True)
    got = runner.ragged(runner.put(a), runner.put(b), runner.put(sizes, layout))
    checker.assert_exact(fetch(got), checker.ragged_reference(a, b, offsets)[0])
    offsets = np.array([2, 2, 60, 100, 127], kind)
    got = runner.ragged(runner.put(a), runner.put(b), offsets=runner.put(offsets, layout))
    checker.assert_exact(fetch(got), checker.ragged_reference(a, b, offsets.astype(int))[0])


def test_infinite_alpha_leaves_other_rows_zero(runner):
    a, b, out = np.ones((4, 16), BF16), np.ones((1, 16, 8), BF16), runner.put(nans((4, 8), BF16))
    runner.ragged(runner.put(a), runner.put(b), [3], alpha=np.inf, out=out)
    assert fetch(out).astype(F32)[:, 0].tolist() == [np.inf, np.inf, np.inf, 0]
