"""What a model's `quantization_config` says about the layout of its weights.

Each key is understood here, or is listed in harmless.py, or is an error.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from . import harmless
from .keys import Keys, word

LAYOUTS = "fp8", "mxfp4", "compressed-tensors", "modelopt", "gptq", "gptq_v2", "awq"
WHOLE = -1  # as the extent of a block

_COMPRESSED_FORMATS = (
    "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
_SCALE_TYPES = "float16", "bfloat16", "float32", "float64", "uint8", "float8_e8m0fnu"
_E4M3 = "e4m3", "float8_e4m3", "float8_e4m3fn", "fp8"
_NEEDS_A_TRANSFORM = "which needs a transform of the inputs at run time"


class Scheme(NamedTuple):
    """Describes one way in which a model's layers are stored.

    What is None has to follow from the tensors.
    """

    layout: str
    bits: int | None = None
    is_float: bool | None = None
    block_k: int | None = None
    block_n: int | None = None
    is_symmetric: bool | None = None
    is_reordered: bool = False  # a tensor has to say which group each row is in
    divides: bool = False  # the codes by the scales
    has_fp4_bytes: bool = False  # codes of type uint8 are pairs of FP4, and not FP8


def read(config: Any) -> list[Scheme]:
    """Returns each scheme that some layer of the model may have."""
    if isinstance(config, str) and config in LAYOUTS:
        return [Scheme(config)]
    if not isinstance(config, Mapping):
        raise ValueError(f"layout is {config!r}, but must be a config's mapping or in {LAYOUTS}.")
    keys = Keys(config)
    method = keys.choice("quant_method", "method", among=_READERS)
    if method is None and word(keys.within("producer").value("name")) != "modelopt":
        raise ValueError(f"The config has no quant_method, which must be one of {tuple(_READERS)}.")
    return list(dict.fromkeys(_READERS[method or "modelopt"](keys)))


def _mxfp4(keys: Keys) -> list[Scheme]:
    keys.require_all_known(harmless.ANY_METHOD)
    return [Scheme("mxfp4")]


# ---- The methods that GPTQModel writes, among others


def _with_overrides(read_one: Callable[[Keys], Scheme]) -> Callable[[Keys], list[Scheme]]:
    """Returns a reader that gives a config's own scheme, and one more for each of its overrides.

    GPTQModel lists those under the key `dynamic`, as patterns of layers with other settings.
    """

    def read_all(keys: Keys) -> list[Scheme]:
        dynamic, schemes = keys.within("dynamic"), []
        for pattern in None, *dynamic.given:
            changes = Keys({}) if pattern is None else dynamic.within(pattern)
            own = Keys({**keys.given, **changes.given}, changes.path)
            own.value("dynamic")
            own.value("quant_method", "method")
            own.refuse("rotation", _NEEDS_A_TRANSFORM)
            own.refuse("adapter", "which adds a low-rank term to the weights")
            own.choice("pack_dtype", among=["int32"])
            schemes.append(read_one(own))
        return schemes

    return read_all


def _fp8(keys: Keys) -> Scheme:
    """Returns the scheme of the method "fp8", as DeepSeek, vLLM or GPTQModel write it."""
    for key in "fmt", "format", "checkpoint_format":
        keys.choice(key, among=_E4M3)
    keys.choice("scale_fmt", among=["float", "ue8m0"])
    keys.choice("expert_dtype", among=["fp8", "fp4"])  # the codes' own type tells these
    stored_as = keys.choice("store_dtype", among=["fp8", "mxfp4"])
    keys.choice("mxfp4_block_size", among=["32"])
    n, k = keys.block("weight_block_size") or (None, None)

    # The rest is GPTQModel's. DeepSeek's scales have the same name, but are multiplied by.
    for key, only in ("bits", "8"), ("group_size", "-1"), ("sym", "true"), ("desc_act", "false"):
        keys.choice(key, among=[only])
    scaled_by = keys.choice("weight_scale_method", among=["tensor", "row", "block"])
    semantics = keys.choice("weight_scale_semantics", among=["inverse"])
    if scaled_by in ("tensor", "row"):
        n, k = WHOLE if scaled_by == "tensor" else 1, WHOLE
    keys.require_all_known(harmless.ANY_METHOD | harmless.FP8 | harmless.GPTQMODEL)
    scheme = Scheme("fp8", block_k=k, block_n=n, divides=bool(semantics or scaled_by))
    return scheme._replace(has_fp4_bytes=stored_as == "mxfp4")


def _mxfp8(keys: Keys) -> Scheme:
    """Returns the scheme of "fp8" with a scale for each 32 weights of a column."""
    scheme = _fp8(keys)
    if (scheme.block_n, scheme.block_k) not in ((None, None), (1, 32)):
        raise ValueError(f"{keys.name('weight_block_size')} must be [1, 32] for mxfp8.")
    return scheme._replace(block_k=32, block_n=1)


def _grouped_integers(keys: Keys, layout: str) -> Scheme:
    """Reads what GPTQ and AWQ have in common, as the last of their keys."""
    keys.choice("data_type", among=["int"])
    keys.refuse("is_marlin_format", "but we read only the method's own packing")
    if word(keys.value("backend")) == "llm-awq":
        raise ValueError(f"{keys.name('backend')} is 'llm-awq', whose packing we do not read.")
    bits, group = keys.integer("bits", "w_bit"), keys.integer("group_size", "q_group_size")
    is_ordered, has_static_groups = keys.flag("desc_act"), keys.flag("static_groups")
    known = harmless.ANY_METHOD | harmless.GPTQ | harmless.GPTQMODEL | harmless.AUTO_ROUND
    keys.require_all_known(known | harmless.AWQ if layout == "awq" else known)
    is_reordered = bool(is_ordered and not has_static_groups and group != WHOLE)
    return Scheme(layout, bits, block_k=group, is_reordered=is_reordered)


def _gptq(keys: Keys) -> Scheme:
    version = keys.choice("checkpoint_format", "format", among=["gptq", "gptq_v2"])
    is_symmetric = keys.flag("sym")
    scheme = _grouped_integers(keys, version or word(keys.value("quant_method", "method")))
    return scheme._replace(is_symmetric=is_symmetric)


def _awq(keys: Keys) -> Scheme:
    keys.choice("version", "checkpoint_format", "format", among=["gemm"])
    keys.refuse("desc_act", "but AWQ's packing has no place for the rows' order")
    return _grouped_integers(keys, "awq")


# ---- AutoRound

_AUTO_ROUND_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}


def _auto_round(keys: Keys) -> list[Scheme]:
    """Returns the config's own scheme, and those of the layers that `extra_config` sets apart."""
    extra, schemes = keys.within("extra_config"), []
    for layer in None, *extra.given:
        changes = Keys({}) if layer is None else extra.within(layer)
        if (changes.integer("bits") or 0) >= 16:  # it is not quantized
            continue
        own = Keys({**keys.given, **changes.given}, changes.path)
        own.value("extra_config")
        own.value("quant_method")
        own.refuse("rotation_config", _NEEDS_A_TRANSFORM)
        for key in "super_bits", "super_group_size":
            own.refuse(key, "but we read only one scale for a block")
        if (packing := own.choice("packing_format", among=_AUTO_ROUND_PACKINGS)) is None:
            raise ValueError("The config has no packing_format, which tells how zeros are stored.")
        is_symmetric = own.flag("sym")
        scheme = _grouped_integers(own, _AUTO_ROUND_PACKINGS[packing])
        schemes.append(scheme._replace(is_symmetric=is_symmetric))
    return schemes


