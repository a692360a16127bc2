"""Sorts rows by their group, and back.

Indexing would do that too, but its gradient sorts again or adds with atomics. Each of these two
steps is the other's gradient.
"""

from typing import Any, NamedTuple

import torch


class Routing(NamedTuple):
    """Each row goes to `fan_out` groups, which gives as many slots."""

    order: Any  # the slots, by group
    places: Any  # where each slot is in that order
    offsets: Any  # of the groups. Slots with an id outside them lie before or after.
    fan_out: int

    @classmethod
    def of(cls, ids: Any, groups: int, fan_out: int = 1) -> "Routing":
        ordered, order = ids.flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=ids.device)
        )
        return cls(order, places, offsets_of(ordered, groups), fan_out)

    def spread(self, rows: Any) -> Any:
        return _Spread.apply(rows, self.order, self.places, self.fan_out)

    def collect(self, slots: Any) -> Any:
        """Adds up each row's slots."""
        return _Collect.apply(slots, self.order, self.places, self.fan_out)


def offsets_of(sorted_ids: Any, groups: int) -> Any:
    bounds = torch.arange(groups + 1, device=sorted_ids.device)
    return torch.searchsorted(sorted_ids.contiguous(), bounds)


class _Step(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, order, places, ctx.fan_out = inputs
        ctx.save_for_backward(order, places)


class _Spread(_Step):
    @staticmethod
    def forward(rows: Any, order: Any, places: Any, fan_out: int) -> Any:
        return rows[order // fan_out]

    @staticmethod
    def backward(ctx: Any, slots: Any) -> Any:
        return _Collect.apply(slots, *ctx.saved_tensors, ctx.fan_out), None, None, None


class _Collect(_Step):
    @staticmethod
    def forward(slots: Any, order: Any, places: Any, fan_out: int) -> Any:
        if fan_out == 1:
            return slots[places]
        return slots[places.view(-1, fan_out)].sum(1, dtype=slots.dtype)

    @staticmethod
    def backward(ctx: Any, rows: Any) -> Any:
        return _Spread.apply(rows, *ctx.saved_tensors, ctx.fan_out), None, None, None
