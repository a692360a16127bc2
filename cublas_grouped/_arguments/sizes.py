"""Reads `group_sizes` or `offsets`. Those on the host are checked, and become int32 offsets."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays import library_of, numpy
from .._arrays.library import Call
from .._problem import HOST, View
from . import operands


class Axis(NamedTuple):
    """The `length` `lines` of the operand `owner`, and how many groups an operand says cut them."""

    length: int
    lines: str
    owner: str
    groups: int | None = None
    groups_owner: str = ""


def read(call: Call, sizes: Any, offsets: Any, axis: Axis) -> tuple[int, View, bool]:
    """Returns the number of groups, the array, and whether it holds offsets."""
    are_offsets = sizes is None
    if are_offsets == (offsets is None):
        given = "neither was" if are_offsets else "both were"
        raise TypeError(f"Give exactly one of group_sizes and offsets, but {given} given.")
    value, name = (offsets, "offsets") if are_offsets else (sizes, "group_sizes")

    if library_of(value.__class__) is None and isinstance(value, Sequence):
        groups = _count_groups((len(value),), name, are_offsets, axis)
        return groups, _checked_offsets(_integers(value, name), name, are_offsets, axis), True
    library, view = operands.inspect(value, name)
    if not view.dtype.max_integer:
        raise TypeError(f"{name} has type {view.dtype}, but must be integers. Cast it to int32.")
    groups = _count_groups(view.shape, name, are_offsets, axis)
    if view.device == HOST:
        return groups, _checked_offsets(view.numpy(), name, are_offsets, axis), True
    operands.admit(call, library, view, name)
    return groups, view, are_offsets


def _count_groups(shape: tuple[int, ...], name: str, are_offsets: bool, axis: Axis) -> int:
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


def _integers(values: Sequence[Any], name: str) -> NDArray[Any]:
    with suppress(TypeError, OverflowError):
        return np.fromiter(map(operator.index, values), np.int64, len(values))
    integers = []  # only to find what is wrong
    for index, value in enumerate(values):
        try:
            integers.append(operator.index(value))
        except TypeError:
            raise TypeError(f"{name}[{index}] is {value!r}, but must be an integer.") from None
    return np.array(integers, dtype=object)  # they may be past 64 bits


def _checked_offsets(values: NDArray[Any], name: str, are_offsets: bool, axis: Axis) -> View:
    length, lines, owner, *_ = axis
    if (outside := (values < 0) | (values > length)).any():
        index = outside.argmax()
        raise ValueError(
            f"{name}[{index}] is {values[index]}, but must be from 0 to the {length} {lines} of "
            f"{owner}."
        )
    offsets = values.astype(np.int64)
    if not are_offsets:
        offsets = np.concatenate(([0], offsets.cumsum()))
        if offsets[-1] > length:
            raise ValueError(
                f"{name} add up to {offsets[-1]}, but {owner} has only {length} {lines}."
            )
    elif (falls := offsets[1:] < offsets[:-1]).any():
        index = falls.argmax() + 1
        raise ValueError(
            f"{name}[{index}] is {offsets[index]} after {offsets[index - 1]}, but offsets may not "
            "fall. If these are lengths, pass them as group_sizes."
        )
    return numpy.LIBRARY.view(offsets.astype(np.int32))
