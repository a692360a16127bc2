"""How each maker lays out one expert's projection from K to N. See docs/quantized.md."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..._core.dtypes import REAL_NAMES
from ..._core.problem import View, ceil_div
from ..._quant.forms import Coded, Codes
from .blocks import block_of, extent_of_block, groups_of_rows
from .configs import Scheme
from .tensors import Expert, Projection

_FP8, _FP4 = ("float8_e4m3fn", "uint8"), ("uint8", "int8", "float4_e2m1fn_x2")
_EXPONENTS, _WORDS = ("uint8", "float8_e8m0fnu"), ("int32", "uint32")
_INTEGERS = "int64", "int32"


def finite(values: Any, name: str, byte: Any = ml_dtypes.float8_e8m0fnu) -> Any:
    """Returns the values as float32, and raises if any is NaN or Inf.

    Plain bytes stand for the type `byte`.
    """
    with np.errstate(all="ignore"):
        wide = (values.view(byte) if values.dtype == np.uint8 else values).astype(np.float32)
    if not np.isfinite(wide).all():
        raise ValueError(f"{name} has NaN or Inf.")
    return wide


def _dtype(scales: Any) -> str:
    return "float16" if scales.dtype == np.float16 else "bfloat16"


def _require_bits(bits: float, scheme: Scheme, read: tuple[int, ...] = (4, 8)) -> int:
    if scheme.bits not in (None, bits):
        raise ValueError(f"The shapes say {bits:g} bits, but the config says {scheme.bits}.")
    if bits not in read:
        raise ValueError(f"The codes have {bits:g} bits, but we read only {read}.")
    return int(bits)


def _require_floats(scheme: Scheme, bits: int, block_k: int | None = None) -> None:
    """Checks floating-point codes against a scheme. `block_k` is for a format that fixes it."""
    _require_bits(bits, scheme)
    if scheme.is_float is False:
        raise ValueError("The tensors hold floating-point codes, but the config says integers.")
    if scheme.is_symmetric is False or scheme.is_reordered:
        raise ValueError(
            "The config has symmetric false or an actorder, but floating-point codes take neither."
        )
    if block_k and scheme.block_k not in (None, block_k):
        raise ValueError(
            f"The tensors have blocks of {block_k}, but the config's block is {scheme.block_k}."
        )


def _as_grid(scales: Any) -> Any:
    """Returns the scales of a tensor or of its channels as one column, and others as they are."""
    return scales if scales.ndim == 2 else scales.reshape(-1, 1)


def _fields(words: Any, bits: int) -> Any:
    """Unpacks words into a byte for each field, along the last axis and from the lowest bits of
    each.
    """
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    fields = words.view(np.uint32)[..., None] >> shifts & (1 << bits) - 1
    return fields.reshape(len(words), -1).astype(np.uint8)


def _require_no_zero_point(expert: Expert) -> None:
    name = "weight_zero_point"
    if name in expert and expert.values(name, (*_FP8, "int8", *REAL_NAMES)).astype(float).any():
        raise ValueError(f"{name} is not zero, but floating-point codes have none.")


def _float8(expert: Expert, name: str, scheme: Scheme) -> Projection:
    """Reads e4m3 codes, whose scales are in the tensor `name`."""
    data = expert.codes("weight", _FP8, "N, K")
    (n, k, _), given = data.shape, expert.values(name, (*REAL_NAMES, *_EXPONENTS))
    _require_floats(scheme, 8)
    if given.ndim == 4 and given.shape[1::2] == (1, 1):  # ModelOpt keeps the blocks' own axes
        given = given[:, 0, :, 0]
    block, scales = block_of(given.shape, name, k, n, scheme), _as_grid(finite(given, name))
    if scheme.divides:
        with np.errstate(all="ignore"):
            scales = finite(1 / scales, f"The reciprocal of {name}")
    _require_no_zero_point(expert)
    return Projection("fp8_e4m3", block, k, n, Coded(Codes(data, 8), scales), _dtype(given))


def _mxfp4(expert: Expert, data: View, name: str) -> Projection:
    n, k = data.shape[0], 2 * data.shape[1] * data.shape[2]
    scales = finite(expert.values(name, _EXPONENTS, (n, ceil_div(k, 32))), name)
    _require_no_zero_point(expert)
    return Projection("mxfp4", (32, 1), k, n, Coded(Codes(data, 4), scales))


def _nvfp4(expert: Expert, name: str, factor_name: str, divides: bool) -> Projection:
    """Reads NVFP4 codes. The whole matrix's factor multiplies their scales, or `divides` them."""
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


