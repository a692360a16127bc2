"""Reads the options of a list, each of which may have one value or one for each pair."""

from typing import Any, NamedTuple

import numpy as np

from .._core import columns
from .._core.columns import Column, choose, each
from .._core.dtypes import COMPLEX64, DType
from .._core.pairs import CONJUGATED, KINDS, Matrices
from .._core.spec import CONJUGATE, TRANSPOSE
from . import options


class Settings(NamedTuple):
    """Holds the arguments of `grouped_gemm` that are no arrays, as the caller gave them."""

    alpha: Any = 1.0
    beta: Any = 0.0
    trans_a: Any = False
    trans_b: Any = False
    out_dtype: Any = None
    precision: Any = None
    backend: Any = "auto"
    sum_into: Any = None


def are_defaults(settings: Settings) -> bool:
    """Returns whether no option is given that would be a column."""
    alpha, beta, trans_a, trans_b, _, _, _, sum_into = settings
    return trans_a is trans_b is False and sum_into is None and not has_factors(alpha, beta)


def has_factors(alpha: Any, beta: Any) -> bool:
    """Returns whether either differs from its default, and so has to be read."""
    return not (type(alpha) is type(beta) is float and alpha == 1 and beta == 0)


def factors(value: Any, name: str, count: int) -> Column:
    """Returns alpha or beta as a column."""
    if type(value) is float:
        return value
    if type(value) is list and list(map(type, value)).count(float) == len(value) == count:
        return tuple(value)
    if type(value) is np.ndarray and value.shape == (count,) and value.dtype.kind in "fiu":
        return value.astype(float)
    value = options.per_pair(value, name, count, options.number)
    return tuple(value) if type(value) is list else value


class Ops(tuple[int, ...]):
    """Stands for itself where `trans_a` or `trans_b` is expected, with an op for each pair."""


def ops(value: Any, name: str, count: int) -> Column:
    """Returns `trans_a` or `trans_b` as a column of the bits TRANSPOSE and CONJUGATE."""
    if type(value) is bool:
        return int(value)
    if type(value) is Ops:
        options.check_length(len(value), name, count)
        return tuple(value)
    if type(value) is list and list(map(type, value)).count(bool) == len(value) == count:
        return tuple(value)
    if type(value) is np.ndarray and value.shape == (count,) and value.dtype == bool:
        return tuple(value.astype(int).tolist())
    value = options.per_pair(value, name, count, options.matrix_op)
    return tuple(value) if type(value) is list else int(value)


def apply_ops(
    a: Matrices, b: Matrices, settings: Settings, count: int
) -> tuple[Matrices, Matrices]:
    """Returns both operands as they are multiplied."""
    if settings.trans_a is not False or a.ranks != 2:
        a = _as_multiplied(a, ops(settings.trans_a, "trans_a", count), False)
    if settings.trans_b is not False or b.ranks != 2:
        b = _as_multiplied(b, ops(settings.trans_b, "trans_b", count), True)
    return a, b


def _as_multiplied(stored: Matrices, ops: Column, are_columns: bool) -> Matrices:
    """Applies an operand's `ops`. A vector is never transposed, but `are_columns` on the right."""
    if stored.ranks != 2:
        ops = each(
            lambda op, rank: choose(rank == 2, op, op & CONJUGATE | are_columns), ops, stored.ranks
        )
    if ops in (0, ()):
        return stored
    if columns.largest(ops) < CONJUGATE:
        return stored.transposed(ops)
    turned = stored.transposed(each(lambda op: op & TRANSPOSE, ops))
    if type(turned.kinds) is int and turned.kinds < KINDS[COMPLEX64]:
        return turned
    return turned._replace(kinds=each(_conjugated, turned.kinds, ops))


def _conjugated(kind: Any, op: Any) -> Any:
    return kind ^ CONJUGATED * ((kind % CONJUGATED >= KINDS[COMPLEX64]) & (op >= CONJUGATE))


def first_refused(factors: Column, operand: DType, count: int) -> int | None:
    """Returns the first place of an alpha or a beta that such operands may not have, if any."""
    if type(factors) is float:
        if abs(factors) <= options.FLOAT32_MAX:
            return None
    elif (
        not columns.is_complex(factors)
        and columns.largest(each(abs, factors)) <= options.FLOAT32_MAX
    ):
        return None
    refused = options.refused_traits(operand)
    found = refused and options.traits(columns.as_array(factors, count)) & refused
    return columns.first_difference(found, 0, count)
