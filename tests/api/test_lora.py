"""`LoRA` in single products, its errors, and its gradients in float64. See also test_routes.py."""

from itertools import combinations

import numpy as np
import pytest
from arrays import convert, through_pickle, to_numpy
from checker import BF16, F32
from experts import error

import cublas_grouped as cg

SIZES = [3, 0, 4]


def drawn(rank=3, k=32, n=6, dtype=F32):
    rng, shapes = np.random.default_rng(0), [(8, k), (3, k, n), (3, k, rank), (3, rank, n)]
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("format", [None, "mxfp4"])
@pytest.mark.parametrize("trans_b", [False, True])
def test_a_product_is_that_with_the_merged_weights(library, on_gpu, trans_b, format):
    x, w, a, b = drawn()
    options = {"alpha": 2.0, "bias": np.ones((3, 6), F32), "precision": "highest"}
    expected = cg.ragged_matmul(x, w + a @ b / 4, SIZES, **options)

    def stored(matrices):
        return convert(matrices.swapaxes(1, 2).copy() if trans_b else matrices, library, on_gpu)

    base = cg.quantize(convert(w, library, on_gpu), format) if format else stored(w)
    weights = through_pickle(cg.LoRA(base, stored(a), stored(b), 0.25), library, on_gpu)
    options |= {"bias": convert(options["bias"], library, on_gpu), "trans_b": trans_b}
    rows = convert(x, library, on_gpu)
    assert (to_numpy(cg.ragged_matmul(rows, weights, SIZES, **options)) == expected).all()
    assert "adapter" in cg.explain(cg.ragged_matmul, rows, weights, SIZES, **options).copies[-1]
    if library != "jax":
        out = convert(np.ones((8, 6), F32), library, on_gpu)
        got = cg.ragged_matmul(rows.T, weights, SIZES, trans_a=True, out=out, beta=3, **options)
        assert got is out and (to_numpy(out) == expected + 3).all()


def test_a_batch_float32_factors_and_rows_in_fp8():
    x, w, a, b = drawn()
    merged, stack = w + a @ b, np.stack([x] * 3).astype(BF16)
    got = cg.ragged_matmul(stack, cg.LoRA(w.astype(BF16), a, b), out_dtype="float32")
    assert got.dtype == F32 and (got == stack.astype(F32) @ merged).all()
    got = cg.ragged_matmul(cg.quantize_rows(x), cg.LoRA(cg.quantize(w, "fp8_e4m3"), a, b), SIZES)
    assert got.dtype == BF16 and error(got, cg.ragged_matmul(x, merged, SIZES)) < 0.01


CALLS = {
    "ragged": lambda x, w, **more: cg.ragged_matmul(x, w, SIZES, **more),
    "gather": lambda x, w, **more: cg.gather_matmul(x, w, [0] * 8, **more),
    "moe": lambda x, w, **more: cg.moe(x, w, w, [[0]] * 8, x[:, :1], activation="relu", **more),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 6, 2), (3, 3, 6)), ((3, 5, 2), (3, 2, 6)), ((3, 6, 2), (3, 2, 5)),
        ((2, 6, 2), (3, 2, 6)), ((3, 2, 6), (3, 6, 2)), ((3, 6, 2), (2, 6)),
    ],
)  # fmt: skip
def test_shapes_that_do_not_fit_are_all_shown(call, a, b):
    with pytest.raises(ValueError) as raised:
        CALLS[call](np.ones((8, 6)), cg.LoRA(np.ones((3, 6, 6)), np.ones(a), np.ones(b)))
    assert all(str(shape) in str(raised.value) for shape in ((3, 6, 6), a, b))


def test_other_bad_arguments():
    x, w, a, b = drawn(k=6)
    for call in CALLS.values():
        with pytest.raises(TypeError, match=r"\.b has type int32"):
            call(x, cg.LoRA(w, a, b.astype("int32")))
    with pytest.raises(TypeError, match="base is of type LoRA"):
        cg.LoRA(cg.LoRA(w, a, b), a, b)
    with pytest.raises(TypeError, match="scale is '2'"):
        cg.LoRA(w, a, b, "2")
    with pytest.raises(ValueError, match="scale is nan"):
        cg.LoRA(w, a, b, np.nan)
    with pytest.raises(TypeError, match="is a LoRA"):
        cg.grouped_gemm([x], [cg.LoRA(w, a, b)])
    with pytest.raises(ValueError, match="group_sizes add up to 15"):
        cg.ragged_matmul(x, cg.LoRA(w, a, b), [5, 5, 5], out=(out := np.ones((8, 6), F32)))
    assert (out == 1).all()


