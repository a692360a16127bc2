"""`from_checkpoint` gives the values that each format's own package does. See makers.py."""

import json

import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import F32
from processes import ROOT

import cublas_grouped as cg
from cublas_grouped._api.joined import matrices_of
from cublas_grouped._arguments import checkpoints
from cublas_grouped._arguments.checkpoints import writers
from cublas_grouped._arguments.checkpoints.tensors import OF_ACTIVATIONS

FILE = dict(np.load(ROOT / "tests/checkpoints.npz"))
CASES = json.loads(FILE["index"].item())["cases"]
from_checkpoint = cg.QuantizedWeights.from_checkpoint
each_case = pytest.mark.parametrize("case", [x for x in CASES if "configured" not in x])


def load(case):
    """The stacked tensors, the maker's values, and the config."""
    tensors = {
        name: FILE[f"{case}/{name}"].view(dtype).reshape(shape).copy()
        for name, (dtype, shape) in CASES[case]["tensors"].items()
    }
    return tensors, tensors.pop("values"), CASES[case]["config"]


def put(x, library, on_gpu):
    """Also of the types of one byte, which CuPy has to hold as plain bytes."""
    if library == "numpy" and on_gpu and x.dtype.name.startswith("float8"):
        x = x.view("uint8")
    if library == "torch":
        bits = convert(x.view(f"int{8 * x.itemsize}"), library, on_gpu)
        return bits.view(getattr(pytest.importorskip("torch"), x.dtype.name))
    return convert(x, library, on_gpu)


def assert_values(weights, values):
    got = to_numpy(weights.dequantize(values.dtype.name))
    np.testing.assert_array_equal(got, values.astype(F32))
    assert values.any()


@each_case
@pytest.mark.fakeable
def test_values(case, library, on_gpu):
    tensors, values, config = load(case)
    if library == "torch" and "e8m0" in str(CASES[case]):
        pytest.importorskip("torch", "2.7")
    given = {name: put(x, library, on_gpu) for name, x in tensors.items()}
    weights = from_checkpoint(given, config)
    assert weights.shape == (2, 256, 32) and type(weights.dequantize()) in map(type, given.values())
    assert_values(weights, values)


@each_case
@pytest.mark.fakeable
def test_one_mapping_for_each_expert_and_no_config(case, on_gpu):
    """The small tensors may stay on the host."""
    tensors, values, config = load(case)
    largest = max(tensors, key=lambda name: tensors[name].nbytes)
    experts = [
        {name: put(x[i], "numpy", on_gpu and name == largest) for name, x in tensors.items()}
        for i in (1, 0)
    ]
    weights, configured = (
        from_checkpoint(experts, case.split()[0]),
        from_checkpoint(tensors, config),
    )
    assert_values(weights, values[::-1])
    assert weights.format == configured.format
    assert weights.block == configured.block or case.startswith("fp8")


@each_case
def test_views(case):
    tensors, values, config = load(case)
    assert_values(
        from_checkpoint({n: np.asfortranarray(x) for n, x in tensors.items()}, config), values
    )


@pytest.mark.parametrize(
    ("case", "format", "block", "dtype"),
    [
        ("fp8 blocks", "fp8_e4m3", (128, 128), "bfloat16"),
        ("fp8 with fp4", "mxfp4", (32, 1), "bfloat16"),
        ("compressed-tensors fp8 tensor", "fp8_e4m3", (-1, -1), "bfloat16"),
        ("compressed-tensors fp8 block", "fp8_e4m3", (64, 16), "bfloat16"),
        ("compressed-tensors int8 channel", "int8", (-1, 1), "bfloat16"),
        ("modelopt nvfp4", "nvfp4", (16, 1), "bfloat16"),
        ("awq", "int4", (64, 1), "float16"),
    ],
)
def test_what_it_says_of_itself(case, format, block, dtype):
    tensors, _, config = load(case)
    weights = from_checkpoint(tensors, config)
    assert (weights.format, weights.block, weights.dequantize().dtype) == (format, block, dtype)


def test_a_global_scale_is_divided_by():
    """Its maker rounds to 16 bits, which would hide a product with the reciprocal."""
    tensors, _, config = load("compressed-tensors nvfp4")
    tensors["weight_packed"][...] = 0x22  # ones
    scales = tensors["weight_scale"].astype(F32) / tensors["weight_global_scale"].reshape(2, 1, 1)
    assert_values(from_checkpoint(tensors, config), scales.repeat(16, 2).swapaxes(1, 2))


def test_a_short_last_group_of_gptq():
    tensors, values, _ = load("gptq_v2 int4")
    short = {"qweight": tensors["qweight"][:, :10], "g_idx": tensors["g_idx"][:, :80]}
    short |= {name: tensors[name][:, :3] for name in ("scales", "qzeros")}
    assert_values(from_checkpoint(short, "gptq_v2"), values[:, :80])


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


