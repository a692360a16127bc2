"""How each maker lays out one expert's projection from K to N. See docs/quantized.md."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..._core.dtypes import REAL_NAMES
from ..._core.problem import View, ceil_div
from ..._quant.formats import Block
from ..._quant.forms import Coded, Codes
from .configs import Config
from .tensors import Expert, Projection

_FP8, _FP4 = ("float8_e4m3fn", "uint8"), ("uint8", "int8", "float4_e2m1fn_x2")
_EXPONENTS, _WORDS = ("uint8", "float8_e8m0fnu"), ("int32", "uint32")
_INTEGERS = "int64", "int32"
_USUAL_BLOCK = 128


def finite(values: Any, name: str, byte: Any = ml_dtypes.float8_e8m0fnu) -> Any:
    """As float32. Plain bytes stand for the type `byte`."""
    with np.errstate(all="ignore"):
        wide = (values.view(byte) if values.dtype == np.uint8 else values).astype(np.float32)
    if not np.isfinite(wide).all():
        raise ValueError(f"{name} has NaN or Inf.")
    return wide


def _step(extent: int, count: int, configured: int | None, name: str, divides: bool) -> int:
    """Of an axis with `count` blocks. Unless a block `divides` it, the last may be short."""
    if configured is not None:
        if count != (1 if configured < 1 else ceil_div(extent, configured)):
            raise ValueError(
                f"{name} has {count} for {extent} weights, but the config's block is {configured}."
            )
        return -1 if configured < 1 or (count == 1 and configured % 32) else int(configured)
    if count == 1:
        return -1
    if count == ceil_div(extent, _USUAL_BLOCK) and not divides:
        return _USUAL_BLOCK
    if count and extent and extent % count == 0:
        return extent // count
    raise ValueError(
        f"{name} has {count} for {extent} weights, which tells no block. Pass the config."
    )


def _scales(given: Any, name: str, k: int, n: int, config: Config) -> tuple[Any, Block]:
    """Of a tensor, a channel, a group or a block, with the columns first."""
    scales = finite(given, name)
    if scales.ndim > 2:
        raise ValueError(
            f"An expert's {name} has shape {scales.shape}, but must have up to 2 axes."
        )
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    across, down = scales.shape
    if across == n and config.block_n in (None, 1):
        return scales, (_step(k, down, config.block_k, name, config.layout != "fp8"), 1)
    usual = ceil_div(n, _USUAL_BLOCK), ceil_div(k, _USUAL_BLOCK)
    if config.block_n is None and scales.shape == usual and given.ndim == 2:
        return scales, (_USUAL_BLOCK, _USUAL_BLOCK)
    return scales, (
        _step(k, down, config.block_k, name, False),
        _step(n, across, config.block_n, name, False),
    )


def _dtype(scales: Any) -> str:
    return "float16" if scales.dtype == np.float16 else "bfloat16"


def _require_bits(bits: float, config: Config, read: tuple[int, ...] = (4, 8)) -> int:
    if config.bits not in (None, bits):
        raise ValueError(f"The shapes say {bits:g} bits, but the config says {config.bits}.")
    if bits not in read:
        raise ValueError(f"The codes have {bits:g} bits, but we read only {read}.")
    return int(bits)


def _fields(words: Any, bits: int) -> Any:
    """Along the last axis, from the lowest bits of each."""
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    fields = words.view(np.uint32)[..., None] >> shifts & (1 << bits) - 1
    return fields.reshape(len(words), -1).astype(np.uint8)


def _require_order(expert: Expert, name: str, k: int, step: int) -> None:
    if name in expert:
        groups = expert.values(name, _INTEGERS, (k,))
        if (groups != (np.arange(k) // step if step > 0 else 0)).any() and (groups != -1).any():
            raise ValueError(
                f"{name} reorders the rows (activation order), which no kernel of ours reads."
            )


def _require_no_zero_point(expert: Expert) -> None:
    name = "weight_zero_point"
    if name in expert and expert.values(name, (*_FP8, "int8", *REAL_NAMES)).astype(float).any():
        raise ValueError(f"{name} is not zero, but floating-point codes have none.")


def _float8(expert: Expert, name: str, config: Config) -> Projection:
    data = expert.codes("weight", _FP8, "N, K")
    (n, k, _), given = data.shape, expert.values(name, (*REAL_NAMES, *_EXPONENTS))
    scales, block = _scales(given, name, k, n, config)
    _require_no_zero_point(expert)
    return Projection("fp8_e4m3", block, k, n, Coded(Codes(data, 8), scales), _dtype(given))


def _mxfp4(expert: Expert, data: View, name: str) -> Projection:
    n, k = data.shape[0], 2 * data.shape[1] * data.shape[2]
    scales = finite(expert.values(name, _EXPONENTS, (n, ceil_div(k, 32))), name)
    _require_no_zero_point(expert)
    return Projection("mxfp4", (32, 1), k, n, Coded(Codes(data, 4), scales))


def _nvfp4(expert: Expert, name: str, factor_name: str, divides: bool) -> Projection:
    data = expert.codes(name, _FP4, "N, K / 2")
    n, k, factors = data.shape[0], 2 * data.shape[1], np.ones((data.shape[0], 2), np.float32)
    given = expert.values("weight_scale", _FP8, (n, ceil_div(k, 16)))
    scales = finite(given, "weight_scale", ml_dtypes.float8_e4m3fn)
    factor = finite(expert.values(factor_name, REAL_NAMES), factor_name).ravel()
    if len(factor) not in (1, n) or (divides and not factor.all()):
        raise ValueError(
            f"An expert's {factor_name} must be one number or {n}, and no divisor zero."
        )
    factors[:, int(divides)] = factor
    _require_no_zero_point(expert)
    return Projection("nvfp4", (16, 1), k, n, Coded(Codes(data, 4), scales, None, factors))


def _fp8(expert: Expert, config: Config) -> Projection:
    name = next((x for x in ("scale", "weight_scale") if x in expert), "weight_scale_inv")
    if expert.type_of("weight") in _FP4[1:]:
        return _mxfp4(expert, expert.codes("weight", _FP4, "N, K / 2"), name)
    return _float8(expert, name, config)


def _gpt_oss(expert: Expert, config: Config) -> Projection:
    data = expert.codes(name := expert.name_for("blocks"), _FP4, "N, K / 32, 16")
    if data.shape[2] != 16:
        raise ValueError(f"{name} has blocks of {data.shape[2]} bytes, but must have 16.")
    return _mxfp4(expert, data, expert.name_for("scales"))


def _modelopt(expert: Expert, config: Config) -> Projection:
    if "weight_scale_2" not in expert:
        return _float8(expert, "weight_scale", config)
    return _nvfp4(expert, "weight", "weight_scale_2", divides=False)


def _compressed(expert: Expert, config: Config) -> Projection:
    if "weight_global_scale" in expert:
        return _nvfp4(expert, "weight_packed", "weight_global_scale", divides=True)
    if expert.type_of("weight_packed") == "uint8":
        return _mxfp4(expert, expert.codes("weight_packed", _FP4, "N, K / 2"), "weight_scale")
    if "weight_packed" in expert:
        data = expert.codes("weight_packed", _WORDS, "N, K bits / 32")
        n, k = expert.values("weight_shape", _INTEGERS, (2,)).tolist()
        fitting = [bits for bits in range(1, 9) if data.shape[:2] == (n, ceil_div(k * bits, 32))]
        if config.bits not in fitting and len(fitting) != 1:
            raise ValueError(
                f"weight_packed of {data.shape[:2]} and weight_shape {n, k} tell no width. "
                "Pass the config."
            )
        codes = Codes(
            data, _require_bits(config.bits if config.bits in fitting else fitting[0], config)
        )
    elif expert.type_of("weight") == "int8":
        codes = Codes(expert.codes("weight", ["int8"], "N, K"), 8, flip=0x80)
        n, k, _ = codes.data.shape
    else:
        return _float8(expert, "weight_scale", config)

    given, zeros = expert.values("weight_scale", REAL_NAMES), None
    scales, block = _scales(given, "weight_scale", k, n, config)
    _require_order(expert, "weight_g_idx", k, block[0])
    if (name := "weight_zero_point") in expert:
        stored = expert.values(name, ("int8", *_WORDS))
        if stored.dtype == np.int8 and stored.size == scales.size:
            zeros = (stored.reshape(scales.shape).astype(int) + (1 << codes.bits - 1)).astype(
                np.uint8
            )
        elif stored.dtype != np.int8 and stored.shape == (
            ceil_div(len(scales) * codes.bits, 32),
            scales.shape[1],
        ):
            zeros = _fields(np.ascontiguousarray(stored.T), codes.bits).T[: len(scales)]
        if zeros is None or (zeros >> codes.bits - 1 > 1).any():
            raise ValueError(f"{name} of shape {stored.shape} has no code for each of the scales.")
    return Projection(f"int{codes.bits}", block, k, n, Coded(codes, scales, zeros), _dtype(given))


def _grouped(expert: Expert, n: int) -> tuple[Any, Any]:
    """The scales as they are given, and the packed zeros, of GPTQ and AWQ."""
    scales, zeros = expert.values("scales", REAL_NAMES), expert.values("qzeros", _WORDS)
    if not (
        scales.ndim == zeros.ndim == 2 and len(scales) == len(zeros) and scales.shape[1] == n > 0
    ):
        raise ValueError(
            f"An expert's scales have shape {scales.shape} and its qzeros {zeros.shape}, but they "
            f"must be (groups, {n}) and (groups, {n} bits / 32)."
        )
    return scales, np.ascontiguousarray(zeros).view(np.uint32)


def _gptq(expert: Expert, config: Config) -> Projection:
    data = expert.codes("qweight", _WORDS, "K bits / 32, N")
    words, n, _ = data.shape
    scales, zeros = _grouped(expert, n)
    bits = _require_bits(32 * zeros.shape[1] / n, config)
    k, step = words * 32 // bits, config.block_k
    if step is None and "g_idx" in expert and len(scales) > 1:
        step = int((expert.peek("g_idx") == 0).sum())
    step = _step(k, len(scales), step, "scales", False)
    _require_order(expert, "g_idx", k, step)
    if config.layout == "gptq":  # one was taken from each field of a word, with borrows
        zeros = zeros + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    data.shape, data.strides = (n, words, 4), (data.strides[1], data.strides[0], 1)
    coded = Coded(Codes(data, bits), finite(scales.T, "scales"), _fields(zeros, bits).T)
    return Projection(f"int{bits}", (step, 1), k, n, coded, _dtype(scales))


def _awq(expert: Expert, config: Config) -> Projection:
    data = expert.codes("qweight", _WORDS, "K, N / 8")
    k, n = data.shape[0], 8 * data.shape[1]
    scales, zeros = _grouped(expert, n)
    _require_bits(32 * zeros.shape[1] / n, config, (4,))
    step = _step(k, len(scales), config.block_k, "scales", True)
    zeros = _fields(zeros, 4).reshape(len(zeros), -1, 2, 4).swapaxes(2, 3).reshape(scales.shape)
    coded = Coded(Codes(data, 4, is_awq=True), finite(scales.T, "scales"), zeros.T)
    return Projection("int4", (step, 1), k, n, coded, _dtype(scales))


READERS: dict[str, Callable[[Expert, Config], Projection]] = {
    "fp8": _fp8,
    "mxfp4": _gpt_oss,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
}
