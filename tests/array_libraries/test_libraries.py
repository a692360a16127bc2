"""Arrays of each library, alone and mixed."""

import gc
import weakref
from itertools import permutations

import checker
import numpy as np
import pytest
from arrays import Foreign, OldForeign, convert, to_numpy
from checker import BF16, F32
from harness import sample

import cublas_grouped as cg


def problem(dtype):
    rng = np.random.default_rng(0)
    a, b = sample(rng, (12, 16), dtype, exact=True), sample(rng, (5, 16, 8), dtype, exact=True)
    expected, _ = checker.ragged_reference(a, b, [0, 3, 3, 7, 9, 11])
    return a, b, np.array([3, 0, 4, 2, 2], np.int32), expected


LIBRARIES = ["numpy or cupy", "torch", "jax", "foreign"]


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("first", "other"), [*zip(LIBRARIES, LIBRARIES, strict=True), *permutations(LIBRARIES, 2)]
)
def test_results_are_of_the_first_library(first, other, dtype, on_gpu):
    a, b, sizes, expected = problem(dtype)
    x, w = convert(a, first, on_gpu), convert(b, other, on_gpu)
    kind = type(convert(a, "numpy or cupy" if first == "foreign" else first, on_gpu))
    for given in convert(sizes, other, on_gpu), convert(sizes, other, False):
        y = cg.ragged_matmul(x, w, given)
        assert type(y) is kind and dtype.name in str(y.dtype)
        checker.assert_exact(to_numpy(y), expected)

    results = cg.grouped_gemm([x] * 5, w)
    assert {type(result) for result in results} == {kind}
    checker.assert_exact(np.stack(list(map(to_numpy, results))), a.astype(F32) @ b.astype(F32))


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_other_forms(library, on_gpu):
    a, b, sizes, expected = problem(F32)
    x, w, given = (convert(array, library, on_gpu) for array in (a, b, sizes))
    transposed = cg.ragged_matmul(w, x, given, trans_a=True, trans_b=True)
    checker.assert_exact(to_numpy(transposed), expected.T)
    dw = cg.ragged_matmul(x, x, given, trans_a=True)
    checker.assert_exact(to_numpy(dw), checker.gradient_reference(a, a, np.cumsum([0, *sizes]))[0])
    checker.assert_exact(to_numpy(cg.ragged_matmul(w, w, trans_b=True)), b @ b.swapaxes(1, 2))


@pytest.mark.parametrize("first", LIBRARIES)
def test_out_of_another_library(first, on_gpu):
    a, b, sizes, expected = problem(BF16)
    out = convert(np.ones((12, 8), F32), "torch", on_gpu)
    x, w = convert(a, first, on_gpu), convert(b, first, on_gpu)
    assert cg.ragged_matmul(x, w, sizes, out=out, beta=1) is out
    cg.ragged_matmul(x, w, sizes, out=Foreign(out), beta=1)
    checker.assert_exact(to_numpy(out), 2 * expected + 1)


@pytest.mark.parametrize("library", ["numpy or cupy", "torch", "jax"])
def test_empty_results(library, on_gpu):
    x, w = (convert(np.ones(shape, BF16), library, on_gpu) for shape in [(0, 16), (2, 16, 8)])
    y = cg.ragged_matmul(x, w, [0, 0])
    assert type(y) is type(x) and y.shape == (0, 8)


