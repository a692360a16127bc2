"""Finds the types in which each pair of a list is multiplied, and sorts the pairs by them."""

from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from .._arrays import numpy
from .._arrays.library import Call
from .._core import columns
from .._core.columns import Column, choose, each
from .._core.dtypes import DType
from .._core.pairs import CONJUGATED, Pairs, link_numbers, type_of
from .._core.problem import HOST, View
from . import product
from .listing import Listing

_ABSENT = CONJUGATED - 1  # a kind that no type has
_NAMES = product.Names("", "", "", "", "", "", False)


class Types(NamedTuple):
    operand: DType
    result: DType


@lru_cache(maxsize=1024)
def _types(a: int, b: int, out: int, bias: int, wanted: DType | None) -> Types | None:
    """Applies the rules of one product to these kinds. It returns None if they are refused."""
    kinds = a, b, out, bias
    shapes = (1, 1), (1, 1), (1, 1), (1,)
    views: list[Any] = [
        None if kind == _ABSENT else View.contiguous(None, 0, shape, type_of(kind), HOST)
        for kind, shape in zip(kinds, shapes, strict=True)
    ]
    left, right, written, added = views
    try:
        call = Call(numpy.LIBRARY, HOST)
        built = product.build(call, _NAMES, left, right, written, added, 1, 0, wanted, None)
    except TypeError:
        return None
    return Types(built.operand, built.out.dtype)


def by_pair(listing: Listing, wanted: DType | None) -> Types | list[Types | None] | None:
    """Returns the types of all pairs, or else a list with each one's. None stands for a refusal."""
    a, b, out, bias, count = listing.a, listing.b, listing.out, listing.bias, listing.count
    out_kinds, bias_kinds = out.kinds if out else _ABSENT, bias.kinds if bias else _ABSENT
    if bias and columns.has_zero(bias.rows):
        bias_kinds = each(choose, bias.rows, bias_kinds, _ABSENT)
    if type(a.kinds) is type(b.kinds) is type(out_kinds) is type(bias_kinds) is int:
        return _types(a.kinds, b.kinds, out_kinds, bias_kinds, wanted)
    kinds = (columns.entries(x, count) for x in (a.kinds, b.kinds, out_kinds, bias_kinds))
    found = list(map(_types, *kinds, repeat(wanted)))
    return found[0] if found.count(found[0]) == count else found


def in_order(by_types: list[Pairs], heads: Column, count: int) -> list[Pairs]:
    """Returns parts to be run in turn. Types that add to one matrix run a link at a time."""
    if len(by_types) < 2:
        return by_types
    heads = columns.as_array(heads, count)
    positions = [np.asarray(pairs.positions) for pairs in by_types]
    chains = [np.unique(heads[some]) for some in positions]
    if sum(map(len, chains)) == len(np.unique(np.concatenate(chains))):
        return by_types
    links = link_numbers(heads)
    return [
        part
        for link in range(links.max() + 1)
        for pairs, some in zip(by_types, positions, strict=True)
        for part in pairs.where(links[some] == link)
    ]
