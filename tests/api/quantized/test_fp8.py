"""Rows in FP8: `quantize_rows`, `QuantizedRows` and `precision="fp8"`."""

import gc
import weakref
from functools import partial

import checker
import fp8
import numpy as np
import pytest
from arrays import Foreign, convert, through_pickle, to_numpy
from checker import BF16, F16, F32, F64
from experts import ACTIVATIONS, error, inputs
from harness import LAYOUTS, Runner, fetch, nans

import cublas_grouped as cg

pytestmark = pytest.mark.fakeable
FOUR_BITS = ["mxfp4", "nvfp4", "int4"]
both_ways = pytest.mark.parametrize("is_given", [False, True], ids=["rounded", "given"])


def given_rows(runner, x, layout):
    codes, scales = fp8.quantized(x)
    aligned = "plain" if layout == "byte offset" else layout
    return cg.QuantizedRows(runner.put(codes, layout), runner.put(scales, aligned))


def assert_same_rows(rows, codes, scales):
    got = fetch(rows.data)
    assert got.dtype == np.uint8 and rows.shape == codes.shape
    np.testing.assert_array_equal(fetch(rows.scales), scales)
    is_nan = codes & 0x7F == 0x7F  # whose sign means nothing
    assert np.array_equal(got | is_nan * np.uint8(0x80), codes | is_nan * np.uint8(0x80))


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
@pytest.mark.parametrize("shape", [(700, 384), (9, 200), (5, 131), (1, 1), (0, 8), (3, 0)], ids=str)
def test_codes_and_scales(on_gpu, dtype, shape):
    runner = Runner("portable" if on_gpu else "cpu")
    x = runner.rng.normal(size=shape) * 2.0 ** runner.rng.integers(-9, 9, shape)
    rows = cg.quantize_rows(runner.put(x := x.astype(dtype)))
    assert_same_rows(rows, *(expected := fp8.quantized(x)))
    assert rows.dequantize().dtype == BF16
    assert np.array_equal(fetch(rows.dequantize(dtype)), fp8.values(*expected).astype(dtype))


def test_ties_zeros_and_the_ends_of_the_range(on_gpu):
    x = np.zeros((7, 256), F32)
    x[0, :7] = 448, 17, 19, -17, 2.0**-10, 3 * 2.0**-10, -0.0
    x[1, :2], x[2, :2], x[3, :2] = (1e-44, -3e-45), (3e38, -1e30), (1e-37, 7e-38)
    x[4, 130:132], x[5, 130:132], x[6] = (np.nan, 1), (-np.inf, 1), -0.0
    rows = cg.quantize_rows(convert(x, "numpy", on_gpu))
    values = fetch(rows.dequantize(F32))
    assert values[0, :6].tolist() == [448, 16, 20, -16, 0, 2.0**-8]
    assert fetch(rows.scales)[6].tolist() == [1, 1]
    assert np.isfinite(values).all(1).tolist() == [1, 1, 1, 1, 0, 0, 1]
    finite = [0, 1, 2, 3, 6]
    assert_same_rows(
        cg.quantize_rows(convert(x[finite], "numpy", on_gpu)), *fp8.quantized(x[finite])
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_with_any_strides(on_gpu, layout):
    runner = Runner("portable" if on_gpu else "cpu")
    codes, scales = fp8.quantized(x := runner.rng.normal(size=(9, 264)).astype(BF16))
    assert_same_rows(cg.quantize_rows(runner.put(x, layout)), codes, scales)
    rows = given_rows(runner, x, layout)
    assert np.array_equal(fetch(rows.dequantize(F32)), fp8.values(codes, scales))


def check(
    runner, sizes, k, n, is_given, dtype=BF16, block=(128, 128), layout="plain", out=None, first=0,
    **options,
):  # fmt: skip
    """Small integers, which every backend has to get exactly."""
    offsets, rng = np.cumsum([first, *sizes]), runner.rng
    x = fp8.exact(rng, (offsets[-1] + first, k)).astype(dtype)
    x[:first] = x[offsets[-1] :] = np.nan
    w = fp8.exact(rng, (len(sizes), k, n), block).astype(F32)
    result, shape = options.setdefault("out_dtype", dtype), (len(x), n)
    old = rng.integers(-4, 5, shape).astype(result) if "beta" in options else nans(shape, result)
    bias = rng.integers(-4, 5, (len(sizes), n)).astype(dtype) if first else None
    scalars = options.get("alpha", 1), options.get("beta", 0)
    expected, _ = checker.ragged_reference(x, w, offsets, *scalars, old, bias)

    a = runner.put(x, layout)
    if is_given:
        a = given_rows(runner, x, layout)
    target = out and runner.place(old, out)
    options |= {"out": out and target.array, "bias": runner.put(bias) if first else None}
    weights = cg.quantize(runner.put(w), "fp8_e4m3", block=block)
    for _ in range(1 if "beta" in options else 2):  # the second is warm
        runner.poison_pool(old.nbytes)
        y = runner.ragged(a, weights, offsets=runner.put(offsets), precision="fp8", **options)
        got = target.result() if out else fetch(y)
        assert got.dtype == result
        checker.assert_exact(got, expected)


@both_ways
@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [
        ([3, 0, 9, 1, 17, 0, 33, 2], 1344, 328),
        ([0] * 30 + [200, 1] + [0] * 9, 320, 264),
        ([130, 0, 600, 7, 257, 96], 768, 776),
        ([5, 70], 100, 37),
        ([2, 1], 1, 1),
        ([1], 144, 8),
        ([4, 40], 0, 8),
        ([0, 0], 64, 64),
        ([], 64, 64),
    ],
    ids=str,
)
@pytest.mark.slow
def test_sizes(runner, is_given, sizes, k, n):
    check(runner, sizes, k, n, is_given)
    check(runner, sizes, k, n, is_given, first=3)


