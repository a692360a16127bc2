"""Repeats a list without validating it again, as `_warm` repeats a ragged call.

A list repeats an earlier one if the two differ only in their addresses and a real `alpha`. This
covers Python lists of CuPy or PyTorch arrays, with one value for each option. With `out`, whose
overlaps depend on them, the addresses have to repeat too. Nothing here raises for a bad argument.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from operator import or_
from typing import Any

import numpy as np

from ._arguments.lists import Listing
from ._arguments.options import FLOAT32_MAX
from ._arrays.library import Call
from ._list_dispatch import Cache, Prepared
from ._pairs import OUT, POINTER, scalars
from ._problem import HOST

_MAX_ALIKE = 4
_SEQUENCES = (list, tuple)

_Repeat = Callable[[list[Any], float], list[Any] | None]  # gives None if it does not apply
_repeats: Cache[tuple[_Repeat, ...]] = Cache()


def _arrays(A_list: Any, B_list: Any, out: Any, bias: Any) -> list[Any] | None:
    if type(A_list) not in _SEQUENCES or B_list is None:
        return None
    arrays = list(A_list)
    for given in B_list, out, bias:
        if given is not None:
            if type(given) not in _SEQUENCES or len(given) != len(A_list):
                return None
            arrays += given
    return arrays


def repeat(
    A_list: Any, B_list: Any, out: Any, bias: Any, alpha: Any, options: object
) -> tuple[list[Any] | None, object]:
    """Returns the new results, or else None and the key under which to `remember` this list."""
    arrays = _arrays(A_list, B_list, out, bias)
    if not (arrays and type(alpha) is float and abs(alpha) <= FLOAT32_MAX):
        return None, None
    try:
        first, last = arrays[0], B_list[-1]
        key = type(first), first.shape, last.shape, len(A_list), out is None, bias is None, options
        repeats = _repeats.entries.get(key, ())
    except (AttributeError, TypeError, RuntimeError):
        return None, None
    for each in repeats:
        if (results := each(arrays, alpha)) is not None:
            return results, None
    return None, key


def remember(key: object, listing: Listing, prepared: Prepared, *given: Any) -> None:
    """`given` are the four sequences."""
    call, arrays = listing.call, _arrays(*given)
    if call.device == HOST or call.guests or not arrays or any(array is None for array in arrays):
        return
    if OUT in listing.roles:
        if not next(_sightings(hash(listing.values[:, :4].tobytes()))):
            return
    elif listing.layouts[..., POINTER].any():
        return
    if each := _repeat(listing, prepared, arrays):
        others = _repeats.entries.get(key, ())[: _MAX_ALIKE - 1]
        _repeats.add(key, (each, *others), len(listing.values))


@lru_cache(maxsize=256)
def _sightings(addresses: int) -> Iterator[int]:
    """Making a closure would only slow down lists whose addresses never come back."""
    return itertools.count()


def _repeat(listing: Listing, prepared: Prepared, arrays: list[Any]) -> _Repeat | None:
    """A closure, which keeps no array."""
    library, device, count = listing.call.library, listing.call.device, len(listing.values)
    match = library.matcher(arrays, ())
    if match is None:
        return None
    call, first_pointers, first_values = Call(library, device), match(arrays), listing.values.copy()
    has_out, first_alpha = OUT in listing.roles, listing.factors[0]
    places = (np.array(listing.roles)[:, None] + np.arange(count) * first_values.shape[1]).ravel()
    precision, tf32 = listing.precision, library.uses_tf32(listing.precision)

    def each(arrays: list[Any], alpha: float) -> list[Any] | None:
        pointers = match(arrays)
        if pointers is None or (prepared.has_float32 and library.uses_tf32(precision) != tf32):
            return None
        values = first_values.copy()
        if pointers != first_pointers:
            if has_out or reduce(or_, pointers) & 15 or 0 in pointers:
                return None
            values.put(places, pointers)
        if alpha != first_alpha:
            scalars(values)[:, 0] = alpha
        if has_out:
            library.mark_written(arrays[2 * count : 3 * count])
        return prepared.run(call, values)

    return each
