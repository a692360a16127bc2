"""Reads `group_sizes` or `offsets`. Those on the host are checked, and become int32 offsets."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import library_of, numpy
from .._arrays.library import Call
from .._problem import HOST, View
from . import operands


def read(call: Call, sizes: Any, offsets: Any, groups: int, length: int) -> tuple[View, bool]:
    """Returns the array, and whether it holds offsets."""
    are_offsets = sizes is None
    if are_offsets == (offsets is None):
        given = "neither was" if are_offsets else "both were"
        raise TypeError(f"Give exactly one of group_sizes and offsets, but {given} given.")
    value, name = (offsets, "offsets") if are_offsets else (sizes, "group_sizes")
    shape = (groups + are_offsets,)

    if library_of(value.__class__) is None and isinstance(value, Sequence):
        _check_shape((len(value),), shape, name, groups)
        return _checked_offsets(_integers(value, name), name, are_offsets, length), True
    library, view = operands.inspect(value, name)
    if not view.dtype.max_integer:
        raise TypeError(f"{name} has type {view.dtype}, but must be integers. Cast it to int32.")
    if view.shape != shape:
        _check_shape(view.shape, shape, name, groups)
    if view.device == HOST:
        return _checked_offsets(view.numpy(), name, are_offsets, length), True
    if library is not call.library or view.device != call.device:
        operands.admit(call, library, view, name)
    return view, are_offsets


def _check_shape(found: tuple[int, ...], needed: tuple[int], name: str, groups: int) -> None:
    if found != needed:
        raise ValueError(
            f"{name} has shape {found}, but b has {groups} groups, so it must have shape {needed}."
        )


def _integers(values: Sequence[Any], name: str) -> NDArray[Any]:
    integers = []
    for index, value in enumerate(values):
        try:
            integers.append(operator.index(value))
        except TypeError:
            raise TypeError(f"{name}[{index}] is {value!r}, but must be an integer.") from None
    return np.array(integers, dtype=object)  # they may be past 64 bits


def _checked_offsets(values: NDArray[Any], name: str, are_offsets: bool, length: int) -> View:
    if (outside := (values < 0) | (values > length)).any():
        index = outside.argmax()
        raise ValueError(
            f"{name}[{index}] is {values[index]}, but must be from 0 to the {length} rows of a."
        )
    offsets = values.astype(np.int64)
    if not are_offsets:
        offsets = np.concatenate(([0], offsets.cumsum()))
        if offsets[-1] > length:
            raise ValueError(f"{name} add up to {offsets[-1]}, but a has only {length} rows.")
    elif (falls := offsets[1:] < offsets[:-1]).any():
        index = falls.argmax() + 1
        raise ValueError(
            f"{name}[{index}] is {offsets[index]} after {offsets[index - 1]}, but offsets may not "
            "fall. If these are lengths, pass them as group_sizes."
        )
    return numpy.LIBRARY.view(offsets.astype(np.int32))
