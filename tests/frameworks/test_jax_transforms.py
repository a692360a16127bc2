"""jit, grad, vmap and shard_map."""

import pickle
from functools import partial
from itertools import product

import harness
import numpy as np
import pytest
from checker import BF16, C64, F32
from harness import FORMS
from loops import SIZES, flipped, ragged_loop, shapes

import cublas_grouped as cg
from cublas_grouped import compat

jax = pytest.importorskip("jax")
jnp = jax.numpy
every_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture(autouse=True)
def default_device(device):
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        yield


def integers(shapes, dtype=F32):
    return list(map(jnp.asarray, harness.integers(shapes, dtype)))


def assert_same(got, expected):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def derivatives(f, *inputs):
    """The value, both modes, and the gradient of a gradient."""

    def pulled_back(*inputs):
        y, pull = jax.vjp(f, *inputs)
        return pull(y)

    first, pull_again = jax.vjp(pulled_back, *inputs)
    return jax.jvp(f, inputs, inputs), first, pull_again(inputs)


@every_form
@pytest.mark.parametrize(
    ("dtype", "trans_a", "trans_b", "alpha"),
    [
        (F32, False, False, 1),
        (F32, True, True, -2),
        (C64, "H", False, 1 + 2j),
        (C64, True, "H", 2j),
    ],
    ids=str,
)
def test_derivatives(form, dtype, trans_a, trans_b, alpha):
    a, b, bias = integers(shapes(form), dtype)
    inputs = flipped(a, trans_a), flipped(b, trans_b), bias
    options = {"alpha": alpha, "trans_a": trans_a, "trans_b": trans_b}

    @jax.jit
    def ours(sizes):
        return derivatives(
            lambda a, b, bias: cg.ragged_matmul(a, b, sizes, bias=bias, **options), *inputs
        )

    theirs = jax.jit(
        partial(derivatives, lambda a, b, bias: ragged_loop(jnp, a, b, SIZES, bias, **options))
    )
    assert_same(ours(None if form == "batch" else jnp.array(SIZES)), theirs(*inputs))


def test_derivatives_of_a_list():
    inputs = integers([(3, 4), (4, 2), (2,), (4, 5), (2, 0)]) + integers([(2, 4)], C64)

    def ours(a, b, bias, c, empty, z):
        return cg.grouped_gemm(
            [a, c, empty, a], [b, c, empty, z], bias=[bias, None, bias, None], alpha=[1, 2, 1, 1j],
            trans_a=[False, True, False, False], trans_b=[False, False, True, "H"],
        )  # fmt: skip

    def theirs(a, b, bias, c, empty, z):
        return [a @ b + bias, 2 * c.T @ c, empty @ empty.T + bias, 1j * a @ z.conj().T]

    assert_same(*(jax.jit(partial(derivatives, f))(*inputs) for f in (ours, theirs)))


@pytest.mark.parametrize(
    "sizes", [SIZES, np.array(SIZES, np.uint8), "jax"], ids=["list", "numpy", "jax"]
)
def test_mixed_types_without_jit(sizes):
    sizes = jnp.array(SIZES) if isinstance(sizes, str) else sizes
    (x, w, _), (_, _, bias) = integers(shapes("rows"), BF16), integers(shapes("rows"))

    def ours(x, w, bias):
        return cg.ragged_matmul(x, w, sizes, bias=bias, out_dtype=jnp.float32).sum()

    def theirs(x, w, bias):
        return ragged_loop(jnp, x.astype(F32), w.astype(F32), SIZES, bias).sum()

    assert_same(*(jax.value_and_grad(f, (0, 1, 2))(x, w, bias) for f in (ours, theirs)))


def test_traced_sizes_are_clamped_and_constants_are_checked():
    x, w = jnp.ones((8, 16)), jnp.arange(1.0, 4)[:, None, None] * jnp.ones((16, 8))
    product = jax.jit(cg.ragged_matmul)
    assert product(x, w, jnp.array([4, -2, 6]))[:, 0].tolist() == [16] * 4 + [48] * 4
    assert product(x, w, offsets=jnp.array([2, 1, 3, 99]))[:, 0].tolist() == [0, 0, 32] + [48] * 5
    with pytest.raises(ValueError, match=r"group_sizes\[1\] is -2"):
        jax.jit(lambda x: cg.ragged_matmul(x, w, [4, -2, 6]))(x)
    with pytest.raises(ValueError, match="b has 16 rows but a has 8 columns"):
        product(x.T, w, jnp.array([1, 2, 3]))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_each_run_of_one_program_has_its_own_values(dtype):
    """Long enough for a split k, which takes scratch memory."""

    def step(x, w, bias, sizes, product=cg.ragged_matmul):
        return (
            product(x, w, sizes, bias=bias),
            product(x.T, x, sizes),
            product(w, x.T, sizes, trans_a=True),
        )

    compiled, host = jax.jit(step), integers(shapes("rows", 6000, 72, 80, 3), dtype)
    for turn, sizes in enumerate([[5000, 0, 900], [1, 2, 3], [0, 6000, 0]]):
        inputs = [jnp.roll(x, turn, 1) for x in host]
        expected = step(*(np.asarray(x, F32) for x in inputs), sizes, partial(ragged_loop, np))
        assert_same(compiled(*inputs, jnp.array(sizes)), [y.astype(dtype) for y in expected])