# ---- The gradients of a layer, against those of the merged weights

NAMES = "x", "w_in", "a_in", "b_in", "w_out", "a_out", "b_out", "gates"
SHAPES = (7, 8), (4, 8, 12), (4, 8, 3), (4, 3, 12), (4, 6, 8), (4, 6, 1), (4, 1, 8), (7, 2)
IDS = np.array([[0, 3], [3, 1], [-1, 0], [1, 1], [3, 0], [9, 3], [0, 1]])  # and so none for 2


def layer(make, ids, x, w_in, a_in, b_in, w_out, a_out, b_out, gates, **options):
    w_in, w_out = make(w_in, a_in, b_in, 0.5), make(w_out, a_out, b_out, -2.0)
    return cg.moe(x, w_in, w_out, ids, gates, **options)


def merged(base, a, b, scale):
    return base + scale * a @ b


def float64_arrays():
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) / 2 for shape in SHAPES]


@pytest.mark.fakeable
@pytest.mark.parametrize(
    "activation", ["swiglu", lambda h: h[:, :6] * h[:, 6:]], ids=["ours", "own"]
)
def test_each_pair_of_gradients_in_pytorch(device, activation):
    torch = pytest.importorskip("torch")
    arrays, ids = [torch.tensor(x, device=device) for x in float64_arrays()], torch.tensor(IDS)

    def gradients(make, wanted):
        own = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(arrays)]
        y = layer(make, ids.to(device), *own, activation=activation)
        return y, torch.autograd.grad(y.sin().sum(), [own[i] for i in wanted])

    places = range(len(NAMES))
    for wanted in *combinations(places, 1), *combinations(places, 2), places:
        torch.testing.assert_close(gradients(cg.LoRA, wanted), gradients(merged, wanted))


def test_second_derivatives_and_vmap_in_pytorch(device):
    torch = pytest.importorskip("torch")
    arrays = [torch.tensor(x, device=device, requires_grad=True) for x in float64_arrays()]
    ids = torch.tensor(IDS, device=device)

    def derivatives(make):
        first = torch.autograd.grad(
            layer(make, ids, *arrays).sin().sum(), arrays, create_graph=True
        )
        mapped = torch.vmap(lambda a: layer(make, ids, *arrays[:2], a, *arrays[3:]))
        second = torch.autograd.grad(sum(x.square().sum() for x in first), arrays)
        return second, mapped(torch.stack([arrays[2], -arrays[2]]))

    torch.testing.assert_close(derivatives(cg.LoRA), derivatives(merged))


@pytest.mark.slow
def test_it_is_a_pytree_for_both_of_jaxs_modes(device):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(), jax.default_device(jax.devices(device)[0]):
        x, *own, gates = map(jax.numpy.asarray, float64_arrays())
        weights = cg.LoRA(*own[:3], 0.5), cg.LoRA(*own[3:], -2.0)

        def derivatives(prepare):
            def loss(weights):
                w_in, w_out = map(prepare, weights)
                y = cg.moe(x, w_in, w_out, IDS, gates)
                return jax.numpy.sin(cg.ragged_matmul(y, w_in, [1, 2, 0, 3])).sum()

            both = jax.jit(lambda w: (jax.grad(loss)(w), jax.jvp(loss, (w,), (w,))))(weights)
            assert isinstance(both[0][1], cg.LoRA) and both[0][1].scale == -2
            return jax.tree.leaves(both)

        exact = derivatives(lambda w: merged(w.base, w.a, w.b, w.scale))
        for got, expected in zip(derivatives(lambda w: w), exact, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-10)


@pytest.mark.fakeable
@pytest.mark.gpu("hopper")
@pytest.mark.pytorch
def test_the_term_takes_no_product_of_its_own_on_hopper():
    x, w, a, b = (convert(each, "torch", True) for each in drawn(3, 64, 64, BF16))
    arguments = x, cg.LoRA(w, a, b), cg.LoRA(w, a, b), [[0]] * 8, x[:, :1]
    for backend, is_apart in ("hopper", False), ("portable", True):
        told = cg.explain(cg.moe, *arguments, activation="relu", backend=backend)
        assert any("adapter of w_out" in copy for copy in told.copies) == is_apart
