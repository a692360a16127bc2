"""Turns JAX's ragged dimension numbers into one product of ours, for arrays of any library.

Axes are moved and merged by the arrays' own methods. Those give views for the usual layouts, and
carry the gradients.
"""

import re
import sys
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._arguments import operands, options
from .._arrays.namespaces import namespace_of
from .._core.dtypes import BY_NAME, CASTABLE, COMPLEX, FLOAT32, FLOAT64, DType, name_of, promote
from .._core.spec import TRANSPOSE, Spec
from .._frameworks import call
from .._ops import RAGGED

_NAMES = "lhs rhs out bias group_sizes"
_NUMBERS = "ragged_dot_dimension_numbers"
_TF32 = {"default", "fastest", "high", "bfloat16", "bfloat16_3x", "tensorfloat32", "tf32_tf32_f32"}
_PRESET = re.compile(r"(any_f8|b?f16|t?f32|f64)_\1_")  # the names of DotAlgorithmPreset


class Axes(NamedTuple):
    """Holds JAX's ragged dimension numbers."""

    contracting: tuple[Sequence[int], Sequence[int]]
    batch: tuple[Sequence[int], Sequence[int]]
    ragged: Sequence[int]  # of lhs
    group: Sequence[int]  # of rhs

    @classmethod
    def of(cls, numbers: Any) -> "Axes":
        try:
            contracting, batch = numbers.dot_dimension_numbers
            return cls(
                contracting, batch, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
            )
        except AttributeError:
            raise TypeError(
                f"{_NUMBERS} is of type {type(numbers).__name__}, but must be a "
                "jax.lax.RaggedDotDimensionNumbers."
            ) from None


BASIC = Axes(((1,), (1,)), ((), ()), (0,), (0,))


def _ragged(a: Any, b: Any, sizes: Any, spec: Spec, group_offset: Any = None) -> Any:
    return call(RAGGED, (a, b, None, sizes, group_offset), spec, kept=CASTABLE)[0]


def product(
    lhs: Any,
    rhs: Any,
    sizes: Any,
    axes: Axes,
    precision: Any,
    preferred_element_type: Any,
    group_offset: Any,
    out_sharding: Any,
) -> Any:
    """Does as `ragged_dot_general`, whose dimension numbers have been read into `axes`."""
    lhs, rhs = operands.native(lhs, "lhs"), operands.native(rhs, "rhs")
    if isinstance(sizes, (list, tuple)):
        sizes = np.array(sizes, None if len(sizes) else int)
    if _is_for_jax(lhs, rhs, sizes, group_offset):
        convert = sys.modules["jax"].numpy.asarray
        lhs, rhs = (convert(x) if isinstance(x, np.ndarray) else x for x in (lhs, rhs))
    operand = promote(_type(lhs, "lhs"), _type(rhs, "rhs"))
    wanted = (
        operand if preferred_element_type is None else _preferred(preferred_element_type, operand)
    )
    result, (precision, needs_float64) = promote(operand, wanted), _precision(precision)
    if needs_float64 and (not _is_jax(lhs) or sys.modules["jax"].config.jax_enable_x64):
        result = promote(result, FLOAT64)
    spec = Spec(_NAMES, out_dtype=result.name, precision=precision, clamps=True)

    operands.check_extents(lhs.shape, "lhs")
    operands.check_extents(rhs.shape, "rhs")
    with namespace_of(lhs).working_on(lhs), namespace_of(rhs).working_on(rhs):
        if result is not operand and not (result is FLOAT32 and operand.size == 2):
            lhs = _cast(lhs, result)
        y = _cast(_multiply(lhs, rhs, sizes, group_offset, axes, spec), wanted)
    if out_sharding is None:
        return y
    if not hasattr(y, "sharding") and not hasattr(y, "aval"):
        raise TypeError("out_sharding was given, but only JAX arrays have one. Leave it out.")
    import jax

    return jax.sharding.reshard(y, out_sharding)


def _is_jax(x: Any) -> bool:
    return "jax" in sys.modules and isinstance(x, sys.modules["jax"].Array)


def _is_for_jax(lhs: Any, *others: Any) -> bool:
    """Returns whether NumPy operands become JAX's, as in the original.

    Those that can lead a call stay NumPy's.
    """
    if not isinstance(lhs, np.ndarray):
        return _is_jax(lhs)
    return any(
        isinstance(x, sys.modules["jax"].core.Tracer)
        or [device.platform for device in x.devices()] != ["cpu"]
        for x in filter(_is_jax, others)
    )


