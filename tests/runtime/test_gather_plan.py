"""`gather_matmul` on our own kernels: a few rows, rows read in place, and calls that repeat."""

import numpy as np
import pytest
from api.routed.test_gather import integers, reference
from arrays import convert, to_numpy
from checker import BF16, C64, F16, F32, F64, assert_exact
from harness import Placed

import cublas_grouped as cg
from cublas_grouped._arguments import gather

pytestmark = [pytest.mark.gpu("portable"), pytest.mark.fakeable]
FEW, IN_PLACE, COPIED = [], ["the ids are sorted"], ["a is sorted", "the result is put back"]


def operands(dtype, rows, k, n):
    ids = np.random.default_rng(rows).choice([-1, 0, 1, 3, 4], rows)
    a, b, bias = (integers(*shape, dtype=dtype) for shape in ((rows, k), (4, k, n), (4, n)))
    a[(ids < 0) | (ids > 3)] = b[2] = bias[2] = np.nan
    return a, b, ids, bias


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rows", "k", "n", "way"),
    [
        (BF16, 9, 4104, 16, FEW),
        (F16, 1, 16, 4104, FEW),
        (BF16, 33, 8, 8, FEW),
        (F32, 20, 300, 44, FEW),
        (BF16, 9, 33, 7, IN_PLACE),
        (F64, 300, 40, 72, IN_PLACE),
        (C64, 70, 9, 17, IN_PLACE),
        (F32, 2500, 64, 64, IN_PLACE),
        (F16, 2500, 24, 40, IN_PLACE),
    ],
    ids=str,
)
def test_each_way_with_all_options(dtype, rows, k, n, way, trans_b):
    (a, b, ids, bias), wide = operands(dtype, rows, k, n), np.promote_types(F32, dtype)
    old, stored = integers(rows, n, dtype=wide), b.swapaxes(1, 2).copy() if trans_b else b
    given = [convert(x, "numpy", True) for x in (a, stored, ids.astype("int8"), bias, old)]
    options = {"bias": given[3], "out": given[4], "alpha": 2, "beta": -1, "trans_b": trans_b}
    assert is_run(way, *given[:3], **options)
    assert cg.gather_matmul(*given[:3], **options) is given[4]
    assert_exact(to_numpy(given[4]), reference(a, b, ids, bias, 2) - old)


def is_run(way, *arrays, **options):
    copies = cg.explain(cg.gather_matmul, *arrays, **options).copies
    return len(copies) == len(way) and all(map(str.startswith, copies, way))


@pytest.mark.parametrize("beta", [0, 2])
@pytest.mark.parametrize("layout", ["padded", "column", "offset", "reversed"])
def test_an_out_with_any_strides(layout, beta):
    (a, b, ids, _), old = operands(F32, 70, 8, 12), integers(70, 12)
    out = Placed(old if beta else old * np.nan, layout, on_gpu=True)
    for _ in range(2):
        cg.gather_matmul(
            *(convert(x, "numpy", True) for x in (a, b, ids)), out=out.array, beta=beta
        )
        old = reference(a, b, ids) + beta * old
        assert_exact(out.result(), old)


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("beta", [0, 2])
def test_other_backends_get_sorted_copies(beta):
    (a, b, ids, _), old = operands(BF16, 2101, 72, 72), integers(2101, 72)
    *given, out = (convert(x, "numpy", True) for x in (a, b, ids, old if beta else old * np.nan))
    assert is_run(COPIED, *given, out=out, beta=beta)
    assert_exact(
        to_numpy(cg.gather_matmul(*given, out=out, beta=beta)), reference(a, b, ids) + beta * old
    )


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("has_out", [False, True])
def test_other_rows_are_not_checked_again_but_a_bad_call_is(
    library, has_out, monkeypatch, no_plans
):
    checks, check = [], gather.normalized
    monkeypatch.setattr(gather, "normalized", lambda *x: checks.append(1) or check(*x))
    for rows in 1, 5, 3000, 1, 8:
        *arrays, _ = operands(F32, rows, 8, 8)
        a, b, ids, out = (convert(x, library, True) for x in (*arrays, integers(rows, 8)))
        out = out if has_out else None
        assert_exact(to_numpy(cg.gather_matmul(a, b, ids, out=out)), reference(*arrays))
    assert len(checks) == 1
    with pytest.raises(ValueError, match="ids has shape"):
        cg.gather_matmul(a, b, ids[:4], out=out)
    with pytest.raises(ValueError, match="out overlaps a"):
        cg.gather_matmul(a, b, ids, out=a)
    if library == "numpy" and has_out:
        with pytest.raises(ValueError, match="out overlaps ids"):
            cg.gather_matmul(a, b, out.reshape(64).view("int64")[24:], out=out)


@pytest.mark.pytorch
def test_a_known_call_still_gets_gradients():
    a, b, ids = (convert(x, "torch", True) for x in operands(F32, 9, 8, 8)[:3])
    assert not any(cg.gather_matmul(a, b, ids).requires_grad for _ in range(2))
    assert cg.gather_matmul(a, b.requires_grad_(), ids).requires_grad