@pytest.mark.gpu("hopper")
@pytest.mark.fakeable(False)
def test_many_waves_and_every_height():
    check(Runner("hopper"), range(1, 290, 3), 640, 520, True)


@pytest.mark.parametrize(
    "block", [(-1, 1), (-1, -1), (128, 1), (256, 1), (64, 1), (32, 1)], ids=str
)
def test_each_block_of_the_weights(own_runner, block):
    check(own_runner, [40, 0, 290], 448, 200, False, block=block)


@both_ways
@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_types(runner, is_given, dtype):
    if dtype == F64 and runner.backend == "hopper":
        runner = Runner("portable")
    check(runner, [40, 0, 9], 272, 72, is_given, dtype, first=2)


@both_ways
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_options(own_runner, is_given, layout):
    options = {"layout": layout, "out": layout, "alpha": 0.5, "first": 2}
    check(own_runner, [20, 0, 5], 256, 72, is_given, beta=2, **options)
    check(own_runner, [20, 0, 90], 256, 72, is_given, out_dtype=F32, **options)


def random_product(put, rows=300, k=640, n=136, format="fp8_e4m3"):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(rows, k)).astype(BF16), rng.normal(size=(3, k, n)).astype(F32)
    return x, cg.quantize(put(w), format), [rows // 3, 0, rows - rows // 3]


def test_the_rows_are_rounded_and_nothing_else_is_lost(runner):
    x, weights, sizes = random_product(runner.put)
    w, offsets = fetch(weights.dequantize()), np.cumsum([0, *sizes])
    exact, unrounded = (checker.ragged_reference(a, w, offsets)[0] for a in (fp8.rounded(x), x))
    y = fetch(runner.ragged(runner.put(x), weights, sizes, precision="fp8"))
    assert error(y, exact) < 0.003 < 0.02 < error(y, unrounded)
    rows = cg.quantize_rows(runner.put(x))
    assert np.array_equal(fetch(runner.ragged(rows, weights, sizes)), y)
    assert error(fetch(runner.ragged(rows, weights, sizes, out_dtype=F32)), exact) < 0.0005
    assert error(fetch(runner.ragged(runner.put(x), weights, sizes)), unrounded) < 0.003


@pytest.mark.parametrize("format", FOUR_BITS)
def test_4_bit_weights_meet_the_same_rounded_rows(runner, format):
    x, weights, sizes = random_product(runner.put, format=format)
    rounded = runner.put(fp8.rounded(x).astype(BF16))
    expected = checker.wide(fetch(runner.ragged(rounded, weights, sizes)))
    for rows in runner.put(x), cg.quantize_rows(runner.put(x)):
        assert error(fetch(runner.ragged(rows, weights, sizes, precision="fp8")), expected) < 0.004
    assert error(fetch(runner.ragged(runner.put(x), weights, sizes)), expected) > 0.02


def test_nan_and_inf_stay_in_their_rows(runner):
    x, weights, sizes = random_product(runner.put)
    x[5, 600], x[99, 0], x[100, 130] = np.nan, np.inf, -np.inf
    y = fetch(runner.ragged(runner.put(x), weights, sizes, precision="fp8")).astype(F32)
    assert np.flatnonzero(~np.isfinite(y).all(1)).tolist() == [5, 99, 100]
    assert not np.isfinite(y[[5, 99, 100]]).any()


@pytest.mark.parametrize("rows", [5, 3000])
def test_gather_matmul(runner, rows):
    x, w = fp8.exact(runner.rng, (rows, 144)), fp8.exact(runner.rng, (4, 144, 24), (128, 128))
    x[:, 1] += 1 / 32 * (x[:, 1] == 3)  # which the rounding takes off again
    ids, weights = np.arange(rows) % 5 - 1, cg.quantize(runner.put(w), "fp8_e4m3")
    given = runner.put(x.astype(F16)), weights, runner.put(ids)
    y = cg.gather_matmul(*given, precision="fp8", backend=runner.backend)
    expected = np.einsum("mk,mkn->mn", fp8.rounded(x), w[ids]) * (ids[:, None] >= 0)
    checker.assert_exact(fetch(y), expected)


def quantized_layer(arrays, put, format="fp8_e4m3"):
    given = {name: put(x) for name, x in arrays.items()}
    for name in "w_in", "w_out":
        given[name] = cg.quantize(given[name], format)
        arrays[name] = checker.wide(to_numpy(given[name].dequantize("float32")))
    return given | {"precision": "fp8"}


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "hidden", "inner", "fused_on"),
    [
        ("gated-silu", BF16, 900, 272, 320, ["hopper", "portable"]),
        ("gated-silu", BF16, 5, 128, 64, ["hopper", "portable"]),
        ("limit-after", F16, 40, 72, 128, ["hopper", "portable"]),
        ("gpt-oss", BF16, 200, 136, 144, ["hopper", "portable"]),
        ("relu2", BF16, 200, 136, 400, ["portable"]),
        ("gated-silu", BF16, 40, 72, 40, []),
        ("gated-silu", F32, 40, 72, 64, []),
    ],
    ids=str,
)
def test_a_layer(runner, name, dtype, tokens, hidden, inner, fused_on):
    options = {"activation": ACTIVATIONS[name]}
    arrays = inputs(dtype, (tokens,), hidden, inner, gated=ACTIVATIONS[name].gated)
    given = quantized_layer(arrays, runner.put) | options | {"backend": runner.backend}
    copies = cg.explain(cg.moe, **given).copies
    assert any("h is stored" in x for x in copies) != (runner.backend in fused_on)
    exact = fp8.layer(**arrays, **options)
    for _ in range(2):
        y = fetch(cg.moe(**given))
        # An activated value next to a tie may get the other code, which shows in a single row.
        errors = (
            np.linalg.norm(checker.wide(y) - exact, axis=1) / np.linalg.norm(exact, axis=1).mean()
        )
        assert np.median(errors) < 0.015 and errors.max() < 0.08


