"""A layer on our own kernels: the sort, the epilogues, gathered rows and repeated calls."""

from functools import partial

import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, F16, F32, roundoff
from experts import ACTIVATIONS, error, inputs, reference

import cublas_grouped as cg
from cublas_grouped._arguments import layer as layer_arguments
from cublas_grouped._backends.common import passes as common_passes
from cublas_grouped._runtime import passes

pytestmark = [pytest.mark.gpu("portable"), pytest.mark.fakeable]
libraries = pytest.mark.parametrize("library", ["numpy", "torch"])
each_backend = pytest.mark.parametrize(
    "backend", [pytest.param("hopper", marks=pytest.mark.gpu("hopper")), "portable"]
)
GATED = ["gated-silu", "gated-gelu_tanh", "limit", "limit-after"]


def as_linear(arrays, library="numpy"):
    """On the GPU, with the weights as nn.Linear stores them."""
    stored = {name: arrays[name].swapaxes(1, 2).copy() for name in ("w_in", "w_out")}
    given = {name: convert(x, library, True) for name, x in (arrays | stored).items()}
    return given | {"trans_b": True}


def is_right(y, arrays, **options):
    """Token by token, so that one wrong row among many is seen."""
    tolerance = max(3 * roundoff(arrays["x"].dtype if y.itemsize == 2 else F32), 2e-6)
    y, exact = to_numpy(y), reference(**arrays, **options)
    errors = np.linalg.norm(y.astype(float) - exact, axis=-1)
    scale = np.linalg.norm(exact, axis=-1) + np.linalg.norm(exact, axis=-1).mean()
    return y.shape == exact.shape and (errors <= tolerance * scale).all()


@pytest.fixture
def checks(monkeypatch, no_plans):
    """Grows with each call that takes the general path."""
    seen, check = [], layer_arguments.normalized
    monkeypatch.setattr(layer_arguments, "normalized", lambda *args: seen.append(1) or check(*args))
    return seen


@pytest.mark.parametrize(
    ("slots", "groups", "dtype"),
    [
        (1, 1, "int64"),
        (33, 1024, "int16"),
        (2048, 7, "uint8"),
        (2049, 7, "int8"),
        (5000, 1024, "uint64"),
        (33, 1025, "int32"),
        (5000, 1025, "int16"),
        (70_001, 40_000, "int64"),
        (3000, 1 << 20, "int32"),
        (140_001, 128, "int32"),
        (300_000, 1, "int64"),
    ],
)
def test_the_sort_is_stable(slots, groups, dtype):
    ids = np.random.default_rng(0).integers(-1, groups + 5, (slots, 1)).astype(dtype)
    ids[slots // 2], ids[slots // 3] = np.iinfo(dtype).max, np.iinfo(dtype).min
    order, places, offsets = (x.get() for x in passes.sort(convert(ids, "numpy", True), groups, 2))
    found = np.clip(ids[:, 0].astype(object) - 2, -1, groups).astype(int)
    is_held = (found >= 0) & (found < groups)
    held = np.flatnonzero(is_held)[np.argsort(found[is_held], kind="stable")]
    assert (order[offsets[0] : offsets[-1]] == held).all()
    assert (np.diff(offsets) == np.bincount(found[is_held], minlength=groups)).all()
    assert (order[places[:, 0]] == np.arange(slots)).all()


@each_backend
@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "hidden", "inner"),
    [
        *((name, BF16, 40, 72, 136) for name in GATED),
        ("gated-silu", F16, 1, 128, 8),
        ("gated-silu", BF16, 700, 584, 40),
        ("gated-silu", BF16, 1500, 72, 392),
    ],
    ids=str,
)
def test_the_gated_epilogue(backend, name, dtype, tokens, hidden, inner):
    arrays, options = inputs(dtype, (tokens,), hidden, inner), {"activation": ACTIVATIONS[name]}
    if tokens > 100:
        arrays["bias_in"] = arrays["bias_in"].astype(F32)
    given = as_linear(arrays) | options | {"backend": backend}
    assert not any("h is stored" in copy for copy in cg.explain(cg.moe, **given).copies)
    assert is_right(cg.moe(**given), arrays, **options)


@each_backend
@pytest.mark.parametrize(
    ("name", "dtype", "hidden", "inner"),
    [
        ("gated-silu", BF16, 72, 8),
        ("gated-silu", BF16, 200, 200),
        ("gated-silu", BF16, 72, 456),
        ("limit-after", F16, 72, 136),
        ("gpt-oss", BF16, 72, 168),
        ("relu2", BF16, 72, 328),
    ],
    ids=str,
)
def test_the_epilogue_for_any_activation_and_layout(backend, name, dtype, hidden, inner):
    options = {"activation": ACTIVATIONS[name]}
    for tokens in 1, 40, 900:
        arrays = inputs(dtype, (tokens,), hidden, inner, gated=ACTIVATIONS[name].gated)
        given = (
            {name: convert(x, "numpy", True) for name, x in arrays.items()}
            | options
            | {"backend": backend}
        )
        assert not any("h is stored" in copy for copy in cg.explain(cg.moe, **given).copies)
        assert is_right(cg.moe(**given), arrays, **options)


