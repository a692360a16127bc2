"""Reads the arrays of `grouped_gemm`, each of them once, into entries as in `_pairs`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import library_of, numpy
from .._arrays.library import Call
from .._pairs import BIAS, ENTRY, OUT, POINTER, ROLE_NAMES, entry_of
from .._problem import HOST, View
from . import operands
from .options import check_length, length_of

_NO_BIAS = bytes(ENTRY.size)


def begin(A_list: Any) -> tuple[Call, int]:
    """The call, and its number of pairs."""
    if not is_sequence(A_list, "A_list"):
        library, view = operands.inspect(A_list, "A_list")
        return operands.begin(library, view.device), view.shape[0] if view.shape else 0
    if not length_of(A_list, "A_list"):
        return Call(numpy.LIBRARY, HOST), 0
    library, view = operands.inspect(A_list[0], "A_list[0]")
    return operands.begin(library, view.device), length_of(A_list, "A_list")


def read(call: Call, value: Any, role: int, count: int, is_plan: bool) -> bytes:
    name, rank = ROLE_NAMES[role], 1 if role == BIAS else 2
    if not is_sequence(value, name):
        return _read_stack(call, value, role, count, is_plan)
    check_length(length_of(value, name), name, count)
    arrays = tuple([x for x in value if x is not None] if role == BIAS else value)
    packed = _read_alike(call, arrays, role, rank)
    if packed is not None and len(arrays) == count:
        return packed
    if packed is not None:
        entries = np.zeros(count, f"V{ENTRY.size}")
        entries[[x is not None for x in value]] = np.frombuffer(packed, entries.dtype)
        return entries.tobytes()

    def one(array: Any, name: str) -> bytes:
        if array is None and role == BIAS:
            return _NO_BIAS
        view = _view(call, array, name, role, is_plan)
        if len(view.shape) != rank:
            kind = "matrix" if rank == 2 else "vector"
            raise ValueError(f"{name} has shape {view.shape}, but must be a {kind}.")
        return ENTRY.pack(*entry_of(view))

    return b"".join([one(array, f"{name}[{i}]") for i, array in enumerate(value)])


def _read_alike(call: Call, arrays: Sequence[Any], role: int, rank: int) -> bytes | None:
    """The quick way, for ordinary arrays of one library. It leaves errors to the slow one."""
    libraries = set(map(library_of, set(map(type, arrays))))
    library = libraries.pop() if len(libraries) == 1 else None
    if library is None or (packed := library.entries(arrays, rank, call.device)) is None:
        return None
    if library is not call.library and call.device != HOST:
        call.guests.append((library, library.view(arrays[0])))  # the others share its stream
    (call.outputs if role == OUT else call.inputs).append((library, arrays))
    return packed


def check_stack(shape: tuple[int, ...], role: int) -> None:
    if len(shape) != (rank := 2 if role == BIAS else 3):
        raise ValueError(
            f"{ROLE_NAMES[role]} is one array of shape {shape}, so it must have {rank} axes. "
            "Put a single entry in a list."
        )


def _read_stack(call: Call, array: Any, role: int, count: int, is_plan: bool) -> bytes:
    name = ROLE_NAMES[role]
    if count == 0:  # an empty A_list has no device to compare with
        library, view = operands.inspect(array, name)
        call = Call(library, view.device)
    stack = _view(call, array, name, role, is_plan)
    check_stack(stack.shape, role)
    check_length(stack.shape[0], name, count)
    entries = np.tile(entry_of(stack.entry(0)), (count, 1))
    entries[:, POINTER] += np.arange(count) * stack.strides[0]
    return entries.tobytes()


def _view(call: Call, array: Any, name: str, role: int, is_plan: bool) -> View:
    library, view = operands.inspect(array, name)
    if is_plan and not library.is_mutable:
        raise TypeError(
            f"{name} is a {library.name} array, whose contents never change, so there is nothing "
            "to plan. Call grouped_gemm."
        )
    operands.admit(call, library, view, name, role == OUT)
    operands.check_type(view.dtype, name)
    return view


def is_sequence(value: Any, name: str) -> bool:
    """As opposed to one array, which stands for its entries along the first axis."""
    if type(value) is list:
        return True
    if library_of(value.__class__):
        return False
    if not isinstance(value, Sequence):
        raise TypeError(
            f"{name} is of type {type(value).__name__}, but must be a list, a tuple or an array."
        )
    return True
