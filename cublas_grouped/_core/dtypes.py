"""Element types, as one object for each name, whichever library an array comes from."""

from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    """Names an element type. There is one object for each name, so `is` compares them."""

    name: str
    size: int
    max_integer: int  # 0 for types that are not integers

    def __str__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self.name == "bfloat16" else self.name)


@cache
def named(name: str, size: int) -> DType:
    """Returns the one `DType` of that name.

    Any library's type has one, so that an error can name it.
    """
    bits = 8 * size
    value_bits = {f"int{bits}": bits - 1, f"uint{bits}": bits}.get(name, 0)
    return DType(name, size, (1 << value_bits) - 1)


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    return named(dtype.name if dtype.isnative else f"byte-swapped {dtype.name}", dtype.itemsize)


UINT8, INT32, INT64 = named("uint8", 1), named("int32", 4), named("int64", 8)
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
REAL_NAMES = "float16", "bfloat16", "float32", "float64"
CASTABLE = "float16", "bfloat16", "float32"  # by autocast
DOUBLES = (FLOAT64, COMPLEX128)


class Arithmetic(Enum):
    """Says what a product multiplies.

    All but the complex ones and float64 are summed in float32.
    """

    F16, BF16, F32, F64 = (FLOAT16,), (BFLOAT16,), (FLOAT32,), (FLOAT64,)
    C64, C128 = (COMPLEX64,), (COMPLEX128,)
    TF32 = FLOAT32, "rounded to 10 bits"

    __hash__ = object.__hash__  # Enum's own runs in Python

    def __init__(self, operand: DType, rounding: str = "") -> None:
        self.operand = operand  # as it lies in memory
        self.has_wgmma = operand.size == 2 or bool(rounding)


EXACT = {each.operand: each for each in Arithmetic if each is not Arithmetic.TF32}


def name_of(dtype: Any) -> str:
    """Returns the name of a type of NumPy, PyTorch or JAX."""
    if isinstance(dtype, np.dtype):  # whose own name takes 10 µs
        return from_numpy(dtype).name
    return str(dtype).removeprefix("torch.")


def promote(a: DType, b: DType) -> DType:
    """Returns the narrowest type that holds both."""
    if a is b:
        return a
    is_double = a in DOUBLES or b in DOUBLES
    if a in COMPLEX or b in COMPLEX:
        return COMPLEX128 if is_double else COMPLEX64
    return FLOAT64 if is_double else FLOAT32


def accumulator(dtype: DType) -> DType:
    """Returns the type in which products of that type are summed."""
    return FLOAT32 if dtype.size == 2 else dtype
