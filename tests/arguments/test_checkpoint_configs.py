"""A config's every key is understood, harmless or an error, and no block is ever guessed."""

import copy

import ml_dtypes
import numpy as np
import pytest
from checker import F32

from arguments.test_checkpoints import CASES, assert_values, from_checkpoint, load, put

E4M3 = ml_dtypes.float8_e4m3fn
ASYMMETRIC = "compressed-tensors int4 zeros"


def with_weights(config, **changes):
    """Returns a config of compressed-tensors with other settings for its group's weights."""
    config = copy.deepcopy(config)
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


def without(tensors, name):
    return {key: x for key, x in tensors.items() if key != name}


@pytest.mark.parametrize("case", CASES)
def test_an_unknown_key_is_named(case):
    tensors, _, config = load(case)
    with pytest.raises(ValueError, match=r"has \['twist'\], which we do not know"):
        from_checkpoint(tensors, config | {"twist": False})


@pytest.mark.parametrize(
    ("case", "change", "path"),
    [
        (ASYMMETRIC, lambda x: with_weights(x, twist=1), "config_groups.group_0.weights.twist"),
        (ASYMMETRIC, lambda x: x | {"config_groups": {"a": {"twist": 1}}}, "config_groups.a.twist"),
        ("modelopt fp8", lambda x: x | {"quantization": {"twist": 1}}, "quantization.twist"),
        ("gptq int4", lambda x: x | {"dynamic": {"+:up": {"twist": 1}}}, r"dynamic.\+:up.twist"),
    ],
)
def test_an_unknown_key_within_is_named(case, change, path):
    tensors, _, config = load(case)
    with pytest.raises(ValueError, match=path):
        from_checkpoint(tensors, change(config))


@pytest.mark.parametrize(
    ("kind", "settings", "case"),
    [
        ("FineGrainedFP8Config", {}, "fp8 blocks"),
        ("Mxfp4Config", {}, "mxfp4"),
        ("GPTQConfig", {"bits": 4, "sym": False}, "gptq int4"),
        ("AwqConfig", {"group_size": 64}, "awq"),
    ],
)
def test_configs_as_transformers_writes_them(kind, settings, case):
    config = getattr(pytest.importorskip("transformers"), kind)(**settings).to_dict()
    tensors, values, _ = load(case)
    assert_values(from_checkpoint(tensors, config), values)


@pytest.mark.parametrize("method", ["tensor", "row", "block"])
def test_inverse_scales_are_divided_by(method):
    """We keep their reciprocals, which costs one more rounding in float32."""
    tensors, values, config = load(f"configured inverse fp8 {method}")
    got = from_checkpoint(tensors, config).dequantize("float32")
    np.testing.assert_allclose(got, values, rtol=2**-22)


@pytest.mark.parametrize("stored", [0x88888888, 0x77777777])
def test_symmetric_gptq_has_a_zero_point_of_8_in_either_version(stored):
    tensors, values, config = load("configured symmetric gptq")
    assert (tensors["qzeros"].view("uint32") == 0x88888888).all()
    tensors["qzeros"].view("uint32")[...] = stored
    assert_values(from_checkpoint(tensors, config), values)


