"""The arguments of `grouped_gemm` and `plan`.

`parse` does what every call needs. `check` does the rest, whose outcome depends only on `key`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.library import Call
from .._core.dtypes import COMPLEX64, FLOAT32, Arithmetic, DType, promote
from .._core.pairs import (
    BIAS,
    COLUMN_STRIDE,
    COLUMNS,
    CONJUGATED,
    FIELDS,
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
from .._core.problem import MAX_EXTENT, Product
from .._core.spec import CONJUGATE, TRANSPOSE
from . import blocks, list_arrays, list_overlap, operands, options, product, stacks
from .blocks import Blocks

_SIGNATURE = np.array([1, 1 << 4, 1 << 8, 1 << 12])  # of the four kinds
_SWAPPED = [POINTER, COLUMNS, ROWS, COLUMN_STRIDE, ROW_STRIDE, KIND]


class Listing(NamedTuple):
    """An option is one value, or an array with one for each pair."""

    call: Call
    entries: Integers  # by role, field and pair
    values: Values
    roles: tuple[int, ...]  # those that were given
    heads: Integers | None
    factors: tuple[Any, Any]  # alpha and beta
    ops: tuple[Any, Any]
    result: DType | None
    precision: str | None
    has_blocks: bool
    are_stacks: bool  # both operands
    buffer_type: DType | None  # if new results follow one another, as `Blocks` or as a stack
    stack_shape: tuple[int, int, int] | None  # of new results that are a stack

    def key(self) -> object:
        library, settings = self.call.library, (*map(options.traits, self.factors), *self.ops)
        arrays = map(_hashable, (self.entries[: self.roles[-1] + 1], self.heads, *settings))
        arithmetic = library.arithmetic(FLOAT32, self.precision)
        results = self.result, self.buffer_type, self.stack_shape
        return library, self.call.device, self.roles, *results, arithmetic, *arrays

    def returned(self, results: list[Any], out: Any) -> Any:
        """What the caller gets, given the new arrays."""
        if out is not None:
            is_stack = self.are_stacks and list_arrays.is_array(out)
            return out if is_stack or isinstance(out, Blocks) else list(out)
        if self.stack_shape:
            return results[0]
        if not self.buffer_type:
            return results
        m, n = (
            np.where(
                op & TRANSPOSE, self.entries[role, COLUMNS - role], self.entries[role, ROWS + role]
            )
            for role, op in zip((A, B), self.ops, strict=True)
        )
        sizes = m * n
        return blocks.made(results[0], len(results[0]), np.array([m, n]).T, sizes.cumsum() - sizes)


def parse(given: Sequence[Any], settings: tuple[Any, ...], is_plan: bool = False) -> Listing:
    """`given` are the four lists, as `list_arrays.gather` leaves them."""
    alpha, beta, trans_a, trans_b, out_dtype, precision, backend = settings
    options.check_settings(precision, backend)
    result, out = options.result_type(out_dtype), given[OUT]
    are_stacks = stacks.are_given(given)
    if not (out is None or are_stacks or isinstance(out, Iterable)):  # its entries are returned
        raise TypeError(f"out is of type {type(out).__name__}, but must be a sequence of matrices.")
    call, count = list_arrays.begin(given[A]), list_arrays.count_of(given[A], A)
    options.check_length(count, "A_list", count)
    roles = tuple(role for role, value in enumerate(given) if value is not None)
    entries, values = np.zeros((4, FIELDS, count), np.int64), np.empty((count, 8), np.int64)
    for role in roles:
        list_arrays.read(call, given[role], role, entries[role], is_plan)
    alpha = _each(alpha, "alpha", count, options.number)
    beta = _each(beta, "beta", count, options.number)
    ops = (
        _each(trans_a, "trans_a", count, options.matrix_op),
        _each(trans_b, "trans_b", count, options.matrix_op),
    )
    heads = list_overlap.check(entries, roles, beta == 1) if out is not None and count else None
    values[:, :4], factors = entries[:, POINTER].T, scalars(values)
    factors[:, 0], factors[:, 1] = alpha, beta
    entries[:, POINTER] &= 15

    are_blocks, buffer_type, stack_shape = [isinstance(x, Blocks) for x in given], None, None
    if out is None and (are_stacks or (are_blocks[A] and are_blocks[B])):
        buffer_type = result or promote(_type_of(given[A], A), _type_of(given[B], B))
    if out is None and are_stacks:
        stack_shape = stacks.result_shape(given, *ops)
    checked = (alpha, beta), ops, result, precision
    results = are_stacks, buffer_type, stack_shape
    return Listing(call, entries, values, roles, heads, *checked, any(are_blocks), *results)


def _type_of(matrices: Any, role: int) -> DType:
    """Returns the type of `Blocks` or a stack, which have one even if they have no matrices."""
    (array,) = list_arrays.arrays_in(matrices)
    _, view = operands.inspect(array, ROLE_NAMES[role])
    return view.dtype


def starts_in_buffer(outs: Integers) -> Integers:
    """Of results that follow one another, in bytes."""
    nbytes = outs[ROWS] * outs[ROW_STRIDE]
    return nbytes.cumsum() - nbytes  # type: ignore[no-any-return]


def _hashable(value: Any) -> Any:
    return value.tobytes() if isinstance(value, np.ndarray) else value


def _each(value: Any, name: str, count: int, read: Callable[[Any, str], Any]) -> Any:
    value = options.per_pair(value, name, count, read)
    if type(value) is list:
        return np.array(value, np.int64 if read is options.matrix_op else np.complex128)
    return value


def check(listing: Listing) -> tuple[list[Pairs], Integers]:
    """Returns the pairs by their types, and the entries of `out`, which may be yet to be made."""
    count = len(listing.values)
    a, b, out, bias = entries = listing.entries.copy()
    for operand, op in zip((a, b), listing.ops, strict=True):
        if not isinstance(op, int) or op:
            operand[:] = np.where(op & TRANSPOSE, operand[_SWAPPED], operand)
            is_complex = operand[KIND] % CONJUGATED >= KINDS[COMPLEX64]
            operand[KIND] ^= CONJUGATED * (is_complex & (op & CONJUGATE != 0))

    m, n, k = a[ROWS], b[COLUMNS], a[COLUMNS]
    is_wrong = (b[ROWS] != k) | (m | n | k > MAX_EXTENT)
    if BIAS in listing.roles:
        is_wrong |= bias[COLUMNS] != n * bias[ROWS]
    alpha_traits, beta_traits = map(options.traits, listing.factors)
    if OUT in listing.roles:
        is_wrong |= (out[ROWS] != m) | (out[COLUMNS] != n)
    else:
        is_wrong |= beta_traits != 0
        out[ROWS], out[COLUMNS] = m, n

    # The rules about types are applied to the first pair of each combination.
    signatures = _SIGNATURE @ entries[:, KIND] + (bias[ROWS] << 16)
    are_alike = not count or signatures.min() == signatures.max()
    masks: dict[tuple[Arithmetic, DType], Any] = {}
    for signature in signatures[:1] if are_alike else dict.fromkeys(signatures.tolist()):
        mask = signatures == signature
        first = _build(listing, int(mask.argmax()))
        types = first.arithmetic, first.out.dtype
        masks[types] = masks[types] | mask if types in masks else mask
        refused = (alpha_traits | beta_traits) & options.refused_traits(first.operand)
        if not isinstance(refused, int) or refused:
            is_wrong |= mask & (refused != 0)
    if is_wrong.any():
        _build(listing, int(is_wrong.argmax()))
        raise AssertionError("the checks of a list and of a product disagree")

    if OUT not in listing.roles:
        for (_, result), mask in masks.items():
            where = slice(None) if are_alike else mask
            out[KIND, where], out[COLUMN_STRIDE, where] = KINDS[result], result.size
        out[ROW_STRIDE] = n * out[COLUMN_STRIDE]
        if listing.buffer_type:
            out[POINTER] = starts_in_buffer(out) & 15
    positions, has_elements = np.arange(count), m * n > 0
    by_types = [
        Pairs(positions, entries, listing.heads, *types)[mask & has_elements]
        for types, mask in masks.items()
    ]
    return list(filter(len, by_types)), out


def _build(listing: Listing, i: int) -> Product:
    """Checks one pair as a ragged product is checked, which words the errors."""
    views: list[Any] = [None] * 4
    for role, entry in enumerate(listing.entries[:, :, i].tolist()):
        if role in listing.roles and (role != BIAS or entry[ROWS]):
            views[role] = view_of(entry, role, listing.call.device)
    has_entries = [True] * 4 + [isinstance(value, np.ndarray) for value in listing.factors]
    stems = zip((*ROLE_NAMES, "alpha", "beta"), has_entries, strict=True)
    texts = (f"{stem}[{i}]" if is_indexed else stem for stem, is_indexed in stems)
    names = product.Names._make((*texts, True))
    alpha, beta, op_a, op_b = (
        value[i].item() if isinstance(value, np.ndarray) else value
        for value in (*listing.factors, *listing.ops)
    )
    a = operands.matrices(views[A], names.a, op_a)
    b = operands.matrices(views[B], names.b, op_b)
    rest = views[OUT], views[BIAS], alpha, beta, listing.result, listing.precision
    return product.build(listing.call, names, a, b, *rest)
