"""Checks the arguments that are not arrays."""

import math
import numbers
from typing import Any

import numpy as np

from .._dtypes import COMPLEX, DOUBLES, FLOAT32, TYPE_NAMES, TYPES, DType

ADJOINT = 2  # a flip: 0 leaves an operand as it is, and 1 transposes it
_FLIPS = {False: 0, True: 1, "H": ADJOINT}
FLOAT32_MAX = float(np.finfo(np.float32).max)

IS_NOT_ZERO, IS_IMAGINARY, IS_HUGE = 1, 2, 4


def number(value: Any, name: str) -> complex:
    if type(value) is float:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Complex):
        raise TypeError(
            f"{name} is of type {type(value).__name__}, but must be a number on the host."
        )
    return complex(value) if value.imag else float(value.real)


def traits(value: Any) -> Any:
    """All about a number, or each in an array, that decides whether a call may have it."""
    real, imaginary = abs(value.real), abs(value.imag)
    is_huge = (real > FLOAT32_MAX) & (real < math.inf)
    is_huge |= (imaginary > FLOAT32_MAX) & (imaginary < math.inf)
    return IS_NOT_ZERO * (value != 0) | IS_IMAGINARY * (imaginary != 0) | IS_HUGE * is_huge


def refused_traits(operand: DType) -> int:
    return IS_IMAGINARY * (operand not in COMPLEX) | IS_HUGE * (operand not in DOUBLES)


def scalar(value: Any, name: str, operand: DType) -> complex:
    value = number(value, name)
    faults = 0 if value in (0, 1) else traits(value) & refused_traits(operand)
    if faults & IS_IMAGINARY:
        raise TypeError(
            f"{name} is of type complex, but must be a real number for {operand} operands. "
            "Cast one of them to a complex type."
        )
    if faults:
        raise ValueError(f"{name} is {value}, which overflows the float32 that it is applied in.")
    return value  # type: ignore[no-any-return]


def flip(value: Any, name: str) -> int:
    if isinstance(value, int | np.bool_ | str) and value in _FLIPS:
        return _FLIPS[value]
    raise ValueError(f'{name} is {value!r}, but must be False, True or "H".')


def check_precision(value: Any) -> None:
    if not (isinstance(value, str | None) and value in (None, "highest", "tf32")):
        raise ValueError(f'precision is {value!r}, but must be None, "highest" or "tf32".')


def result_type(value: Any) -> DType | None:
    """`out_dtype`, spelled by name or as any library's type."""
    if value is None:
        return None
    try:
        name = np.dtype(value).name
    except (TypeError, ValueError):
        name = str(value).removeprefix("torch.")
    for dtype in TYPES:
        if dtype.name == name:
            return dtype
    raise TypeError(f"out_dtype is {value!r}, but must be {TYPE_NAMES}.")


def check_result_type(result: DType, operand: DType, name: str) -> None:
    if result is not operand and not (result is FLOAT32 and operand.size == 2):
        allowed = f"{operand} or float32" if operand.size == 2 else operand
        raise TypeError(
            f"{name} is {result}, but the result of {operand} operands must be {allowed}. "
            "Cast the operands, or the result afterwards."
        )
