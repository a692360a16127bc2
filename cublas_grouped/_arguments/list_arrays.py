"""Reads the arrays of `grouped_gemm`, each of them once, into columns."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, repeat
from math import gcd
from operator import is_
from typing import Any

from .._arrays import library_for, library_of, numpy
from .._arrays.library import Call
from .._core.columns import entries
from .._core.pairs import BIAS, CONJUGATED, KINDS, OUT, ROLE_NAMES, A, B, Matrices
from .._core.problem import HOST, MAX_GROUPS, View
from . import blocks, operands
from .blocks import Blocks
from .options import check_length, length_of


def gather(given: Sequence[Any]) -> list[Any]:
    """Returns each of the four arguments as a list, `Blocks`, a stack or None.

    An iterable is read once. An array that all pairs share becomes a list that repeats it.
    """
    given = [
        x if type(x) is list or (x is None and role >= OUT) else _gathered(x, role)
        for role, x in enumerate(given)
    ]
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
    if isinstance(value, Blocks) or is_array(value):
        return value
    if not isinstance(value, Iterable):
        raise TypeError(
            f"{name} is of type {type(value).__name__}, but must be an array or several."
        )
    if isinstance(value, Sequence):
        length_of(value, name)
    return list(islice(value, MAX_GROUPS + 1))


def is_array(value: Any) -> bool:
    """Returns whether a value is an array, of a library that we know or not, and so no iterable to
    be read.
    """
    if type(value) in (list, Blocks) or isinstance(value, (list, Blocks)):  # the first is quicker
        return False
    return operands.has_shape(value) or bool(library_for(value))


def count_of(value: Any, role: int) -> int:
    """Returns how many entries an argument has, once it has been gathered."""
    if type(value) in (list, Blocks) and len(value) <= MAX_GROUPS:
        return len(value)
    if isinstance(value, (list, Blocks)):
        return length_of(value, ROLE_NAMES[role])
    shape = operands.shape(value, ROLE_NAMES[role])
    rank = 2 if role == BIAS else 3
    if len(shape) != rank and not (role == OUT and 0 < len(shape) < rank):  # results of vectors
        hint = (
            ". Put a single entry in a list" if role == OUT else ", or be one entry for all pairs"
        )
        raise ValueError(
            f"{ROLE_NAMES[role]} is one array of shape {shape}, so it must have {rank} axes{hint}."
        )
    return shape[0]


def members(value: Any, role: int, count: int) -> list[Any]:
    """Returns the arrays of one role one by one, as a framework needs them."""
    if value is None:
        return [None] * count
    check_length(count_of(value, role), ROLE_NAMES[role], count)
    return list(value)


def arrays_in(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value.buffer if isinstance(value, Blocks) else value]


def begin(A_list: Any, out: Any) -> tuple[Call, int]:
    """Returns a new call and its number of pairs. The first operand leads it, or else an `out`."""
    if type(A_list) is list and 0 < len(A_list) <= MAX_GROUPS:
        first, name, count = A_list[0], "A_list[0]", len(A_list)
    elif (count := count_of(A_list, A)) or type(A_list) is not list:
        (first,), name = arrays_in(A_list), "A_list"
    elif out is not None and arrays_in(out):
        first, name = arrays_in(out)[0], "out"
    else:
        return Call(numpy.LIBRARY, HOST), 0
    library = library_of(first.__class__)
    if library and (device := library.device_of(first)) is not None:
        return Call(library, device), count
    library, view = operands.inspect(first, name)
    return operands.begin(library, view.device), count


def read(
    call: Call, value: Any, role: int, count: int, is_plan: bool, needs_addresses: bool
) -> Matrices:
    """Reads the `count` arrays of one role, and admits them to the call."""
    if type(value) is not list:
        return _read_whole(call, value, role, count, is_plan)
    if len(value) != count:
        check_length(count_of(value, role), ROLE_NAMES[role], count)
    if not count:
        return Matrices((), (), (), (), (), ())
    if (
        value[0] is value[-1]
        and count > 1
        and role != OUT
        and all(map(is_, value, repeat(value[0])))
    ):
        one = read(call, value[:1], role, 1, is_plan, True)  # which all pairs share
        return Matrices._make([x[0] if type(x) is tuple else x for x in one])
    return _read_alike(call, value, role, needs_addresses) or _read_mixed(
        call, value, role, is_plan
    )


def _read_whole(call: Call, value: Any, role: int, count: int, is_plan: bool) -> Matrices:
    """Reads `Blocks` or a stack."""
    name = ROLE_NAMES[role]
    check_length(count_of(value, role), name, count)
    if role == BIAS and isinstance(value, Blocks):
        raise TypeError("bias is Blocks, which are matrices, but each bias must be a vector.")
    (array,) = arrays_in(value)
    if count == 0:  # an empty A_list has no device to compare with
        library, view = operands.inspect(array, name)
        call = Call(library, view.device) if view.device != call.device else call
    view = read_array(call, array, name, role, is_plan)
    if array is not value:
        fields = *blocks.fields(value, view, name), _kind(view), 2
    else:
        (start, *layout), step = _fields(view.entry(0)), view.strides[0]
        fields = range(start, start + step * count, step) if step else start, *layout
    is_aligned = gcd(view.pointer, *view.strides) % view.dtype.size == 0
    return Matrices._make((*fields, is_aligned, view.at(view.pointer, view.device)))


def _read_alike(call: Call, arrays: list[Any], role: int, needs_addresses: bool) -> Matrices | None:
    """Reads ordinary arrays of one library, type and rank. For others it returns None."""
    library = library_of(arrays[0].__class__)
    if not (library and (listed := library.listed(arrays, call.device, needs_addresses))):
        return None
    if role >= OUT and not (library.are_writable(arrays) if role == OUT else listed.ranks == 1):
        return None
    if library is not call.library and call.device != HOST:
        call.foreign.append((library, library.view(arrays[0])))  # the others share its stream
    (call.outputs if role == OUT else call.inputs).append((library, tuple(arrays)))
    return listed


def _read_mixed(call: Call, arrays: list[Any], role: int, is_plan: bool) -> Matrices:
    """Reads together those that are alike, and one by one the rest, which words any error."""
    alike, unusual = defaultdict(list), []
    for i, x in enumerate(arrays):
        if x is not None or role != BIAS:
            alike[type(x), id(getattr(x, "dtype", None)), getattr(x, "ndim", None)].append(i)
    found: list[Any] = [(0, 0, 0, 0, 0, 0, 1)] * len(arrays)  # as for a pair without a bias
    for places in alike.values():
        if listed := _read_alike(call, [arrays[i] for i in places], role, True):
            fields = (
                listed.addresses,
                *listed.shapes_and_strides,
                entries(listed.kinds, len(places)),
            )
            for i, each in zip(places, zip(*fields, repeat(listed.ranks)), strict=True):
                found[i] = each
        else:
            unusual += places
    for i in sorted(unusual):
        view = read_array(call, arrays[i], name := f"{ROLE_NAMES[role]}[{i}]", role, is_plan)
        if len(view.shape) not in _RANKS[role]:
            kind = "vector" if role == BIAS else "matrix or a vector"
            raise ValueError(f"{name} has shape {view.shape}, but must be a {kind}.")
        found[i] = _fields(view)
    *described, kinds, ranks = zip(*found, strict=True)
    kinds, ranks = (x[0] if x.count(x[0]) == len(x) else x for x in (kinds, ranks))
    return Matrices.of(described, kinds, ranks)


_RANKS = {A: (1, 2), B: (1, 2), OUT: (0, 1, 2), BIAS: (1,)}


def _kind(view: View) -> int:
    return KINDS[view.dtype] | CONJUGATED * view.conjugated


def _fields(view: View) -> tuple[Any, ...]:
    """Returns one array's fields of `Matrices`, up to its rank."""
    shape, strides = (1, 1, *view.shape)[-2:], (0, 0, *view.strides)[-2:]
    return view.pointer, *shape, *strides, _kind(view), len(view.shape)


def read_array(call: Call, array: Any, name: str, role: int, is_plan: bool) -> View:
    """Checks one array of any library, and admits it to the call."""
    library, view = operands.inspect(array, name)
    if is_plan and not library.is_mutable:
        raise TypeError(
            f"{name} is a {library.name} array, whose contents never change, so there is nothing "
            "to plan. Call grouped_gemm."
        )
    operands.admit(call, library, view, name, role == OUT)
    operands.check_type(view.dtype, name)
    return view
