"""Checks the arguments that are not arrays."""

import math
import numbers
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from .._core.dtypes import BY_NAME, COMPLEX, DOUBLES, FLOAT32, TYPE_NAMES, DType, name_of
from .._core.problem import MAX_GROUPS
from .._core.spec import BACKENDS, CONJUGATE, TRANSPOSE

UNTRANSPOSED = frozenset((False, "N", "n"))  # the spellings that leave an operand as it is stored
_OPS: dict[object, int] = {
    **dict.fromkeys(UNTRANSPOSED, 0),
    **dict.fromkeys((True, "T", "t"), TRANSPOSE),
    **dict.fromkeys(("C", "c", "H", "h"), TRANSPOSE | CONJUGATE),
}
FLOAT32_MAX = float(np.finfo(np.float32).max)

IS_IMAGINARY, IS_HUGE = 1, 2


def number(value: Any, name: str) -> complex:
    """Returns a number on the host as a float, or as a complex if it has an imaginary part."""
    if type(value) is float:
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Complex):
        raise TypeError(
            f"{name} is of type {type(value).__name__}, but must be a number on the host."
        )
    try:
        if isinstance(value, int):  # of which torch.compile may have made a symbol
            return float(value)
        return complex(value) if value.imag else float(value.real)
    except OverflowError:
        raise ValueError(f"{name} is too large for float64.") from None


def traits(value: Any) -> Any:
    """Returns, as bits, all about a number that decides whether a call may have it.

    It also takes an array of numbers.
    """
    real, imaginary = abs(value.real), abs(value.imag)
    is_huge = (real > FLOAT32_MAX) & (real < math.inf)
    is_huge |= (imaginary > FLOAT32_MAX) & (imaginary < math.inf)
    return IS_IMAGINARY * (imaginary != 0) | IS_HUGE * is_huge


def refused_traits(operand: DType) -> int:
    """Returns the `traits` that a scalar beside such operands must not have."""
    return IS_IMAGINARY * (operand not in COMPLEX) | IS_HUGE * (operand not in DOUBLES)


def scalar(value: Any, name: str, operand: DType) -> complex:
    """Returns `alpha` or `beta` as a `number`, and checks that it suits the operands' type."""
    value = number(value, name)
    if type(value) is float and abs(value) <= FLOAT32_MAX:
        return value
    refused = traits(value) & refused_traits(operand)
    if refused & IS_IMAGINARY:
        raise TypeError(
            f"{name} is of type complex, but must be a real number for {operand} operands. "
            "Cast one of them to a complex type."
        )
    if refused:
        raise ValueError(f"{name} is {value}, which overflows the float32 that it is applied in.")
    return value  # type: ignore[no-any-return]


class MatrixOp(int):
    """Stands for itself where `trans_a` or `trans_b` is expected."""


def matrix_op(value: Any, name: str) -> int:
    """Returns the bits that a spelling of `trans_a` or `trans_b` stands for."""
    if type(value) is MatrixOp:
        return value
    if isinstance(value, (int, str, np.bool_)) and value in _OPS:
        return _OPS[value]
    raise ValueError(f'{name} is {value!r}, but must be False or "N", True or "T", or "C" or "H".')


def check_settings(precision: Any, backend: Any, has_fp8: bool = False) -> None:
    """Raises for an unknown precision or backend."""
    names = ("highest", "tf32", "fp8")[: 2 + has_fp8]
    if not (precision is None or (isinstance(precision, str) and precision in names)):
        listed = '"highest", "tf32" or "fp8"' if has_fp8 else '"highest" or "tf32"'
        raise ValueError(f"precision is {precision!r}, but must be None, {listed}.")
    if not (isinstance(backend, str) and (backend == "auto" or backend in BACKENDS)):
        raise ValueError(f'backend is {backend!r}, but must be "auto" or one of {BACKENDS}.')


def result_type(value: Any, argument: str = "out_dtype") -> DType | None:
    """Returns the type that a value spells, by name or as any library's type, or None for None."""
    if value is None:
        return None
    name = name_of(value)
    if name not in BY_NAME:
        with suppress(TypeError, ValueError):
            name = np.dtype(value).name
    if name in BY_NAME:
        return BY_NAME[name]
    raise TypeError(f"{argument} is {value!r}, but must be {TYPE_NAMES}.")


def is_for_each(value: Any) -> bool:
    """Returns whether an option of a list has several values, rather than one for all pairs."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str)


def per_pair(value: Any, name: str, count: int, read: Callable[[Any, str], Any]) -> Any:
    """Reads an option of a list, and returns one value or a list with one for each pair."""
    if type(value) in (float, bool):
        return read(value, name)
    if not is_for_each(value):
        return read(value, name)
    check_length(length_of(value, name), name, count)
    entries = value.tolist() if isinstance(value, np.ndarray) else value
    try:  # before PyTorch 2.11, torch.compile cannot read `suppress`
        return [read(entry, name) for entry in entries]
    except (TypeError, ValueError):
        pass
    return [read(entry, f"{name}[{i}]") for i, entry in enumerate(entries)]  # to name the entry


def each_of(value: Any, name: str, count: int, read: Callable[[Any, str], Any]) -> tuple[Any, ...]:
    """Reads an option of a list, and returns it with a value for each pair."""
    value = per_pair(value, name, count, read)
    if type(value) is list:
        return tuple(value)
    return (value,) * len(range(count))  # a symbolic count would stop PyTorch 2.4's compiler


def length_of(value: Sized, name: str, most: int = MAX_GROUPS) -> int:
    """Returns the length of a sequence, and refuses too long a one before any entry is read.

    A range may have more entries than `len` can tell.
    """
    if not (isinstance(value, range) and value[most:]) and len(value) <= most:
        return len(value)
    raise ValueError(f"{name} has too many entries: the limit is 2^20 groups. Split the call.")


def check_length(length: int, name: str, count: int) -> None:
    """Raises unless an argument has an entry for each of the `count` pairs."""
    if length > MAX_GROUPS:
        raise ValueError(f"{name} has {length} entries, but the limit is 2^20. Split the call.")
    if length != count:
        raise ValueError(f"{name} has {length} entries but A_list has {count}.")


def is_result_type(result: DType, operand: DType) -> bool:
    """Returns whether a product of such operands may have that result."""
    return result is operand or (result is FLOAT32 and operand.size == 2)


def check_result_type(result: DType, operand: DType, name: str) -> None:
    if not is_result_type(result, operand):
        allowed = f"{operand} or float32" if operand.size == 2 else operand
        raise TypeError(
            f"{name} is {result}, but the result of {operand} operands must be {allowed}. "
            "Cast the operands, or the result afterwards."
        )
