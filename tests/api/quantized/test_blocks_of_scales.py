"""Integers, NVFP4 and FP8 with any block: rounding, products, joining and pickles."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from arguments.test_checkpoints import from_checkpoint, load, put
from arrays import convert, to_numpy
from checker import BF16, F16, F32, roundoff
from processes import ROOT

import cublas_grouped as cg

pytestmark = pytest.mark.fakeable
E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
KINDS = [
    ("int8", (-1, 1)), ("int8", (32, 1)), ("int4", (128, 1)), ("int4", (32, 1)), ("int4", (-1, -1)),
    ("int4", (256, 1)), ("nvfp4", (16, 1)), ("fp8_e4m3", (-1, 1)), ("fp8_e4m3", (-1, -1)),
    ("fp8_e4m3", (32, 1)),
]  # fmt: skip
each_kind = pytest.mark.parametrize(("name", "block"), KINDS, ids=str)
concatenate = cg.QuantizedWeights.concatenate


def source(k=301, n=140, seed=0):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=(2, k, n)) * rng.uniform(0.01, 3, (2, 1, n)) * [[[1]], [[0.1]]]
    w[:, :32, :2] = 0
    return w.astype(F32)


def rounded(w, name, block):
    """One matrix, a block at a time."""
    largest = F32.type({"int8": 127, "int4": 7, "nvfp4": 6, "fp8_e4m3": 448}[name])
    steps = [size if step < 0 else step for size, step in zip(w.shape, block, strict=True)]
    result, factor = np.empty_like(w), abs(w).max() / F32.type(6 * 448)
    for k, n in np.ndindex(*(-(-size // step) for size, step in zip(w.shape, steps, strict=True))):
        where = np.s_[k * steps[0] : (k + 1) * steps[0], n * steps[1] : (n + 1) * steps[1]]
        most = abs(w[where]).max() or largest
        scale = most / largest
        if name == "nvfp4":
            scale = (
                max(min(most / (6 * factor), F32.type(448)).astype(E4M3).astype(F32), 2**-9)
                * factor
            )
        codes = (w[where] / scale).clip(-largest, largest)
        kind = {"nvfp4": E2M1, "fp8_e4m3": E4M3}.get(name)
        result[where] = (codes.astype(kind).astype(F32) if kind else codes.round()) * scale
    return result


def values_of(weights):
    return to_numpy(weights.dequantize("float32"))


@each_kind
def test_rounding(name, block, on_gpu):
    weights = cg.quantize(convert(w := source(), "numpy", on_gpu), name, block=block)
    assert (weights.format, weights.block, weights.shape) == (name, block, w.shape)
    np.testing.assert_array_equal(values_of(weights), [rounded(x, name, block) for x in w])
    w[1, -1, -1] = np.inf
    with pytest.raises(ValueError, match=rf"b\[1\] has NaN or Inf.*which {name} w"):
        cg.quantize(convert(w, "numpy", on_gpu), name, block=block)


def test_ties_go_to_even_and_zeros_stay(on_gpu):
    w = np.array([[7, 0.5, 1.5, -2.5, -7], [0] * 5], F32)[..., None]
    assert (
        values_of(cg.quantize(convert(w, "numpy", on_gpu), "int4")).ravel().tolist()
        == [7, 0, 2, -2, -7] + [0] * 5
    )


def test_default_blocks_and_bad_ones():
    names = "fp8_e4m3", "fp6_e3m2", "mxfp4", "nvfp4", "int8", "int4"
    blocks = [cg.quantize(source(8, 8), name).block for name in names]
    assert blocks == [(128, 128), (-1, 1), (32, 1), (16, 1), (-1, 1), (128, 1)]
    assert cg.quantize(source(8, 8), "int4", block=np.array([64, 1], "int8")).block == (64, 1)
    with pytest.raises(ValueError, match=r"block is \(48, 1\).*\(128, 1\)"):
        cg.quantize(source(), "int4", block=(48, 1))
    with pytest.raises(TypeError, match="two integers"):
        cg.quantize(source(), "int4", block=128)
    with pytest.raises(ValueError, match="Pickle the"):
        cg.quantize(source(), "fp8_e4m3", block=(-1, 1)).to_packed()
    with pytest.raises(ValueError, match="'int4'"):
        cg.QuantizedWeights.from_packed(np.ones((1, 1, 1), "uint8"), np.ones((1, 1, 1)), "int4")


def assert_products(runner, weights, dtype):
    """Rows of the identity read each weight back, through tall tiles and through short ones."""
    (_, k, _), exact = weights.shape, values_of(weights)
    for rows in np.arange(k), np.arange(2, k, 5), np.arange(5, k, 47):
        x = runner.put(np.tile(np.eye(k, dtype=dtype)[rows], (2, 1)))
        got = to_numpy(runner.ragged(x, weights, [len(rows)] * 2))
        expected = exact[:, rows].reshape(got.shape)
        np.testing.assert_allclose(got, expected, 1.05 * roundoff(dtype), 5e-7 * (dtype == F16))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(("name", "block"), [*KINDS[:4], *KINDS[6:8], KINDS[9]], ids=str)
def test_products(runner, name, block, dtype):
    assert_products(runner, cg.quantize(runner.put(source(328, 136)), name, block=block), dtype)


@pytest.mark.parametrize(
    "case",
    [
        "compressed-tensors int8 zeros",
        "compressed-tensors nvfp4",
        "gptq int8",
        "gptq_v2 int4",
        "awq",
    ],
)
def test_products_with_zero_points_and_divisors(runner, case):
    tensors, _, config = load(case)
    given = {name: put(x, "numpy", runner.backend != "cpu") for name, x in tensors.items()}
    assert_products(runner, from_checkpoint(given, config), F16 if case == "awq" else BF16)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("rows", [16, 128], ids=["short tiles", "tall tiles"])
def test_every_scale_of_nvfp4(runner, dtype, rows):
    """The decoder's scales come within a bit of overflow, and its float16 weights are subnormal."""
    scales = np.delete(np.arange(256, dtype=np.uint8), [127, 255])[:, None].repeat(4, 1)
    codes = np.tile(np.arange(16, dtype=np.uint8), (len(scales), 4))
    expert = {
        "weight": codes[:, ::2] | codes[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_scale_2": np.array([0.25], F32),
    }
    weights = from_checkpoint([{name: runner.put(x) for name, x in expert.items()}], "modelopt")
    got = runner.ragged(runner.put(np.eye(rows, 64, dtype=dtype)), weights, [rows], out_dtype=F32)
    expected = codes.view(E2M1).astype(F32) * scales[:, :1].view(E4M3).astype(F32) / 4
    np.testing.assert_array_equal(to_numpy(got), np.pad(expected.T, [(0, 64), (0, 0)])[:rows])


@pytest.mark.fakeable(False)
def test_frameworks_take_them(device):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    w, x = source(72, 40), np.ones((3, 72), F32)
    expected = rounded(w[1], "int4", (32, 1)).sum(1)
    weights, rows = (
        cg.quantize(torch.tensor(w, device=device), "int4", block=(32, 1)),
        torch.tensor(x, device=device, requires_grad=True),
    )
    cg.ragged_matmul(rows, weights, [0, 3], precision="highest").sum().backward()
    np.testing.assert_allclose(to_numpy(rows.grad[0]), expected, atol=1e-5)
    weights = cg.quantize(convert(w, "jax", device == "cuda"), "int4", block=(32, 1))
    slope = jax.jit(
        jax.grad(lambda x, w: cg.ragged_matmul(x, w, [0, 3], precision="highest").sum())
    )
    np.testing.assert_allclose(
        slope(convert(x, "jax", device == "cuda"), weights)[0], expected, atol=1e-5
    )
    assert jax.tree.map(lambda leaf: leaf, weights).block == (32, 1)


@pytest.mark.parametrize("widths", [(128, 40), (64, 7), (5, 0, 70)], ids=str)
@pytest.mark.parametrize(
    ("name", "block"),
    [*KINDS[2:7:2], ("fp8_e4m3", None), ("fp6_e3m2", None), ("mxfp4", None)],
    ids=str,
)
@pytest.mark.fakeable(False)
def test_joining_changes_no_value(name, block, widths, on_gpu):
    parts = [
        cg.quantize(convert(source(150, n, n), "numpy", on_gpu), name, block=block) for n in widths
    ]
    joined = concatenate(iter(parts))
    np.testing.assert_array_equal(values_of(joined), np.concatenate(list(map(values_of, parts)), 2))
    np.testing.assert_array_equal(values_of(pickle.loads(pickle.dumps(joined))), values_of(joined))
    assert joined.format == name and joined.block[0] == parts[0].block[0]


def test_joining_checkpoints():
    for cases in (
        ("modelopt nvfp4", "compressed-tensors nvfp4"),
        ("gptq_v2 int4", "compressed-tensors int4"),
    ):
        parts = [from_checkpoint(*load(case)[::2]) for case in cases]
        expected = np.concatenate(list(map(values_of, parts)), 2)
        np.testing.assert_array_equal(values_of(concatenate(parts)), expected)
    with pytest.raises(
        ValueError, match=r"weights\[1\] is int4 with 2 groups, K = 256 and blocks of 64"
    ):
        concatenate([parts[0], from_checkpoint(*load("awq")[::2])])
    for bad in [], [parts[0], np.ones(1)]:
        with pytest.raises(TypeError, match="QuantizedWeights"):
            concatenate(bad)


@each_kind
@pytest.mark.fakeable(False)
def test_pickles(name, block, library, on_gpu):
    weights = cg.quantize(
        given := convert(source(151, 70).astype(F16), library, on_gpu), name, block=block
    )
    again = pickle.loads(pickle.dumps(weights))
    assert (again.format, again.block, again.nbytes) == (name, block, weights.nbytes)
    assert type(again.dequantize()) is type(given) and again.dequantize().dtype == given.dtype
    np.testing.assert_array_equal(values_of(again), values_of(weights))


@pytest.mark.parametrize("shape", [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
@pytest.mark.parametrize("name", ["nvfp4", "int4", "int8"])
@pytest.mark.fakeable(False)
def test_empty_axes(name, shape, on_gpu):
    weights = cg.quantize(convert(np.ones(shape, F32), "numpy", on_gpu), name)
    assert concatenate([pickle.loads(pickle.dumps(weights))] * 2).dequantize().shape == (
        *shape[:2],
        2 * shape[2],
    )


def test_format_2_still_opens():
    stored = pickle.loads((ROOT / "tests/weights_v2.pickle").read_bytes())
    assert {weights.format for weights, _ in stored} == {"int4", "int8", "nvfp4", "fp8_e4m3"}
    for weights, values in stored:
        np.testing.assert_array_equal(values_of(weights), values)


@pytest.mark.parametrize(
    ("case", "change", "text"),
    [
        ("awq", lambda s: {"k": 4096}, "does not hold k"),
        ("awq", lambda s: {"k": "many"}, "damaged"),
        ("awq", lambda s: {"block": (32, 1)}, "scales has shape"),
        ("awq", lambda s: {"block": (0, 1)}, "No kernel reads"),
        ("awq", lambda s: {"format": "int8"}, "does not hold k"),
        ("awq", lambda s: {"zeros": s["zeros"][:, :3]}, "zeros has shape"),
        ("awq", lambda s: {"zeros": s["zeros"] + 16}, "no code"),
        ("awq", lambda s: {"scales": s["scales"][:1]}, "first axis"),
        ("awq", lambda s: {"scales": s["scales"] * np.nan}, "NaN"),
        ("awq", lambda s: {"data": s["data"][0]}, "3 axes"),
        ("awq", lambda s: {"data": b"bytes"}, "data is of type bytes"),
        ("modelopt nvfp4", lambda s: {"factors": s["factors"] * 0}, "divisor of zero"),
        ("modelopt nvfp4", lambda s: {"format": "mxfp4", "block": (32, 1)}, "holds no mxfp4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_pickle(case, change, text):
    state = from_checkpoint(*load(case)[::2]).__getstate__()
    with pytest.raises((TypeError, ValueError), match=text):
        object.__new__(cg.QuantizedWeights).__setstate__(state | change(state))
