"""The checkpoint layouts as the manual gives them, written with ml_dtypes and plain loops."""

import ml_dtypes
import numpy as np
from checker import F32

import cublas_grouped as cg

ELEMENTS = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}
BLOCKS = {"fp8_e4m3": (128, 128), "fp6_e3m2": (2**31, 1), "mxfp4": (32, 1)}  # along k and n


def every_code(format):
    codes = np.arange(1 << ml_dtypes.finfo(ELEMENTS[format]).bits, dtype=np.uint8)
    return codes[np.isfinite(codes.view(ELEMENTS[format]).astype(F32))]


def scales_shape(format, groups, k, n):
    down, across = BLOCKS[format]
    return (groups, n) if format == "fp6_e3m2" else (groups, -(-n // across), -(-k // down))


def pack(codes, format):
    """From (G, K, N) codes."""
    groups, k, n = codes.shape
    if format == "fp6_e3m2":
        data = np.zeros((-(-6 * n // 8), groups, k), np.uint8)
        columns = np.moveaxis(codes, 2, 0).copy()
        for column, bit in np.ndindex(n, 6):
            byte, place = divmod(6 * column + bit, 8)
            data[byte] |= (columns[column] >> bit & 1) << place
        return np.moveaxis(data, 0, 2).copy()
    lines = np.ascontiguousarray(codes.swapaxes(1, 2))
    if format == "fp8_e4m3" or k % 32:
        return lines
    return (lines[..., ::2] | lines[..., 1::2] << 4).reshape(groups, n, k // 32, 16)


def each_scale(scales, format, k, n):
    """As (G, K, N) in float32."""
    if format == "mxfp4":
        scales = np.ldexp(np.float32(1), scales.astype(int) - 127)
    down, across = BLOCKS[format]
    grid = scales[..., None] if format == "fp6_e3m2" else scales
    return grid[:, np.arange(n) // across][..., np.arange(k) // down].swapaxes(1, 2).astype(F32)


def values(codes, scales, format):
    with np.errstate(over="ignore"):
        decoded = codes.view(ELEMENTS[format]).astype(F32)
        return decoded * each_scale(scales, format, *codes.shape[1:])


def draw(rng, format, groups, k, n, exact=False):
    """Codes and scales. The `exact` ones give small multiples of a quarter."""
    codes, shape = (
        rng.choice(every_code(format), (groups, k, n)),
        scales_shape(format, groups, k, n),
    )
    if exact:
        codes = rng.integers(-4, 5, codes.shape).astype(ELEMENTS[format]).view(np.uint8)
    if format == "mxfp4":
        return codes, rng.integers(125, 129, shape).astype(np.uint8)
    scales = 2.0 ** rng.integers(-2, 2, shape) if exact else rng.uniform(0.002, 0.02, shape)
    return codes, scales.astype(F32)


def weights_of(put, codes, scales, format):
    return cg.QuantizedWeights.from_packed(put(pack(codes, format)), put(scales), format)
