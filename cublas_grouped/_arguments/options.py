"""Checks the arguments that are not arrays."""

import math
import numbers
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from .._dtypes import BY_NAME, COMPLEX, DOUBLES, FLOAT32, TYPE_NAMES, DType
from .._spec import CONJUGATE, TRANSPOSE

_FLIPS = {False: 0, True: TRANSPOSE, "H": TRANSPOSE | CONJUGATE}
BACKENDS = ("hopper", "portable", "cublas", "cpu")  # as "auto" prefers them
FLOAT32_MAX = float(np.finfo(np.float32).max)

MAX_GROUPS = 1 << 20

IS_NOT_ZERO, IS_IMAGINARY, IS_HUGE = 1, 2, 4


def number(value: Any, name: str) -> complex:
    if type(value) is float:
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Complex):
        raise TypeError(
            f"{name} is of type {type(value).__name__}, but must be a number on the host."
        )
    try:
        return complex(value) if value.imag else float(value.real)
    except OverflowError:
        raise ValueError(f"{name} is too large for float64.") from None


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


class Flip(int):
    """Stands for itself where `trans_a` or `trans_b` is expected."""


def flip(value: Any, name: str) -> int:
    if type(value) is Flip:
        return value
    if isinstance(value, (int, str, np.bool_)) and value in _FLIPS:
        return _FLIPS[value]
    raise ValueError(f'{name} is {value!r}, but must be False, True or "H".')


def check_backend(value: Any) -> None:
    if not (isinstance(value, str) and value in ("auto", *BACKENDS)):
        raise ValueError(f'backend is {value!r}, but must be "auto" or one of {BACKENDS}.')


def check_precision(value: Any) -> None:
    if not (value is None or (isinstance(value, str) and value in ("highest", "tf32"))):
        raise ValueError(f'precision is {value!r}, but must be None, "highest" or "tf32".')


def result_type(value: Any, argument: str = "out_dtype") -> DType | None:
    """`out_dtype`, spelled by name or as any library's type."""
    if value is None:
        return None
    name = value if isinstance(value, str) else str(value).removeprefix("torch.")
    if name not in BY_NAME:
        with suppress(TypeError, ValueError):
            name = np.dtype(value).name
    if name in BY_NAME:
        return BY_NAME[name]
    raise TypeError(f"{argument} is {value!r}, but must be {TYPE_NAMES}.")


def per_pair(value: Any, name: str, count: int, read: Callable[[Any, str], Any]) -> Any:
    """An option of a list: one value, or a list with one for each pair."""
    if type(value) in (float, bool):
        return read(value, name)
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    if not is_array and (isinstance(value, str) or not isinstance(value, Sequence)):
        return read(value, name)
    check_length(length_of(value, name), name, count)
    entries = value.tolist() if is_array else value
    with suppress(TypeError, ValueError):
        return [read(entry, name) for entry in entries]
    return [read(entry, f"{name}[{i}]") for i, entry in enumerate(entries)]  # to name the fault


def length_of(value: Sized, name: str, most: int = MAX_GROUPS) -> int:
    """Before any entry is read: a range may have more of them than `len` can tell."""
    with suppress(OverflowError):
        if len(value) <= most:
            return len(value)
    raise ValueError(f"{name} has too many entries: the limit is 2^20 groups. Split the call.")


def check_length(length: int, name: str, count: int) -> None:
    if length > MAX_GROUPS:
        raise ValueError(f"{name} has {length} entries, but the limit is 2^20. Split the call.")
    if length != count:
        raise ValueError(f"{name} has {length} entries but A_list has {count}.")


def check_result_type(result: DType, operand: DType, name: str) -> None:
    if result is not operand and not (result is FLOAT32 and operand.size == 2):
        allowed = f"{operand} or float32" if operand.size == 2 else operand
        raise TypeError(
            f"{name} is {result}, but the result of {operand} operands must be {allowed}. "
            "Cast the operands, or the result afterwards."
        )
