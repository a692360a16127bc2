"""Runs a list that is like an earlier one in all but its shapes, addresses and factors.

Much of the host's time for a few pairs goes to decisions that depend only on types: which are
allowed, and what they promote to. This module keeps those from a call that has had the full checks.
It takes the other steps with the same functions as that call, and leaves anything unusual, and the
wording of every error, to the full checks.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._arguments import list_options, list_overlap, list_results, lists
from .._arguments.list_options import Settings, are_defaults
from .._arguments.listing import Listing
from .._arrays.library import NO_RESULTS, Call, Work
from .._backends import select
from .._backends.common import list_staging
from .._core.columns import Column, are_nonzero, is_ever, sizes_of_products
from .._core.dtypes import FLOAT32
from .._core.pairs import BIAS, KINDS, OUT, A, B, Matrices, Pairs, Totals, Values
from .._core.problem import MAX_EXTENT
from .._cuda.device import probe
from . import cache, guard, list_parts

_FORM = slice(Matrices._fields.index("kinds"), None)  # the fields that like lists have in common


def _key(given: Sequence[Any], settings: Settings) -> object:
    """Returns what a list is looked up by."""
    lefts, rights, outs, biases = given
    types = settings.out_dtype, settings.precision, settings.backend
    return lefts[0].dtype, rights[-1].dtype, type(lefts[0]), type(outs), type(biases), types


def multiply_if_alike(given: Sequence[Any], settings: Settings) -> list[Any] | None:
    """Returns the results if an earlier list was like this one, and otherwise None.

    Both operands have to be lists that are not empty.
    """
    if settings.sum_into is not None:
        return None
    try:
        like = cache.find(_key(given, settings))
    except (AttributeError, TypeError):  # an argument is wrong
        return None
    return like and like.multiply(given, settings)  # type: ignore[no-any-return]


def remember(listing: Listing) -> None:
    """Caches a `LikeList` for this list, if its pairs have one type, no casts and a result each."""
    given, settings, call = listing.given, listing.settings, listing.call
    if len(listing.parts) != 1 or listing.sums or call.foreign or not call.library.ordinary_types:
        return
    (pairs,), is_of_lists = listing.parts, all(x is None or type(x) is list for x in given)
    if not is_of_lists or pairs.heads is not None or pairs.positions is not None:
        return
    if pairs.out.ranks == 2 and not list_staging.element_copies(pairs):
        cache.add(_key(given, settings), LikeList(listing))


def _is_usual(totals: Totals) -> bool:
    """Returns whether no result is empty, and no size is one that `lists.parse` has to refuse."""
    longest = max(totals.most_rows, totals.most_columns, totals.longest_k)
    return not totals.has_empty and longest <= MAX_EXTENT and totals.area <= list_results.SAFE_AREA


class LikeList:
    """Runs lists with the types and ranks of an earlier one, and keeps what those decide."""

    def __init__(self, listing: Listing) -> None:
        (pairs,), self._gpu = listing.parts, probe(listing.call.device)
        self._short = select.for_short_lists(pairs, self._gpu, listing.settings.backend)
        self._library, self._device = library, device = listing.call.library, listing.call.device
        self._arithmetic, self._result = pairs.arithmetic, pairs.result
        self._is_same_precision = None
        if pairs.operand is FLOAT32:
            self._is_same_precision = guard.same_precision(library, listing.settings.precision)
        read = (x and library.listed(x[:1], device, True) for x in listing.given)
        self._forms = [x[_FORM] if x and x.is_aligned else None for x in read]

    def multiply(self, given: Sequence[Any], settings: Settings) -> list[Any] | None:
        """Returns the results, or None if the list is not like the earlier one after all."""
        lefts, rights, outs, biases = given
        library, device, count = self._library, self._device, len(lefts)
        if library.binding and library.is_tracing(lefts[:1], ()):
            return None
        if self._is_same_precision and not self._is_same_precision():
            return None

        # Read the arrays. A repeated `out` shows before the operands are read in vain.
        out = bias = None
        if outs is not None and not (
            (out := self._read(outs, OUT, count)) and len(set(out.addresses)) == count
        ):
            return None
        if biases is not None and not (bias := self._read(biases, BIAS, count)):
            return None
        if not (a := library.listed(lefts, device, True)) or a[_FORM] != self._forms[A]:
            return None
        if not (b := library.listed(rights, device, True)) or b[_FORM] != self._forms[B]:
            return None

        # Add the options, and check the shapes.
        factors: Any = None
        has_vectors = a.ranks != 2 or b.ranks != 2
        if has_vectors or not are_defaults(settings):
            if len(rights) != count or not (factors := self._factors(settings, count, out)):
                return None
            a, b = list_options.apply_ops(a, b, settings, count)
        m, n, k = a.rows, b.columns, a.columns
        if k != b.rows or (
            (out or bias) and lists.first_misfit(a, b, out, bias, count) is not None
        ):
            return None
        sizes = sizes_of_products(m, n, k, count)
        tile = self._short and self._short.tile_for(sizes, count)
        if not tile and not _is_usual(totals := Totals._make((*sizes, 1, count))):
            return None
        if cache.is_repeated((a.addresses, b.addresses, settings)):  # for `warm_list`
            return None

        # Launch.
        call, allocation = Call(library, device), NO_RESULTS
        if out:
            list_overlap.check((a, b, out, bias), count, count, 0.0)
            call.outputs.append((library, outs))
        else:
            shapes = list_results.shapes_of(a, b, count) if has_vectors else list(zip(m, n))  # noqa: B905
            allocation = library.list_results(shapes, [self._result] * count, device)
        if self._short and tile:
            work: Any = partial(self._short.launch, a, b, out, bias, factors, tile)
        else:
            work = self._prepare(a, b, out, bias, factors or (1.0, 0.0), totals, settings.backend)
        return call.run(allocation, work) or list(outs)

    def _prepare(
        self,
        a: Matrices,
        b: Matrices,
        out: Matrices | None,
        bias: Matrices | None,
        factors: tuple[Column, Column],
        totals: Totals,
        backend: str,
    ) -> Work:
        """Returns the work of a list that gets its backends as a first one does."""
        (alpha, beta), result, biases = factors, self._result, bias.addresses if bias else 0
        results = out or list_results.contiguous(a.rows, b.columns, KINDS[result])
        options = None, None, are_nonzero(beta), self._arithmetic, result
        pairs = Pairs(a, b, results, bias, totals.results, *options, totals)
        launch = list_parts.launch_of_call([pairs], self._gpu, backend)

        def work(made: Any, stream: Any) -> None:
            outs = out.addresses if out else tuple(made)
            launch(Values(a.addresses, b.addresses, outs, biases, alpha, beta), stream)

        return work

    def _read(self, arrays: list[Any], role: int, count: int) -> Matrices | None:
        found = len(arrays) == count and self._library.listed(arrays, self._device, True)
        return found if found and found[_FORM] == self._forms[role] else None

    def _factors(self, settings: Settings, count: int, out: Matrices | None) -> Any:
        """Returns the columns of alpha and beta, or None if the options need the full checks."""
        if not list_options.has_factors(settings.alpha, settings.beta):
            return 1.0, 0.0
        alpha = list_options.factors(settings.alpha, "alpha", count)
        beta = list_options.factors(settings.beta, "beta", count)
        for factors in alpha, beta:
            if list_options.first_refused(factors, self._arithmetic.operand, count) is not None:
                return None
        return (alpha, beta) if out or not is_ever(beta) else None
