"""Runs a layer on Humming, in the steps that vLLM takes, but without vLLM's Python.

The sort is vLLM's kernel. Humming does both products, the activation and the rounding of the rows.
The weighted sum is a Triton kernel with a block for each token, as vLLM's is.
"""

import json
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

import cublas_grouped as cg

_BY_INDEX = json.dumps({"gemm_type": "indexed"})
_SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "b * __fdividef(a, 1.f + __expf(-a))",
}


@cache
def _vllm_operators() -> Any:
    (folder,) = find_spec("vllm").submodule_search_locations
    torch.ops.load_library(Path(folder, "_moe_C_stable_libtorch.abi3.so"))
    return torch.ops._moe_C


def _sorted_slots(ids: torch.Tensor, experts: int, tile_rows: int) -> dict[str, torch.Tensor]:
    """Returns the slots by expert, with each expert's padded to whole tiles."""
    most = min(ids.numel() + experts * (tile_rows - 1), ids.numel() * tile_rows)
    lengths = {"sorted_ids": most, "expert_ids": -(-most // tile_rows), "num_tokens_padded": 1}
    sort = {name: ids.new_empty(length) for name, length in lengths.items()}
    _vllm_operators().moe_align_block_size(ids, experts, tile_rows, *sort.values(), None, None)
    return sort


@triton.jit
def _sum_slots(
    rows: tl.tensor, weights: tl.tensor, y: tl.tensor,
    top_k: tl.constexpr, hidden: tl.constexpr, width: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0), tl.arange(0, width)
    total = tl.zeros((width,), tl.float32)
    for choice in tl.static_range(top_k):
        slot = token * top_k + choice
        row = tl.load(rows + slot * hidden + columns, columns < hidden)
        total += row.to(tl.float32) * tl.load(weights + slot)
    tl.store(y + token * hidden + columns, total, columns < hidden)


def _converted(weights: cg.QuantizedWeights, rounds_rows: bool) -> HummingLayer:
    """Returns one product's weights in Humming's own layout."""
    (experts, k, n), (codes, scales) = weights.shape, weights.to_packed()
    if weights.format == "mxfp4":  # whose rows have one scale each, which is quicker
        config, rows = {"quant_method": "mxfp4"}, {"dtype": "float8e4m3"}
        tensors = {"weight": codes.flatten(2), "weight_scale": scales}
    else:
        config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        rows = {"dtype": "float8e4m3", "group_size": 128}
        tensors = {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}
    with torch.device("cuda"):
        layer = HummingLayer(
            n, k, config, rows if rounds_rows else None, num_experts=experts,
            torch_dtype=torch.bfloat16,
        )  # fmt: skip
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


class Layer:
    """Holds a layer's weights. A call takes int32 ids and float32 weights."""

    def __init__(self, matrices: Sequence[cg.QuantizedWeights], rounds_rows: bool) -> None:
        self._up, self._down = (_converted(w, rounds_rows) for w in matrices)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        (tokens, hidden), top_k, slots, sorts = x.shape, ids.shape[1], ids.numel(), {}

        def multiply(layer: HummingLayer, rows: Any, repeats: int, **activation: str) -> Any:
            config = layer.humming_config
            by_slots = get_heuristics_config(config, gemm_type="indexed")
            tuning = next(each for low, high, each in by_slots if low < slots <= high)
            if (tile_rows := tuning["block_shape"][0]) not in sorts:
                sorts[tile_rows] = _sorted_slots(ids, layer.num_experts, tile_rows)
            rows, of_blocks, of_rows = may_process_input(config, rows, **activation)
            scales = of_rows if of_blocks is None else of_blocks
            return layer(
                rows, x.new_empty(slots, layer.shape_n), scales, top_k=repeats, valid_shape_m=slots,
                compute_config=_BY_INDEX, tuning_config=tuning, **sorts[tile_rows],
            )  # fmt: skip

        results = multiply(self._down, multiply(self._up, x, top_k), 1, **_SWIGLU)
        y, width = torch.empty_like(x), triton.next_power_of_2(hidden)
        _sum_slots[tokens,](results, weights, y, top_k, hidden, width, num_warps=16)
        return y
