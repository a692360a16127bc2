"""Checks the factors of an adapter against the weights that they adapt."""

import math
from numbers import Real
from typing import Any

from .._arrays.namespaces import namespace_of
from .._core.dtypes import REAL_NAMES, name_of
from . import companions, operands

RANK_STEP = 8  # which makes a row of a 16-bit factor a multiple of 16 bytes


def scale_of(value: Any) -> float:
    """Checks an adapter's scale, and returns it as a float."""
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"scale is {value!r}, but must be a real number.")
    if not math.isfinite(value):
        raise ValueError(f"scale is {value}, but must be finite.")
    return float(value)


def check_shapes(name: str, base: Any, base_shape: Any, a: Any, b: Any, is_transposed: bool) -> int:
    """Raises unless the factors fit a base that is multiplied as (G, K, N), and returns the rank.

    `base` is that one's shape as the caller knows it.
    """
    shapes = [tuple(x.shape) for x in (a, b)]
    if all(len(shape) == 3 for shape in (base_shape, *shapes)):
        groups, k, n = base_shape
        rank = shapes[0][1 if is_transposed else 2]
        needed = [(groups, rank, k), (groups, n, rank)]
        if shapes == (needed if is_transposed else [(groups, k, rank), (groups, rank, n)]):
            return rank  # type: ignore[no-any-return]
    axes = "(G, r, K) and (G, N, r) with trans_b" if is_transposed else "(G, K, r) and (G, r, N)"
    raise ValueError(
        f"The LoRA for {name} has a base of shape {tuple(base)}, a of shape {shapes[0]} and b of "
        f"shape {shapes[1]}, but a and b must be {axes}."
    )


def factor(x: Any, name: str, rows: Any) -> Any:
    """Returns a factor that is real or of the rows' own type, and is on their device."""
    x = companions.on_same_device(x, name, rows)
    if x.dtype != rows.dtype:
        operands.check_type_among(name_of(x.dtype), name, REAL_NAMES)
    return x


def for_kernels(a: Any, b: Any, dtype: str, is_transposed: bool) -> tuple[Any, Any]:
    """Returns the factors in that type, with zeros up to a rank that is read fastest.

    Both steps are the array library's, and so is their gradient.
    """
    axes = (1, 2) if is_transposed else (2, 1)
    return _padded(a, dtype, axes[0]), _padded(b, dtype, axes[1])


def _padded(x: Any, dtype: str, axis: int) -> Any:
    ns = namespace_of(x)
    x, shape = ns.cast(x, dtype), list(x.shape)
    shape[axis] = -shape[axis] % RANK_STEP
    return (
        ns.xp.concatenate([x, ns.xp.zeros_like(ns.ones(tuple(shape), x))], axis)
        if shape[axis]
        else x
    )
