"""Reads the arrays of `grouped_gemm`, each of them once, into entries as in `_core.pairs`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from .._arrays import library_for, library_of, numpy
from .._arrays.library import Call
from .._core.pairs import BIAS, KIND, KINDS, OUT, POINTER, ROLE_NAMES, A, B, Integers, entry_of
from .._core.problem import HOST, MAX_GROUPS, View
from . import blocks, operands
from .blocks import Blocks
from .options import check_length, length_of


def gather(given: Sequence[Any]) -> list[Any]:
    """Returns each of the four arguments as a list, `Blocks`, a stack or None.

    An iterable is read once. An array that all pairs share becomes a list that repeats it.
    """
    given = [x if type(x) is list else _gathered(x, role) for role, x in enumerate(given)]
    if not (type(given[A]) is type(given[B]) is list):
        is_shared = [
            is_array(given[role]) and operands.rank(given[role]) in (1, 2) for role in (A, B)
        ]
        if all(is_shared):
            raise ValueError(
                "A_list and B_list are one matrix or vector each. For one product, use matmul."
            )
        for role in A, B:
            if is_shared[role]:
                given[role] = [given[role]] * count_of(given[1 - role], 1 - role)
    if given[BIAS] is not None and is_array(given[BIAS]) and operands.rank(given[BIAS]) == 1:
        given[BIAS] = [given[BIAS]] * count_of(given[A], A)
    return given


def _gathered(value: Any, role: int) -> Any:
    name = ROLE_NAMES[role]
    if isinstance(value, tuple):
        return list(value)
    if (value is None and role >= OUT) or isinstance(value, Blocks) or is_array(value):
        return value
    if not isinstance(value, Iterable):
        raise TypeError(
            f"{name} is of type {type(value).__name__}, but must be an array or several."
        )
    if isinstance(value, Sequence):
        length_of(value, name)
    return list(islice(value, MAX_GROUPS + 1))


def is_array(value: Any) -> bool:
    """Of a library that we know or not, and so no iterable to be read."""
    if isinstance(value, (list, Blocks)):
        return False
    return operands.has_shape(value) or bool(library_for(value))


def count_of(value: Any, role: int) -> int:
    """Of an argument that has been gathered."""
    if isinstance(value, (list, Blocks)):
        return length_of(value, ROLE_NAMES[role])
    shape = operands.shape(value, ROLE_NAMES[role])
    if len(shape) != (rank := 2 if role == BIAS else 3):
        hint = (
            ". Put a single entry in a list" if role == OUT else ", or be one entry for all pairs"
        )
        raise ValueError(
            f"{ROLE_NAMES[role]} is one array of shape {shape}, so it must have {rank} axes{hint}."
        )
    return shape[0]


def members(value: Any, role: int, count: int) -> list[Any]:
    """One by one, for a framework."""
    if value is None:
        return [None] * count
    check_length(count_of(value, role), ROLE_NAMES[role], count)
    return list(value)


def arrays_in(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value.buffer if isinstance(value, Blocks) else value]


def begin(A_list: Any) -> Call:
    if not (arrays := arrays_in(A_list)):
        return Call(numpy.LIBRARY, HOST)
    library, view = operands.inspect(arrays[0], "A_list[0]" if arrays is A_list else "A_list")
    return operands.begin(library, view.device)


def read(call: Call, value: Any, role: int, entries: Integers, is_plan: bool) -> None:
    """Fills in `entries`, which are by field and pair."""
    name, count = ROLE_NAMES[role], entries.shape[1]
    check_length(count_of(value, role), name, count)
    if isinstance(value, list):
        return _read_list(call, value, role, entries, is_plan)
    if isinstance(value, Blocks) and role == BIAS:
        raise TypeError("bias is Blocks, which are matrices, but each bias must be a vector.")
    (array,) = arrays_in(value)
    if count == 0:  # an empty A_list has no device to compare with
        library, view = operands.inspect(array, name)
        call = Call(library, view.device) if view.device != call.device else call
    view = _view(call, array, name, role, is_plan)
    if isinstance(value, Blocks):
        pointer, _, _, _, step, entries[KIND] = entry_of(view)
        columns = blocks.columns(value, pointer, step, view.dtype, view.device, name)
        entries[0], entries[1], entries[2], entries[3], entries[4] = columns[:5]
        return
    entries.T[:] = entry_of(view.entry(0))
    entries[POINTER] += np.arange(count) * view.strides[0]


def _read_list(call: Call, arrays: list[Any], role: int, entries: Integers, is_plan: bool) -> None:
    rank, unusual = 1 if role == BIAS else 2, []
    if not arrays or _read_alike(call, arrays, role, rank, entries, slice(None)):
        return
    alike = defaultdict(list)
    for i, x in enumerate(arrays):
        if x is not None or role != BIAS:
            alike[type(x), id(getattr(x, "dtype", None))].append(i)
    for places in alike.values():
        if not _read_alike(call, [arrays[i] for i in places], role, rank, entries, places):
            unusual += places
    for i in sorted(unusual):
        view = _view(call, arrays[i], name := f"{ROLE_NAMES[role]}[{i}]", role, is_plan)
        if len(view.shape) != rank:
            kind = "vector" if role == BIAS else "matrix or a vector"
            raise ValueError(f"{name} has shape {view.shape}, but must be a {kind}.")
        entries[:, i] = entry_of(view)


def _read_alike(
    call: Call, arrays: list[Any], role: int, rank: int, entries: Integers, places: Any
) -> bool:
    """The quick way, for ordinary arrays of one library and type. It raises no error."""
    library = library_of(arrays[0].__class__)
    columns = library and library.columns(arrays, rank)
    if not (library and columns and columns.device == call.device):
        return False
    entries[:KIND, places], entries[KIND, places] = columns[:5], KINDS[columns.dtype]
    if library is not call.library and call.device != HOST:
        call.foreign.append((library, library.view(arrays[0])))  # the others share its stream
    (call.outputs if role == OUT else call.inputs).append((library, tuple(arrays)))
    return True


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
