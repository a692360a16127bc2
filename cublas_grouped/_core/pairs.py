"""A list of products as columns of numbers, in which each option is one more column.

It comes in two parts. `Pairs` has all from which a launch is prepared. `Values` has what
may change from one run of that launch to the next.
"""

from collections.abc import Iterable
from ctypes import c_int64
from math import gcd
from operator import mod
from typing import Any, NamedTuple

import numpy as np

from . import columns
from .columns import Column, each, take
from .dtypes import TYPES, Arithmetic, DType
from .problem import View

A, B, OUT, BIAS = range(4)  # the roles of a pair's arrays, which index `Pairs` and `Values`
ROLE_NAMES = ("A_list", "B_list", "out", "bias")

# A kind is the type's place in TYPES, and this bit.
CONJUGATED = 8
KINDS = {dtype: kind for kind, dtype in enumerate(TYPES)}


def type_of(kind: int) -> DType:
    return TYPES[kind % CONJUGATED]


_SIZES = [
    type_of(kind).size if kind % CONJUGATED < len(TYPES) else 1 for kind in range(2 * CONJUGATED)
]


def size_of(kind: Any) -> Any:
    """Returns the bytes of an element, within a formula."""
    return np.take(_SIZES, kind) if type(kind) is np.ndarray else _SIZES[kind]


def _start(address: Any, rows: Any, width: Any, down: Any, across: Any) -> Any:
    return address + (rows - 1) * down * (down < 0) + (width - 1) * across * (across < 0)


def _end(start: Any, rows: Any, width: Any, down: Any, across: Any, size: Any) -> Any:
    return start + ((rows - 1) * down + (width - 1) * across + size) * (rows * width > 0)


class Matrices(NamedTuple):
    """Holds each pair's array of one role. Strides are in bytes.

    A vector is a matrix of one row or column. A pair without a bias has one of no rows.
    """

    addresses: Column  # see `Values`. Those of new results are only as aligned as theirs will be.
    rows: Column
    columns: Column
    row_strides: Column
    column_strides: Column
    kinds: Column
    ranks: Column = 2  # of the caller's arrays
    is_aligned: bool = True  # whether all elements are known to lie at multiples of their size
    whole: View | None = None  # the buffer or the stack that they all lie in, if there is one

    @classmethod
    def of(cls, fields: Iterable[Any], kinds: Column, ranks: Column) -> "Matrices":
        """Makes one from five sequences, of addresses to strides, and finds its alignment."""
        addresses, rows, widths, downs, acrosses = map(tuple, fields)
        if type(kinds) is int:
            is_aligned = gcd(*addresses, *downs, *acrosses) % _SIZES[kinds] == 0
        else:
            sizes = map(_SIZES.__getitem__, kinds)
            is_aligned = not any(map(mod, map(gcd, addresses, downs, acrosses), sizes))
        return cls(addresses, rows, widths, downs, acrosses, kinds, ranks, is_aligned)

    @property
    def shapes_and_strides(self) -> tuple[Column, Column, Column, Column]:
        return self.rows, self.columns, self.row_strides, self.column_strides

    @property
    def placement(self) -> tuple[Column, ...]:
        """Returns the fields that say where each matrix lies: those from addresses to kinds."""
        return self.addresses, *self.shapes_and_strides, self.kinds

    def layout(self) -> tuple[Column, ...]:
        """Returns all that a launch depends on, which of the addresses is their last four bits."""
        return *self.shapes_and_strides, self.kinds, columns.remainders(self.addresses, 16)

    def spans(self) -> tuple[Column, Column]:
        """Returns the address of each array's lowest byte, and the one after its highest."""
        starts, rows, widths, downs, acrosses, kinds = self[:6]
        if columns.smallest(downs) < 0 or columns.smallest(acrosses) < 0:
            starts = each(_start, starts, rows, widths, downs, acrosses)
            downs, acrosses = each(abs, downs), each(abs, acrosses)
        sizes = _SIZES[kinds] if type(kinds) is int else each(size_of, kinds)
        if type(rows) is tuple:  # which lets `each` take its quickest way
            sizes = columns.entries(sizes, len(rows))
        return starts, each(_end, starts, rows, widths, downs, acrosses, sizes)

    def take(self, places: Column) -> "Matrices":
        return Matrices._make(columns.take_from_all(self, places))

    def transposed(self, where: Column = True) -> "Matrices":
        """Returns the transposes, for all pairs or `where` a column says."""
        addresses, rows, widths, downs, acrosses, *rest = self
        if columns.is_shared(where):
            return (
                Matrices._make((addresses, widths, rows, acrosses, downs, *rest)) if where else self
            )
        shapes, strides = (
            columns.swapped(where, rows, widths),
            columns.swapped(where, downs, acrosses),
        )
        return Matrices._make((addresses, *shapes, *strides, *rest))

    def view(self, place: int, device: int) -> View:
        """Returns one pair's matrix."""
        rows, width, down, across = (columns.entry(x, place) for x in self.shapes_and_strides)
        address, kind = columns.entry(self.addresses, place), columns.entry(self.kinds, place)
        layout = (rows, width), (down, across), type_of(kind)
        return View(
            None, address if type(address) is int else 0, *layout, device, kind >= CONJUGATED
        )


