"""Quantized weights by themselves: rounding, the checkpoint layouts, storage and bad input."""

import copy
import pickle
import re
import tracemalloc

import formats
import ml_dtypes
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, F16, F32, F64
from harness import LAYOUTS, Runner, fetch
from processes import ROOT

import cublas_grouped as cg

from_packed = cg.QuantizedWeights.from_packed
SHAPES = [(2, 256, 384), (3, 2880, 72), (2, 100, 131), (1, 1, 1), (2, 33, 7), (1, 160, 4)]
SHAPES += [(0, 64, 64), (2, 0, 5), (2, 32, 0)]

pytestmark = pytest.mark.fakeable(exhaustive=True)


@pytest.fixture
def place(device):
    return Runner("cpu" if device == "cpu" else "portable")


def assert_same_bits(got, expected):
    got = fetch(got)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_checkpoint_goes_in_and_out_unchanged(place, format, shape):
    codes, scales = formats.draw(place.rng, format, *shape)
    data = formats.pack(codes, format)
    weights = from_packed(place.put(data), place.put(scales), format)
    assert (weights.shape, weights.format) == (shape, format)
    for got, expected in zip(weights.to_packed(), (data, scales), strict=True):
        assert_same_bits(got, expected)
    values = formats.values(codes, scales, format)
    assert_same_bits(weights.dequantize(), values.astype(BF16))
    for dtype in F16, F32, F64:
        assert_same_bits(weights.dequantize(dtype), values.astype(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(place, format, layout):
    codes, scales = formats.draw(place.rng, format, 2, 160, 130)
    values = formats.values(codes, scales, format)
    weights = from_packed(
        *(place.put(x, layout) for x in (formats.pack(codes, format), scales)), format
    )
    assert_same_bits(weights.dequantize(F32), values)
    got, plain = (cg.quantize(place.put(values, each), format) for each in (layout, "plain"))
    assert_same_bits(got.dequantize(), fetch(plain.dequantize()))


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rounding_is_that_of_ml_dtypes(place, format, shape, dtype):
    spread = np.exp2(place.rng.integers(-12, 4, shape))
    source = (place.rng.standard_normal(shape) * spread).astype(dtype)
    source[:, :128, :128] *= shape[1] != 256
    weights = cg.quantize(place.put(source), format)
    data, scales = map(fetch, weights.to_packed())

    element, (down, across) = formats.ELEMENTS[format], formats.BLOCKS[format]
    largest = np.float32(ml_dtypes.finfo(element).max)
    each = formats.each_scale(scales, format, *shape[1:])
    for group in range(shape[0]):
        for k, n in np.ndindex(-(-shape[1] // down), -(-shape[2] // across)):
            block = group, slice(k * down, (k + 1) * down), slice(n * across, (n + 1) * across)
            most, scale = abs(source[block].astype(F32)).max(), each[block].flat[0]
            if most:
                assert 4 <= most / scale < 8 if format == "mxfp4" else scale == most / largest
    codes = (source.astype(F32) / each).clip(-largest, largest).astype(element).view(np.uint8)
    assert_same_bits(data, formats.pack(codes, format))
    assert_same_bits(weights.dequantize(), formats.values(codes, scales, format).astype(dtype))


def test_ties_go_to_even(place, format):
    element = formats.ELEMENTS[format]
    steps = np.unique(formats.every_code(format).view(element).astype(F32))
    ties = (steps[1:] + steps[:-1]) / 2
    near = np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), steps])
    source = np.stack([near, np.full_like(near, steps[-1])])[None]  # so that each scale is 1
    got = cg.quantize(place.put(source), format).dequantize()
    assert_same_bits(got, source.astype(element).astype(F32))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_the_ends_of_a_type(place, format, dtype):
    limits = ml_dtypes.finfo(dtype)
    ends = np.array([0, limits.max, -limits.max, limits.smallest_normal * 4], dtype)
    source = np.broadcast_to(ends[:, None, None], (4, 32, 2))
    got = fetch(cg.quantize(place.put(source), format).dequantize())
    np.testing.assert_allclose(
        got.astype(F64), source.astype(F64), 0.25 if format == "mxfp4" else 1e-6
    )


def test_every_scale_of_mxfp4(place):
    codes = np.broadcast_to(np.arange(32, dtype=np.uint8)[:, None] % 16, (1, 32, 255))
    scales = np.arange(255, dtype=np.uint8).reshape(1, 255, 1)
    weights = from_packed(place.put(formats.pack(codes, "mxfp4")), place.put(scales), "mxfp4")
    assert_same_bits(weights.dequantize(F32), formats.values(codes, scales, "mxfp4"))
    assert_same_bits(weights.to_packed()[1], scales)


def test_bytes_in_memory(place, format):
    weights = cg.quantize(place.put(np.ones((2, 2048, 256), F16)), format)
    bits = {"fp8_e4m3": 8, "fp6_e3m2": 6, "mxfp4": 4.25}[format]
    assert bits <= 8 * weights.nbytes / np.prod(weights.shape) < 1.005 * bits


def test_the_errors_in_the_manual(format):
    line = re.search(f"`{format}` .*%", (ROOT / "docs/quantized.md").read_text())[0]
    rng = np.random.default_rng(0)
    draws = rng.standard_normal((1, 2048, 1024)), rng.standard_t(4, (1, 2048, 1024))
    for w, stated in zip(draws, re.findall(r"([\d.]+)%", line), strict=True):
        x = rng.standard_normal((64, 2048))
        y, exact = cg.ragged_matmul(x, cg.quantize(w, format), [64]), x @ w[0]
        assert f"{100 * np.linalg.norm(y - exact) / np.linalg.norm(exact):.1f}" == stated


def test_scratch_on_the_host_is_as_the_manual_says(format):
    source, x = np.ones((2, 512, 1024), F16), np.ones((16, 512), F16)
    cg.quantize(source[:1, :1], format)
    tracemalloc.start()
    weights = cg.quantize(source, format)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    cg.ragged_matmul(x, weights, [8, 8])
    _, product_peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes + 4096 * 512 and product_peak < peak + 5 * source[0].nbytes


@pytest.mark.parametrize("library", ["torch", "jax", "foreign"])
def test_each_library(device, format, library):
    source = np.random.default_rng(0).standard_normal((2, 96, 70)).astype(BF16)
    given = convert(source, library, device != "cpu")
    weights = cg.quantize(given, format)
    again = from_packed(*weights.to_packed(), format).dequantize()
    assert library == "foreign" or (type(again), again.device) == (type(given), given.device)
    assert np.array_equal(to_numpy(again), to_numpy(cg.quantize(source, format).dequantize()))


@pytest.mark.parametrize("scale_type", ["float32", "bfloat16"])
def test_fp8_as_transformers_reads_it(device, scale_type):
    torch = pytest.importorskip("torch")
    reader = pytest.importorskip("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)
    codes, scales = formats.draw(np.random.default_rng(0), "fp8_e4m3", 3, 256, 384)
    data = torch.from_numpy(formats.pack(codes, "fp8_e4m3")).to(device).view(torch.float8_e4m3fn)
    scales = torch.nn.Parameter(torch.from_numpy(scales).to(device, getattr(torch, scale_type)))
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        expected = reader._dequantize_one(data, scales, dtype).mT
        assert torch.equal(from_packed(data, scales, "fp8_e4m3").dequantize(dtype), expected)


def test_mxfp4_as_transformers_reads_it(device):
    torch = pytest.importorskip("torch")
    read = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    blocks = torch.randint(256, (2, 72, 90, 16), dtype=torch.uint8, device=device)
    scales = torch.randint(2, 253, (2, 72, 90), dtype=torch.uint8, device=device)
    got = from_packed(blocks, scales, "mxfp4").dequantize()
    assert torch.equal(got.view(torch.int16), read(blocks, scales).to(device).view(torch.int16))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_pickling(place, format, duplicate):
    weights = cg.quantize(place.put(place.rng.standard_normal((2, 45, 7)).astype(F16)), format)
    assert_same_bits(duplicate(weights).dequantize(), fetch(weights.dequantize()))


def test_pickles_of_version_1_still_open():
    """The file was written once, and must never be written again."""
    stored = pickle.loads((ROOT / "tests/weights_v1.pickle").read_bytes())
    assert {weights.format for weights, _ in stored} == set(formats.ELEMENTS)
    for weights, values in stored:
        assert_same_bits(weights.dequantize(), values)


def test_the_stored_layout_of_fp6():
    data = np.array([[[0b01_001100, 0b1111_1011, 0b000001_01, 0b010000]]], np.uint8)
    weights = from_packed(data, np.array([[1, 1, 1, 1, 3]], F32), "fp6_e3m2")
    assert weights.dequantize().tolist() == [[[1, -1.25, 28, 0.0625, 6]]]


@pytest.mark.parametrize("field", ["version", "format", "data", "scales", "dtype"])
def test_a_pickle_that_lacks_a_field(field):
    state = cg.quantize(np.ones((1, 2, 2)), "mxfp4").__getstate__()
    del state[field]
    with pytest.raises(ValueError, match=f"damaged: they have no '{field}'"):
        object.__new__(cg.QuantizedWeights).__setstate__(state)


def test_torch_load_with_the_manuals_line(device, tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"w": cg.quantize(torch.ones(1, 32, 8, device=device), "mxfp4")}, tmp_path / "w")
    with torch.serialization.safe_globals([cg.QuantizedWeights]):
        assert (torch.load(tmp_path / "w")["w"].dequantize() == 1).all()


def test_a_later_version_is_refused():
    state = cg.quantize(np.ones((1, 2, 2)), "mxfp4").__getstate__() | {"version": 3}
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        object.__new__(cg.QuantizedWeights).__setstate__(state)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_weights_that_are_not_finite(place, format, bad):
    source = np.ones((4, 200, 140))
    source[2, 199, 139] = source[3, 0, 0] = bad
    with pytest.raises(ValueError, match=r"b\[2\] has NaN or Inf"):
        cg.quantize(place.put(source), format)


@pytest.mark.parametrize(
    ("format", "code", "scale"),
    [("fp8_e4m3", 0xFF, 1), ("fp8_e4m3", 0, np.inf), ("fp6_e3m2", 0, np.nan), ("mxfp4", 0, 255),
     ("mxfp4", 16, 1)],
)  # fmt: skip
def test_checkpoints_that_are_not_finite(place, format, code, scale):
    codes, scales = formats.draw(place.rng, format, 2, 70, 9)
    codes[1, -1, -1], scales.flat[-1] = code, scale
    with pytest.raises(ValueError, match=r"data\[1\] or scales\[1\] has NaN"):
        from_packed(place.put(formats.pack(codes, format)), place.put(scales), format)


BYTES, ONES = np.zeros((2, 130, 64), np.uint8), np.ones((2, 64, 130), F32)
BAD_CALLS = [
    (lambda: cg.quantize(ONES, "int3"), ValueError, "'int3'.*fp8_e4m3.*fp6_e3m2.*mxfp4"),
    (lambda: from_packed(BYTES, ONES, None), ValueError, "None.*fp8_e4m3.*fp6_e3m2.*mxfp4"),
    (lambda: cg.quantize(ONES[0], "mxfp4"), ValueError, r"b has shape.*b\[None\]"),
    (lambda: cg.quantize(BYTES, "mxfp4"), TypeError, "b has type uint8"),
    (lambda: cg.quantize(ONES * 1j, "mxfp4"), TypeError, "b has type complex64"),
    (lambda: cg.quantize([1.0], "mxfp4"), TypeError, "b is of type list"),
    (lambda: from_packed(BYTES, ONES[:, :1, :2], "fp8_e4m3"), ValueError, r"scales.*\(2, 2, 1\)"),
    (lambda: from_packed(BYTES, ONES[:, 0], "fp6_e3m2"), ValueError, r"scales.*\(2, 85\)"),
    (lambda: from_packed(BYTES.reshape(2, 130, 4, 16), BYTES, "mxfp4"), ValueError, "scales has"),
    (lambda: from_packed(BYTES.reshape(2, 130, 8, 8), BYTES, "mxfp4"), ValueError, "data has"),
    (lambda: from_packed(BYTES[0], ONES, "fp8_e4m3"), ValueError, r"data has.*\(G, N, K\)"),
    (lambda: from_packed(ONES, ONES, "fp8_e4m3"), TypeError, "data has type float32"),
    (lambda: from_packed(BYTES, ONES, "mxfp4"), TypeError, "scales has type float32"),
    (lambda: cg.quantize(ONES, "mxfp4").dequantize("complex64"), TypeError, "dtype is"),
    (cg.QuantizedWeights, TypeError, "quantize"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