@pytest.mark.parametrize("format", ["fp8_e4m3", *FOUR_BITS])
def test_a_layer_is_not_the_unrounded_one(runner, format):
    arrays = inputs(BF16, (64,), 128, 64, biases=False)
    given = quantized_layer(arrays, runner.put, format) | {"backend": runner.backend}
    y, unrounded = (fetch(cg.moe(**given | {"precision": x})) for x in ("fp8", None))
    exact, most = fp8.layer(**arrays), 0.025 if format in FOUR_BITS else 0.02
    assert error(y, exact) < most < 0.03 < error(unrounded, exact)


@pytest.mark.fake_gpu
@pytest.mark.parametrize(
    ("format", "products"),
    [("fp8_e4m3", ["hopper_fp8"] * 2), ("mxfp4", ["hopper_gemm", "convert_rows", "hopper_gemm"])],
)
def test_a_layer_rounds_its_tokens_as_it_sorts_them(fake, format, products):
    put = partial(convert, library="numpy", on_gpu=True)
    given = quantized_layer(inputs(BF16, (64,), 128, 64), put, format)
    fake.launches.clear()
    cg.moe(**given)
    names = ["sort_few_rows", "convert_rows", *products, "sum_slots"]
    assert [launch.name for launch in fake.launches] == names


@pytest.mark.gpu("hopper")
def test_explain_names_each_copy():
    x, weights, sizes = random_product(put := Runner("hopper").put)
    rows, explain = cg.quantize_rows(put(x)), partial(cg.explain, cg.ragged_matmul)
    assert explain(rows, weights, sizes).copies == []
    assert explain(put(x), weights, sizes, precision="fp8").copies == ["a is quantized to e4m3"]
    assert explain(rows, weights, sizes, backend="portable").copies == [
        "a is dequantized to bfloat16"
    ]