def _fp8(expert: Expert, scheme: Scheme) -> Projection:
    name = next((x for x in ("scale", "weight_scale") if x in expert), "weight_scale_inv")
    fp4_types = _FP4 if scheme.has_fp4_bytes else _FP4[1:]
    if expert.type_of("weight") in fp4_types and not scheme.divides:
        return _mxfp4(expert, expert.codes("weight", _FP4, "N, K / 2"), name)
    return _float8(expert, name, scheme)


def _gpt_oss(expert: Expert, scheme: Scheme) -> Projection:
    data = expert.codes(name := expert.name_for("blocks"), _FP4, "N, K / 32, 16")
    if data.shape[2] != 16:
        raise ValueError(f"{name} has blocks of {data.shape[2]} bytes, but must have 16.")
    return _mxfp4(expert, data, expert.name_for("scales"))


def _modelopt(expert: Expert, scheme: Scheme) -> Projection:
    """Reads any of ModelOpt's formats. Only a config tells bytes of MXFP4 from those of FP8."""
    if "weight_scale_2" in expert:
        _require_floats(scheme, 4, 16)
        return _nvfp4(expert, "weight", "weight_scale_2", divides=False)
    if expert.type_of("weight") == "int8":
        return _signed_bytes(expert, scheme)
    if scheme.has_fp4_bytes:
        _require_floats(scheme, 4, 32)
        return _mxfp4(expert, expert.codes("weight", _FP4, "N, K / 2"), "weight_scale")
    return _float8(expert, "weight_scale", scheme)


def _signed_bytes(expert: Expert, scheme: Scheme) -> Projection:
    codes = Codes(expert.codes("weight", ["int8"], "N, K"), _require_bits(8, scheme), flip=0x80)
    n, k, _ = codes.data.shape
    return _compressed_integers(expert, scheme, codes, k, n)


def _compressed(expert: Expert, scheme: Scheme) -> Projection:
    """Reads any of compressed-tensors' formats, which its tensors' names and types tell apart."""
    if "weight_global_scale" in expert:
        _require_floats(scheme, 4, 16)
        return _nvfp4(expert, "weight_packed", "weight_global_scale", divides=True)
    if expert.type_of("weight_packed") == "uint8":
        _require_floats(scheme, 4, 32)
        return _mxfp4(expert, expert.codes("weight_packed", _FP4, "N, K / 2"), "weight_scale")
    if expert.type_of("weight") == "int8" and "weight_packed" not in expert:
        return _signed_bytes(expert, scheme)
    if "weight_packed" not in expert:
        return _float8(expert, "weight_scale", scheme)
    data = expert.codes("weight_packed", _WORDS, "N, K bits / 32")
    n, k = expert.values("weight_shape", _INTEGERS, (2,)).tolist()
    fitting = [bits for bits in range(1, 9) if data.shape[:2] == (n, ceil_div(k * bits, 32))]
    if scheme.bits not in fitting and len(fitting) != 1:
        raise ValueError(
            f"weight_packed of {data.shape[:2]} and weight_shape {n, k} tell no width. "
            "Pass the config."
        )
    bits = _require_bits(scheme.bits if scheme.bits in fitting else fitting[0], scheme)
    return _compressed_integers(expert, scheme, Codes(data, bits), k, n)


def _compressed_integers(
    expert: Expert, scheme: Scheme, codes: Codes, k: int, n: int
) -> Projection:
    """Reads the scales, groups and zero points that go with compressed-tensors' integer codes."""
    if scheme.is_float:
        raise ValueError("The tensors hold integer codes, but the config says floating point.")
    given = expert.values("weight_scale", REAL_NAMES)
    scales, zeros = _as_grid(finite(given, "weight_scale")), None
    groups = groups_of_rows(expert, "weight_g_idx", k, scales.shape[1], scheme)
    if groups and len(scales) == n:
        block, picked = (groups.extent, 1), groups.scales
    else:
        block, picked = block_of(given.shape, "weight_scale", k, n, scheme), slice(None)
    if "weight_zero_point" in expert:
        zeros = _zero_points(expert, scales.shape, codes.bits)[:, picked]
    elif scheme.is_symmetric is False:
        raise ValueError("The config has symmetric false, but there is no weight_zero_point.")
    coded = Coded(codes, scales[:, picked], zeros)
    return Projection(f"int{codes.bits}", block, k, n, coded, _dtype(given))


