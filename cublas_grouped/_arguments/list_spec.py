"""The arguments of `grouped_gemm`, for a framework that is to trace or differentiate it."""

from collections.abc import Callable
from typing import Any

from .._pairs import BIAS, ROLE_NAMES, A, B
from .._spec import ListSpec
from . import list_arrays, options


def specify(
    A_list: Any, B_list: Any, bias: Any, alpha: Any, settings: tuple[Any, ...]
) -> tuple[list[Any], list[Any], list[Any], ListSpec]:
    """The arrays one by one, still unchecked, and all else. There is no `out`."""
    beta, trans_a, trans_b, out_dtype, precision, backend = settings
    options.check_precision(precision)
    options.check_backend(backend)
    lefts = entries_of(A_list, A, None)
    count, result = len(lefts), options.result_type(out_dtype)
    biases = [None] * count if bias is None else entries_of(bias, BIAS, count)
    if any(each_of(beta, "beta", count, options.number)):
        raise ValueError(f"beta is {beta}, so there must be an out for it to scale.")
    spec = ListSpec(
        each_of(trans_a, "trans_a", count, options.flip),
        each_of(trans_b, "trans_b", count, options.flip),
        each_of(alpha, "alpha", count, options.number),
        result.name if result else None,
        precision,
        backend,
    )
    return lefts, entries_of(B_list, B, count), biases, spec


def entries_of(value: Any, role: int, count: int | None) -> list[Any]:
    name = ROLE_NAMES[role]
    if not isinstance(value, (list, tuple)) and hasattr(type(value), "shape"):
        list_arrays.check_stack(tuple(value.shape), role)
    elif not isinstance(value, (list, tuple)):
        list_arrays.is_sequence(value, name)
    length = options.length_of(value, name)
    options.check_length(length, name, length if count is None else count)
    return list(value)


def each_of(value: Any, name: str, count: int, read: Callable[[Any, str], Any]) -> tuple[Any, ...]:
    value = options.per_pair(value, name, count, read)
    return tuple(value) if type(value) is list else (value,) * count
