"""A list of products as arrays of integers, so that no step has to visit each pair in Python.

It comes in two parts. `Pairs` has the layouts, from which a launch is prepared. `Values` has what
may change from one run of that launch to the next.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import COMPLEX, TYPES, Arithmetic, DType
from .problem import Product, View

Integers = NDArray[np.int64]
Mask = Any  # of booleans. NumPy's own types would have it be a scalar after each reduction.

A, B, OUT, BIAS = range(4)  # the roles of a pair's arrays
ROLE_NAMES = ("A_list", "B_list", "out", "bias")

# An entry describes one matrix. A bias has one row, or is all zeros if the pair has none.
POINTER, ROWS, COLUMNS, ROW_STRIDE, COLUMN_STRIDE, KIND = range(6)
FIELDS = 6

# A kind is the type's place in TYPES, and this bit.
CONJUGATED = 8
KINDS = {dtype: kind for kind, dtype in enumerate(TYPES)}
SIZES = np.resize([dtype.size for dtype in TYPES] + [0, 0], 2 * CONJUGATED)  # by kind

# A row for each pair of the list: the four pointers, and then alpha and beta as complex128.
Values = Integers


def scalars(values: Values) -> NDArray[np.complex128]:
    """A view of alpha and beta."""
    return values.view(np.complex128)[:, 2:]


def entry_of(view: View) -> tuple[int, ...]:
    """Of a matrix or a vector."""
    kind = KINDS[view.dtype] | CONJUGATED * view.conjugated
    return view.pointer, *(1, *view.shape)[-2:], *(0, *view.strides)[-2:], kind


def view_of(entry: list[int], role: int, device: int) -> View:
    pointer, rows, columns, row_stride, column_stride, kind = entry
    dtype, conjugated = TYPES[kind % CONJUGATED], kind >= CONJUGATED
    if role == BIAS:
        return View(None, pointer, (columns,), (column_stride,), dtype, device, conjugated)
    strides = row_stride, column_stride
    return View(None, pointer, (rows, columns), strides, dtype, device, conjugated).normalized()


@dataclass(frozen=True, eq=False)
class Pairs:
    """Some pairs of a list, in its order. They share their types, and none has an empty result."""

    positions: Integers  # in the list
    entries: Integers  # by role, field and pair. A pointer has only its last four bits.
    heads: Integers | None  # the first position that has the same `out`, if any `out` repeats
    arithmetic: Arithmetic
    result: DType

    @property
    def operand(self) -> DType:
        return self.arithmetic.operand

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, mask: Mask) -> "Pairs":
        if mask.all():
            return self
        heads = None if self.heads is None else self.heads[mask]
        entries = self.entries[..., mask]
        return replace(self, positions=self.positions[mask], entries=entries, heads=heads)

    @property
    def extents(self) -> tuple[Integers, Integers, Integers]:
        """m, n and k."""
        return self.entries[A, ROWS], self.entries[B, COLUMNS], self.entries[A, COLUMNS]

    @cached_property
    def totals(self) -> tuple[float, float, int]:
        """The elements of all results, all multiply-adds, and the longest k."""
        m, n, k = self.extents
        areas = m * n.astype(float)
        return float(areas.sum()), float(areas @ k), int(k.max())

    def head_indices(self) -> Integers:
        """For each of these pairs, the first of them that has its `out`."""
        return (
            np.arange(len(self)) if self.heads is None else self.positions.searchsorted(self.heads)
        )

    def unchained(self) -> "Pairs":
        return replace(self, heads=None)

    def rounds(self) -> list["Pairs"]:
        """Parts to be run one after another, in none of which an `out` repeats."""
        if self.heads is None:
            return [self]
        alone, links = self.unchained(), link_numbers(self.heads)
        return [alone[links == link] for link in range(links.max() + 1)]

    def products(self, values: Values, device: int) -> list[Product]:
        """For backends that take a pair at a time."""
        entries = self.entries.transpose(2, 0, 1).copy()
        mine = values[self.positions]
        entries[:, :, POINTER] = mine[:, :4]
        factors: Any = scalars(mine) if self.operand in COMPLEX else scalars(mine).real
        return [
            Product(
                view_of(a, A, device),
                view_of(b, B, device),
                view_of(out, OUT, device),
                view_of(bias, BIAS, device) if bias[ROWS] else None,
                alpha,
                beta,
                self.arithmetic,
            )
            for (a, b, out, bias), (alpha, beta) in zip(
                entries.tolist(), factors.tolist(), strict=True
            )
        ]


def link_numbers(heads: Integers) -> Integers:
    """For each pair, how many earlier ones have its head."""
    order = heads.argsort(kind="stable")
    links = np.empty_like(heads)
    links[order] = np.arange(len(heads)) - heads[order].searchsorted(heads[order])
    return links


def in_order(by_types: list[Pairs]) -> list[Pairs]:
    """If pairs of different types add to one matrix, they have to run a link at a time."""
    heads = [pairs.heads for pairs in by_types if pairs.heads is not None]
    if len(heads) < 2 or sum(len(np.unique(h)) for h in heads) == len(np.unique(np.hstack(heads))):
        return by_types
    positions = np.concatenate([pairs.positions for pairs in by_types])
    order, links = positions.argsort(), np.zeros(positions.max() + 1, np.int64)
    links[positions[order]] = link_numbers(np.concatenate(heads)[order])
    parts = (
        pairs.unchained()[links[pairs.positions] == link]
        for link in range(links.max() + 1)
        for pairs in by_types
    )
    return list(filter(len, parts))


Column = Any  # a list of integers. For `Blocks` it is an array, or one integer for all.


class Columns(NamedTuple):
    """The entries of some matrices of one type, field by field."""

    pointers: Column
    rows: Column
    columns: Column
    row_strides: Column
    column_strides: Column
    dtype: DType
    device: int
    conjugated: bool = False


class PlainList(NamedTuple):
    """A list of one type, with one value for each option, that needs no copy and has no chain."""

    a: Columns  # as they are multiplied
    b: Columns
    out: Columns | None  # its rows are contiguous
    bias: Columns | None
    m: Column
    n: Column
    k: Column
    alpha: complex
    beta: complex
    arithmetic: Arithmetic
    result: DType
