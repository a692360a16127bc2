"""Arrays that the first operand's library has to compute with, whichever library they are of."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .._arrays import library_for, numpy
from .._arrays.library import Results, UnusableArray
from .._arrays.namespaces import namespace_of
from .._core.dtypes import name_of
from .._core.problem import HOST, MAX_EXTENT
from .._core.tracing import is_compiling, is_tensor
from . import operands, sizes

_LAST_FIRST_ID = 1 << 30  # so that no group's id is near the end of int32


def computable(array: Any, name: str) -> Any:
    """Returns the array as one of NumPy, CuPy, PyTorch or JAX, which have functions that we can
    compute with.
    """
    array = operands.native(array, name)
    operands.check_extents(array.shape, name)
    if not is_tensor(array) and library_for(array) is numpy.LIBRARY:
        operands.inspect(array, name)  # which refuses a mask
    try:
        return namespace_of(array).plain(array)
    except UnusableArray as reason:
        raise TypeError(f"{name} {reason}") from None


def on_same_device(array: Any, name: str, first: Any, may_be_on_host: bool = False) -> Any:
    """Returns the array as `computable` does, and checks that it is on the device of `first`."""
    array = computable(array, name)
    device, wanted = namespace_of(array).device(array), namespace_of(first).device(first)
    if device is None or wanted is None or (may_be_on_host and device == HOST):
        return array
    operands.check_device(device, name, wanted)
    return array


def integers(value: Any, name: str, first: Any) -> Any:
    """Returns integers as an array.

    They may be nested sequences, or of any integer type and on the host or beside `first`.
    """
    if not is_tensor(value) and library_for(value) is None and isinstance(value, Sequence):
        if isinstance(value, range) and value[MAX_EXTENT:]:
            raise ValueError(f"{name} has too many entries: each axis must be below 2^31.")
        entries = np.array(value, dtype=object)
        return _narrow(sizes.integers(entries.ravel().tolist(), name).reshape(entries.shape))
    array = on_same_device(value, name, first, may_be_on_host=True)
    if not name_of(array.dtype).startswith(("int", "uint")):
        raise TypeError(
            f"{name} has type {name_of(array.dtype)}, but must be integers. Cast it to int32."
        )
    return array


def first_id(value: Any, first: Any) -> Any:
    """Returns `first_expert` as an int. One that is traced or on the GPU stays an array."""
    name = "first_expert"
    if not isinstance(value, (int, Integral)):
        if not operands.has_shape(value):
            raise TypeError(f"{name} is {value!r}, but must be an integer.")
        value = integers(value, name, first)
        if value.ndim:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, but must be one integer.")
        if not isinstance(value, np.ndarray):
            return value
    if not 0 <= operator.index(value) <= _LAST_FIRST_ID:
        raise ValueError(f"{name} is {value}, but must be from 0 to 2^30.")
    return operator.index(value)


def beside(first: Any, array: Any, name: str) -> Any:
    """Returns the array in the library of `first` and on its device.

    It is copied only if it is not there.
    """
    ns, own = namespace_of(first), namespace_of(array)
    if own is ns:
        if ns.device(first) is None or ns.device(array) != HOST or ns.device(first) == HOST:
            return array
        if is_compiling() or operands.is_traced(array):  # PyTorch's ids, which cannot be read
            return array.to(first.device)
    try:
        _, view = operands.inspect(array, name)
    except TypeError as error:
        raise TypeError(f"{error} It is of another library than the first operand.") from None
    if view.device == HOST:
        values = view.numpy()
        return ns.from_host(_narrow(values) if view.dtype.max_integer else values.copy(), first)
    with own.working_on(array):
        if view.dtype.max_integer > MAX_EXTENT and ns.index_type == "int32":  # or ids would wrap
            array = own.xp.clip(own.cast(array, "int64"), -1, MAX_EXTENT)
        array = own.dense_copy(array)
        copy = ns.from_dlpack(array)
    if ns.device(copy) is not None:  # the other library's stream has to wait for the copy
        call, _ = operands.begin_with(copy, name)
        operands.read(call, array, name)
        call.run(Results(), lambda _, stream: stream and stream.hold_if_capturing(array))
    return copy


def _narrow(ids: Any) -> Any:
    """Returns the ids as int32. One that does not fit is clamped, and so still names no group."""
    wide = ids if ids.dtype == object else ids.astype(np.int64)
    return np.asarray(np.clip(wide, -1, MAX_EXTENT), np.int32, order="C")
