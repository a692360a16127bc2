"""Writes checkpoints.npz: tiny tensors that each format's own package has packed and dequantized.

    python tests/makers.py

It makes the cases that the file lacks, for which it may need any of `PACKAGES`. The file names the
releases that made it.
"""

import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

EXPERTS, N, K = 2, 32, 256
PACKAGES = "compressed-tensors", "nvidia-modelopt", "gptqmodel", "autoawq", "transformers"
PACKAGES += ("auto-round",)


def compressed(w, format, **arguments):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weights, state, factor = QuantizationArgs(**arguments), {"weight": w}, None
    n, k = weights.block_structure or (N if weights.strategy == "tensor" else 1, weights.group_size)
    blocks = w.reshape(-1, min(n, N), K // (k or K), k or K)
    if weights.strategy == "tensor_group":
        state["weight_global_scale"] = factor = generate_gparam(w.min(), w.max())
    ends = blocks.amin((1, 3)), blocks.amax((1, 3))
    ends = [x.flatten() for x in ends] if weights.strategy == "tensor" else ends
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(*ends, weights, factor)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(format)
    packed = compressor.compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "format": format}
    config["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    return packed, compressor.decompress(packed, scheme)["weight"], config


def modelopt(w, is_fp4):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    config = {"producer": {"name": "modelopt"}}
    if not is_fp4:
        codes, scale = FP8QTensor.quantize(w)
        tensors = {"weight": codes._quantized_data, "weight_scale": scale, "input_scale": scale}
        return tensors, codes.dequantize(scale=scale), config
    codes, scale, second = NVFP4QTensor.quantize(w, 16)
    tensors = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    return tensors, codes.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16}), config


def other_modelopt(w, algorithm):
    from modelopt.torch.quantization import qtensor

    if algorithm == "FP8_PB_WO":
        blocks = {-1: 32, -2: 32}
        codes, scale = qtensor.FP8QTensor.quantize(w, block_sizes=blocks)
        values, scale = codes.dequantize(scale=scale, block_sizes=blocks), scale[:, None, :, None]
    elif algorithm == "W8A16":
        codes, scale = qtensor.INT8QTensor.quantize(w, axis=0)
        values, scale = codes.dequantize(scale=scale), scale.flatten()
    else:
        codes, scale = qtensor.MXFP4QTensor.quantize(w, 32)
        values, scale = codes.dequantize(scale=scale, block_sizes={-1: 32}), scale.reshape(N, -1)
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
    config["quantization"]["group_size"] = 32
    return {"weight": codes._quantized_data, "weight_scale": scale}, values, config


def auto_round(w, packing):
    """Its symmetric scales have the sign that puts the largest weight on the code -8."""
    from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    is_symmetric = packing != "auto_round"
    rounded, scales, zeros = (quant_tensor_sym if is_symmetric else quant_tensor_asym)(w, 4, 64)
    assert (scales < 0).any() == is_symmetric
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = rounded
    kind = dynamic_import_quant_linear_for_packing(packing, 4, 64, is_symmetric)
    layer = kind(4, 64, K, N, False)
    layer.device = "cpu"
    layer.pack(linear, scales.reshape(N, -1), zeros if is_symmetric else zeros.reshape(N, -1))
    config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    config |= {"bits": 4, "group_size": 64, "sym": is_symmetric, "autoround_version": "0.16.1"}
    config["extra_config"] = {"lm_head": {"bits": 16, "data_type": "float"}, "q": {"bits": 8}}
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    return tensors, layer(torch.eye(K).half()).T, config


def asymmetric(w, bits, group):
    """A linear layer, with scales and zeros. Some groups have only one sign, and so a zero of 0."""
    linear = torch.nn.Linear(K, N, bias=False, dtype=torch.float16)
    linear.weight.data = torch.cat([w[:3].abs(), w[3:]]).half()
    groups = linear.weight.data.float().reshape(N, -1, group)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2)
    scales = 1.1 * (high - low) / (2**bits - 1)
    return linear, scales, (-low / scales).ceil()


def gptq(w, bits, group, version):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": bits, "group_size": group, "sym": False, "desc_act": False}
    layer = TorchLinear(**settings, in_features=K, out_features=N, register_buffers=True)
    step = K if group < 0 else group
    layer.pack_original(*asymmetric(w, bits, step), torch.arange(K, dtype=torch.int32) // step)
    layer.post_init()
    values = layer.dequantize_weight().T
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(**settings))
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    return tensors, values, settings | {"quant_method": "gptq", "checkpoint_format": version}


def written(config):
    """Returns GPTQModel's config as it is saved, less `meta`, which names a temporary folder."""
    return json.loads(json.dumps(config.to_dict())) | {"meta": {}}


def symmetric_gptq(w):
    """Makes symmetric GPTQ with zeros stored as in version 2, and no version in its config."""
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    settings = {"bits": 4, "group_size": 64, "sym": True, "desc_act": False}
    layer = TorchLinear(**settings, in_features=K, out_features=N, register_buffers=True)
    linear, scales, zeros = asymmetric(w, 4, 64)
    g_idx = torch.arange(K, dtype=torch.int32) // 64
    layer.pack_original(linear, 2.5 * scales, torch.full_like(zeros, 8), g_idx)
    layer.post_init()
    config = written(QuantizeConfig(**settings))
    del config["format"], config["checkpoint_format"]
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    return tensors, layer.dequantize_weight().T, config


def inverse_fp8(w, method, block=None):
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.quantization.config import FP8Config

    settings = {"weight_scale_method": method, "weight_block_size": block}
    layer = TorchFP8Linear(8, -1, True, False, K, N, **settings)
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = w
    layer.pack_original(linear, None, None)
    tensors = {name: getattr(layer, name) for name in ("weight", "weight_scale_inv")}
    return tensors, layer.dequantize_weight(dtype=torch.float32).T, written(FP8Config(**settings))


