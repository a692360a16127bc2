"""Rows in FP8 under PyTorch's and JAX's transformations."""

from functools import partial

import fp8
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, F32
from experts import error, inputs

import cublas_grouped as cg


def arguments(library, device):
    rng, put = np.random.default_rng(0), partial(convert, library=library, on_gpu=device == "cuda")
    x, w, bias = (
        rng.normal(size=shape).astype(BF16) for shape in [(9, 272), (3, 272, 24), (3, 24)]
    )
    return put(x), cg.quantize(put(w), "fp8_e4m3"), put(np.array([4, 0, 3], "int32")), put(bias)


def rounded(x, w, sizes, bias=None):
    return cg.ragged_matmul(x, w, sizes, bias=bias, precision="fp8")


def given(x, w, sizes, bias=None):
    return cg.ragged_matmul(cg.quantize_rows(x), w, sizes, bias=bias)


def unrounded(x, w, sizes, bias=None):
    return cg.ragged_matmul(x, w, sizes, bias=bias)


def same(first, second):
    return np.array_equal(to_numpy(first), to_numpy(second))


def test_pytorch_gradients_pass_straight_through(device):
    torch = pytest.importorskip("torch")
    x, w, sizes, bias = arguments("torch", device)
    leaves, dy = (x.requires_grad_(), bias.requires_grad_()), torch.randn_like(bias[[0] * 9])
    expected = torch.autograd.grad(unrounded(x, w, sizes, bias), leaves, dy)
    assert all(map(same, torch.autograd.grad(rounded(x, w, sizes, bias), leaves, dy), expected))
    dx, dbias = torch.autograd.grad(given(x, w, sizes, bias), leaves, dy, allow_unused=True)
    assert dx is None and same(dbias, expected[1])


@pytest.mark.parametrize("function", [rounded, given])
def test_pytorch_compiles_and_maps(device, function):
    torch = pytest.importorskip("torch", "2.11")
    x, w, sizes, bias = arguments("torch", device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in x, x[:8]:
        assert same(compiled(rows, w, sizes, bias), rounded(rows, w, sizes, bias))
    mapped = torch.vmap(function, (0, None, None))(torch.stack([x, x.flip(0)]), w, sizes)
    assert same(mapped[1], rounded(x.flip(0), w, sizes))
    with torch.autocast(device, torch.float16):
        assert function(x, w, sizes).dtype == (
            torch.bfloat16 if function is given else torch.float16
        )


def test_pytorch_compiles_rows_that_come_and_go(device):
    torch = pytest.importorskip("torch", "2.11")
    x, w, sizes, _ = arguments("torch", device)
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    rows = compiled(cg.quantize_rows)(x)
    assert same(
        compiled(lambda rows: rows.dequantize(torch.float32))(rows), fp8.rounded(to_numpy(x))
    )
    assert same(compiled(cg.ragged_matmul)(rows, w, sizes), rounded(x, w, sizes))


def test_autocast_narrows_neither_rows_nor_scales():
    torch = pytest.importorskip("torch")
    x = torch.rand(5, 200, generator=torch.Generator().manual_seed(0))

    def there_and_back(x):
        return cg.quantize_rows(x).dequantize(F32)

    with torch.autocast("cpu", torch.bfloat16):
        mapped = torch.vmap(there_and_back)(x[None])
        assert same(there_and_back(x), expected := fp8.rounded(x.numpy()))
    assert same(mapped[0], expected)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_dequantizing_is_mapped(name):
    vmap, x = pytest.importorskip(name).vmap, np.random.default_rng(0).normal(size=(2, 5, 300))
    got = vmap(lambda x: cg.quantize_rows(x).dequantize(F32))(convert(x.astype(F32), name, False))
    assert same(got, np.stack([fp8.rounded(each) for each in x.astype(F32)]))


def test_jax_gives_scales_no_gradient():
    jax = pytest.importorskip("jax")
    x, w, sizes, _ = arguments("jax", "cpu")
    rows = cg.quantize_rows(x)

    def total(scales):
        made = cg.QuantizedRows(rows.data, scales)
        y = cg.ragged_matmul(made, w, sizes, out_dtype=F32)
        return y.sum() + made.dequantize(F32).sum() + made.scales.sum()

    assert not jax.grad(total)(rows.scales).any()


@pytest.mark.parametrize("biases", [False, True])
def test_a_layer_has_gradients(device, biases):
    torch = pytest.importorskip("torch")
    arrays = inputs(BF16, (800,), 144, 128, biases=biases)
    tensors = {name: convert(x, "torch", device == "cuda") for name, x in arrays.items()}
    tensors |= {name: cg.quantize(tensors[name], "fp8_e4m3") for name in ("w_in", "w_out")}
    leaves = [tensors[name].requires_grad_() for name in ("x", "expert_weights")]
    dy = torch.randn_like(tensors["x"])
    got, near = (
        torch.autograd.grad(cg.moe(**tensors, precision=x), leaves, dy) for x in ("fp8", None)
    )
    for each in zip(map(to_numpy, got), map(to_numpy, near), strict=True):
        assert 0.005 < error(*each) < 0.06  # h differs by the rounding of x


@pytest.mark.gpu("portable")
def test_a_graph_captures_it():
    torch = pytest.importorskip("torch")
    x, w, sizes, _ = arguments("torch", "cuda")
    given(x, w, sizes), rounded(x, w, sizes)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = given(x, w, sizes), rounded(x, w, sizes)
    x.normal_(), sizes.copy_(sizes.flip(0)), graph.replay()
    assert all(same(y, rounded(x, w, sizes)) for y in results)


@pytest.mark.parametrize("function", [rounded, given])
def test_jax(device, function):
    jax = pytest.importorskip("jax")
    x, w, sizes, bias = arguments("jax", device)
    with jax.default_device(x.device):
        assert same(jax.jit(function)(x, w, sizes, bias), rounded(x, w, sizes, bias))
        mapped = jax.vmap(function, (0, None, None))
        assert same(mapped(jax.numpy.stack([x, x[::-1]]), w, sizes)[1], rounded(x[::-1], w, sizes))
        assert mapped(x[None][:0], w, sizes).shape == (0, 9, 24)

        def pulled(function):
            y, pull = jax.vjp(lambda x, bias: function(x, w, sizes, bias), x, bias)
            return pull(jax.numpy.ones_like(y) * jax.numpy.arange(24, dtype=y.dtype))

        (dx, dbias), expected = pulled(function), pulled(unrounded)
        assert same(dx, expected[0] * (function is rounded)) and same(dbias, expected[1])


def test_rows_are_a_pytree(device):
    jax = pytest.importorskip("jax")
    x, w, sizes, bias = arguments("jax", device)
    rows = jax.jit(cg.quantize_rows)(x)
    assert same(jax.jit(lambda rows: rows.dequantize(F32))(rows), fp8.rounded(to_numpy(x)))
    assert same(jax.jit(cg.ragged_matmul)(rows, w, sizes), rounded(x, w, sizes))
    closed_over = jax.jit(lambda bias: cg.ragged_matmul(rows, w, sizes, bias=bias))
    assert same(closed_over(bias), rounded(x, w, sizes, bias))
    with pytest.raises(ValueError, match="scales has shape"):
        cg.ragged_matmul(jax.tree.map(lambda leaf: leaf[:, :2], rows), w, sizes)
