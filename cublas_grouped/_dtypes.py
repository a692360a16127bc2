"""Element types, as one object for each name, whichever library an array comes from."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    size: int
    max_integer: int  # 0 for types that are not integers

    def __str__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self.name == "bfloat16" else self.name)


@cache
def named(name: str, size: int) -> DType:
    """Any library's type has a DType, so that an error can name it."""
    bits = 8 * size
    value_bits = {f"int{bits}": bits - 1, f"uint{bits}": bits}.get(name, 0)
    return DType(name, size, (1 << value_bits) - 1)


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    return named(dtype.name if dtype.isnative else f"byte-swapped {dtype.name}", dtype.itemsize)


UINT8 = named("uint8", 1)
FLOAT16 = named("float16", 2)
BFLOAT16 = named("bfloat16", 2)
FLOAT32 = named("float32", 4)
FLOAT64 = named("float64", 8)
COMPLEX64 = named("complex64", 8)
COMPLEX128 = named("complex128", 16)
COMPLEX = (COMPLEX64, COMPLEX128)
TYPES = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64, *COMPLEX)  # all that can be multiplied
BY_NAME = {dtype.name: dtype for dtype in TYPES}
TYPE_NAMES = "float16, bfloat16, float32, float64, complex64 or complex128"
CASTABLE = "float16", "bfloat16", "float32"  # by autocast
DOUBLES = (FLOAT64, COMPLEX128)


def promote(a: DType, b: DType) -> DType:
    if a is b:
        return a
    is_double = a in DOUBLES or b in DOUBLES
    if a in COMPLEX or b in COMPLEX:
        return COMPLEX128 if is_double else COMPLEX64
    return FLOAT64 if is_double else FLOAT32


def accumulator(dtype: DType) -> DType:
    return FLOAT32 if dtype.size == 2 else dtype