def awq(w, group):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = asymmetric(w, 4, group)
    layer = WQLinear_GEMM.from_linear(linear, 4, group, False, scales.T.half(), zeros.T)
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return tensors, dequantize_gemm(*tensors.values(), 4, group).T, config


def deepseek(w, scale_type, is_fp4=False):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, scales = (w * 100).to(torch.float8_e4m3fn), torch.rand(1, K // 128) / 100
    if is_fp4:
        codes, scales = (
            torch.randint(-128, 128, (N, K // 2), dtype=torch.int8),
            torch.rand(N, K // 32),
        )
    tensors = {"weight": codes, "weight_scale_inv": scales.to(scale_type)}
    values = Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32)
    return tensors, values, {"quant_method": "fp8", "weight_block_size": [128, 128]}


def gpt_oss(w):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (1, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales)[0].T
    tensors = {"down_proj_blocks": blocks[0], "down_proj_scales": scales[0]}
    return tensors, values, {"quant_method": "mxfp4"}


def group(size, **more):
    return {"strategy": "group", "group_size": size, **more}


FP8, PACKED, E4M3 = {"type": "float"}, "pack-quantized", torch.float8_e4m3fn
CASES = {
    "fp8 blocks": lambda w: deepseek(w, torch.float32),
    "fp8 ue8m0": lambda w: deepseek(w, torch.float8_e8m0fnu),
    "fp8 with fp4": lambda w: deepseek(w, torch.float8_e8m0fnu, is_fp4=True),
    "mxfp4": gpt_oss,
    "compressed-tensors fp8 tensor": lambda w: compressed(
        w, "float-quantized", **FP8, strategy="tensor"
    ),
    "compressed-tensors fp8 channel": lambda w: compressed(
        w.bfloat16(), "float-quantized", **FP8, strategy="channel"
    ),
    "compressed-tensors fp8 block": lambda w: compressed(
        w, "float-quantized", **FP8, strategy="block", block_structure=[16, 64]
    ),
    "compressed-tensors int8 channel": lambda w: compressed(w, "int-quantized", strategy="channel"),
    "compressed-tensors int8 zeros": lambda w: compressed(
        w, "int-quantized", **group(32, symmetric=False)
    ),
    "compressed-tensors int8 packed": lambda w: compressed(
        w.half(), PACKED, **group(128, symmetric=False)
    ),
    "compressed-tensors int4": lambda w: compressed(w.bfloat16(), PACKED, **group(32, num_bits=4)),
    "compressed-tensors int4 zeros": lambda w: compressed(
        w, PACKED, **group(128, num_bits=4, symmetric=False)
    ),
    "compressed-tensors nvfp4": lambda w: compressed(
        w,
        "nvfp4-pack-quantized",
        **FP8,
        num_bits=4,
        strategy="tensor_group",
        group_size=16,
        scale_dtype=E4M3,
    ),
    "compressed-tensors mxfp4": lambda w: compressed(
        w.bfloat16(),
        "mxfp4-pack-quantized",
        **FP8,
        **group(32, num_bits=4, scale_dtype=torch.uint8),
    ),
    "compressed-tensors mxfp8": lambda w: compressed(
        w.bfloat16(), "mxfp8-quantized", **FP8, **group(32, scale_dtype=torch.uint8)
    ),
    "modelopt fp8": lambda w: modelopt(w, False),
    "modelopt nvfp4": lambda w: modelopt(w, True),
    "gptq int4": lambda w: gptq(w, 4, 128, "gptq"),
    "gptq int8": lambda w: gptq(w, 8, -1, "gptq"),
    "gptq_v2 int4": lambda w: gptq(w, 4, 32, "gptq_v2"),
    "awq": lambda w: awq(w, 64),
    "modelopt int8": lambda w: other_modelopt(w, "W8A16"),
    # These cannot be read without their configs.
    "configured modelopt fp8 blocks": lambda w: other_modelopt(w, "FP8_PB_WO"),
    "configured modelopt mxfp4": lambda w: other_modelopt(w, "W4A8_MXFP4_FP8"),
    "configured auto-round gptq": lambda w: auto_round(w, "auto_round:auto_gptq"),
    "configured auto-round zeros": lambda w: auto_round(w, "auto_round"),
    "configured symmetric gptq": symmetric_gptq,
    "configured inverse fp8 tensor": lambda w: inverse_fp8(w, "tensor"),
    "configured inverse fp8 row": lambda w: inverse_fp8(w, "row"),
    "configured inverse fp8 block": lambda w: inverse_fp8(w, "block", [16, 64]),
}


def main():
    torch.manual_seed(0)
    path = Path(__file__).with_name("checkpoints.npz")
    arrays = dict(np.load(path))
    index = json.loads(arrays.pop("index").item())
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            index["makers"].setdefault(name, metadata.version(name))
    for case, make in CASES.items():
        if case in index["cases"]:
            continue
        made = [make(torch.randn(N, K) * torch.rand(N, 1)) for _ in range(EXPERTS)]
        experts = [tensors | {"values": values.T} for tensors, values, _ in made]
        index["cases"][case] = {"config": made[0][2], "tensors": (kinds := {})}
        for name in experts[0]:
            x = torch.stack([expert[name].detach() for expert in experts]).contiguous()
            kinds[name] = str(x.dtype).removeprefix("torch."), list(x.shape)
            arrays[f"{case}/{name}"] = x.flatten().view(torch.uint8).numpy()
    np.savez_compressed(path, index=json.dumps(index), **arrays)


if __name__ == "__main__":
    main()
