"""What a model's `quantization_config` says about the layout of its weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..quantized import integer_pair

LAYOUTS = "fp8", "mxfp4", "compressed-tensors", "modelopt", "gptq", "gptq_v2", "awq"
_COMPRESSED = (
    "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip


class Config(NamedTuple):
    """Whatever is None has to follow from the tensors."""

    layout: str
    bits: int | None = None
    block_k: int | None = None
    block_n: int | None = None


def _word(value: Any) -> str:
    """Of a string, or of a member of an enumeration."""
    return str(getattr(value, "value", value)).lower()


def _require(config: Mapping[str, Any], fields: tuple[str, ...], among: tuple[str, ...]) -> str:
    """The first is what a config means that has none of the fields."""
    given = [(field, _word(config[field])) for field in fields if config.get(field) is not None]
    for field, value in given:
        if value not in among:
            raise ValueError(f"The config's {field} is {value!r}, but we read only {among}.")
    return given[0][1] if given else among[0]


def read(config: Any) -> Config:
    if isinstance(config, str) and config in LAYOUTS:
        return Config(config)
    if not isinstance(config, Mapping):
        raise ValueError(f"layout is {config!r}, but must be a config's mapping or in {LAYOUTS}.")
    method = _word(config.get("quant_method") or config.get("producer", {}).get("name"))
    if method == "fp8" and (block := config.get("weight_block_size")):
        n, k = integer_pair(block, "The config's weight_block_size")
        return Config(method, None, k, n)
    if method == "gptq":
        version = _require(config, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
        if config.get("is_marlin_format"):
            raise ValueError(
                "The config has is_marlin_format, but we read only GPTQ's own packing."
            )
        if config.get("dynamic"):  # which gives some layers other settings
            return Config(version)
        return Config(version, config.get("bits"), config.get("group_size"))
    if method == "awq":
        _require(config, ("version", "checkpoint_format", "format"), ("gemm",))
        sizes = (
            config.get(new, config.get(old))
            for new, old in (("bits", "w_bit"), ("group_size", "q_group_size"))
        )
        return Config(method, *sizes)
    if method == "compressed-tensors":
        return _compressed(config)
    if method not in LAYOUTS:
        raise ValueError(f"The config's quant_method is {method!r}, but we read only {LAYOUTS}.")
    return Config(method)


def _compressed(config: Mapping[str, Any]) -> Config:
    _require(config, ("format",), _COMPRESSED)
    if config.get("transform_config"):
        raise ValueError("The config has a transform_config, which may change the product.")
    found = set()
    for group in config.get("config_groups", {}).values():
        if weights := isinstance(group, Mapping) and group.get("weights"):
            n, k = weights.get("block_structure") or (None, weights.get("group_size"))
            found.add(Config("compressed-tensors", weights.get("num_bits"), k, n))
    return found.pop() if len(found) == 1 else Config("compressed-tensors")
