"""`moe` and `gather_matmul` under JAX's transformations."""

import re
from functools import partial

import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, roundoff, wide
from experts import ACTIVATIONS, FLOATS, error, inputs, reference, slope

import cublas_grouped as cg

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.P
moe = partial(cg.moe, precision="highest")
assert_close = partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5)


def placed(arrays, device):
    """The floats, and the ids."""
    floats = {name: convert(x, "jax", device == "cuda") for name, x in arrays.items()}
    return floats, floats.pop("expert_ids")


def loss(floats, ids, **options):
    return (moe(**floats, expert_ids=ids, **options).astype("float32") ** 2).sum()


@pytest.mark.parametrize("name", ["gated-silu", "gelu", "gpt-oss", "limit-after"])
@pytest.mark.slow
def test_both_modes_follow_the_definition(device, name):
    activation, rng = ACTIVATIONS[name], np.random.default_rng(1)
    arrays = inputs(gated=activation.gated)
    (floats, ids), dy = placed(arrays, device), rng.normal(size=(11, 16)).astype("float32")
    directions = {k: rng.normal(size=x.shape).astype("float32") for k, x in floats.items()}

    def layer(floats):
        return moe(**floats, expert_ids=ids, activation=activation)

    gradients = jax.jit(jax.grad(lambda floats: (layer(floats) * dy).sum()))(floats)
    slopes = {k: slope(arrays, k, directions[k], dy, activation=activation) for k in FLOATS}
    for each in FLOATS:
        assert (gradients[each] * directions[each]).sum() == pytest.approx(slopes[each], 1e-3)
    y, tangent = jax.jit(partial(jax.jvp, layer))([floats], [directions])
    assert error(to_numpy(y), reference(**arrays, activation=activation)) < 1e-6
    assert (tangent * dy).sum() == pytest.approx(sum(slopes.values()), 1e-3)


def test_16_bits_and_padding_that_holds_nan(device):
    arrays = inputs(BF16, (64,), 64, 32)
    arrays["expert_weights"][arrays["expert_ids"] < 0] = np.nan
    floats, ids = placed(arrays, device)
    gradient = jax.jit(jax.grad(loss))
    got, exact = gradient(floats, ids), gradient(jax.tree.map(jnp.float32, floats), ids)
    for name in FLOATS:
        assert got[name].dtype == BF16
        assert error(to_numpy(got[name]), to_numpy(exact[name])) < 2 * roundoff(BF16), name


def test_what_is_kept_for_the_backward_pass():
    tokens, hidden, inner, top_k = 50, 64, 8, 4
    floats, ids = placed(inputs(BF16, (tokens,), hidden, inner, top_k), "cpu")
    pullback = jax.eval_shape(
        lambda f, i: jax.vjp(lambda f: moe(**f, expert_ids=i), f)[1], floats, ids
    )
    kept = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))
    h, routing = tokens * top_k * 2 * inner * 2, tokens * top_k * 8 + 6 * 4
    assert 0 <= kept - h - sum(x.nbytes for k, x in floats.items() if k != "bias_in") <= 2 * routing


def parameters(jaxpr, primitive, name):
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation.params[name]
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from parameters(inner, primitive, name)


scatters = partial(parameters, primitive="scatter-add", name="unique_indices")


@pytest.mark.parametrize(("setting", "precision"), [("default", "tf32"), ("highest", "highest")])
def test_gradients_follow_the_default_precision(setting, precision):
    floats, ids = placed(inputs(biases=False), "cpu")
    with jax.default_matmul_precision(setting):
        traced = jax.make_jaxpr(jax.grad(partial(loss, precision=None)))(floats, ids)
    for name in "moe", "moe_gradient", "moe_first_gradient":
        (spec,) = parameters(traced.jaxpr, f"cublas_grouped_{name}", "spec")
        assert spec.precision == precision