def test_a_named_backend_refuses_with_our_error():
    x = jnp.ones((2, 8, 8))  # hopper takes neither the host nor true float32
    for function in cg.ragged_matmul, cg.grouped_gemm:
        with pytest.raises(cg.BackendError, match="hopper"):
            jax.jit(partial(function, backend="hopper"))(x, x)


def test_no_rows_at_all():
    gradient = jax.jit(jax.grad(lambda x, w, sizes: cg.ragged_matmul(x, w, sizes).sum(), (0, 1)))
    dx, dw = gradient(jnp.ones((0, 16)), jnp.ones((3, 16, 8)), jnp.zeros(3, int))
    assert dx.shape == (0, 16) and not dw.any()


def mapped_by_loop(f, axes):
    def mapped(*inputs):
        size = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
        picks = [
            [
                x if axis is None else jnp.take(x, i, axis)
                for x, axis in zip(inputs, axes, strict=True)
            ]
            for i in range(size)
        ]
        return jax.tree.map(lambda *ys: jnp.stack(ys), *(f(*each) for each in picks))

    return mapped


def with_gradients(f, *inputs):
    """The first three inputs are differentiated."""
    y, pull = jax.vjp(lambda *floats: f(*floats, *inputs[3:]), *inputs[:3])
    return y, pull(y)


def add_axes(base, axes, size=3):
    return [
        s if axis is None else (*s[:axis], size, *s[axis:])
        for s, axis in zip(base, axes, strict=True)
    ]


@every_form
@pytest.mark.parametrize(
    "axes",
    [
        (0, None, None, None),
        (1, None, None, 0),
        (None, 2, None, None),
        (None, None, 0, None),
        (0, 0, 1, 1),
        (None, None, None, 0),
    ],
    ids=str,
)
@pytest.mark.slow
def test_vmap_is_one_product(form, axes):
    if form == "batch" and axes[:3] == (None,) * 3:
        axes = 0, None, 0, 0
    *floats, sizes = integers(add_axes([*shapes(form), (4,)], axes))
    inputs = *floats, sizes.astype(int) + 2

    def f(a, b, bias, sizes):
        return cg.ragged_matmul(a, b, None if form == "batch" else sizes, bias=bias)

    assert str(jax.make_jaxpr(jax.vmap(f, axes))(*inputs)).count("cublas_grouped") == 1
    assert_same(
        *(
            jax.jit(partial(with_gradients, vmap(f, axes)))(*inputs)
            for vmap in (jax.vmap, mapped_by_loop)
        )
    )


@pytest.mark.parametrize(
    ("outer", "inner"), list(product([(0, None, 0), (None, 0, None)], repeat=2))
)
def test_vmap_of_vmap_of_grad(outer, inner):
    base = add_axes(add_axes([*shapes("rows")[:2], (4,)], inner, 2), outer)
    x, w, sizes = integers(base)

    def f(x, w, sizes):
        return jax.value_and_grad(lambda x, w: (cg.ragged_matmul(x, w, sizes) ** 2).sum(), (0, 1))(
            x, w
        )

    results = (
        jax.jit(vmap(vmap(f, inner), outer))(x, w, sizes.astype(int) + 2)
        for vmap in (jax.vmap, mapped_by_loop)
    )
    assert_same(*results)