def test_each_library(library, on_gpu, fake):
    if fake and library == "torch":
        pytest.skip("through DLPack the fake's tensors are the host's")
    put = partial(convert, library=library, on_gpu=on_gpu)
    x, weights, sizes = random_product(put, 9)
    rows, (codes, scales) = cg.quantize_rows(put(x)), fp8.quantized(x)
    assert type(rows.data) is type(rows.scales) is type(put(x))
    assert np.array_equal(to_numpy(rows.data), codes) and np.array_equal(
        to_numpy(rows.scales), scales
    )
    expected = to_numpy(cg.ragged_matmul(put(x), weights, sizes, precision="fp8"))
    spellings = [rows, cg.QuantizedRows(put(codes.view("int8")), put(scales))]
    if library == "torch":
        as_floats = put(codes).view(pytest.importorskip("torch").float8_e4m3fn)
        spellings += [
            cg.QuantizedRows(as_floats, put(scales)),
            cg.QuantizedRows(Foreign(put(codes)), put(scales)),
        ]
    elif library == "jax" or not on_gpu:
        spellings += [
            cg.QuantizedRows(put(codes.view(fp8.E4M3)), put(scales)),
            through_pickle(rows, library, on_gpu),
        ]
    for each in spellings:
        assert np.array_equal(to_numpy(cg.ragged_matmul(each, weights, sizes)), expected)


def test_errors():
    x, weights, sizes = random_product(np.asarray, 9)
    rows, dense, ids = cg.quantize_rows(x), weights.dequantize(BF16), np.zeros((9, 1), int)
    multiply = partial(cg.ragged_matmul, group_sizes=sizes)
    w_out, fp8_only = (
        dense[:, :68].swapaxes(1, 2)[:, :68].repeat(10, 2)[..., :640],
        {"precision": "fp8"},
    )
    calls = {
        "b is not quantized.*FP8 weights": lambda: multiply(x, dense, **fp8_only),
        "b is not quantized.*QuantizedRows": lambda: multiply(rows, dense),
        "b is int8": lambda: multiply(x, cg.quantize(dense, "int8"), **fp8_only),
        "b is fp6_e3m2": lambda: cg.gather_matmul(
            x, cg.quantize(dense, "fp6_e3m2"), ids[:, 0], **fp8_only
        ),
        "w_out is not": lambda: cg.moe(x, weights, w_out, ids, ids * 1.0, **fp8_only),
        r"must be \(M, K\)": lambda: cg.ragged_matmul(x.reshape(3, 3, -1), weights, **fp8_only),
        'must be None, "highest" or "tf32"': lambda: cg.grouped_gemm([x], [x.T], **fp8_only),
        "imply": lambda: multiply(rows, weights, precision="highest"),
        "cannot be transposed": lambda: multiply(rows, weights, trans_a=True),
        "640 rows but a has 128": lambda: multiply(cg.quantize_rows(x[:, :128]), weights),
        r"scales has shape \(5, 9\).*\(9, 5\)": lambda: cg.QuantizedRows(rows.data, rows.scales.T),
        "data has shape": lambda: cg.QuantizedRows(rows.data[0], rows.scales),
        "a has shape": lambda: cg.quantize_rows(x[0]),
    }
    for text, call in calls.items():
        with pytest.raises(ValueError, match=text):
            call()
    calls = {
        "data has type bfloat16": lambda: cg.QuantizedRows(x, rows.scales),
        "scales has type float64": lambda: cg.QuantizedRows(rows.data, rows.scales.astype(F64)),
        "a has type uint8": lambda: cg.quantize_rows(rows.data),
        "out_dtype has type complex64": lambda: multiply(rows, weights, out_dtype="complex64"),
        "dtype is 'complex64'": lambda: rows.dequantize("complex64"),
        "only the a of ragged_matmul": lambda: cg.gather_matmul(rows, weights, ids[:, 0]),
    }
    for text, call in calls.items():
        with pytest.raises(TypeError, match=text):
            call()


def test_a_plan_keeps_no_rows_alive(runner, no_plans):
    x, weights, sizes = random_product(runner.put, 9)
    rows = cg.quantize_rows(runner.put(x))
    runner.ragged(rows, weights, sizes)
    references = [weakref.ref(each) for each in (rows.data, rows.scales)]
    del rows
    gc.collect()
    assert not any(each() is not None for each in references)


def test_out_may_overlap_neither_codes_nor_scales():
    x, weights, sizes = random_product(np.asarray, 9, 128, 32)
    out = np.zeros((9, 32), F32)
    rows = cg.quantize_rows(x)
    for each in (out.view("uint8"), rows.scales), (rows.data, out[:, :1]):
        with pytest.raises(ValueError, match="overlap"):
            cg.ragged_matmul(cg.QuantizedRows(*each), weights, sizes, out=out)