def test_no_sum_is_left_to_atomics():
    """A function as the activation makes JAX trace the steps."""
    floats, ids = placed(inputs(gated=False), "cpu")
    in_steps = partial(loss, ids=ids, activation=jnp.tanh)
    forward = jax.make_jaxpr(lambda f: jax.jvp(in_steps, [f], [f]))(floats)
    assert set(scatters(forward.jaxpr)) == {True}
    assert all(scatters(jax.make_jaxpr(jax.grad(in_steps))(floats).jaxpr))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.vmap], ids=["", "remat", "vmap"])
def test_a_step_is_the_layers_own_operations(wrap):
    floats, ids = placed(inputs(tokens=(3, 4)), "cpu")
    tokens = {name: floats.pop(name) for name in ("x", "expert_weights")} | {"expert_ids": ids}

    def total(floats):
        return wrap(lambda tokens: moe(**floats, **tokens))(tokens).sum()

    text = str(jax.make_jaxpr(jax.grad(total))(floats))
    assert set(re.findall(r"cublas_grouped_(\w+)", text)) == {
        "moe",
        "moe_gradient",
        "moe_first_gradient",
    }
    expected = jax.jit(jax.grad(lambda floats: moe(**floats, **tokens).sum()))(floats)
    jax.tree.map(assert_close, jax.jit(jax.grad(total))(floats), expected)


@pytest.mark.exhaustive
def test_other_orders_of_transformations(device):
    floats, ids = placed(inputs(tokens=(3,), hidden=4, inner=2), device)
    x, twice = floats.pop("x"), jax.tree.map(lambda each: jnp.stack([each, -each]), floats)

    def layer(x, floats=floats):
        return moe(x, **floats, expert_ids=ids)

    assert_close(jax.jacfwd(layer)(x), jax.jacrev(layer)(x))
    y, pullback = jax.vjp(layer, x)
    assert_close(jax.linear_transpose(pullback, y)((x,))[0], jax.jvp(layer, [x], [x])[1])
    assert_close(jax.linearize(layer, x)[1](x), jax.jvp(layer, [x], [x])[1])
    assert_close(jax.vmap(layer, (None, 0))(x, twice)[0], y)
    hessians = (
        f(g(lambda x: layer(x).sum()))(x)
        for f, g in [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacfwd)]
    )
    assert_close(*hessians)


def test_second_order(device):
    floats, ids = placed(inputs(), device)
    gradient = jax.jit(jax.grad(lambda x: loss(floats | {"x": x}, ids)))
    x, step = floats["x"], jnp.cos(floats["x"]) / 500
    expected = to_numpy(gradient(x + step) - gradient(x - step)) / 2
    assert error(to_numpy(jax.jvp(gradient, [x], [step])[1]), expected) < 0.01
    assert error(to_numpy(jax.vjp(gradient, x)[1](step)[0]), expected) < 0.01


