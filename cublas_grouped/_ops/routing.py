"""Sorts rows by the group that they name, and back. Nothing here reads a value on the host."""

from typing import Any, NamedTuple

from .._arrays.namespaces import Namespace


class Routing(NamedTuple):
    """A token has `top_k` slots, each of which names a group or none."""

    order: Any  # the slots, by group
    places: Any  # (tokens, top_k): where each slot is in that order
    offsets: Any  # of the groups. The slots that name none lie before and after.

    def spread(self, ns: Namespace, tokens: Any) -> Any:
        """Each sorted slot's row of `tokens`."""
        return ns.rows(tokens, self.order, self.places.shape[1])

    def sorted(self, ns: Namespace, slots: Any) -> Any:
        """From (tokens, top_k) to a column."""
        return ns.rows(slots.reshape(self.order.shape[0], 1), self.order)

    def restored(self, ns: Namespace, rows: Any) -> Any:
        """From the sorted order to the slots' own."""
        return ns.rows(rows, self.places.reshape(self.order.shape))

    def unsorted(self, ns: Namespace, rows: Any) -> Any:
        """Likewise, as (tokens, top_k, n)."""
        return self.restored(ns, rows).reshape(*self.places.shape, rows.shape[1])

    def masked(self, ns: Namespace, slots: Any) -> Any:
        """(tokens, top_k), with zero in those that name no group."""
        is_in_a_group = (self.places >= self.offsets[0]) & (self.places < self.offsets[-1])
        return ns.xp.where(is_in_a_group, slots, 0)


def route(ns: Namespace, ids: Any, groups: int, first: Any = None) -> Routing:
    """`ids` is (tokens, top_k), and the groups are numbered from `first`."""
    keys = ns.cast(ids, ns.index_type).reshape(ids.shape[0] * ids.shape[1])
    keys = ns.cast(ns.xp.clip(keys if first is None else keys - first, -1, groups), "int32")
    keys, order = ns.sort(keys)
    offsets = ns.xp.searchsorted(keys, ns.arange(groups + 1, keys))
    places = ns.inverse(order).reshape(ids.shape)
    return Routing(ns.cast(order, "int32"), ns.cast(places, "int32"), offsets)