class _Roles(NamedTuple):
    """Sorts the axes of one operand by role, in the order in which they are merged."""

    batch: list[int]
    free: list[int]
    k: list[int]
    group: list[int]

    @classmethod
    def of(cls, rank: int, axes: Axes, side: int) -> "_Roles":
        batch, k = list(axes.batch[side]), list(axes.contracting[side])
        group = list(axes.group) if side else []
        return cls(batch, [axis for axis in range(rank) if axis not in batch + k + group], k, group)


def _multiply(lhs: Any, rhs: Any, sizes: Any, group_offset: Any, axes: Axes, spec: Spec) -> Any:
    """Merges the operands' axes into those of one ragged product, and parts its result again."""
    if axes is BASIC:
        return _ragged(lhs, rhs, sizes, spec, group_offset=group_offset)
    _check(lhs.shape, rhs.shape, axes)
    left, right, (ragged,) = _Roles.of(lhs.ndim, axes, 0), _Roles.of(rhs.ndim, axes, 1), axes.ragged
    shape = _extents(lhs, left.batch + left.free) + _extents(rhs, right.free)

    if ragged in left.batch:  # each entry is a product of its own, whatever the groups
        _rows_of_sizes(sizes, _extents(lhs, left.batch[: left.batch.index(ragged)]), 1)
        a, op_a = _merged(lhs, [left.batch], left.free, left.k)
        b, op_b = _merged(rhs, [right.batch], right.k, right.free)
        spec = spec._replace(op_a=op_a, op_b=op_b)
        return _ragged(a, b, None, spec).reshape(shape)

    # The ragged axis goes last among those of its role. The others become further batches.
    role = left.k if ragged in left.k else left.free
    place = role.index(ragged)
    outer, inner = _extents(lhs, left.batch + role[:place]), prod(_extents(lhs, role[place + 1 :]))
    sizes, owners = _rows_of_sizes(sizes, outer, inner), prod(_extents(lhs, left.batch))
    groups, share = operands.shape(sizes, "group_sizes")[-1], prod(outer[len(left.batch) :]) * inner
    spec = spec._replace(batches=owners * share)
    if not spec.batches:  # there is nothing to cut, so each matrix gets an empty group
        held = rhs.shape[right.group[0]] if right.group else groups
        sizes, group_offset, share, spec = [0] * (held * owners), None, 1, spec._replace(batches=1)

    def last(axes: list[int]) -> list[int]:
        return [*axes[:place], *axes[place + 1 :], axes[place]]

    if ragged in left.k:
        a, op_a = _merged(lhs, [], left.free, left.batch + last(left.k))
        b, op_b = _merged(rhs, [], right.batch + last(right.k), right.free)
        spec = spec._replace(op_a=op_a, op_b=op_b, is_group_major=True)
        y = _ragged(a, b, sizes, spec, group_offset=group_offset)
        y = y if share == 1 else y.reshape(groups * owners, share, *y.shape[1:]).sum(1)
        return y.reshape([groups, *shape])

    is_group_major = right.group < right.batch
    stack = right.group + right.batch if is_group_major else right.batch + right.group
    a, op_a = _merged(lhs, [], left.batch + last(left.free), left.k)
    b, op_b = _merged(rhs, [stack], right.k, right.free)
    spec = spec._replace(op_a=op_a, op_b=op_b, share=share, is_group_major=is_group_major)
    order = list(range(len(shape)))
    free = slice(len(left.batch), len(left.batch + left.free))
    order[free] = last(order[free])
    y = _reshaped(_ragged(a, b, sizes, spec, group_offset=group_offset), [shape[i] for i in order])
    return _permuted(y, [order.index(axis) for axis in range(len(order))])


def _extents(x: Any, axes: list[int]) -> list[int]:
    return [x.shape[axis] for axis in axes]


