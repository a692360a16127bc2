"""`gather_matmul` and DGL's drop-ins: values, types and arguments, in every array library."""

import numpy as np
import pytest
from arrays import Foreign, convert, to_numpy
from checker import BF16, C64, F16, F32, F64, assert_exact, wide

import cublas_grouped as cg
from cublas_grouped import compat
from cublas_grouped._arguments import companions
from cublas_grouped._arrays.namespaces import namespace_of
from cublas_grouped._ops.routing import route

IDS = np.array([3, 0, -1, 3, 1, 4, 0, 0, 3])  # of four matrices


def integers(*shape, dtype=F32):
    values = np.random.default_rng(shape).integers(-3, 4, (2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def operands(dtype=F32):
    """a, b and the bias"""
    return [integers(*shape, dtype=dtype) for shape in ((9, 16), (4, 16, 8), (4, 8))]


def reference(a, b, ids=IDS, bias=None, alpha=1):
    rows = [
        alpha * wide(row) @ wide(b[i]) + (0 if bias is None else wide(bias[i]))
        if 0 <= i < len(b)
        else np.zeros(b.shape[2])
        for row, i in zip(a, ids, strict=True)
    ]
    return np.array(rows).reshape(len(a), b.shape[2])


@pytest.mark.fakeable
@pytest.mark.parametrize("dtype", [F16, BF16, F32, C64], ids=str)
def test_values(library, on_gpu, dtype):
    a, b, bias = operands(dtype)
    exact = reference(a, b, IDS, bias, -2).astype(dtype)
    a[[2, 5]] = b[2] = bias[2] = np.nan
    a, b, bias, ids = (convert(x, library, on_gpu) for x in (a, b, bias, IDS))
    y = cg.gather_matmul(a, b, ids, bias=bias, alpha=-2)
    assert type(y) is type(a) and y.dtype == a.dtype
    assert_exact(to_numpy(y), exact)


def test_each_backend(runner):
    a, b, _ = operands(BF16)
    given = [convert(x, "numpy", runner.backend != "cpu") for x in (a, b, IDS)]
    options = {"backend": runner.backend, "out_dtype": "float32"}
    assert cg.explain(cg.gather_matmul, *given, **options).backend == runner.backend
    y = cg.gather_matmul(*given, **options)
    assert y.dtype == F32
    assert_exact(to_numpy(y), reference(a, b))


@pytest.mark.parametrize("dtype", [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)])
@pytest.mark.parametrize("where", ["beside", "host"])
def test_ids_of_any_type(library, on_gpu, dtype, where):
    if (library, where, dtype[-2:]) == ("jax", "beside", "64"):
        pytest.skip("JAX has narrowed them before we see them")
    (a, b, _), limits = operands(), np.iinfo(dtype)
    values = [3, 0, limits.max, 1, limits.min, 2, 0, min(2**32 + 1, limits.max), 3]
    ids = np.array(values, dtype)
    ids = convert(ids, library, on_gpu) if where == "beside" else ids
    y = cg.gather_matmul(convert(a, library, on_gpu), convert(b, library, on_gpu), ids)
    assert_exact(to_numpy(y), reference(a, b, values))


@pytest.mark.parametrize(
    "ids", [[0, 2**70, 1, -(2**70), 2**63, 2, 3, np.int8(1), 2**32], range(9), (1,) * 9], ids=str
)
def test_ids_in_a_sequence(library, on_gpu, ids):
    a, b, _ = operands()
    y = cg.gather_matmul(convert(a, library, on_gpu), convert(b, library, on_gpu), ids)
    assert_exact(to_numpy(y), reference(a, b, ids))


@pytest.mark.gpu
@pytest.mark.fakeable
def test_ids_from_the_host_are_read_before_the_call_returns():
    first, ids = convert(operands()[0], "numpy", True), np.array([[2, 2**40], [-7, 0]])
    uploaded = companions.beside(first, ids.T, "ids")
    ids[...] = 1
    assert uploaded.get().tolist() == [[2, -1], [2**31 - 1, 0]]


def test_rows_of_a_group_keep_their_order(library, on_gpu):
    """A weight's gradient adds them in that order, and so has the same bits every time."""
    ids = np.random.default_rng(0).integers(4, size=(500, 1))
    given = convert(ids, library, on_gpu)
    order = route(namespace_of(given), given, 4).order
    assert order.tolist() == sorted(range(500), key=lambda row: ids[row, 0])


@pytest.mark.parametrize("shape", [(0, 16, 4, 8), (9, 0, 4, 8), (9, 16, 0, 8), (9, 16, 4, 0)])
def test_empty_axes(library, on_gpu, shape):
    m, k, groups, n = shape
    arrays = integers(m, k), integers(groups, k, n), IDS[:m], integers(groups, n)
    a, b, ids, bias = (convert(x, library, on_gpu) for x in arrays)
    assert_exact(to_numpy(cg.gather_matmul(a, b, ids, bias=bias)), reference(*arrays))


@pytest.mark.parametrize("beta", [0, 2])
@pytest.mark.parametrize("owner", ["numpy", "torch", "foreign"])
def test_out(library, owner, on_gpu, beta):
    (a, b, bias), old = operands(F16), integers(9, 16)
    whole = convert(old.copy() if beta else old * np.nan, owner, on_gpu)
    whole = getattr(whole, "array", whole)
    out = Foreign(whole[:, ::2]) if owner == "foreign" else whole[:, ::2]
    given = [convert(x, library, on_gpu) for x in (a, b, IDS, bias)]
    assert cg.gather_matmul(*given[:3], bias=given[3], out=out, beta=beta) is out
    assert_exact(to_numpy(whole)[:, ::2], reference(a, b, IDS, bias) + beta * old[:, ::2])
    np.testing.assert_equal(to_numpy(whole)[:, 1::2], old[:, 1::2] * (1 if beta else np.nan))


def test_transposes_views_and_two_types():
    a, b, _ = operands(C64)
    stored = b.swapaxes(1, 2).copy()
    y = cg.gather_matmul(np.asfortranarray(a.real, F64).view(np.recarray), stored, IDS, trans_b="H")
    assert type(y) is np.ndarray and y.flags.c_contiguous and y.dtype == "complex128"
    assert_exact(y, reference(a.real, b.conj()))


def test_quantized_weights(library, on_gpu, format):
    a, b = integers(9, 64, dtype=BF16), integers(4, 64, 8, dtype=BF16)
    packed = cg.quantize(convert(b, library, on_gpu), format)
    y = cg.gather_matmul(convert(a, library, on_gpu), packed, IDS, out_dtype="float32")
    np.testing.assert_allclose(to_numpy(y), reference(a, to_numpy(packed.dequantize())), atol=0.3)


def test_drop_ins_for_dgl(library, on_gpu):
    a, b, _ = operands()
    given = [convert(x, library, on_gpu) for x in (a, b)]
    ids = convert(IDS % 4, library, on_gpu)
    assert_exact(to_numpy(compat.gather_mm(*given, idx_b=ids)), reference(a, b, IDS % 4))
    y = compat.segment_mm(*given, seglen_a=convert(np.array([2, 0, 3, 4]), library, False))
    assert_exact(to_numpy(y), reference(a, b, [0, 0, 2, 2, 2, 3, 3, 3, 3]))
    with pytest.raises(ValueError, match="idx_b has shape"):
        compat.gather_mm(*given, idx_b=ids[1:])
    with pytest.raises(ValueError, match="seglen_a add up to 10"):
        compat.segment_mm(*given, [1, 2, 3, 4])


def read_only(x):
    return np.broadcast_to(x, x.shape)


@pytest.mark.parametrize(
    ("change", "kind", "text"),
    [
        (lambda a, b, out: {"a": a[0]}, ValueError, "a has shape .* 2 axes"),
        (lambda a, b, out: {"a": a.astype(int)}, TypeError, "a has type int64"),
        (lambda a, b, out: {"b": b[0]}, ValueError, "b has shape .* 3 axes"),
        (lambda a, b, out: {"b": b.swapaxes(1, 2)}, ValueError, "b has 8 rows.*trans_b"),
        (lambda a, b, out: {"ids": IDS[1:]}, ValueError, r"ids has shape \(8,\)"),
        (lambda a, b, out: {"ids": IDS[:, None]}, ValueError, r"ids has shape \(9, 1\)"),
        (lambda a, b, out: {"ids": IDS * 1.0}, TypeError, "ids has type float64"),
        (lambda a, b, out: {"ids": [0.5] * 9}, TypeError, r"ids\[0\] is 0.5"),
        (lambda a, b, out: {"ids": range(2**70)}, ValueError, "ids has"),
        (lambda a, b, out: {"ids": "012301230"}, TypeError, "ids"),
        (lambda a, b, out: {"ids": None}, TypeError, "ids is of type NoneType"),
        (lambda a, b, out: {"ids": out.view("int32")[:, 0]}, ValueError, "out overlaps ids"),
        (lambda a, b, out: {"bias": a[:4]}, ValueError, "bias has shape"),
        (lambda a, b, out: {"out": a[:, :8]}, ValueError, "out overlaps a"),
        (lambda a, b, out: {"out": out[1:]}, ValueError, "out has shape"),
        (lambda a, b, out: {"out": read_only(out)}, ValueError, "out is a read-only"),
        (lambda a, b, out: {"out": out.astype(F16)}, TypeError, "out is float16"),
        (lambda a, b, out: {"out": None, "beta": 1}, ValueError, "there must be an out"),
        (lambda a, b, out: {"alpha": 1j}, TypeError, "alpha is of type complex"),
        (lambda a, b, out: {"backend": "cublas"}, cg.BackendError, "on the host"),
        (
            lambda a, b, out: {"b": cg.quantize(b, "mxfp4"), "trans_b": True},
            ValueError,
            "cannot be transposed",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_write_nothing_and_explain_raises_them_too(change, kind, text):
    (a, b, _), out = operands(), np.ones((9, 8), F32)
    arguments = {"a": a, "b": b, "ids": IDS, "out": out} | change(a, b, out)
    with pytest.raises(kind, match=text):
        cg.gather_matmul(**arguments)
    with pytest.raises(kind, match=text):
        cg.explain(cg.gather_matmul, **arguments)
    assert (out == 1).all() and (a == operands()[0]).all()
