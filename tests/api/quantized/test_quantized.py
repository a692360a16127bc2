"""Products with quantized weights, on each backend and under each framework."""

import checker
import formats
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, F16, F32
from formats import weights_of
from harness import LAYOUTS, Runner, fetch, sample

import cublas_grouped as cg
from cublas_grouped._backends.common import dequantizing

HALVES = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)


@pytest.fixture
def short_turns(monkeypatch, no_plans):
    """Scratch for two matrices of 128 × 72."""
    monkeypatch.setattr(dequantizing, "_SCRATCH_BYTES", 40_000)


@HALVES
@pytest.mark.parametrize("rows", [8, 64, 256], ids=["by warps", "short tiles", "tall tiles"])
def test_every_code_in_every_place(runner, format, dtype, rows):
    """Rows of the identity read the weights back. Each group has them one code further on."""
    every, k = formats.every_code(format), 256
    places = np.add.outer(np.arange(k), 7 * np.arange(64))
    _, scales = formats.draw(runner.rng, format, 1, k, 64)
    shifts = np.arange(len(every) if runner.backend in ("hopper", "portable") else 2)
    codes = every[(shifts[:, None, None] + places) % len(every)].repeat(k // rows, 0)
    scales = scales.repeat(len(codes), 0)
    x = runner.put(np.tile(np.eye(k, dtype=dtype), (len(shifts), 1)))
    got = runner.ragged(x, weights_of(runner.put, codes, scales, format), [rows] * len(codes))
    expected = formats.values(codes[:: k // rows], scales[:: k // rows], format).astype(dtype)
    assert np.array_equal(fetch(got), expected.reshape(-1, 64))


def assert_mxfp4_is_read_back(runner, scales, dtype, rows):
    """Multiplies by twice the identity, in groups of `rows`. `scales` has a row for each column."""
    columns, k = len(scales), 32 * scales.shape[1]
    codes = np.broadcast_to(np.arange(k)[:, None] % 16, (k // rows, k, columns)).astype(np.uint8)
    weights = weights_of(runner.put, codes, scales[None].repeat(len(codes), 0), "mxfp4")
    x = runner.put(np.eye(k, dtype=dtype) * dtype.type(2))
    got = runner.ragged(x, weights, [rows] * len(codes), out_dtype=F32)
    expected = formats.values(codes[:1], scales[None], "mxfp4")[0].astype(dtype).astype(F32)
    with np.errstate(over="ignore"):
        assert np.array_equal(fetch(got), 2 * expected)


@HALVES
def test_every_scale_of_mxfp4(runner, dtype):
    scales = np.arange(253 if dtype == BF16 else 141, dtype=np.uint8)
    assert_mxfp4_is_read_back(runner, np.stack([scales, scales[::-1]], -1), dtype, 64)


@pytest.mark.gpu("hopper")
@pytest.mark.fakeable(False)
@HALVES
def test_usual_and_unusual_scales_of_mxfp4(dtype):
    """Up to 8 rows have a decoder for a warp whose 16 columns have only scales below 2."""
    all_below_2 = np.add.outer(np.arange(128), 16 * np.arange(8)) % 128
    assert_mxfp4_is_read_back(Runner("hopper"), all_below_2.astype(np.uint8), dtype, 8)
    one_in_each_warp = np.where(np.eye(128), 128 + np.arange(128) % 13, 120).reshape(-1, 8)
    assert_mxfp4_is_read_back(Runner("hopper"), one_in_each_warp.astype(np.uint8), dtype, 8)


@HALVES
@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [
        ([3, 0, 9, 1, 17, 0, 33, 2], 2880, 328),
        ([0] * 30 + [200, 1] + [0] * 9, 320, 520),
        ([130, 0, 600, 7, 257], 448, 776),
        ([5, 70], 100, 37),
        ([2, 1], 1, 1),
        ([4, 40], 0, 8),
        ([0, 0], 64, 64),
        ([], 64, 64),
    ],
    ids=str,
)
@pytest.mark.slow
def test_sizes(runner, format, dtype, sizes, k, n):
    runner.check_quantized(format, sizes, k, n, dtype)
    runner.check_quantized(
        format, sizes, k, n, dtype, bias=True, first=3, after=40, host_sizes=True
    )


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("most", [12, 120, 300])
def test_many_waves(own_runner, format, most):
    sizes = own_runner.rng.integers(0, most, 1200 // (most // 12 + 3))
    own_runner.check_quantized(format, sizes, 576, 520, BF16)


@pytest.mark.gpu("hopper")
@pytest.mark.fakeable(False)
@pytest.mark.parametrize("k", [64, 320, 448, 704])
def test_every_height_of_a_short_tile(own_runner, format, k):
    """The height decides how many units a stage has, and k how many are left for the last."""
    own_runner.check_quantized(format, own_runner.rng.permutation(112), k, 328, BF16)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_options(runner, format, layout):
    options = {"a": layout, "out": layout, "bias": True, "alpha": 0.5, "first": 2, "after": 3}
    runner.check_quantized(format, [20, 0, 5], 128, 72, BF16, beta=2, **options)
    for sizes in [20, 0, 90], [20, 270]:  # in short tiles, and in tall ones
        runner.check_quantized(format, sizes, 128, 72, BF16, result=F32, **options)


@pytest.mark.parametrize("host_sizes", [False, True])
def test_in_turns(general_runner, format, short_turns, host_sizes):
    sizes, options = [20, 0, 5, 70, 0, 0, 1], {"first": 2, "after": 3, "host_sizes": host_sizes}
    general_runner.check_quantized(format, sizes, 128, 72, BF16, **options)
    general_runner.check_quantized(
        format, sizes, 128, 72, F16, out="strided", bias=True, beta=2, **options
    )
    general_runner.check_quantized(format, sizes, 128, 72, F32, bias=True, **options)


@pytest.mark.parametrize("rows", [3, 70])
def test_a_plain_batch(runner, format, short_turns, rows):
    codes, scales = formats.draw(runner.rng, format, 5, 128, 72, exact=True)
    x, bias = (sample(runner.rng, shape, BF16, True) for shape in [(5, rows, 128), (5, 72)])
    weights = weights_of(runner.put, codes, scales, format)
    got = runner.ragged(runner.put(x), weights, bias=runner.put(bias))
    expected = checker.wide(x) @ formats.values(codes, scales, format) + checker.wide(bias)[:, None]
    checker.assert_exact(fetch(got), expected)


@pytest.mark.gpu("hopper")
def test_a_row_has_the_same_bits_in_both_tiles(format):
    runner = Runner("hopper")
    x, w = (runner.put(sample(runner.rng, shape, BF16)) for shape in [(300, 704), (1, 704, 72)])
    *some, many = (fetch(runner.ragged(x[:m], cg.quantize(w, format), [m])) for m in (3, 50, 300))
    assert all(few.tobytes() == many[: len(few)].tobytes() for few in some)


def test_explain(runner, format):
    weights = cg.quantize(runner.put(np.ones((3, 64, 64), BF16)), format)
    x = runner.put(np.ones((6, 64), BF16))
    told = cg.explain(cg.ragged_matmul, x, weights, [1, 2, 3], backend=runner.backend)
    assert told.backend == runner.backend and not told.syncs
    assert len(told.copies) == (runner.backend in ("cpu", "cublas"))
    assert all(copy.startswith("b is dequantized to bfloat16") for copy in told.copies)
    if runner.backend == "hopper":
        assert cg.explain(cg.ragged_matmul, x, weights, [1, 2, 3]).backend == "hopper"


def test_a_graph_follows_new_sizes(own_runner, format, short_turns):
    import cupy

    codes, scales = formats.draw(own_runner.rng, format, 5, 128, 72, exact=True)
    x, values = sample(own_runner.rng, (60, 128), BF16, True), formats.values(codes, scales, format)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arguments = own_runner.put(x), weights_of(own_runner.put, codes, scales, format)
        sizes = cupy.zeros(5, "int32")
        own_runner.ragged(*arguments, sizes)
        stream.begin_capture()
        y = own_runner.ragged(*arguments, sizes)
        graph = stream.end_capture()
        for now in [10, 0, 40, 1, 2], [0, 0, 0, 0, 60]:
            sizes.set(np.array(now, np.int32))
            graph.launch(stream)
            checker.assert_exact(
                y.get(), checker.ragged_reference(x, values, np.cumsum([0, *now]))[0]
            )


def test_repeats_tell_weights_apart(runner):
    """These two have memory of one shape."""
    for k, n in [(64, 64), (64, 56), (56, 64)] * 3:
        weights = cg.quantize(runner.put(np.ones((2, k, n), BF16)), "mxfp4")
        for rows in 6, 6, 200:
            y = runner.ragged(
                runner.put(np.ones((rows, k), BF16)), weights, runner.put([1, rows - 1])
            )
            assert y.shape == (rows, n) and (fetch(y) == k).all()


@pytest.mark.gpu("portable")
def test_scratch_is_bounded():
    torch = pytest.importorskip("torch")
    source = torch.ones(1, 2048, 2048, dtype=torch.bfloat16, device="cuda").expand(64, -1, -1)
    torch.cuda.reset_peak_memory_stats()
    before, weights = torch.cuda.memory_allocated(), cg.quantize(source, "mxfp4")
    assert torch.cuda.max_memory_allocated() - before < weights.nbytes + 2**21
    x = source[0, :64].clone().requires_grad_()
    cg.ragged_matmul(x, weights, [1] * 64, backend="portable").sum().backward()
    assert torch.cuda.max_memory_allocated() - before < weights.nbytes + 70 * 2**20
    assert (x.grad == 2048).all()


def test_bad_input():
    weights, x = cg.quantize(np.ones((2, 64, 48), F32), "mxfp4"), np.ones((4, 64), BF16)
    for call, kind, message in [
        (lambda: cg.ragged_matmul(x, weights, [2, 2], trans_b=True), ValueError, "trans_b is True"),
        (lambda: cg.ragged_matmul(x[:, :48], weights, [2, 2]), ValueError, "48 columns.$"),
        (lambda: cg.ragged_matmul(x, weights, [4]), ValueError, "b has 2 groups"),
        (lambda: cg.ragged_matmul(x.astype("F"), weights, [2, 2]), TypeError, "a real type"),
        (lambda: cg.ragged_matmul(weights, x.T, [2, 2]), TypeError, "a is quantized"),
        (lambda: cg.grouped_gemm([x], [weights]), TypeError, r"B_list\[0\] is quantized"),
    ]:
        with pytest.raises(kind, match=message):
            call()


SIZES = [20, 0, 5, 70, 1]


def layer(format, library, device, dtype=BF16):
    """x, weights, their values, the bias and dy, all small enough for exact sums."""
    rng = np.random.default_rng(0)
    codes, scales = formats.draw(rng, format, len(SIZES), 128, 72, exact=True)
    x, bias, dy = (sample(rng, shape, dtype, True) for shape in [(100, 128), (5, 72), (100, 72)])

    def put(values):
        return convert(values, library, device != "cpu")

    values = put(formats.values(codes, scales, format).astype(dtype))
    return put(x), weights_of(put, codes, scales, format), values, put(bias), put(dy)


@HALVES
@pytest.mark.parametrize("how", ["eager", "compiled", "transposed", "float32"])
def test_torch_gradients(device, format, dtype, how, short_turns):
    torch = pytest.importorskip("torch")
    x, weights, values, bias, dy = layer(format, "torch", device, dtype)
    x = x.T.contiguous() if how == "transposed" else x
    sizes, leaves = torch.tensor(SIZES, device=device), (x.requires_grad_(), bias.requires_grad_())
    options = {"trans_a": how == "transposed", "out_dtype": how if how == "float32" else None}

    def forward(b):
        return cg.ragged_matmul(x, b, sizes, bias=bias, alpha=2, **options)

    torch.compiler.reset()
    ours = (
        torch.compile(forward, fullgraph=True, backend="aot_eager")
        if how == "compiled"
        else forward
    )
    got, expected = (
        (y, *torch.autograd.grad(y, leaves, dy.to(y.dtype)))
        for y in (ours(weights), forward(values))
    )
    assert all(map(torch.equal, got, expected))


def test_autocast_and_compiled_dequantize(device, format):
    torch = pytest.importorskip("torch")
    x, weights, values, _, _ = layer(format, "torch", device)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(
            cg.ragged_matmul(x.float(), weights, SIZES), cg.ragged_matmul(x, values, SIZES)
        )
        assert torch.equal(weights.dequantize(), values)
    assert torch.equal(
        torch.compile(lambda: weights.dequantize() * 2, backend="eager")(), values * 2
    )


@pytest.mark.slow
def test_jax_transformations(device, format, short_turns):
    jax = pytest.importorskip("jax")
    x, weights, values, bias, dy = layer(format, "jax", device)
    sizes = convert(np.array(SIZES, "int32"), "jax", device != "cpu")

    def forward(x, b, bias):
        return cg.ragged_matmul(x, b, sizes, bias=bias)

    def gradients(x, b):
        return jax.vjp(lambda x, bias: forward(x, b, bias), x, bias)[1](dy)

    def stacked(tree):
        return jax.tree.map(lambda leaf: jax.numpy.stack([leaf, leaf[::-1]]), tree)

    for run in (
        lambda b: forward(x, b, bias),
        lambda b: jax.jit(forward)(x, b, bias),
        lambda b: jax.jit(gradients)(x, b),
        lambda b: jax.vmap(gradients, (0, None))(stacked(x), b),
        lambda b: jax.vmap(forward, (None, 0, None))(x, stacked(b), bias),
        lambda b: jax.lax.map(lambda b: forward(x, b, bias), stacked(b)),
    ):
        for got, expected in zip(
            *(jax.tree.leaves(run(b)) for b in (weights, values)), strict=True
        ):
            assert np.array_equal(to_numpy(got), to_numpy(expected))
    assert np.array_equal(to_numpy(jax.jit(lambda b: b.dequantize())(weights)), to_numpy(values))
    with pytest.raises(ValueError, match="Map over the groups alone"):
        forward(x, jax.tree.map(lambda leaf: leaf[:, :1], weights), bias)
