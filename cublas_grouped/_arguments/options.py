"""Checks the arguments that are not arrays."""

import math
import numbers
from typing import Any

import numpy as np

from .._dtypes import FLOAT32, FLOAT64, FLOATS, DType

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def scalar(value: Any, name: str, operand: DType) -> float:
    if type(value) is not float:
        if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise TypeError(
                f"{name} is of type {type(value).__name__}, but must be a real number on the host."
            )
        value = float(value)
    if _FLOAT32_MAX < abs(value) < math.inf and operand is not FLOAT64:
        raise ValueError(f"{name} is {value}, which overflows the float32 that it is applied in.")
    return value  # type: ignore[no-any-return]


def transposes(value: Any, name: str) -> bool:
    """For real types, conjugating changes nothing."""
    if isinstance(value, int | np.bool_ | str) and value in (False, True, "H"):
        return bool(value)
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
    for dtype in FLOATS:
        if dtype.name == name:
            return dtype
    raise TypeError(f"out_dtype is {value!r}, but must be float16, bfloat16, float32 or float64.")


def check_result_type(result: DType, operand: DType, name: str) -> None:
    if result is not operand and not (result is FLOAT32 and operand.size == 2):
        allowed = f"{operand} or float32" if operand.size == 2 else operand
        raise TypeError(
            f"{name} is {result}, but the result of {operand} operands must be {allowed}. "
            "Cast the operands, or the result afterwards."
        )