def test_vmap_of_grad(device):
    floats, ids = placed(inputs(tokens=(3, 4)), device)
    axes = {name: 0 if name in ("x", "expert_weights") else None for name in floats}
    got, one = jax.jit(jax.vmap(jax.grad(loss), (axes, 0)))(floats, ids), jax.jit(jax.grad(loss))
    for i in range(3):
        own = {name: x if axes[name] is None else x[i] for name, x in floats.items()}
        jax.tree.map(lambda x, y, i=i: assert_close(x[i], y), got, one(own, ids[i]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_constants_a_function_and_quantized_weights(device):
    arrays = inputs(hidden=64, inner=32, gated=False)
    floats, _ = placed(arrays, device)
    packed = {name: cg.quantize(floats[name], "fp8_e4m3") for name in ("w_in", "w_out")}
    dense = {name: w.dequantize() for name, w in packed.items()}
    ids = np.where(arrays["expert_ids"] < 0, 2**32, arrays["expert_ids"])

    def gradients(weights, activation, ids):
        def of(x, scale):
            given = floats | weights | {"x": x, "expert_weights": wide(arrays["expert_weights"])}
            return loss(given, ids, activation=activation(scale))

        return jax.jit(jax.grad(of, (0, 1)))(floats["x"], 1.0)

    dx, dscale = gradients(packed, lambda scale: lambda h: jax.nn.relu(h) * scale, ids)
    expected, _ = gradients(dense, lambda scale: "relu", arrays["expert_ids"])
    assert error(to_numpy(dx), to_numpy(expected)) < 1e-5 and dscale > 0


def test_experts_sharded_over_devices():
    if len(devices := jax.devices("cpu")[:2]) < 2:
        pytest.skip("needs two devices")
    arrays = inputs()
    own = [name for name in FLOATS if name.startswith(("w_", "bias"))]
    floats = {k: jnp.asarray(arrays[k][:4] if k in own else arrays[k]) for k in FLOATS}
    ids, specs = arrays["expert_ids"], {k: P("rank") if k in own else P() for k in FLOATS}
    mesh = jax.sharding.Mesh(devices, ("rank",))

    @partial(jax.shard_map, mesh=mesh, in_specs=(specs, P()), out_specs=P())
    def sharded(floats, ids):
        y = moe(**floats, expert_ids=ids, first_expert=2 * jax.lax.axis_index("rank"))
        return (jax.lax.psum(y, "rank") ** 2).sum()

    with jax.default_device(devices[0]):
        expected = jax.jit(jax.value_and_grad(loss))(floats := jax.device_get(floats), ids)
        jax.tree.map(assert_close, jax.jit(jax.value_and_grad(sharded))(floats, ids), expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.slow
def test_tokens_sharded_outside_shard_map(kind):
    devices, arrays = jax.devices("cpu")[:2], inputs(tokens=(12,))
    mesh = jax.sharding.Mesh(devices, ("data",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    expected = jax.jit(jax.grad(loss))(*placed(arrays, "cpu"))
    with jax.set_mesh(mesh):
        floats = {
            k: jax.device_put(x, P("data") if len(x) == 12 else P()) for k, x in arrays.items()
        }
        ids = floats.pop("expert_ids")
        got = jax.jit(jax.grad(loss))(floats, ids)
        assert error(to_numpy(moe(**floats, expert_ids=ids)), reference(**arrays)) < 1e-6
    jax.tree.map(assert_close, got, expected)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_gather_matmul(device, dtype):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in ((7, 3), (3, 3, 2), (3, 2))]
    arrays = [(x.real if dtype == "float32" else x).astype(dtype) for x in arrays]
    *arrays, ids = (
        convert(x, "jax", device == "cuda") for x in (*arrays, np.array([2, 0, -1, 2, 3, 0, 2]))
    )

    def ours(a, b, bias):
        return cg.gather_matmul(a, b, ids, bias=bias, alpha=0.5, precision="highest")

    def plain(a, b, bias):
        y = (a[:, :, None] * b[ids]).sum(1) / 2 + bias[ids]
        return jnp.where(((ids >= 0) & (ids < 3))[:, None], y, 0)

    def derivatives(f):
        y, pullback = jax.vjp(f, *arrays)
        return (
            y,
            pullback(y),
            jax.jvp(f, arrays, arrays)[1],
            jax.vmap(f, (0, None, None))(arrays[0][None], *arrays[1:]),
        )

    jax.tree.map(assert_close, jax.jit(partial(derivatives, ours))(), derivatives(plain))
    with pytest.raises(ValueError, match="b has 2 rows"):
        jax.eval_shape(ours, arrays[0], arrays[1].mT, None)


@pytest.mark.slow
def test_padding_does_not_reach_the_parameter_of_an_activation(device):
    floats, _ = placed(inputs(tokens=(1,), top_k=2, gated=False, biases=False), device)

    def total(gain, ids, weights):
        def normalized(h):
            return gain * h / jnp.linalg.norm(h, axis=1, keepdims=True)

        arrays = floats | {"expert_weights": weights}
        return moe(**arrays, expert_ids=np.array([ids]), activation=normalized).sum()

    gain, weights = floats["x"][0, :8], floats["expert_weights"]
    assert_close(
        jax.grad(total)(gain, [0, -1], weights), jax.grad(total)(gain, [0], weights[:, :1])
    )