@pytest.mark.parametrize(
    ("case", "missing", "settings", "text"),
    [
        ("fp8 blocks", "", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("configured inverse fp8 row", "", {"format": "float8_e5m2"}, "format is 'float8_e5m2'"),
        ("gptq int4", "g_idx", {"desc_act": True}, "reordered, but there is no g_idx"),
        ("gptq int4", "", {"sym": True}, "sym true, but qzeros are not all 8"),
        ("gptq int4", "", {"rotation": "hadamard"}, "rotation is set, which needs a transform"),
        (ASYMMETRIC, "weight_zero_point", {}, "symmetric false, but there is no weight_zero_point"),
        ("modelopt fp8", "", {"quant_algo": "INT4_AWQ"}, "quant_algo is 'int4_awq'"),
    ],
)
def test_what_would_be_misread_is_refused(case, missing, settings, text):
    tensors, _, config = load(case)
    tensors = {
        name: x.view("uint8") if x.dtype == E4M3 else x
        for name, x in without(tensors, missing).items()
    }
    with pytest.raises(ValueError, match=text):
        from_checkpoint(tensors, config | settings)


def test_activation_order_in_compressed_tensors_needs_its_tensor():
    tensors, _, config = load(ASYMMETRIC)
    with pytest.raises(ValueError, match="there is no weight_g_idx"):
        from_checkpoint(tensors, with_weights(config, actorder="group"))


def int4_of_192():
    """Returns ones with two scales along K, which blocks of 96 and of 128 both fit."""
    return {
        "weight_packed": np.full((1, 8, 24), 0x99999999, "uint32"),
        "weight_scale": np.tile(np.array([2, 3], F32), (1, 8, 1)),
        "weight_shape": np.array([[8, 192]]),
    }


def with_groups(*schemes):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": x} for i, x in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def int4(size):
    return {"num_bits": 4, "type": "int", "strategy": "group", "group_size": size}


@pytest.mark.parametrize("step", [1, -1])
def test_the_scheme_that_fits_the_tensors_gives_the_block(step):
    attention = {"num_bits": 8, "type": "float", "strategy": "channel"}
    weights = from_checkpoint(int4_of_192(), with_groups(*[attention, int4(128)][::step]))
    assert weights.dequantize()[0, :, 0].tolist() == [2] * 128 + [3] * 64


def test_two_schemes_that_fit_and_differ():
    with pytest.raises(ValueError, match="Two of the config's schemes fit"):
        from_checkpoint(int4_of_192(), with_groups(int4(96), int4(128)))


def test_a_block_that_the_shapes_do_not_fix_needs_the_config():
    gate_and_up = {"weight": np.ones((1, 192, 64), E4M3), "scale": np.array([[[2], [3]]], F32)}
    for tensors, layout in (gate_and_up, "fp8"), (int4_of_192(), "compressed-tensors"):
        with pytest.raises(ValueError, match=r"blocks of 96 and of 128\. Pass the config"):
            from_checkpoint(tensors, layout)
    for block in 96, 128:
        config = {"quant_method": "fp8", "weight_block_size": [block, 64]}
        values = from_checkpoint(gate_and_up, config).dequantize()
        assert values[0, 0].tolist() == [2] * block + [3] * (192 - block)


def rows_of_gptq(start, stop, has_own_scales):
    """Returns a rank's share of 256 rows in groups of 128, its values, and the config."""
    tensors, values, config = load("gptq int4")
    shard = tensors | {"qweight": tensors["qweight"][:, start // 8 : stop // 8]}
    shard["g_idx"] = tensors["g_idx"][:, start:stop]
    for name in ("scales", "qzeros") * has_own_scales:
        shard[name] = tensors[name][:, start // 128 : -(-stop // 128)]
    return shard, values[:, start:stop], config


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("has_own_scales", [False, True])
@pytest.mark.parametrize(
    ("start", "stop"), [(0, 128), (128, 256), (64, 192), (96, 256), (160, 224)]
)
def test_a_ranks_rows_of_gptq(start, stop, has_own_scales, has_config):
    shard, values, config = rows_of_gptq(start, stop, has_own_scales)
    assert_values(from_checkpoint(shard, config if has_config else "gptq"), values)


def test_a_shard_that_no_block_of_ours_fits():
    shard, _, config = rows_of_gptq(120, 248, has_own_scales=True)
    with pytest.raises(ValueError, match="starts inside a group, 8 rows before its end"):
        from_checkpoint(shard, config)


def test_other_spellings_of_compressed_tensors():
    tensors, values, config = load("compressed-tensors fp8 block")
    assert_values(from_checkpoint(tensors, config | {"config_groups": None}), values)
    assert_values(from_checkpoint(tensors, with_weights(config, block_structure="16x64")), values)
    with pytest.raises(TypeError, match="block_structure is 'large', but must be two integers"):
        from_checkpoint(tensors, with_weights(config, block_structure="large"))


@pytest.mark.fakeable
@pytest.mark.parametrize("case", [x for x in CASES if "auto-round" in x or "d modelopt" in x])
def test_layouts_that_only_a_config_tells(case, on_gpu):
    tensors, values, config = load(case)
    given = {name: put(x, "numpy", on_gpu) for name, x in tensors.items()}
    assert_values(from_checkpoint(given, config), values)


def test_auto_round_has_to_name_its_packing():
    tensors, _, config = load("configured auto-round zeros")
    with pytest.raises(ValueError, match="no packing_format"):
        from_checkpoint(tensors, without(config, "packing_format"))
    with pytest.raises(ValueError, match="rotation_config is set"):
        from_checkpoint(tensors, config | {"rotation_config": {"block_size": 32}})


def test_the_method_mxfp8():
    tensors, values, _ = load("compressed-tensors mxfp8")
    tensors = {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}
    config = {"quant_method": "mxfp8", "activation_scheme": "dynamic"}
    assert_values(from_checkpoint(tensors, config), values)
    assert_values(from_checkpoint(tensors, config | {"weight_block_size": [1, 32]}), values)
    with pytest.raises(ValueError, match=r"must be \[1, 32\]"):
        from_checkpoint(tensors, config | {"weight_block_size": [128, 128]})


def test_fp4_as_unsigned_bytes_under_the_method_fp8():
    tensors, values, config = load("fp8 with fp4")
    tensors["weight"] = tensors["weight"].view("uint8")
    assert_values(from_checkpoint(tensors, config | {"store_dtype": "mxfp4"}), values)


def test_a_bias_of_zeros_is_no_bias():
    tensors, values, config = load("gptq int4")
    zeros = np.zeros((2, 32), "float16")
    assert_values(from_checkpoint(tensors | {"bias": zeros}, config), values)