@pytest.mark.parametrize("producer", [Foreign, OldForeign])
def test_dlpack_strides_and_lifetime(producer):
    a, b, sizes, expected = problem(F32)
    memory = np.repeat(a[::-1], 2, axis=1).copy()
    y = cg.ragged_matmul(producer(memory[::-1, 1::2]), producer(b), producer(sizes))
    checker.assert_exact(y, expected)
    alive = weakref.ref(memory)
    del memory
    gc.collect()
    assert alive() is None


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1.0")
def test_read_only_dlpack_out():
    out = np.zeros((12, 8), F32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is a read-only"):
        cg.ragged_matmul(*problem(F32)[:3], out=Foreign(out))


def test_out_dtype_in_any_spelling():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    for name, dtype in ("float32", F32), ("bfloat16", BF16):
        for spelling in name, dtype, dtype.type, getattr(torch, name), getattr(jnp, name):
            assert cg.ragged_matmul(*problem(BF16)[:3], out_dtype=spelling).dtype == dtype


def test_torch_gradients_are_never_dropped(on_gpu):
    torch = pytest.importorskip("torch")
    a, b, sizes, expected = problem(F32)
    x, w = convert(a, "torch", on_gpu), torch.nn.Parameter(convert(b, "torch", on_gpu))
    with pytest.raises(TypeError, match="b needs a gradient"):
        cg.ragged_matmul(x, w, sizes, out=x[:, :8].clone())
    with pytest.raises(TypeError, match=r"B_list\[0\] needs a gradient"):
        cg.grouped_gemm([x], [w[0]], out=[x[:, :8].clone()])
    other = convert(a, "numpy or cupy", on_gpu)
    with pytest.raises(TypeError, match="a is of type ndarray, but must be a PyTorch tensor"):
        cg.ragged_matmul(other, w, sizes)
    with pytest.raises(TypeError, match=r"A_list\[1\] is of type ndarray, but must be a PyTorch"):
        cg.grouped_gemm([x, other], w[:2])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="a needs a grad"):
        cg.ragged_matmul(torch.autograd.forward_ad.make_dual(x, x), w.detach(), sizes)
    with torch.no_grad():
        y = cg.ragged_matmul(x, w, sizes)
    checker.assert_exact(to_numpy(y), expected)

    loss = (y * w[0, 0]).sum()
    cg.ragged_matmul(x, w.detach(), sizes, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_results_of_a_list_are_independent(on_gpu):
    torch = pytest.importorskip("torch")
    lefts = [
        convert(np.ones((m, 3), t), "torch", on_gpu) for m, t in [(1, BF16), (0, F32), (5, F32)]
    ]
    biases = [None, lefts[2][0, :0], None]
    first, empty, last = cg.grouped_gemm(lefts, lefts, trans_b=True, bias=biases)
    assert (first.dtype, empty.shape, last.stride()) == (torch.bfloat16, (0, 0), (5, 1))
    weight = torch.ones((), device=last.device, requires_grad=True)
    loss = (last * weight).sum()
    first.zero_()
    loss.backward()
    assert weight.grad == 75


def test_torch_tensors_without_plain_memory():
    torch = pytest.importorskip("torch")
    x, w = torch.ones(4, 2), torch.ones(1, 2, 2)
    for bad in x.to_sparse(), torch.complex(x, x).conj().imag:
        with pytest.raises(TypeError, match=r"^a (has|is)"):
            cg.ragged_matmul(bad, w, [4])
        with pytest.raises(TypeError, match=r"^A_list\[1\] (has|is)"):
            cg.grouped_gemm([x, bad], [w[0]] * 2)
    with pytest.raises(TypeError, match="a has no strided memory"):
        torch.vmap(lambda x: cg.ragged_matmul(x, w, [4], out=torch.ones(4, 2)))(x[None])


def test_jax_refusals():
    jax = pytest.importorskip("jax")
    a, b, sizes, expected = problem(F32)
    x, w = convert(a, "jax", False), convert(b, "jax", False)
    with pytest.raises(TypeError, match="a is a JAX tracer"):
        jax.jit(lambda x: cg.ragged_matmul(x, w, sizes, out=a[:, :8].copy()))(x)
    with pytest.raises(TypeError, match="b is of type ndarray, but must be a JAX array"):
        jax.grad(lambda x: cg.ragged_matmul(x, b, sizes).sum())(x)
    with pytest.raises(ValueError, match="out is a read-only JAX array"):
        cg.ragged_matmul(x, w, sizes, out=x[:, :8])
    with pytest.raises(TypeError, match="jax_enable_x64"):
        cg.ragged_matmul(x, b.astype(np.float64), sizes)
    checker.assert_exact(to_numpy(jax.jit(lambda: cg.ragged_matmul(x, w, sizes))()), expected)


def uses_tf32(library, **options):
    x = convert(np.full((1024, 64), 1 + 2.0**-12, F32), library, True)
    w = convert(np.ones((8, 64, 64), F32), library, True)
    value = to_numpy(cg.ragged_matmul(x, w, [128] * 8, **options))[0, 0]
    return {64.0: True, 64.015625: False}[value]


@pytest.mark.gpu
def test_precision_follows_the_library(monkeypatch):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    assert uses_tf32("cupy", precision="tf32") and not uses_tf32("cupy")
    monkeypatch.setenv("CUPY_TF32", "1")
    assert uses_tf32("cupy") and not uses_tf32("cupy", precision="highest")

    assert not uses_tf32("torch")
    torch.set_float32_matmul_precision("high")
    try:
        assert uses_tf32("torch")
    finally:
        torch.set_float32_matmul_precision("highest")

    assert uses_tf32("jax")
    with jax.default_matmul_precision("highest"):
        assert not uses_tf32("jax")


@pytest.mark.fakeable
@pytest.mark.gpu("hopper")
def test_nvidia_tf32_override(monkeypatch):
    x, w = (
        convert(np.full(s, 1 + 2.0**-12, F32), "cupy", True) for s in [(64, 128), (1, 128, 128)]
    )
    call = cg.ragged_matmul, x, w, [64]
    for _ in range(3):
        assert cg.explain(*call, precision="tf32").backend == "hopper"
        cg.ragged_matmul(x, w, [64], precision="tf32"), cg.grouped_gemm([x], w, precision="tf32")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert "not float32" in cg.explain(*call, precision="tf32").refused["hopper"]
    for y in (
        cg.ragged_matmul(x, w, [64], precision="tf32"),
        *cg.grouped_gemm([x], w, precision="tf32"),
    ):
        assert to_numpy(y)[0, 0] > 128.06