def _check(lhs: Sequence[int], rhs: Sequence[int], axes: Axes) -> None:
    """Raises unless the dimension numbers suit operands of these shapes."""
    if len(axes.ragged) != 1 or not 0 <= axes.ragged[0] < len(lhs):
        raise ValueError(f"{_NUMBERS} has the ragged axes {axes.ragged}, but needs one of lhs.")
    is_free = axes.ragged[0] not in (*axes.contracting[0], *axes.batch[0])
    if len(axes.group) != is_free:
        raise ValueError(
            f"{_NUMBERS} has the group axes {axes.group}, but needs one for a ragged axis that is "
            "neither contracted nor a batch, and otherwise none."
        )
    for side, (name, shape) in enumerate((("lhs", lhs), ("rhs", rhs))):
        named = [*axes.contracting[side], *axes.batch[side], *(axes.group if side else ())]
        if len(set(named)) < len(named) or not all(0 <= axis < len(shape) for axis in named):
            raise ValueError(
                f"{_NUMBERS} names the axes {named} of {name}, but they must be different ones of "
                f"its {len(shape)}."
            )
    for role, (left, right) in ("contracting", axes.contracting), ("batch", axes.batch):
        extents = [lhs[axis] for axis in left], [rhs[axis] for axis in right]
        if extents[0] != extents[1]:
            raise ValueError(f"rhs has the {role} extents {extents[1]}, but lhs has {extents[0]}.")


def _rows_of_sizes(sizes: Any, outer: list[int], inner: int) -> Any:
    """Returns the sizes as one vector, or with a row for each batch.

    The caller gave one for each entry of `outer`.
    """
    shape = operands.shape(sizes, "group_sizes")
    if len(shape) == 1:
        return sizes
    if list(shape[:-1]) != outer or not shape:
        raise ValueError(f"group_sizes has shape {shape}, but must be (g,) or {outer} by g.")
    rows = operands.native(sizes, "group_sizes").reshape(prod(outer), shape[-1])
    if prod(outer) == 1:
        return rows[0]
    return rows[np.arange(prod(outer)).repeat(inner)] if inner > 1 else rows


def _merged(x: Any, stack: list[list[int]], rows: list[int], columns: list[int]) -> tuple[Any, int]:
    """Returns the array with each list of axes merged into one, and its op.

    The last axis stays last, which saves a copy.
    """
    op = TRANSPOSE * bool(rows and columns and rows[-1] > columns[-1])
    merged = [*stack, columns, rows] if op else [*stack, rows, columns]
    shape = [prod(_extents(x, each)) for each in merged]
    return _reshaped(_permuted(x, [axis for each in merged for axis in each]), shape), op


def _permuted(x: Any, order: list[int]) -> Any:
    if order == sorted(order):
        return x
    return x.permute(order) if hasattr(x, "permute") else x.transpose(order)


def _reshaped(x: Any, shape: list[int]) -> Any:
    return x if list(x.shape) == shape else x.reshape(shape)


def _type(array: Any, name: str) -> DType:
    text = name_of(array.dtype)
    if text in BY_NAME:
        return BY_NAME[text]
    raise TypeError(
        f"{name} has type {text}, but must be a float or complex type. Cast it to float32."
    )


def _preferred(value: Any, operand: DType) -> DType:
    dtype = options.result_type(value, "preferred_element_type")
    if dtype is None or (operand in COMPLEX and dtype not in COMPLEX):
        raise TypeError(f"preferred_element_type is {dtype}, but the operands are {operand}.")
    return dtype


def _cast(x: Any, dtype: DType) -> Any:
    if _type(x, "the result") is dtype:
        return x
    if hasattr(x, "astype"):
        return x.astype(dtype.numpy)
    import torch

    return x.to(getattr(torch, dtype.name))


def _precision(value: Any) -> tuple[str | None, bool]:
    """Returns the cheapest of our two precisions that is no worse than JAX's, and whether that asks
    for float64.
    """
    if value is None:
        return None, False
    if hasattr(value, "lhs_component_count"):  # a DotAlgorithm
        types = value.lhs_precision_type, value.rhs_precision_type, value.accumulation_type
        sizes = [np.dtype(dtype).itemsize for dtype in types]
        is_coarse = max(sizes[:2]) <= 2 and value.num_primitive_operations == 1
        return "tf32" if is_coarse else "highest", 8 in sizes
    parts = value if isinstance(value, (tuple, list)) and len(value) == 2 else [value]
    names = [str(getattr(x, "name", x)).lower() for x in parts]
    if not all(name in (*_TF32, "highest", "float32") or _PRESET.match(name) for name in names):
        raise ValueError(f"precision is {value!r}, but must be one that jax.lax.dot takes.")
    return "tf32" if all(name in _TF32 for name in names) else "highest", "f64_f64_f64" in names
