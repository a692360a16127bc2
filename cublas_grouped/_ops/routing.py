"""Sorts rows by the group that they name, and back. Nothing here reads a value on the host.

Where no framework has to see the work, kernels of ours do it.
"""

from typing import Any, NamedTuple

from .._arrays.namespaces import Namespace
from .._core.dtypes import name_of
from .._runtime import passes


class Routing(NamedTuple):
    """Holds the sorted order of the slots.

    A token has `top_k` slots, each of which names a group or none.
    """

    order: Any  # the slots, by group
    places: Any  # (tokens, top_k): where each slot is in that order
    offsets: Any  # of the groups. The slots that name none lie before and after.

    def spread(self, ns: Namespace, tokens: Any) -> Any:
        """Returns each sorted slot's row of `tokens`."""
        if passes.can_move(ns, tokens, self.places):
            return passes.spread(tokens, self.places, self.places.shape[1])
        return ns.rows(tokens, self.order, self.places.shape[1])

    def sorted(self, ns: Namespace, slots: Any) -> Any:
        """Returns (tokens, top_k) values as a column in the sorted order."""
        return ns.rows(slots.reshape(self.order.shape[0], 1), self.order)

    def restored(self, ns: Namespace, rows: Any) -> Any:
        """Returns sorted rows in the slots' own order."""
        if passes.can_move(ns, rows, self.order):
            return passes.spread(rows, self.order, 1)
        return ns.rows(rows, self.places.reshape(self.order.shape))

    def unsorted(self, ns: Namespace, rows: Any) -> Any:
        """Returns sorted rows in the slots' own order, as (tokens, top_k, n)."""
        return self.restored(ns, rows).reshape(*self.places.shape, rows.shape[1])

    def summed(self, ns: Namespace, rows: Any, weights: Any, wide: str, dtype: str) -> Any:
        """Adds up each token's sorted rows in the type `wide`.

        Without `weights` each counts once.
        """
        if passes.can_compute(ns, rows, *([] if weights is None else [weights])):
            return passes.summed(rows, weights, self, dtype)
        slots = self.unsorted(ns, rows)
        if weights is None:
            return ns.cast(slots.sum(1, dtype=getattr(ns.xp, wide)), dtype)
        weights = self.masked(ns, ns.cast(weights, wide))
        return ns.cast(ns.multiply(slots, weights[:, :, None]).sum(1), dtype)

    def weights_as(self, ns: Namespace, weights: Any, dtype: str) -> Any:
        """Returns the slots' weights as (tokens, top_k) of that type. None stands for ones."""
        if weights is None:
            weights = ns.ones(tuple(self.places.shape), self.places)
        return ns.cast(weights, dtype).reshape(self.places.shape)

    def masked(self, ns: Namespace, slots: Any) -> Any:
        """Returns (tokens, top_k) values with zero in each slot that names no group."""
        is_in_a_group = (self.places >= self.offsets[0]) & (self.places < self.offsets[-1])
        return ns.xp.where(is_in_a_group, slots, 0)

    def with_padding_replaced(self, ns: Namespace, rows: Any) -> Any:
        """Returns the sorted rows, with a real row in the place of each that names no group.

        A user's function may give NaN for a row of zeros. That row's gradient is zero, but zero
        times NaN would still reach the function's parameters. If no row is real, one is made up.
        """
        (count, columns), xp = rows.shape, ns.xp
        if count == 0:
            return rows
        start, end = self.offsets[:1], self.offsets[-1:]
        real = ns.detached(ns.take(rows, xp.where(start < end, start, 0)))
        made_up = ns.cast(ns.arange(columns, start) + 1, "float32") / max(columns, 1)
        stand_in = xp.where(start < end, real, ns.cast(made_up, name_of(rows.dtype)))
        places = ns.arange(count, start)[:, None]
        return xp.where((places >= start) & (places < end), rows, stand_in)


def route(ns: Namespace, ids: Any, groups: int, first: int = 0) -> Routing:
    """Sorts (tokens, top_k) ids, which number the groups from `first`."""
    if passes.can_sort(ns, ids):
        return Routing(*passes.sort(ids, groups, first))
    keys = ns.cast(ids, ns.index_type).reshape(ids.shape[0] * ids.shape[1])
    keys, order = ns.sort(ns.cast(ns.xp.clip(keys - first, -1, groups), "int32"))
    places, offsets = ns.inverse(order).reshape(ids.shape), ns.starts(keys, groups)
    return Routing(ns.cast(order, "int32"), ns.cast(places, "int32"), ns.cast(offsets, "int32"))


def in_order(ns: Namespace, count: int, offsets: Any) -> Routing:
    """Returns the routing of `count` rows that are sorted already, each of which is one slot."""
    order = ns.arange(count, offsets)
    return Routing(order, order[:, None], offsets)
