"""A layer whose experts are spread over the ranks of a `torch.distributed` group."""

from typing import Any

import torch
import torch.distributed as dist

from .._api import layers
from .._arrays.namespaces.torch import NAMESPACE
from .._core.errors import require_version
from .._core.tracing import is_compiling

require_version("PyTorch", torch.__version__, (2, 11), "with cublas_grouped.distributed ")

from . import _exchange, _share  # noqa: E402 - an older release would fail in them
from ._copies import Copies  # noqa: E402

__all__ = ["moe"]


def moe(
    x: Any,
    w_in: Any,
    w_out: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    group: Any = None,
    **options: Any,
) -> Any:
    """Computes `cublas_grouped.moe` on all ranks' experts, of which each holds an equal share.

    Every rank of the group has to call it, and later to run its backward pass. A token travels once
    to each rank that has any of its experts. The host waits for the GPU once, to learn how many do.

    Args:
        x: This rank's tokens, of which it may have none.
        w_in: This rank's experts, which follow those of the rank before. It may also be a `DTensor`
            that is `Shard(0)` on one axis of its mesh, and so may each other array of the experts.
        w_out: Likewise.
        expert_ids: They count the experts of all ranks.
        expert_weights: As in `cublas_grouped.moe`.
        group: By default that of the `DTensor`s' sharded axis, or else the default group.
        **options: Those of `cublas_grouped.moe`, except `first_expert`.

    Returns:
        The layer's result for this rank's tokens.

    Raises:
        TypeError, ValueError: On every rank, for a bad argument on any of them.

    Example:
        >>> import torch
        >>> from cublas_grouped import distributed
        >>> store = torch.distributed.HashStore()
        >>> torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        >>> w, ids = torch.eye(2)[None], torch.tensor([[0]])
        >>> distributed.moe(torch.ones(1, 2), w, 3 * w, ids, torch.ones(1, 1), activation="relu")
        tensor([[3., 3.]])
        >>> torch.distributed.destroy_process_group()
    """
    group = _share.group_of(group, w_in, w_out, options)
    try:
        share = _share.checked(group, x, w_in, w_out, expert_ids, expert_weights, options)
    except Exception as error:
        return _exchange.fail(group, x, error)
    ranks, top_k = dist.get_world_size(group), share.ids.shape[1]

    # Find out how many tokens go from each rank to each other.
    slots_by_rank = _slots_by_rank(share, ranks)
    travelling = Copies.for_ranks(slots_by_rank > 0, top_k)
    routing = _side_by_side(share.ids, share.weights, ranks * share.experts)
    traffic = _exchange.agree(group, travelling.counts(), slots_by_rank.sum(0), share.terms)

    # Send them, each with its ids and their weights. The GPU is idle until the layer starts.
    travelling = travelling.limited_to(sum(traffic.sent))
    leaving = travelling.spread(share.tokens), travelling.of_tokens(routing)
    rows, routing = _exchange.send(group, leaving, traffic.sent, traffic.received)
    ids, weights = routing.split(top_k, 1)
    ids, weights = ids.long(), weights.contiguous()

    # Multiply them here, and add up what comes back.
    first = dist.get_rank(group) * share.experts
    if _are_mostly_foreign(traffic, top_k, ranks):
        results = _on_own_slots(share, rows, ids - first, weights, traffic.slots)
    else:
        results = layers.moe(rows, *share.stacks, ids, weights, first_expert=first, **share.options)
    (returned,) = _exchange.send(group, [results], traffic.received, traffic.sent)
    y = travelling.summed(returned)
    return y if x.ndim == 2 else y.view(x.shape)


def _slots_by_rank(share: _share.Share, ranks: int) -> Any:
    """Returns, as (tokens, ranks), how many of each token's slots name an expert of each rank."""
    owners = share.ids // share.experts
    return (owners[:, :, None] == NAMESPACE.arange(ranks, owners)).sum(1)


def _side_by_side(ids: Any, weights: Any, experts: int) -> Any:
    """Returns each token's ids and then their weights in one type, so that one message has both."""
    needs_float64 = weights.dtype == torch.float64 or experts > 1 << 24
    dtype = "float64" if needs_float64 else "float32"
    return torch.cat([NAMESPACE.cast(ids, dtype), NAMESPACE.cast(weights, dtype)], 1)


def _are_mostly_foreign(traffic: _exchange.Traffic, top_k: int, ranks: int) -> bool:
    """Returns whether most slots of the tokens that arrive are other ranks', or are padding.

    A compiled graph cannot branch on counts, and goes by what even routing would give.
    """
    return ranks > 2 if is_compiling() else 2 * traffic.slots < sum(traffic.received) * top_k


def _on_own_slots(share: _share.Share, rows: Any, ids: Any, weights: Any, slots: int) -> Any:
    """Runs the layer with a row for each of this rank's slots, so that no other takes memory."""
    own = Copies.for_slots((ids >= 0) & (ids < share.experts)).limited_to(slots)
    routing = own.of_slots(ids), own.of_slots(weights)
    return own.summed(layers.moe(own.spread(rows), *share.stacks, *routing, **share.options))