@each_backend
@pytest.mark.parametrize(
    ("name", "inner", "is_fused"),
    [("gated-silu", 192, 1), ("gated-silu", 72, 0), ("gpt-oss", 72, 1)],
)
def test_the_epilogue_on_quantized_weights(backend, format, name, inner, is_fused):
    options = {"activation": ACTIVATIONS[name]}
    for tokens in 2, 200:
        arrays = inputs(BF16, (tokens,), 128, inner)
        given = (
            {name: convert(x, "numpy", True) for name, x in arrays.items()}
            | options
            | {"backend": backend}
        )
        given["w_in"] = cg.quantize(given["w_in"], format)
        arrays["w_in"] = to_numpy(given["w_in"].dequantize("float32"))
        copies = cg.explain(cg.moe, **given).copies
        assert any("h is stored" in copy for copy in copies) != is_fused
        assert is_right(cg.moe(**given), arrays, **options)


@each_backend
@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden"), [(300, 7, 200), (2100, 1, 8), (700, 4, 584)]
)
def test_a_layer_reads_the_tokens_themselves(backend, tokens, top_k, hidden, monkeypatch):
    monkeypatch.delattr(common_passes.Spread, "launch")
    arrays = inputs(BF16, (tokens,), hidden, 72 + 16 * top_k, top_k)
    arrays["x"][5], arrays["expert_ids"][5] = np.nan, -1
    given = as_linear(arrays) | {"backend": backend}
    assert not any("x is copied" in copy for copy in cg.explain(cg.moe, **given).copies)
    assert is_right(cg.moe(**given), arrays)


@pytest.mark.parametrize(
    ("name", "dtype", "hidden", "inner"),
    [
        ("gpt-oss", BF16, 72, 36),
        ("relu2", F16, 36, 10),
        ("gated-silu", BF16, 7, 3),
        ("gated-silu", F32, 1, 1),
        ("gated-silu", BF16, 72, 68),
    ],
    ids=str,
)
def test_other_layers_store_their_sums(name, dtype, hidden, inner):
    activation = ACTIVATIONS[name]
    for tokens in 3, 700:
        arrays = inputs(dtype, (tokens,), hidden, inner, top_k=9, gated=activation.gated)
        y = cg.moe(**as_linear(arrays), activation=activation, precision="highest")
        assert error(to_numpy(y), reference(**arrays, activation=activation)) < 4 * roundoff(dtype)


def test_tokens_of_one_column():
    """They count as contiguous along the rows, which portable cannot gather."""
    arrays = inputs(BF16, (900,), 1, 8)
    assert is_right(cg.moe(**as_linear(arrays), backend="portable"), arrays)


@pytest.mark.parametrize("name", ["gated-silu", "gpt-oss", "gelu"])
@pytest.mark.parametrize("precision", ["highest", "tf32"])
def test_portable_also_activates_float32(name, precision):
    activation = ACTIVATIONS[name]
    for tokens in 3, 900:
        arrays = inputs(F32, (tokens,), 36, 72, gated=activation.gated)
        given = as_linear(arrays) | {
            "activation": activation,
            "precision": precision,
            "backend": "portable",
        }
        assert not any("h is stored" in copy for copy in cg.explain(cg.moe, **given).copies)
        found = error(to_numpy(cg.moe(**given)), reference(**arrays, activation=activation))
        assert found < (0.002 if precision == "tf32" else 1e-6)


@pytest.mark.fake_gpu
@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("first", ["hopper_gated", "hopper_gemm"])
def test_decoding_takes_four_kernels(fake, first):
    given = as_linear(arrays := inputs(BF16, (64,), 128, 512, top_k=8))
    if first == "hopper_gemm":
        for name in "w_in", "w_out":
            given[name] = cg.quantize(convert(arrays[name], "numpy", True), "mxfp4")
    fake.launches.clear()
    cg.moe(**given, backend="hopper")
    names = [launch.name for launch in fake.launches]
    assert names == ["sort_few_rows", first, "hopper_gemm", "sum_slots"]


@libraries
@pytest.mark.parametrize("axes", [(), (2,)], ids=str)
def test_other_tokens_and_weights_are_not_checked_again(library, axes, checks):
    alive = []
    for tokens in 3, 1, 700, 2:
        arrays = inputs(BF16, (tokens, *axes), 72, 40)
        alive.append(as_linear(arrays, library))
        assert is_right(cg.moe(**alive[-1]), arrays)
    assert len(checks) == 1


