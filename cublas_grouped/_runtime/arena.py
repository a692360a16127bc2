"""Lays the temporaries of a sequence of launches out in one allocation."""

from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from .._backends.common import sorting
from .._core.problem import round_up
from .._cuda.stream import Stream

Parts = TypeVar("Parts", bound=tuple[Any, ...])

_ALIGNMENT = 16  # of each buffer


class Buffer(NamedTuple):
    """Says how large one temporary is. By default it is not needed."""

    bytes_a_slot: int = 0
    more_bytes: int = 0


INDICES = Buffer(4)  # an order of the slots, or its inverse
SORT_WORKSPACE = Buffer(sorting.WORKSPACE_BYTES_A_SLOT, sorting.WORKSPACE_BYTES_MORE)


def offsets_of(groups: int) -> Buffer:
    """Returns the buffer for where each group starts among the sorted slots."""
    return Buffer(0, 4 * (groups + 1))


class Arena(Generic[Parts]):
    """Takes a NamedTuple of `Buffer`s, and gives the same NamedTuple of addresses in each call.

    The memory comes from the caller's allocator. So a CUDA graph keeps all of it, and under JAX it
    is part of the scratch that XLA hands to the call.
    """

    def __init__(self, buffers: Parts) -> None:
        steps = accumulate((each.bytes_a_slot for each in buffers), initial=0)
        gaps = accumulate((round_up(each.more_bytes, _ALIGNMENT) for each in buffers), initial=0)
        *self._starts, (self._bytes_a_slot, self._more_bytes) = zip(steps, gaps, strict=True)
        self._kind = type(buffers)
        self._latest = (-1, -1), buffers  # allocators tend to repeat addresses at each step

    def most_bytes(self, slots: Any) -> Any:
        """Returns a size that is enough for that many slots, whose number may be a symbol."""
        return (slots + _ALIGNMENT) * self._bytes_a_slot + self._more_bytes + _ALIGNMENT

    def borrow(self, stream: Stream, slots: int) -> tuple[object, Parts]:
        """Returns the memory's owner, to be held until the last launch, and the addresses."""
        padded = slots + -slots % _ALIGNMENT
        nbytes = padded * self._bytes_a_slot + self._more_bytes
        owner, start = stream.owner.intermediate(nbytes or _ALIGNMENT, stream)
        made_for, parts = self._latest
        if made_for != (start, padded):
            parts = self._kind._make([start + padded * step + gap for step, gap in self._starts])  # type: ignore[attr-defined]
            self._latest = (start, padded), parts
        return owner, parts
