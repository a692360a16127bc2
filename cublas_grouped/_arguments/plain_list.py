"""Recognises a plain list, in one pass over its arrays.

Anything else gives None, a bad argument too: `lists` takes those, and words the errors.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from math import gcd
from operator import le, mul
from typing import Any

from .._arrays import library_of
from .._arrays.library import Library
from .._core.dtypes import COMPLEX, DType
from .._core.pairs import Columns, PlainList
from .._core.problem import HOST, MAX_EXTENT, MAX_GROUPS
from .._core.spec import CONJUGATE, TRANSPOSE
from . import blocks, options
from .blocks import Blocks


def read(given: Sequence[Any], settings: tuple[Any, ...]) -> tuple[Library, Any] | None:
    """The library, and the arguments of `check`. All that are `given` are lists of one length."""
    lefts, rights, outs, biases = given
    library = library_of(lefts[0].__class__)
    if library is None or library.is_tracing(lefts[:1], ()):
        return None
    if (out := outs and library.columns(outs, 2)) is not None and not _are_apart(out):
        return None
    a = library.columns(lefts, 2)
    if not (a and a.device != HOST and (b := library.columns(rights, 2))):
        return None
    bias = biases and library.columns(biases, 1)
    if (outs and not out) or (biases and not bias):
        return None
    try:
        checked = _checked(a.dtype, *settings)
    except (TypeError, ValueError):  # as for one value for each pair
        return None
    return library, (a, b, out, bias, library.arithmetic(a.dtype, settings[5]), checked)


@lru_cache(maxsize=64, typed=True)
def _checked(dtype: DType, *settings: Any) -> Any:
    alpha, beta, trans_a, trans_b, out_dtype, precision, backend = settings
    options.check_settings(precision, backend)
    factors = options.scalar(alpha, "", dtype), options.scalar(beta, "", dtype)
    ops = options.matrix_op(trans_a, ""), options.matrix_op(trans_b, "")
    return *factors, *ops, options.result_type(out_dtype), backend


def check(
    a: Columns, b: Columns, out: Columns | None, bias: Columns | None, arithmetic: Any, checked: Any
) -> PlainList | None:
    (alpha, beta, op_a, op_b, wanted, _), dtype = checked, a.dtype
    result = out.dtype if out else wanted or dtype
    if b.dtype is not dtype or not (result is dtype or options.is_result_type(result, dtype)):
        return None
    for x in a, b, out, bias:
        if x and (
            x.device != a.device
            or gcd(*x.pointers, *x.row_strides, *x.column_strides) % x.dtype.size
        ):
            return None
    a, b = _as_multiplied(a, op_a) if op_a else a, _as_multiplied(b, op_b) if op_b else b
    m, n, k = a.rows, b.columns, a.columns
    if b.rows != k or max(m + n + k) > MAX_EXTENT:
        return None
    if bias and (bias.dtype is not dtype or bias.columns != n):
        return None
    if out and not (wanted in (None, result) and (out.rows, out.columns) == (m, n)):
        return None
    if not (_meet_no_input(out, a, b, bias) if out else not beta):
        return None
    return PlainList(a, b, out, bias, m, n, k, alpha, beta, arithmetic, result)


def read_blocks(given: Sequence[Any], settings: tuple[Any, ...]) -> tuple[Library, Any] | None:
    """The library and the `PlainList`, of two `Blocks` in contiguous buffers."""
    left, right, out, bias = given
    if not (type(left) is type(right) is Blocks and out is bias is None):
        return None
    library = library_of((buffers := [left.buffer, right.buffer])[0].__class__)
    if not (library and 0 < len(left) == len(right) <= MAX_GROUPS):
        return None
    if library.is_tracing(buffers, ()):
        return None
    if not (both := library.columns(buffers, 1)) or both.device == HOST:
        return None
    dtype, size = both.dtype, both.dtype.size
    try:
        alpha, beta, op_a, op_b, wanted, backend = _checked(dtype, *settings)
    except (TypeError, ValueError):
        return None
    result, is_ours = wanted or dtype, backend in ("auto", "portable")
    if beta or not (is_ours and options.is_result_type(result, dtype)):
        return None
    if both.column_strides != [size, size] or gcd(*both.pointers) % size:
        return None
    a = blocks.columns(left, both.pointers[0], size, dtype, both.device, "A_list")
    b = blocks.columns(right, both.pointers[1], size, dtype, both.device, "B_list")
    a, b = _as_multiplied(a, op_a), _as_multiplied(b, op_b)
    if (a.columns != b.rows).any():
        return None
    types = library.arithmetic(dtype, settings[5]), result
    return library, PlainList(a, b, None, None, a.rows, b.columns, a.columns, alpha, 0.0, *types)


def _as_multiplied(x: Columns, op: int) -> Columns:
    conjugated = bool(op & CONJUGATE) and x.dtype in COMPLEX
    stored = x.rows, x.columns, x.row_strides, x.column_strides
    swapped = x.columns, x.rows, x.column_strides, x.row_strides
    return Columns(x.pointers, *(swapped if op & TRANSPOSE else stored), *x[5:7], conjugated)


def _are_apart(out: Columns) -> bool:
    """Whether the outputs' rows are contiguous, and no two of their spans meet."""
    size = out.dtype.size
    if out.column_strides.count(size) < len(out.rows):
        return False
    if not all(map(le, map(mul, out.columns, repeat(size)), out.row_strides)):
        return False
    return all(map(le, sorted(_ends(out)), sorted(out.pointers)[1:]))


def _meet_no_input(out: Columns, *inputs: Columns | None) -> bool:
    starts, ends = sorted(out.pointers), sorted(_ends(out))
    for x in filter(None, inputs):
        if min(x.row_strides + x.column_strides) < 0:
            return False
        ended_before = map(bisect_right, repeat(ends), x.pointers)
        if list(ended_before) != list(map(bisect_left, repeat(starts), _ends(x))):
            return False
    return True


def _ends(x: Columns) -> list[int]:
    size = x.dtype.size
    return [
        start + (rows - 1) * down + (columns - 1) * across + size if rows and columns else start
        for start, rows, columns, down, across in zip(*x[:5], strict=True)
    ]
