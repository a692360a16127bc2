"""The forward pass of a transformers experts module."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers.integrations import finegrained_fp8, moe

from ..._api.layers import moe as layer
from ..._core.locks import once
from . import adapters, fp8, packed
from .gates import activation_of
from .modules import (
    DENSE_PARTS,
    NAME,
    is_dtensor,
    is_experts,
    parts_with,
    projections_of,
    unknown_part,
    unknown_weights,
)

_FP8_PARTS = parts_with(*packed.FP8_ENDINGS, "_activation_scale")
_MXFP4_PARTS = parts_with(*packed.MXFP4_ENDINGS)


@once
def register() -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
    finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _fp8_forward)
    fp8.extend_quantizer()
    adapters.extend_peft(_runs_projection)


def _unknown(experts: Any) -> str | None:
    """Returns what keeps us from running the experts, if anything does."""
    if packed.is_mxfp4(experts):
        return unknown_part(experts, _MXFP4_PARTS)
    if not isinstance(experts, finegrained_fp8.FP8Experts):
        return unknown_part(experts, DENSE_PARTS) or unknown_weights(experts.down_proj)
    unknown = "DTensor weights" if is_dtensor(experts.down_proj) else None
    return unknown or unknown_part(experts, _FP8_PARTS) or packed.unsupported(experts)


def _runs_projection(module: Any, name: str) -> bool:
    """Returns whether a module is experts that our hook runs, with a projection of that name."""
    if not (is_experts(module) and module.config._experts_implementation == NAME):
        return False
    return name in projections_of(module) and not _unknown(module)


def experts_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs dense, packed or MXFP4 experts, or leaves dense ones to transformers."""
    is_mxfp4 = packed.is_mxfp4(self)
    if not (unknown := _unknown(self)):
        return _forward(self, packed.weights_of if is_mxfp4 else getattr, *args, **kwargs)
    if is_mxfp4:
        raise ValueError(f"{NAME} does not support {unknown} in MXFP4 experts.")
    _warn(type(self), unknown)
    return _default(moe.ALL_EXPERTS_FUNCTIONS)(self, *args, **kwargs)


def _fp8_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs transformers' FP8 experts, or leaves them to it."""
    if not (unknown := _unknown(self)):
        return _forward(self, packed.weights_of, *args, **kwargs)
    _warn(type(self), unknown)
    packed.unpack(self)
    if self.activation_scheme == "static":  # which only the class's own loop takes
        return inspect.unwrap(type(self).forward)(self, *args, **kwargs)
    return _default(finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)(self, *args, **kwargs)


def _default(implementations: Any) -> Any:
    """Returns the implementation that transformers runs for a model which names none."""
    return implementations["auto" if "auto" in implementations else "grouped_mm"]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(kind: type, part: str) -> None:
    """Warns once. torch.compile runs this while it traces, and leaves it out of the graph."""
    _warn_once(kind.__name__, part)


@cache
def _warn_once(class_name: str, part: str) -> None:
    warnings.warn(
        f"{NAME} does not support {part} in {class_name}, so transformers' own implementation "
        "runs these experts.",
        stacklevel=2,
    )


def _forward(
    self: Any, weights_of: Callable[[Any, str], Any], hidden_states: Any, top_k_index: Any,
    top_k_weights: Any,
) -> Any:  # fmt: skip
    """Runs the experts as one layer.

    An id past the last expert is another rank's, and so adds nothing.
    """
    (first, second), has_bias = projections_of(self), self.has_bias
    y = layer(
        hidden_states,
        adapters.adapted(self, first, weights_of(self, first)),
        adapters.adapted(self, second, weights_of(self, second)),
        top_k_index,
        top_k_weights,
        activation=activation_of(self),
        bias_in=getattr(self, f"{first}_bias") if has_bias else None,
        bias_out=self.down_proj_bias if has_bias else None,
        trans_b=not self.is_transposed,
    )
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
