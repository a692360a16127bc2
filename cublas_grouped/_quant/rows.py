"""Rows in e4m3, with a float32 scale for each 128 columns. Mirrors _kernels/scaled_rows.cuh."""

from typing import Any

import numpy as np

from .formats import FP8

BLOCK = 128

_LARGEST, _LEAST_SCALE = np.float32(448), np.float32(2.0**-126)


def blocks(columns: Any) -> Any:
    """Returns how many scales a row of that many columns has."""
    return (columns + BLOCK - 1) // BLOCK


def _each(scales: Any, columns: int) -> Any:
    return scales.repeat(BLOCK, 1)[:, :columns]


@np.errstate(all="ignore")
def quantize(values: Any) -> tuple[Any, Any]:
    """Returns the codes and the scales of a NumPy array."""
    values, columns = values.astype(np.float32), values.shape[1]
    most = np.maximum.reduceat(abs(values), BLOCK * np.arange(blocks(columns)), 1)
    scales = np.where(most == 0, np.float32(1), np.maximum(most / _LARGEST, _LEAST_SCALE))
    return (values / _each(scales, columns)).astype(FP8.element).view(np.uint8), scales


@np.errstate(all="ignore")
def dequantize(codes: Any, scales: Any) -> Any:
    return FP8.values[codes] * _each(scales, codes.shape[1])
