"""`sum_into`, which says for each pair of a list which result its product is added to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core import columns
from .._core.columns import Column, choose, each, take
from .._core.pairs import CONJUGATED, Matrices
from .._core.problem import MAX_GROUPS
from .._core.tracing import is_compiling
from .blocks import host_integers
from .listing import Listing


class Sums(NamedTuple):
    targets: Column  # for each pair, the number of its result
    results: int
    heads: Column | None  # as in `Pairs`
    firsts: Column  # for each result, its first pair, or -1 if it has none


def read(sum_into: Any, count: int, outs: int | None, are_few: bool) -> Sums:
    """Checks `sum_into` against the numbers of pairs and, if there is one, of entries in `out`.

    Its columns are tuples if the pairs `are_few` enough to have come in a list.
    """
    targets = _integers(sum_into, count, are_few)
    limit = count if outs is None else outs
    if count and not 0 <= columns.smallest(targets) <= columns.largest(targets) < limit:
        is_outside = each(lambda j: (j < 0) | (j >= limit), targets)
        _refuse(targets, columns.places_of(is_outside, count)[0], outs)
    results = outs if outs is not None else columns.largest(targets) + 1 if count else 0
    firsts = columns.first_place_of_each(targets, results)
    if outs is None and count and columns.smallest(firsts) < 0:
        _refuse(targets, int(np.argmax(targets)), outs)
    heads = take(firsts, targets)
    is_chained = columns.total(each(lambda first: first >= 0, firsts), results) < count
    return Sums(targets, results, heads if is_chained else None, firsts)


def _integers(sum_into: Any, count: int, are_few: bool) -> Column:
    if are_few and type(sum_into) in (list, tuple) and list(map(type, sum_into)) == [int] * count:
        return tuple(sum_into)
    if isinstance(sum_into, range) and sum_into[MAX_GROUPS:]:
        raise ValueError(f"sum_into has too many entries: A_list has {count}.")
    try:
        targets = host_integers(sum_into, "sum_into")
    except TypeError as error:
        raise ValueError(str(error)) from None
    if targets.shape != (count,):
        raise ValueError(f"sum_into has shape {targets.shape}, but A_list has {count} entries.")
    return tuple(targets.tolist()) if are_few else targets


def _refuse(targets: Column, place: int, outs: int | None) -> None:
    found = f"sum_into[{place}] is {targets[place]}"
    if targets[place] < 0:
        raise ValueError(f"{found}, but results are numbered from 0.")
    if outs is not None:
        raise ValueError(f"{found}, but out has {outs} entries.")
    missing = min(set(range(len(targets))) - set(columns.entries(targets, len(targets))))
    raise ValueError(
        f"{found}, but no pair has {missing}, so the shape of result {missing} is unknown. Number "
        "the results without gaps, or pass out."
    )


def as_tuple(sum_into: Any, count: int, outs: int | None) -> tuple[int, ...]:
    """Returns the numbers for a framework. Under torch.compile, its operator checks them."""
    if is_compiling():
        return tuple(
            [int(j) for j in (sum_into if isinstance(sum_into, Sequence) else sum_into.tolist())]
        )
    return tuple(read(sum_into, count, outs, are_few=True).targets)


def check_alike(sums: Sums, count: int, what: str, *features: Column) -> None:
    """Raises unless the pairs of each result agree in all these `features`, which `what` names."""
    if sums.heads is None:
        return
    for feature in features:
        if columns.is_shared(feature):
            continue
        place = columns.first_difference(feature, take(feature, sums.heads), count)
        if place is not None:
            raise ValueError(
                f"sum_into adds pairs {sums.heads[place]} and {place} into result "
                f"{sums.targets[place]}, but their products differ in {what}."
            )


def betas_by_pair(sums: Sums, betas: Column, count: int) -> Column:
    """Gives each result's beta to its first pair. The later ones add to what that leaves."""
    betas = take(betas, sums.targets)
    if sums.heads is None or (columns.is_shared(betas) and betas == 1):
        return betas
    return each(lambda beta, head, i: choose(head == i, beta, 1.0), betas, sums.heads, range(count))


def scale_untouched(listing: Listing, outs: Matrices) -> None:
    """Appends a pair with a k of zero for each result that has none, which leaves `beta * out`."""
    assert listing.sums and listing.out
    betas, count, a, b = listing.result_betas, listing.count, listing.a, listing.b
    is_scaled = each(lambda first, beta: (first < 0) & (beta != 1), listing.sums.firsts, betas)
    if not (further := len(places := columns.places_of(is_scaled, listing.sums.results))):
        return

    def joined(first: Column, second: Column) -> Column:
        return columns.joined(first, count, second, further)

    def extended(first: Matrices, second: Matrices) -> Matrices:
        fields = map(joined, first.placement, second.placement)
        return Matrices._make((*fields, 2, first.is_aligned and second.is_aligned, first.whole))

    scaled = outs.take(places)
    kind_a = kind_b = each(lambda kind: kind % CONJUGATED, scaled.kinds)
    if count and all(map(columns.is_shared, (a.kinds, b.kinds, outs.kinds))):
        kind_a, kind_b = a.kinds, b.kinds  # so that one launch will do
    listing.a = extended(a, Matrices(0, scaled.rows, 0, 0, 0, kind_a))
    listing.b = extended(b, Matrices(0, 0, scaled.columns, 0, 0, kind_b))
    listing.out = extended(listing.out, scaled)
    listing.bias = listing.bias and extended(listing.bias, Matrices(0, 0, 0, 0, 0, 0))
    listing.alpha, listing.beta = (
        joined(listing.alpha, 1.0),
        joined(listing.beta, take(betas, places)),
    )
    listing.targets = joined(listing.targets, places)
    if listing.heads is not None:
        listing.heads = joined(listing.heads, range(count, count + further))
    listing.count += further
