"""Copies each token to some rows, and adds such rows up by token. Each is the other's gradient.

PyTorch's own gradient of picking rows adds with atomics, so that its bits would not repeat.
"""

from typing import Any, NamedTuple

import torch

from .._arrays.namespaces.torch import NAMESPACE
from .._core.dtypes import name_of
from .._ops.routing import Routing, route
from .._runtime import passes


class Copies(NamedTuple):
    """Says which tokens have copies, and in what order.

    Each token has a few slots. Those that get a copy are sorted first, and the others are cut off.
    """

    order: Any
    places: Any
    offsets: Any
    tokens: Any  # that each copy is of

    @classmethod
    def _of(cls, keys: Any, groups: int) -> "Copies":
        """Sorts slots by their keys. One whose key is `groups` gets no copy."""
        order, places, offsets = route(NAMESPACE, keys, groups)
        return cls(order, places, offsets, order // max(keys.shape[1], 1))

    @classmethod
    def for_ranks(cls, is_needed: Any, most: int) -> "Copies":
        """Gives a token a copy for each rank that needs it, which are `most` ranks or fewer."""
        ranks = is_needed.shape[1]
        keys = torch.where(is_needed, torch.arange(ranks, device=is_needed.device), ranks)
        return cls._of(keys.topk(most, largest=False).values if most < ranks else keys, ranks)

    @classmethod
    def for_slots(cls, is_own: Any) -> "Copies":
        """Gives a token a copy for each of its slots that `is_own`."""
        return cls._of((~is_own).int(), 1)

    def counts(self) -> Any:
        """Returns how many copies there are for each key."""
        return self.offsets[1:] - self.offsets[:-1]

    def limited_to(self, count: int) -> "Copies":
        """Cuts off the slots that get no copy, once the host knows how many do get one."""
        order, tokens = self.order.narrow(0, 0, count), self.tokens.narrow(0, 0, count)
        return Copies(order, self.places, self.offsets, tokens)

    def spread(self, tokens: Any) -> Any:
        """Returns the copies of these tokens."""
        return _Spread.apply(tokens, *self)

    def summed(self, rows: Any) -> Any:
        """Returns the sum of each token's rows."""
        return _Summed.apply(rows, *self)

    def of_tokens(self, values: Any) -> Any:
        """Returns the copies of values that each get a gradient from only one of their copies."""
        return values.index_select(0, self.tokens)

    def of_slots(self, values: Any) -> Any:
        """Returns a column with the value of each copy's slot."""
        return values.flatten().index_select(0, self.order)[:, None]


class _Spread(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tokens: Any, *copies: Any) -> Any:
        ctx.save_for_backward(*copies)
        return tokens.index_select(0, Copies(*copies).tokens)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        return Copies(*ctx.saved_tensors).summed(dy), None, None, None, None


class _Summed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, rows: Any, *copies: Any) -> Any:
        ctx.save_for_backward(*copies)
        order, places, offsets, _ = copies
        if passes.can_compute(NAMESPACE, rows):
            return passes.summed(rows, None, Routing(order, places, offsets), name_of(rows.dtype))
        with_zeros = torch.nn.functional.pad(rows, (0, 0, 0, 1))
        slots = with_zeros[torch.minimum(places, offsets[-1])]
        total = slots.sum(1, dtype=torch.promote_types(rows.dtype, torch.float32))
        return NAMESPACE.cast(total, name_of(rows.dtype))

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        return Copies(*ctx.saved_tensors).spread(dy), None, None, None, None