def _zero_points(expert: Expert, shape: tuple[int, int], bits: int) -> Any:
    """Returns the zero points of compressed-tensors as unsigned codes, in the scales' `shape`.

    They are stored as signed bytes, or are packed into words along N.
    """
    stored, (across, down) = expert.values("weight_zero_point", ("int8", *_WORDS)), shape
    zeros = None
    if stored.dtype == np.int8 and stored.size == across * down:
        zeros = (stored.reshape(shape).astype(int) + (1 << bits - 1)).astype(np.uint8)
    elif stored.dtype != np.int8 and stored.shape == (ceil_div(across * bits, 32), down):
        zeros = _fields(np.ascontiguousarray(stored.T), bits).T[:across]
    if zeros is None or (zeros >> bits - 1 > 1).any():
        raise ValueError(
            f"weight_zero_point of shape {stored.shape} has no code for each of the scales."
        )
    return zeros


def _grouped(expert: Expert, n: int) -> tuple[Any, Any]:
    """Returns the scales of GPTQ or AWQ as they are given, and their packed zero points."""
    if "bias" in expert and expert.values("bias", REAL_NAMES).any():  # AutoGPTQ always saves one
        raise ValueError("bias is not zero, but weights hold none. Pass a bias to the product.")
    scales, zeros = expert.values("scales", REAL_NAMES), expert.values("qzeros", _WORDS)
    if not (
        scales.ndim == zeros.ndim == 2 and len(scales) == len(zeros) and scales.shape[1] == n > 0
    ):
        raise ValueError(
            f"An expert's scales have shape {scales.shape} and its qzeros {zeros.shape}, but they "
            f"must be (groups, {n}) and (groups, {n} bits / 32)."
        )
    return scales, np.ascontiguousarray(zeros).view(np.uint32)


def _gptq(expert: Expert, scheme: Scheme) -> Projection:
    """Reads GPTQ's tensors, whose codes are packed along K."""
    data = expert.codes("qweight", _WORDS, "K bits / 32, N")
    words, n, _ = data.shape
    scales, zeros = _grouped(expert, n)
    bits = _require_bits(32 * zeros.shape[1] / n, scheme)
    k = words * 32 // bits
    if groups := groups_of_rows(expert, "g_idx", k, len(scales), scheme):
        step, scales, zeros = groups.extent, scales[groups.scales], zeros[groups.scales]
    else:
        step = extent_of_block(k, len(scales), scheme.block_k, "scales")
    data.shape, data.strides = (n, words, 4), (data.strides[1], data.strides[0], 1)
    coded = Coded(Codes(data, bits), finite(scales.T, "scales"), _gptq_zeros(zeros, bits, scheme))
    return Projection(f"int{bits}", (step, 1), k, n, coded, _dtype(scales))


def _gptq_zeros(words: Any, bits: int, scheme: Scheme) -> Any:
    """Returns each zero point's code. Version 1 stores one less in each field, with borrows."""
    if scheme.is_symmetric:  # whose configs often do not tell which version has stored them
        middle, stored = 1 << bits - 1, _fields(words, bits).T
        if not ((stored == middle).all() or (stored == middle - 1).all()):
            raise ValueError(f"The config has sym true, but qzeros are not all {middle}.")
        return np.full_like(stored, middle)
    if scheme.layout == "gptq":
        words = words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    return _fields(words, bits).T


def _awq(expert: Expert, scheme: Scheme) -> Projection:
    data = expert.codes("qweight", _WORDS, "K, N / 8")
    k, n = data.shape[0], 8 * data.shape[1]
    scales, zeros = _grouped(expert, n)
    _require_bits(32 * zeros.shape[1] / n, scheme, (4,))
    step = extent_of_block(k, len(scales), scheme.block_k, "scales", may_be_short=False)
    zeros = _fields(zeros, 4).reshape(len(zeros), -1, 2, 4).swapaxes(2, 3).reshape(scales.shape)
    coded = Coded(Codes(data, 4, is_awq=True), finite(scales.T, "scales"), zeros.T)
    return Projection("int4", (step, 1), k, n, coded, _dtype(scales))


READERS: dict[str, Callable[[Expert, Scheme], Projection]] = {
    "fp8": _fp8,
    "mxfp4": _gpt_oss,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
}
