"""Inputs on which grouped GEMMs are known to go wrong, with the right values.

Unless stated, x and dy are all ones and w[g] all g + 1. So a row of group g is exactly K(g + 1) in
y and N(g + 1) in dx, and dw[g] is the group's size.
"""

from itertools import product

import numpy as np
import pytest
import reports
from arrays import convert
from checker import BF16, F32, assert_exact
from harness import FORMS, fetch, nans, sample

pytestmark = pytest.mark.fakeable(exhaustive=True)


def operands(rows, groups, k=16, n=8, dtype=BF16):
    w = np.broadcast_to(np.arange(1, groups + 1)[:, None, None], (groups, k, n))
    return np.ones((rows, k), dtype), w.astype(dtype)


def assert_rows(runner, x, w, expected, sizes=None, layout="plain", **options):
    out = runner.place(nans((len(x), w.shape[2]), x.dtype))
    if sizes is not None:
        options["group_sizes"] = runner.put(sizes)
    runner.ragged(runner.put(x), runner.put(w, layout), out=out.array, **options)
    assert_exact(out.result(), np.repeat(np.array(expected)[:, None], w.shape[2], axis=1))


def assert_dw(runner, x, dy, sizes, expected, preset=np.nan, **options):
    shape = len(sizes), x.shape[1], dy.shape[1]
    out = runner.place(np.full(shape, preset).astype(x.dtype))
    runner.ragged(runner.put(x).T, runner.put(dy), runner.put(sizes), out=out.array, **options)
    assert_exact(out.result(), np.broadcast_to(np.array(expected)[:, None, None], shape))


def gradients(rows, k=16, n=8):
    return np.ones((rows, k), BF16), np.ones((rows, n), BF16)


def test_every_pattern_of_empty_groups(runner):
    for sizes in product([0, 8], repeat=8):
        assert_rows(runner, *operands(sum(sizes), 8), np.repeat(16 * np.arange(1, 9), sizes), sizes)
        assert_dw(runner, *gradients(sum(sizes)), sizes, sizes)


def test_empty_group_with_out(runner):
    assert_dw(runner, *gradients(8), [4, 0, 4], [4, 0, 4], preset=7)
    assert_dw(runner, *gradients(8), [4, 0, 4], [11, 7, 11], preset=7, beta=1)


def test_no_rows_at_all(runner):
    x, w = operands(0, 3)
    assert runner.ragged(runner.put(x), runner.put(w), runner.put([0, 0, 0])).shape == (0, 8)
    assert_dw(runner, *gradients(0), [0, 0, 0], [0, 0, 0])


def test_rows_past_the_last_group(runner):
    assert_rows(runner, *operands(8, 2), [16, 16, 32, 32, 32, 0, 0, 0], [2, 3])
    dy, w = runner.put(np.ones((8, 8), BF16)), runner.put(operands(8, 2)[1])
    dx = fetch(runner.ragged(dy, w, runner.put([2, 3]), trans_b=True))
    assert_exact(dx, np.repeat([[8], [8], [16], [16], [16], [0], [0], [0]], 16, axis=1))


def test_nan_next_door(runner):
    x, w = operands(12, 3)
    x[8:] = w[1] = np.nan
    assert_rows(runner, x, w, [16] * 3 + [48] * 5 + [0] * 4, [3, 0, 5])
    assert_dw(runner, x, x[:, :8], [3, 0, 5], [3, 0, 5])


def test_gradient_with_zero_strides(runner):
    xp = pytest.importorskip("cupy") if runner.on_gpu else np
    dy, sizes = xp.broadcast_to(runner.put(np.ones((1, 1), BF16)), (8, 8)), runner.put([3, 5])
    x, w = map(runner.put, operands(8, 2))
    dx, dw = runner.ragged(dy, w, sizes, trans_b=True), runner.ragged(x, dy, sizes, trans_a=True)
    assert_exact(fetch(dx), np.repeat([[8]] * 3 + [[16]] * 5, 16, axis=1))
    assert_exact(fetch(dw), np.repeat([3, 5], 16 * 8).reshape(2, 16, 8))


def test_nan_stays_in_its_group(runner):
    x, w = operands(9, 3)
    x[3:6], w[1] = np.nan, np.inf
    y = fetch(runner.ragged(runner.put(x), runner.put(w), runner.put([3, 3, 3]))).astype(F32)
    assert (y[:3] == 16).all() and np.isnan(y[3:6]).all() and (y[6:] == 48).all()
    dw = fetch(runner.ragged(runner.put(x).T, runner.put(x), runner.put([3, 3, 3]))).astype(F32)
    assert (dw[::2] == 3).all() and np.isnan(dw[1]).all()


@pytest.mark.parametrize(
    ("sizes", "clamped"),
    [
        ([5, 7], [5, 3]),
        ([4, -2, 6], [4, 0, 4]),
        ([1, 2**63 - 1, 2**63 - 1], [1, 7, 0]),
        ([2**32 + 1, 1], [8, 0]),
        (np.array([-(2**31), 2, 2**31 - 1], np.int32), [0, 2, 6]),
        (np.array([3, 2**64 - 1], np.uint64), [3, 5]),
        (np.array([-1, 8], np.int8), [0, 8]),
    ],
    ids=str,
)
def test_wrong_sizes(runner, sizes, clamped):
    x, w = operands(8, len(sizes))
    with pytest.raises(ValueError, match="group_sizes"):
        runner.ragged(runner.put(x), runner.put(w), sizes)
    if runner.on_gpu:
        assert_rows(runner, x, w, np.repeat(16 * np.arange(1, len(sizes) + 1), clamped), sizes)
        assert reports.take()
        assert_dw(runner, *gradients(8), sizes, clamped)
        assert reports.take()


