"""The arguments of `grouped_gemm` and `plan`.

`parse` does what every call needs. `check` does the rest, whose outcome depends only on `key`.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._arrays.library import Call
from .._dtypes import COMPLEX64, DType
from .._pairs import (
    BIAS,
    COLUMN_STRIDE,
    COLUMNS,
    CONJUGATED,
    KIND,
    KINDS,
    OUT,
    POINTER,
    ROLE_NAMES,
    ROW_STRIDE,
    ROWS,
    A,
    B,
    Integers,
    Pairs,
    Values,
    scalars,
    view_of,
)
from .._problem import Product
from .._spec import CONJUGATE, TRANSPOSE
from . import list_arrays, list_overlap, operands, options, product

_LAYOUT_BITS = np.array([15, -1, -1, -1, -1, -1])  # of an entry: all but most of the pointer
_SWAPPED = [POINTER, COLUMNS, ROWS, COLUMN_STRIDE, ROW_STRIDE, KIND]
_SHORT = 1024  # pairs


class Listing(NamedTuple):
    """An option is one value, or an array with one for each pair."""

    call: Call
    values: Values
    roles: tuple[int, ...]  # those that were given
    layouts: Integers  # by given role, pair and field
    heads: Integers | None
    factors: tuple[Any, Any]  # alpha and beta
    flips: tuple[Any, Any]
    result: DType | None
    precision: str | None

    def key(self) -> object:
        library, settings = self.call.library, (*map(options.traits, self.factors), *self.flips)
        arrays = map(_hashable, (self.layouts, self.heads, *settings))
        precision = library.uses_tf32(self.precision)
        return library, self.call.device, self.roles, self.result, precision, *arrays


def parse(
    A_list: Any,
    B_list: Any,
    out: Any,
    bias: Any,
    alpha: Any,
    beta: Any,
    trans_a: Any,
    trans_b: Any,
    out_dtype: Any,
    precision: Any,
    is_plan: bool = False,
) -> Listing:
    options.check_precision(precision)
    result = options.result_type(out_dtype)
    if out is not None and not isinstance(out, Iterable):  # its entries are to be returned
        raise TypeError(f"out is of type {type(out).__name__}, but must be a sequence of matrices.")
    call, count = list_arrays.begin(A_list)
    given = A_list, B_list, out, bias
    roles = (A, B) + (OUT,) * (out is not None) + (BIAS,) * (bias is not None)
    packed = b"".join([list_arrays.read(call, given[role], role, count, is_plan) for role in roles])
    alpha = _each(alpha, "alpha", count, options.number)
    beta = _each(beta, "beta", count, options.number)
    flips = (
        _each(trans_a, "trans_a", count, options.flip),
        _each(trans_b, "trans_b", count, options.flip),
    )

    heads = None
    if out is not None and count:
        find = _heads_of_short if count <= _SHORT else _heads_of_long
        heads = find(packed, roles, _hashable(beta == 1))
    entries = np.frombuffer(packed, np.int64).reshape(len(roles), count, len(_LAYOUT_BITS))
    layouts, values = entries & _LAYOUT_BITS, np.zeros((count, 8), np.int64)
    for row, role in enumerate(roles):
        values[:, role] = entries[row, :, POINTER]
    factors = scalars(values)
    factors[:, 0], factors[:, 1] = alpha, beta

    return Listing(call, values, roles, layouts, heads, (alpha, beta), flips, result, precision)


def _hashable(value: Any) -> Any:
    return value.tobytes() if isinstance(value, np.ndarray) else value


def _heads(packed: bytes, roles: tuple[int, ...], adds: bool | bytes) -> Integers | None:
    entries = np.frombuffer(packed, np.int64).reshape(len(roles), -1, len(_LAYOUT_BITS))
    mask = adds if isinstance(adds, bool) else np.frombuffer(adds, bool)
    return list_overlap.check(entries, roles, mask)


_heads_of_short, _heads_of_long = lru_cache(64)(_heads), lru_cache(1)(_heads)


def _each(value: Any, name: str, count: int, read: Callable[[Any, str], Any]) -> Any:
    value = options.per_pair(value, name, count, read)
    if type(value) is list:
        return np.array(value, np.int64 if read is options.flip else np.complex128)
    return value


def check(listing: Listing) -> tuple[list[Pairs], Integers]:
    """Returns the pairs by their types, and the entries of `out`, which may be yet to be made."""
    count = len(listing.values)
    entries = np.zeros((4, len(_LAYOUT_BITS), count), np.int64)
    entries[list(listing.roles)] = listing.layouts.transpose(0, 2, 1)
    a, b, out, bias = entries
    for operand, flip in zip((a, b), listing.flips, strict=True):
        if not isinstance(flip, int) or flip:
            operand[:] = np.where(flip & TRANSPOSE, operand[_SWAPPED], operand)
            is_complex = operand[KIND] % CONJUGATED >= KINDS[COMPLEX64]
            operand[KIND] ^= CONJUGATED * (is_complex & (flip & CONJUGATE != 0))

    m, n, k = a[ROWS], b[COLUMNS], a[COLUMNS]
    is_wrong = (b[ROWS] != k) | (m | n | k > operands.MAX_EXTENT)
    if BIAS in listing.roles:
        is_wrong |= bias[COLUMNS] != n * bias[ROWS]
    alpha_traits, beta_traits = map(options.traits, listing.factors)
    if OUT in listing.roles:
        is_wrong |= (out[ROWS] != m) | (out[COLUMNS] != n)
    else:
        is_wrong |= beta_traits != 0
        out[ROWS], out[COLUMNS] = m, n

    # The rules about types are applied to the first pair of each combination.
    signatures = a[KIND] | b[KIND] << 4 | out[KIND] << 8 | bias[KIND] << 12 | bias[ROWS] << 16
    masks: dict[tuple[DType, DType, bool], Any] = {}
    for signature in dict.fromkeys(signatures.tolist()):
        mask = signatures == signature
        first = _build(listing, int(mask.argmax()))
        types = first.operand, first.out.dtype, first.tf32
        masks[types] = masks.get(types, False) | mask
        if np.any(faults := (alpha_traits | beta_traits) & options.refused_traits(first.operand)):
            is_wrong |= mask & (faults != 0)
    if is_wrong.any():
        _build(listing, int(is_wrong.argmax()))
        raise AssertionError("the checks of a list and of a product disagree")

    if OUT not in listing.roles:
        for (_, result, _), mask in masks.items():
            out[KIND, mask], out[COLUMN_STRIDE, mask] = KINDS[result], result.size
        out[ROW_STRIDE] = n * out[COLUMN_STRIDE]
    positions, has_elements = np.arange(count), m * n > 0
    by_types = [
        Pairs(positions, entries, listing.heads, *types)[mask & has_elements]
        for types, mask in masks.items()
    ]
    return list(filter(len, by_types)), out


def _build(listing: Listing, i: int) -> Product:
    """Checks one pair as a ragged product is checked, which words the errors."""
    views: list[Any] = [None] * 4
    for role, entry in zip(listing.roles, listing.layouts[:, i].tolist(), strict=True):
        if role != BIAS or entry[ROWS]:
            views[role] = view_of(entry, role, listing.call.device)
    has_entries = [True] * 4 + [isinstance(value, np.ndarray) for value in listing.factors]
    stems = zip((*ROLE_NAMES, "alpha", "beta"), has_entries, strict=True)
    texts = (f"{stem}[{i}]" if is_indexed else stem for stem, is_indexed in stems)
    names = product.Names._make((*texts, True))
    alpha, beta, flip_a, flip_b = (
        value[i].item() if isinstance(value, np.ndarray) else value
        for value in (*listing.factors, *listing.flips)
    )
    a, b = (
        operands.matrices(views[A], names.a, flip_a),
        operands.matrices(views[B], names.b, flip_b),
    )
    return product.build(
        listing.call,
        names,
        a,
        b,
        views[OUT],
        views[BIAS],
        alpha,
        beta,
        listing.result,
        listing.precision,
    )