def test_vmap_of_a_list_and_of_group_offsets():
    x, w, bias = integers([(3, 12, 6), (3, 2, 6, 4), (3, 4)])

    def f(x, w_mapped, bias, first):
        pairs = cg.grouped_gemm(
            [x, x.T, w[0, 0].T],
            [w[0, 0], w[0, 1], w_mapped[0]],
            trans_a=[False, True, False],
            bias=[w[0, 0, 0], bias, None],
        )
        return pairs, compat.ragged_dot(x, w_mapped, jnp.array(SIZES), group_offset=first)

    inputs = x, w, bias, jnp.array([[0], [2], [3]])
    assert_same(
        *(
            jax.jit(partial(with_gradients, vmap(f, (0,) * 4)))(*inputs)
            for vmap in (jax.vmap, mapped_by_loop)
        )
    )
    assert jax.vmap(lambda x: cg.ragged_matmul(x, w[0], [1, 2]))(x[:0]).shape == (0, 12, 4)


@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_new_quantized_weights_can_be_sharded_with_shard_map(device, format):
    mesh = jax.sharding.Mesh(jax.devices(device)[:2], "experts")
    with jax.default_device(jax.devices(device)[0]):
        x, w = jnp.ones((4, 32)), jnp.arange(4.0)[:, None, None] * jnp.ones((32, 8))
    weights = cg.quantize(w, format)
    product = jax.shard_map(
        cg.ragged_matmul, mesh=mesh, in_specs=jax.P("experts"), out_specs=jax.P("experts")
    )
    copies = pickle.loads(pickle.dumps(weights)), cg.QuantizedWeights.concatenate([weights])
    for each in weights, *copies:
        y = jax.jit(product)(x, each, jnp.ones(4, int))
        np.testing.assert_allclose(y[:, 0], [0, 32, 64, 96], rtol=1e-3)
    (pinned,) = jax.tree.leaves(cg.quantize(jax.device_put(w, mesh.devices[-1]), format))
    assert pinned.committed and pinned.device == mesh.devices[-1]


@pytest.mark.parametrize("check_vma", [True, False])
def test_experts_sharded_with_shard_map(device, check_vma):
    mesh = jax.sharding.Mesh(jax.devices(device)[:2], "experts")
    x, w, _ = integers(shapes("rows"))

    @partial(
        jax.shard_map,
        mesh=mesh,
        in_specs=(jax.P(), jax.P("experts"), jax.P()),
        out_specs=jax.P(),
        check_vma=check_vma,
    )
    def layer(x, w, sizes):
        first = jax.lax.axis_index("experts")[None] * len(w)
        return jax.lax.psum(compat.ragged_dot(x, w, sizes, group_offset=first), "experts")

    def step(f):
        return jax.jit(jax.value_and_grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1)))(x, w)

    assert_same(
        step(lambda x, w: layer(x, w, jnp.array(SIZES))),
        step(lambda x, w: ragged_loop(jnp, x, w, SIZES)),
    )


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_operands_under_jit(device, kind):
    devices = jax.devices(device)[:2]
    mesh = jax.make_mesh(
        (len(devices),), ("x",), (getattr(jax.sharding.AxisType, kind),), devices=devices
    )
    x, w, _ = integers(shapes("rows"))
    expected = jax.value_and_grad(lambda x: (ragged_loop(jnp, x, w, SIZES) ** 2).sum())(x)
    with jax.set_mesh(mesh):
        rows, w = jax.device_put(x, jax.P("x")), jax.device_put(w, jax.P())
        step = jax.jit(jax.value_and_grad(lambda x, w: (cg.ragged_matmul(x, w, SIZES) ** 2).sum()))
        assert_same(step(rows, w), expected)
        if kind == "Explicit":
            y = jax.jit(partial(compat.ragged_dot, out_sharding=jax.P("x")))(
                rows, w, jnp.array(SIZES)
            )
            assert y.sharding.spec[0] == "x"


def test_scan_and_checkpoint():
    x, w = integers([(12, 4), (3, 4, 4, 4)])

    def loss(product, w):
        layer = jax.checkpoint(lambda x, w: (product(x, w, SIZES).clip(-2, 2), None))
        return jax.lax.scan(layer, x, w)[0].sum()

    assert_same(
        *(jax.grad(partial(loss, f))(w) for f in (cg.ragged_matmul, partial(ragged_loop, jnp)))
    )


def test_nothing_grows_as_groups_times_rows():
    groups, rows = 512, 16384
    x, w = jnp.ones((rows, 8)), jnp.ones((groups, 8, 8))
    step = jax.grad(
        lambda x, w, bias, sizes: (cg.ragged_matmul(x, w, sizes, bias=bias) ** 2).sum(), (0, 1, 2)
    )
    inputs = x, w, w[:, 0], jnp.full(groups, rows // groups)
    compiled = jax.jit(step).lower(*inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < groups * rows / 2
    assert (compiled(*inputs)[2] == 2 * 9 * 32).all()