def poisoned(value):
    return lambda x: np.where(np.arange(x.size).reshape(x.shape) == x.size - 1, value, x).astype(
        x.dtype
    )


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


PACKED = "compressed-tensors int4 zeros"


@pytest.mark.parametrize(
    ("case", "change", "settings", "text"),
    [
        ("awq", lambda x: x | {"pre_quant_scale": x["scales"]}, {}, "no use for .*pre_quant_scale"),
        ("awq", lambda x: x | {"bias": x["scales"]}, {}, "Pass a bias"),
        ("awq", dict, {"version": "gemv"}, "version is 'gemv'"),
        ("awq", dict, {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("awq", dict, {"group_size": 128}, "config's block is 128"),
        ("awq", without("qzeros"), {}, "no tensor 'qzeros'"),
        ("awq", changed("scales", lambda x: x[:1]), {}, "same first axis"),
        ("awq", changed("scales", lambda x: x[..., :8]), {}, "scales have shape"),
        ("awq", changed("scales", poisoned(np.inf)), {}, "scales has NaN or Inf"),
        ("awq", changed("qweight", lambda x: x.astype(F32)), {}, "qweight has type float32"),
        ("awq", changed("qweight", lambda x: x[..., None]), {}, "qweight has shape"),
        ("awq", lambda x: [], {}, "no expert"),
        ("awq", lambda x: "model.safetensors", {}, "must be a mapping"),
        ("gptq int4", changed("g_idx", lambda x: x[:, ::-1]), {}, "g_idx reorders"),
        ("gptq int4", dict, {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq int4", dict, {"bits": 8}, "4 bits, but the config says 8"),
        ("gptq int4", changed("qzeros", lambda x: x[..., :3]), {"bits": 3}, "have 3 bits"),
        ("fp8 blocks", changed("weight", poisoned(np.nan)), {}, "expert 1 include NaN"),
        (
            "fp8 blocks",
            changed("weight_scale_inv", lambda x: x.repeat(8, 2)),
            {"weight_block_size": [128, 16]},
            r"blocks of \(16, 128\)",
        ),
        (PACKED, without("weight_shape"), {}, "no tensor 'weight_shape'"),
        (PACKED, changed("weight_shape", lambda x: x * 9), {}, "tell no width"),
        (
            PACKED,
            changed("weight_zero_point", lambda x: x[:, :1]),
            {},
            "weight_zero_point of shape",
        ),
        (PACKED, dict, {"transform_config": {"config_groups": 1}}, "transform_config"),
        (PACKED, dict, {"format": "marlin-24"}, "format is 'marlin-24'"),
        (
            "compressed-tensors nvfp4",
            changed("weight_global_scale", poisoned(0)),
            {},
            "no divisor zero",
        ),
        (
            "modelopt nvfp4",
            changed("weight_scale", lambda x: x.astype(F32)),
            {},
            "weight_scale has type",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(case, change, settings, text):
    tensors, _, config = load(case)
    with pytest.raises((TypeError, ValueError), match=text):
        from_checkpoint(change(tensors), config | settings)


def test_experts_that_differ():
    experts = [
        {name: x[0] for name, x in load(case)[0].items()}
        for case in (PACKED, "compressed-tensors int4")
    ]
    with pytest.raises(
        ValueError, match=r"Expert 1 is int4 .* \(32, 1\), but expert 0 .* zero points"
    ):
        from_checkpoint(experts, "compressed-tensors")


@pytest.mark.parametrize("case", CASES)
def test_writing_gives_the_makers_own_bits(case):
    tensors, _, config = load(case)
    given = {name: np.asarray(x[1]) for name, x in tensors.items() if name not in OF_ACTIVATIONS}
    given = {name.replace("down_proj", "weight"): x for name, x in given.items()}
    parsed, weights = checkpoints.parse([given], config), from_checkpoint([given], config)
    made = [x for x in given if writers.is_made_from_the_matrix(x, parsed.scheme, weights.format)]
    kinds = {name: writers.Kind(given[name].dtype.name, given[name].shape) for name in made}
    template = writers.Template(parsed.scheme, weights.format, parsed.block, 32, kinds, {})

    (matrix,) = matrices_of(weights._memory, parsed.layout)
    written = writers.write(template, weights.format, matrix, parsed.layout.format.block)
    assert len(written) >= 2
    if "inverse" in case:  # of which we keep only the reciprocals
        assert_values(from_checkpoint([given | written], config), weights.dequantize("float32"))
        del written["weight_scale_inv"]
    for name, x in written.items():
        assert (x.dtype, x.shape) == (given[name].dtype, given[name].shape), name
        assert x.tobytes() == given[name].tobytes(), name