@pytest.mark.parametrize(
    ("offsets", "rows"),
    [([2, 5, 3, 99], [0, 0, 16, 16, 16, 48, 48, 48]), ([-4, 2, -1, 3], [16, 16, 48] + [0] * 5)],
)
def test_wrong_offsets_on_the_gpu(gpu_runner, offsets, rows):
    assert_rows(gpu_runner, *operands(8, 3), rows, offsets=gpu_runner.put(offsets))
    assert reports.take()


def test_rows_narrower_than_16_bytes(runner):
    assert_rows(runner, *operands(4, 3, n=2), [16, 16, 48, 48], [2, 0, 2], refused=True)
    assert_rows(runner, *operands(4, 3, k=2), [2, 2, 6, 6], [2, 0, 2], refused=True)
    assert_dw(runner, *gradients(4, n=2), [2, 0, 2], [2, 0, 2], refused=True)
    assert_dw(runner, *gradients(4, k=2), [2, 0, 2], [2, 0, 2], refused=True)


@pytest.mark.parametrize("sizes", [[3, 5], [3, 5] * 4], ids=str)
def test_misaligned_base(runner, sizes):
    expected = np.repeat(16 * np.arange(1, len(sizes) + 1), sizes)
    assert_rows(runner, *operands(sum(sizes), len(sizes)), expected, sizes, "offset", refused=True)


def test_tile_remainder_in_float32(general_runner):
    assert_rows(general_runner, *operands(32, 32, 96, 96, F32), 96 * np.arange(1, 33), [1] * 32)
    expected = [64] * 257 + [128] * 255
    assert_rows(general_runner, *operands(512, 2, 64, 160, F32), expected, [257, 255])


@pytest.mark.parametrize("library", ["cupy", "jax", "foreign"])
@pytest.mark.fakeable(False)
def test_temporaries_outlive_their_use(gpu_runner, library):
    """Each operand is dropped while its product waits, and its allocator is asked for more."""
    import cupy
    from array_libraries.test_streams import spin

    def temporary(value):
        return convert(np.full((16, 16), value, BF16), library, True)

    x, results = gpu_runner.put(np.ones((5, 16), BF16)), []
    gpu_runner.grouped([x], [temporary(0)])
    with cupy.cuda.Stream(non_blocking=True):
        rights = [temporary(i) for i in (1, 2, 3)]
        cupy.cuda.Device().synchronize()
        spin(200)
        while rights:
            results += gpu_runner.grouped([x], [rights.pop()])
        _others = [temporary(9) for _ in range(8)]
        assert [fetch(y).astype(F32).max() for y in results] == [48, 32, 16]


def test_out_is_an_input(runner):
    x, w = map(runner.put, operands(8, 2, n=16))
    with pytest.raises(ValueError, match="out overlaps a"):
        runner.ragged(x, w, [3, 5], out=x)
    assert_exact(fetch(runner.ragged(x, w, [8, 0])), np.full((8, 16), 16))


@pytest.mark.parametrize("groups", [254, 255, 256, 1023, 1024, 1025, 5000])
def test_many_groups(runner, groups):
    x, w = operands(groups, groups, dtype=BF16 if runner.backend == "hopper" else F32)
    assert_rows(runner, x, w, 16 * w[:, 0, 0].astype(F32), [1] * groups)
    assert_dw(runner, x, x[:, :8], [1] * groups, [1] * groups)


def test_unasked_tf32(general_runner):
    x, w = np.full((512, 64), 1 + 2.0**-12, F32), np.ones((8, 64, 64), F32)
    assert_rows(general_runner, x, w, [64.015625] * 512, [64] * 8)


@pytest.mark.parametrize("form", FORMS)
def test_bits_do_not_drift(runner, form):
    sizes = runner.put(runner.rng.multinomial(6000, runner.rng.dirichlet(np.ones(4))))
    x, w = (runner.put(sample(runner.rng, s, BF16)) for s in [(6000, 128), (4, 128, 264)])
    arguments = {
        "rows": (x, w, sizes),
        "k": (x.T, x, sizes),
        "columns": (w.swapaxes(1, 2), x.T, sizes),
        "batch": (x.reshape(4, 1500, 128), w),
    }[form]
    assert len({fetch(runner.ragged(*arguments, out_dtype=F32)).tobytes() for _ in range(40)}) == 1


@pytest.mark.parametrize(("k", "n"), [(4096, 8), (8, 4096)])
@pytest.mark.fakeable(False)
def test_past_2_to_the_31_elements(gpu_runner, k, n):
    import cupy

    x = cupy.zeros((2**19 + 8, k), BF16)
    last, w = operands(8, 2, k, n)
    x[-8:].set(last)
    y = gpu_runner.ragged(x, gpu_runner.put(w), gpu_runner.put([2**19, 8]))
    assert_exact(fetch(y[-9:]), np.repeat([[0]] + [[2 * k]] * 8, n, axis=1))
    dy = cupy.zeros_like(y)
    dy[-8:].set(np.ones((8, n), BF16))
    dw = gpu_runner.ragged(x.T, dy, gpu_runner.put([2**19, 8]))
    assert_exact(fetch(dw), np.repeat([0, 8], k * n).reshape(2, k, n))
    del x, y, dy
    cupy.get_default_memory_pool().free_all_blocks()
