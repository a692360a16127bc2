"""Runs a layer on SonicMoE, with the routing given.

Its public top-k layer includes the router, and its public layer for any routing has a slower sort
and sum. So this calls the three steps that follow the router in the first of those.
"""

from collections.abc import Sequence

import torch
from sonicmoe import functional
from sonicmoe.enums import ActivationType


def interleaved(w_in: torch.Tensor) -> torch.Tensor:
    """Returns (E, 2I, H) weights whose gate's rows alternate with up's, as SonicMoE prefers."""
    return w_in.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def run(
    matrices: Sequence[torch.Tensor], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Takes an `interleaved` w_in, int32 ids and float32 weights."""
    w_in, w_out = (w.permute(1, 2, 0) for w in matrices)
    (tokens, top_k), slots, experts = ids.shape, ids.numel(), w_in.shape[2]
    sizes, offsets = ids.new_empty(experts), ids.new_empty(experts + 1)
    sort = [ids.new_empty(slots) for _ in range(3)]
    functional.TC_topk_router_metadata_triton(ids, experts, sizes, offsets, *sort)

    shared = *sort, None, False, ActivationType.SWIGLU  # each token has top_k slots
    activated, h = functional._UpProjection.apply(
        x, w_in, None, offsets, slots, top_k, *shared, not x.requires_grad, False
    )
    return functional._DownProjection.apply(
        activated, h, w_out, None, weights, offsets, tokens, top_k, *shared
    )