# ---- compressed-tensors


def _compressed(keys: Keys) -> list[Scheme]:
    keys.choice("format", among=_COMPRESSED_FORMATS)
    keys.refuse("transform_config", _NEEDS_A_TRANSFORM)
    keys.within("sparsity_config").choice("format", among=["dense"])  # whose zeros are stored
    schemes = _schemes_of_groups(keys, "compressed-tensors")
    keys.require_all_known(harmless.ANY_METHOD | harmless.COMPRESSED)
    return schemes


def _schemes_of_groups(keys: Keys, layout: str) -> list[Scheme]:
    groups, schemes = keys.within("config_groups"), []
    for group in map(groups.within, groups.given):
        if (weights := group.within("weights")).given:
            group.choice("format", among=_COMPRESSED_FORMATS)
            schemes.append(_scheme_of_weights(weights, layout))
        group.require_all_known(harmless.COMPRESSED_GROUP | {"format"})
    return schemes or [Scheme(layout)]


def _scheme_of_weights(keys: Keys, layout: str) -> Scheme:
    """Returns the scheme that the `weights` of one of compressed-tensors' groups describe."""
    strategy = keys.choice(
        "strategy", among=["tensor", "channel", "group", "tensor_group", "block"]
    )
    scale_types = ["float8_e4m3fn"] * (strategy in (None, "tensor_group"))
    keys.choice("scale_dtype", among=[*_SCALE_TYPES, *scale_types])
    order = keys.choice("actorder", among=["false", "weight", "static", "true", "group", "dynamic"])
    kind, group = keys.choice("type", among=["int", "float"]), keys.integer("group_size")
    n, k = keys.block("block_structure") or (None, None)
    if strategy == "tensor":  # a gate and its up, once joined, have one each
        n, k = None, WHOLE
    elif strategy == "channel":
        n, k = 1, WHOLE
    elif group is not None and strategy != "block":
        n, k = 1, group
    keys.refuse("sub_block_structure", "but we read only one scale for a block")
    scheme = Scheme(
        layout,
        bits=keys.integer("num_bits"),
        is_float=None if kind is None else kind == "float",
        block_k=k,
        block_n=n,
        is_symmetric=keys.flag("symmetric"),
        is_reordered=order in ("true", "group", "dynamic"),
    )
    keys.require_all_known(harmless.COMPRESSED_WEIGHTS)
    return scheme


