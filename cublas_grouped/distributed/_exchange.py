"""What the ranks tell each other: first a header with their counts, and then rows.

A rank with a bad argument still sends its header. So every rank learns of it in the one collective
that all are sure to join, and none is left waiting in a later one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._arrays import torch_private as private
from .._core.dtypes import REAL_NAMES
from .._core.tracing import is_compiling


class Terms(NamedTuple):
    """Holds what all ranks have to agree on, or their collectives would not match."""

    experts: int
    hidden: int
    top_k: int
    tokens_type: int  # as a place in `REAL_NAMES`
    result_type: int
    has_float64_weights: int
    tokens_need_gradient: int
    weights_need_gradient: int
    result_needs_gradient: int


_ANSWERS = "no", "yes"

# How an error calls each of the terms, and their values unless those are plain numbers.
_WORDS = (
    ("the number of experts that each holds", None),
    ("the width of x", None),
    ("top_k", None),
    ("the type of x", REAL_NAMES),
    ("the result's type", REAL_NAMES),
    ("whether expert_weights is float64", _ANSWERS),
    ("whether x needs a gradient", _ANSWERS),
    ("whether expert_weights needs a gradient", _ANSWERS),
    ("whether anything needs a gradient", _ANSWERS),
)
_FAILED = (-1,) * len(Terms._fields)
_COUNTS = 2  # that a header starts with: its tokens, and their slots at the rank that gets it


class Traffic(NamedTuple):
    """Says how many tokens this rank sends to each rank, and how many it receives from each."""

    sent: list[int]
    received: list[int]
    slots: int  # of the received tokens, that name one of this rank's experts


def agree(group: Any, tokens: Any, slots: Any, terms: Terms) -> Traffic:
    """Tells each rank how many `tokens` and `slots` it will get. It raises unless all agree."""
    counts, ranks = torch.column_stack([tokens, slots]), dist.get_world_size(group)
    if is_compiling():
        found = _agree_in_graph(counts, list(terms), group.group_name).tolist()
        for count in found:
            private.check(count >= 0)
    else:
        found = _agree(counts, terms, group)
    return Traffic(found[:ranks], found[ranks:-1], found[-1])


def _swap_headers(counts: Any, terms: Sequence[int], group: Any) -> tuple[Any, Any]:
    """Returns the header for each rank and that from each, as lists. The host waits for them."""
    both = torch.tensor([[[0] * _COUNTS + list(terms)] * len(counts)] * 2, device="cpu")
    both = both.to(counts.device, non_blocking=True)
    leaving, arriving = both
    leaving[:, :_COUNTS] = counts
    dist.all_to_all_single(arriving, leaving, group=group)
    sent, received = both.tolist()
    return sent, received


def _agree(counts: Any, terms: Sequence[int], group: Any) -> list[int]:
    """Returns the fields of the `Traffic`, end to end."""
    sent, received = _swap_headers(counts, terms, group)
    by_rank = [tuple(header[_COUNTS:]) for header in received]
    if failed := [str(rank) for rank, theirs in enumerate(by_rank) if theirs == _FAILED]:
        raise ValueError(
            f"Rank {', '.join(failed)} of the group has a bad argument, which its own error names."
        )
    for (words, names), values in zip(_WORDS, zip(*by_rank, strict=True), strict=True):
        if len(set(values)) > 1:
            listed = ", ".join(names[value] if names else str(value) for value in values)
            raise ValueError(f"The ranks must agree on {words}, but have {listed}, in their order.")
    slots = sum(slots for _, slots, *_ in received)
    return [*(tokens for tokens, *_ in (*sent, *received)), slots]


@torch.library.custom_op("cublas_grouped::agree_on_traffic", mutates_args=())  # type: ignore[untyped-decorator]
def _agree_in_graph(counts: torch.Tensor, terms: Sequence[int], group_name: str) -> torch.Tensor:
    return torch.tensor(_agree(counts, terms, private.group_named(group_name)), device="cpu")


@_agree_in_graph.register_fake  # type: ignore[untyped-decorator]
def _(counts: Any, terms: Sequence[int], group_name: str) -> Any:
    return counts.new_empty(2 * counts.shape[0] + 1, device="cpu")


def fail(group: Any, x: Any, error: Exception) -> Any:
    """Tells the other ranks that this one has a bad argument, and raises its error.

    Under torch.compile both have to wait until the graph runs, so this returns a stand-in for y.
    """
    like = x if isinstance(x, torch.Tensor) else torch.empty(0, device="cpu")
    device = torch.device("cuda") if dist.get_backend(group) == "nccl" else like.device
    counts = torch.zeros((dist.get_world_size(group), _COUNTS), dtype=torch.int64, device=device)
    if is_compiling():
        return like + _fail_in_graph(counts, str(error), group.group_name)
    _swap_headers(counts, _FAILED, group)
    raise error


@torch.library.custom_op("cublas_grouped::fail_on_all_ranks", mutates_args=())  # type: ignore[untyped-decorator]
def _fail_in_graph(counts: torch.Tensor, message: str, group_name: str) -> torch.Tensor:
    _swap_headers(counts, _FAILED, private.group_named(group_name))
    raise ValueError(message)


@_fail_in_graph.register_fake  # type: ignore[untyped-decorator]
def _(counts: Any, message: str, group_name: str) -> Any:
    return counts.new_empty((), device="cpu")


def send(group: Any, arrays: Sequence[Any], sent: list[int], received: list[int]) -> list[Any]:
    """Sends consecutive rows of each array to each rank. Their gradients come back the same way."""
    started = [private.start_all_to_all(x, received, sent, group.group_name) for x in arrays]
    return [private.arrived(x) for x in started]