@libraries
def test_what_differs_from_a_known_call_is_seen(library, checks):
    arrays = inputs(BF16, (8,), 72, 40)
    given = as_linear(arrays, library)
    cg.moe(**given)
    changes = [{"expert_weights": arrays["expert_weights"].astype(F32)}]
    changes += [{"expert_ids": arrays["expert_ids"].astype("int8")}]
    changes += [{name: arrays[name][:, :2].copy() for name in ("expert_ids", "expert_weights")}]
    for change in changes:
        assert is_right(cg.moe(**as_linear(arrays | change, library)), arrays | change)
    shifted = arrays | {"expert_ids": arrays["expert_ids"] - 1}
    assert is_right(cg.moe(**given, first_expert=1), shifted)
    assert is_right(cg.moe(**given | {"bias_out": None}), arrays | {"bias_out": None})
    assert is_right(
        cg.moe(**given, activation="reglu"), arrays, activation=ACTIVATIONS["gated-relu"]
    )
    for name in "x", "expert_ids", "expert_weights", "w_out", "bias_in":
        with pytest.raises(ValueError, match=name):
            cg.moe(**given | {name: given[name][:4]})
    with pytest.raises(TypeError, match="first_expert"):
        cg.moe(**given, first_expert=0.0)


@libraries
def test_views_and_casts_are_not_remembered(library, fake):
    if fake and library == "numpy":
        pytest.skip("CuPy's own copies need a real GPU")
    arrays = inputs(BF16, (8,), 72, 40)
    given = as_linear(arrays, library)
    for name in "x", "expert_ids", "expert_weights":
        x = arrays[name]
        padded = convert(np.append(x.flat[:1], x), library, True)[1:].reshape(x.shape)
        for view in given[name], padded, convert(x.repeat(2, 1), library, True)[:, ::2]:
            assert all(is_right(cg.moe(**given | {name: view}), arrays) for _ in range(2))
    if library == "torch":
        negated = (-given["x"])._neg_view()
        assert all(is_right(cg.moe(**given | {"x": negated}), arrays) for _ in range(2))
    narrow = {"x": arrays["x"].astype(F16)}  # which promotes all to float32
    for _ in range(2):
        y = cg.moe(**as_linear(arrays | narrow, library), precision="highest")
        assert is_right(y, arrays | narrow)


@pytest.mark.pytorch
def test_a_known_call_still_gets_gradients_autocast_and_its_precision(monkeypatch, fake):
    torch = pytest.importorskip("torch")
    given = as_linear(arrays := inputs(F32, (300,), 72, 40), "torch")
    assert all(is_right(cg.moe(**given), arrays) for _ in range(2))
    with torch.autocast(given["x"].device.type, torch.bfloat16):
        assert cg.moe(**given).dtype == torch.bfloat16
    with monkeypatch.context() as patch:
        patch.setattr("cublas_grouped._arrays.torch.PyTorch.allows_tf32", lambda _: True)
        found = error(to_numpy(cg.moe(**given)), reference(**arrays))
        if fake:  # which never rounds to TF32
            product = fake.launches[-2]
            assert product.name == "hopper_gemm" or product.macros["MATH"] == "TensorCores"
        else:
            assert 1e-5 < found < 0.002
    given["w_in"].requires_grad_()
    with torch.no_grad():
        cg.moe(**given)
    assert cg.moe(**given).requires_grad


@pytest.mark.fakeable(False)
def test_a_cupy_graph_keeps_what_lies_between_its_kernels():
    import cupy

    given, stream = as_linear(arrays := inputs(BF16, (700,), 72, 40)), cupy.cuda.Stream()
    with stream:
        stream.begin_capture()
        y = cg.moe(**given)
        graph = stream.end_capture()
        others = [cupy.zeros(size, "uint8") for size in (512, 1 << 18) for _ in range(8)]
        graph.launch()
        assert is_right(y, arrays) and not any(x.any() for x in others)


@pytest.mark.fake_gpu
@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_only_the_second_product_reads_its_sizes_early(fake, format):
    given = as_linear(inputs(BF16, (300,), 256, 256))
    for name in ("w_in", "w_out") if format else ():
        given[name] = cg.quantize(convert(to_numpy(given[name]).mT, "numpy", True), format)
    fake.launches.clear()
    cg.moe(**given, backend="hopper")
    products = [each.parameters[2] for each in fake.launches if each.name.startswith("hopper")]
    assert [problem.tiling.has_settled_sizes for problem in products] == [0, 1]


@pytest.mark.gpu("hopper")
@pytest.mark.fakeable(False)
@pytest.mark.parametrize("tokens", [1, 24, 700])
@pytest.mark.parametrize(
    ("format", "precision"), [(None, None), ("mxfp4", None), ("fp8_e4m3", "fp8")]
)
def test_layers_in_a_row_never_see_the_routing_before(format, precision, tokens):
    """In a graph their kernels overlap, and each layer's offsets lie where the last one's did."""
    torch = pytest.importorskip("torch")
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    matrices = random(40, 256, 512), random(40, 256, 256)
    matrices = [cg.quantize(w, format) if format else w for w in matrices]
    x, weights = random(tokens, 256), random(tokens, 4)
    layer = partial(cg.moe, x, *matrices, precision=precision, backend="hopper")
    routings = [torch.randint(1 + 3 * i, (tokens, 4), device="cuda") for i in range(13)]
    expected = [layer(ids, weights).cpu() for ids in routings]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [layer(ids, weights) for ids in routings]
    for _ in range(50):
        graph.replay()
        assert torch.equal(torch.stack(results).cpu(), torch.stack(expected))