# ---- ModelOpt

_MODELOPT_SCHEMES = {
    "fp8": Scheme("modelopt", 8, block_k=WHOLE),
    "fp8_per_channel_per_token": Scheme("modelopt", 8, block_k=WHOLE, block_n=1),
    "fp8_pb_wo": Scheme("modelopt", 8, block_k=128, block_n=128),
    "mxfp8": Scheme("modelopt", 8, block_k=32, block_n=1),
    **dict.fromkeys(["nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"], Scheme("modelopt", 4, block_k=16)),
    **dict.fromkeys(
        ["mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"],
        Scheme("modelopt", 4, block_k=32, has_fp4_bytes=True),
    ),
    **dict.fromkeys(
        ["w8a16", "w8a8_sq_per_channel"],
        Scheme("modelopt", 8, is_float=False, block_k=WHOLE, block_n=1),
    ),
}


def _modelopt(keys: Keys) -> list[Scheme]:
    """Returns the schemes of a config that ModelOpt wrote.

    Its own file, hf_quant_config.json, has the settings under the key `quantization`. A model's
    `quantization_config` has them at its top level. Both places are read.
    """
    schemes = _algorithms(keys.within("quantization"))
    of_groups = _schemes_of_groups(keys, "modelopt")  # which only restate the algorithms
    return schemes + _algorithms(keys) or of_groups


def _algorithms(keys: Keys) -> list[Scheme]:
    """Returns the schemes that ModelOpt's `quant_algo` names, here and for single layers."""
    algorithm = keys.choice("quant_algo", among=[*_MODELOPT_SCHEMES, "mixed_precision"])
    keys.refuse("pre_quant_scale", _NEEDS_A_TRANSFORM)
    keys.refuse("has_zero_point", "but floating-point codes have none")
    group, layers, schemes = keys.integer("group_size"), keys.within("quantized_layers"), []
    if scheme := _MODELOPT_SCHEMES.get(algorithm or ""):
        if group and scheme.block_k != WHOLE:
            is_square = scheme.block_n == scheme.block_k
            scheme = scheme._replace(block_k=group, block_n=group if is_square else scheme.block_n)
        schemes.append(scheme)
    for name in layers.given:
        schemes += _algorithms(layers.within(name))
    keys.require_all_known(harmless.ANY_METHOD | harmless.MODELOPT)
    return schemes


_READERS: dict[str, Callable[[Keys], list[Scheme]]] = {
    "fp8": _with_overrides(_fp8),
    "mxfp8": _with_overrides(_mxfp8),
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "gptq": _with_overrides(_gptq),
    "gptq_v2": _with_overrides(_gptq),
    "awq": _with_overrides(_awq),
    "auto-round": _auto_round,
}
