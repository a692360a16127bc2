"""Quantizes the experts of a model in place."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from ..._api.quantized import quantize
from .._torch.tensor import QuantizedTensor, quantized
from . import packed
from .modules import NAME, experts_in, parts_with, projections_of, unknown_part, unknown_weights
from .quantizer import PackedExpertsConfig, PackedExpertsQuantizer


def quantize_experts(model: Any, format: Any, block: Any) -> Any:
    """Does the work of the public function of that name."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}, but must be a model of transformers.")
    quantize(torch.zeros(1, 1, 1, device="cpu"), format, block=block)  # which checks the two
    if not (layers := experts_in(model)):
        raise ValueError(f"{type(model).__name__} has no experts that take an implementation.")
    quantizer = getattr(model, "hf_quantizer", None)
    if not (quantizer is None or isinstance(quantizer, PackedExpertsQuantizer)):
        raise ValueError(f"The model is quantized already, by {type(quantizer).__name__}.")
    for path, experts in layers.items():
        if reason := _reason_against(experts):
            raise ValueError(f"{path} cannot be quantized: it has {reason}.")

    model.set_experts_implementation(NAME)
    PackedExpertsQuantizer(PackedExpertsConfig({}, None)).postprocess_model(model)
    for experts in tqdm(layers.values(), desc="Quantizing experts"):
        for name in projections_of(experts):
            dense, is_transposed = getattr(experts, name), not experts.is_transposed
            weights = quantized(dense.mT if is_transposed else dense, format, block)
            tensor = QuantizedTensor.of(weights, is_transposed)
            setattr(experts, name, torch.nn.Parameter(tensor, requires_grad=False))
    return model


def _reason_against(experts: Any) -> str | None:
    """Returns what keeps one layer's experts from being quantized, if anything."""
    if unknown := unknown_part(experts, parts_with()):
        return f"{unknown}, which {NAME} does not support"
    for name in projections_of(experts):
        weights = getattr(experts, name).detach()
        if isinstance(weights, QuantizedTensor):
            return f"{name} in {weights.stored_as} already"
        if weights.is_meta or packed.is_borrowing(experts):
            return f"a {name} that is offloaded, sharded or on the meta device"
        if unknown := unknown_weights(weights):
            return unknown
        if weights.numel() and not torch.stack(weights.aminmax()).float().isfinite().all():
            return f"NaN or Inf in {name}"
    return None