class Movable(NamedTuple):
    """Stands for a column of addresses in a buffer that may be replaced between launches."""

    starts: Column  # in bytes
    buffer: c_int64  # its address, which a launch reads when it is made


class Values(NamedTuple):
    """Holds each pair's addresses and factors.

    On the host, a NumPy array may stand for its address.
    """

    a: Column
    b: Column
    out: Column
    bias: Column  # zero where there is none
    alpha: Column
    beta: Column

    def with_out(self, addresses: Column) -> "Values":
        return Values(self.a, self.b, addresses, self.bias, self.alpha, self.beta)

    def take(self, places: Column | None) -> "Values":
        if places is None:
            return self
        if Movable not in map(type, self):
            return Values._make(columns.take_from_all(self, places))
        return Values._make(
            Movable(take(x.starts, places), x.buffer) if type(x) is Movable else take(x, places)
            for x in self
        )


class Totals(NamedTuple):
    """Holds what the choice of a backend and of a kernel needs to know of all pairs together."""

    area: float  # the elements of all products
    work: float  # all multiply-adds
    most_rows: int
    most_columns: int
    longest_k: int
    has_empty: bool  # results
    most_links: int  # of one chain
    results: int  # the chains, and the pairs that are in none

    @classmethod
    def of(cls, a: Matrices, b: Matrices, count: int, heads: Column | None) -> "Totals":
        sizes = columns.sizes_of_products(a.rows, b.columns, a.columns, count)
        most_links, results = (1, count) if heads is None else columns.count_repeats(heads)
        return cls._make((*sizes, most_links, results))


class Pairs(NamedTuple):
    """Holds some pairs of a list, in its order.

    They share their types, and none has an empty result.
    """

    a: Matrices  # as it is multiplied
    b: Matrices
    out: Matrices
    bias: Matrices | None
    length: int
    positions: Column | None  # in the list, or None if these are all of its pairs
    heads: Column | None  # for each pair the first that has its `out`, if any `out` repeats
    reads_out: Column  # where beta is not zero
    arithmetic: Arithmetic
    result: DType
    totals: Totals

    @property
    def operand(self) -> DType:
        return self.arithmetic.operand

    @property
    def extents(self) -> tuple[Column, Column, Column]:
        """Returns the columns of each pair's m, n and k."""
        return self.a.rows, self.b.columns, self.a.columns

    def layout(self) -> tuple[Any, ...]:
        """Returns all that a launch depends on. It can be hashed unless a column is an array."""
        roles = (role and role.layout() for role in (self.a, self.b, self.out, self.bias))
        return (
            *roles,
            self.length,
            self.positions,
            self.heads,
            self.reads_out,
            self.arithmetic,
            self.result,
        )

    def array(self, column: Column) -> Any:
        """Returns a column of these pairs as a NumPy array."""
        return columns.as_array(column, self.length)

    def head_array(self) -> Any:
        """Returns `heads` as an array, in which a pair that is in no chain is its own head."""
        return np.arange(self.length) if self.heads is None else self.array(self.heads)

    def position(self, place: int) -> int:
        return place if self.positions is None else int(self.positions[place])

    def where(self, mask: Column) -> list["Pairs"]:
        """Returns the pairs at which a column is true, as a list of one part or none."""
        places = columns.places_of(mask, self.length)
        if len(places) in (0, self.length):
            return [self] if len(places) else []
        return [self.take(places)]

    def take(self, places: Column) -> "Pairs":
        a, b, count = self.a.take(places), self.b.take(places), len(places)
        heads = (
            None if self.heads is None else columns.first_places(take(self.heads, places), count)
        )
        out, bias = self.out.take(places), self.bias and self.bias.take(places)
        positions = places if self.positions is None else take(self.positions, places)
        options = heads, take(self.reads_out, places), self.arithmetic, self.result
        return Pairs(a, b, out, bias, count, positions, *options, Totals.of(a, b, count, heads))


def link_numbers(heads: columns.Integers) -> columns.Integers:
    """Returns for each pair how many earlier ones have its head."""
    order = heads.argsort(kind="stable")
    links = np.empty_like(heads)
    links[order] = np.arange(len(heads)) - heads[order].searchsorted(heads[order])
    return links
