"""Reads the integers that cut an axis. Those on the host become valid int32 offsets."""

import operator
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays import library_of, numpy
from .._arrays.library import Call
from .._core.problem import HOST, MAX_GROUPS, Encoding, View, clamped_offsets
from .._core.spec import Spec
from . import operands, options


class Axis(NamedTuple):
    """Describes a ragged axis for errors.

    It is the `length` `lines` of the operand `owner`, and another operand may say how many `groups`
    cut it.
    """

    length: int
    lines: str
    owner: str
    groups: int | None = None
    groups_owner: str = ""


def read(call: Call, value: Any, name: str, spec: Spec, axis: Axis) -> tuple[int, View, int]:
    """Returns the number of groups, the array, and its `Encoding`."""
    values = _read_integers(call, value, name)
    has_rows = spec.batches > 1 and values.shape[:-1] == (spec.batches,)
    groups = _count_groups(values.shape[has_rows:], name, spec.encoding == Encoding.OFFSETS, axis)
    if isinstance(values, View):
        return groups, values, spec.encoding
    if not spec.clamps:
        for row in values if has_rows else [values]:
            _check(row, name, spec.encoding, axis)
    if values.dtype == object:  # past 64 bits
        values = values.clip(0, axis.length)
    offsets = clamped_offsets(values, spec.encoding, axis.length)
    return groups, numpy.LIBRARY.view(np.ascontiguousarray(offsets)), Encoding.OFFSETS


def quick_reader(example: Any, groups: int, encoding: int) -> Callable[[Any, int], bytes | None]:
    """Returns what checks and packs sizes on the host that are of the same kind as the `example`.

    It takes the sizes and the ragged length. It returns int32 offsets, or None to leave the sizes
    to `read`, which words the errors.
    """
    pack, is_sequence = struct.Struct(f"{groups + 1}I").pack, isinstance(example, Sequence)
    dtype = getattr(example, "dtype", None)

    def packed_offsets(sizes: Any, length: int) -> bytes | None:
        try:
            if len(sizes) > groups + 1:
                return None
            if is_sequence:
                offsets = list(sizes)
            elif sizes.dtype == dtype and (isinstance(sizes, np.ndarray) or sizes.is_cpu):
                offsets = sizes.tolist()
            else:
                return None
            if encoding != Encoding.OFFSETS:
                offsets = [0, *(accumulate(offsets) if encoding == Encoding.SIZES else offsets)]
            packed = pack(*offsets)
        except (AttributeError, TypeError, OverflowError, RuntimeError, struct.error):
            return None
        return packed if offsets == sorted(offsets) and offsets[-1] <= length else None

    return packed_offsets


def read_group_offset(call: Call, value: Any, groups: int, batches: int) -> View:
    """Reads `group_offset`, and returns it as one column with a row for each batch or for all."""
    name = "group_offset"
    offset = _read_integers(call, [value] if isinstance(value, Integral) else value, name)
    if batches > 1 and offset.shape == (batches, 1):  # from vmap
        if isinstance(offset, View):
            return offset
        if call.device == HOST:
            return numpy.LIBRARY.view(np.ascontiguousarray(offset))
    if offset.shape not in ((), (1,)):
        raise ValueError(f"{name} has shape {offset.shape}, but must have shape (1,).")
    if isinstance(offset, View):
        return replace(offset, shape=(1, 1), strides=(0, 0))
    return numpy.LIBRARY.view(np.full((1, 1), min(max(offset.item(), 0), groups)))


def _read_integers(call: Call, value: Any, name: str) -> View | NDArray[Any]:
    """Returns a view of integers on the GPU, and the values of any others."""
    if library_of(value.__class__) is None and isinstance(value, Sequence):
        options.length_of(value, name, MAX_GROUPS + 1)
        return integers(value, name)
    library, view = operands.inspect(value, name)
    if not view.dtype.max_integer:
        raise TypeError(f"{name} has type {view.dtype}, but must be integers. Cast it to int32.")
    if view.device == HOST:
        return view.numpy()
    operands.admit(call, library, view, name)
    return view


def _count_groups(shape: tuple[int, ...], name: str, are_offsets: bool, axis: Axis) -> int:
    """Returns how many groups sizes of that shape describe, and checks that against the weights."""
    if axis.groups is not None:
        if shape != (needed := (axis.groups + are_offsets,)):
            raise ValueError(
                f"{name} has shape {shape}, but {axis.groups_owner} has {axis.groups} groups, so "
                f"it must have shape {needed}."
            )
        return axis.groups
    if len(shape) != 1 or shape[0] < are_offsets:
        needed_text = "(G + 1,)" if are_offsets else "(G,)"
        raise ValueError(f"{name} has shape {shape}, but G groups need shape {needed_text}.")
    return operands.count_groups(shape[0] - are_offsets, name)


def integers(values: Sequence[Any], name: str) -> NDArray[Any]:
    """Returns a sequence of integers as an array, and names the first entry that is none."""
    with suppress(TypeError, OverflowError):
        return np.fromiter(map(operator.index, values), np.int64, len(values))
    found = []  # only to find what is wrong
    for index, value in enumerate(values):
        try:
            found.append(operator.index(value))
        except TypeError:
            raise TypeError(f"{name}[{index}] is {value!r}, but must be an integer.") from None
    return np.array(found, dtype=object)  # they may be past 64 bits


def _check(values: NDArray[Any], name: str, encoding: int, axis: Axis) -> None:
    """Raises for sizes on the host that are negative, fall, or pass the end of the axis."""
    length, lines, owner, *_ = axis
    if (outside := (values < 0) | (values > length)).any():
        index = outside.argmax()
        raise ValueError(
            f"{name}[{index}] is {values[index]}, but must be from 0 to the {length} {lines} of "
            f"{owner}."
        )
    if encoding == Encoding.SIZES:
        if (total := values.astype(np.int64).sum()) > length:
            raise ValueError(f"{name} add up to {total}, but {owner} has only {length} {lines}.")
    elif (falls := values[1:] < values[:-1]).any():
        index = falls.argmax() + 1
        remedy = "pass them as group_sizes" if name == "offsets" else "pass their running sum"
        raise ValueError(
            f"{name}[{index}] is {values[index]} after {values[index - 1]}, but offsets may not "
            f"fall. If these are lengths, {remedy}."
        )
