"""The forward pass of a transformers experts module.

Any release may give experts a step that we have never heard of. So we run only those that consist
of known parts, and leave the others to transformers.
"""

import inspect
import warnings
from functools import cache
from typing import Any

import torch
from transformers.integrations import finegrained_fp8, moe

from .._api.products import ragged_matmul
from .._arrays import torch_private as private
from ._routing import Routing

_NAME = "cublas_grouped"
_KNOWN_FLAGS = {"is_concatenated", "is_transposed", "has_bias", "has_gate"}
_KNOWN_HOOKS = {"_apply_gate"}
_PROJECTIONS = "gate_up_proj", "up_proj", "down_proj"
_KNOWN_PARTS = {*_PROJECTIONS, *(f"{name}_bias" for name in _PROJECTIONS)}
_KNOWN_PARTS |= {"act_fn", "parametrizations"}
_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

# The decorator's other keywords, each with the value at which it asks for nothing.
_OTHER_FLAGS = {
    name: keyword.default
    for name, keyword in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in {"experts_class", "experts_interface", *_KNOWN_FLAGS}
}


def register() -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register(_NAME, experts_forward)
    finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(_NAME, _fp8_forward)


def experts_forward(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    if unknown := _unknown_part(self):
        _warn(type(self), unknown)
        return _default(moe.ALL_EXPERTS_FUNCTIONS)(self, hidden_states, *args, **kwargs)
    return _forward(self, hidden_states, *args, **kwargs)


def _fp8_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    _warn(type(self), "FP8 weights")
    if self.activation_scheme == "static":  # which only the class's own loop takes
        return inspect.unwrap(type(self).forward)(self, *args, **kwargs)
    return _default(finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)(self, *args, **kwargs)


def _default(implementations: Any) -> Any:
    """What runs a model that names none."""
    return implementations["auto" if "auto" in implementations else "grouped_mm"]


def _unknown_part(experts: Any) -> str | None:
    for name, unused in _OTHER_FLAGS.items():
        if getattr(experts, name, unused) != unused:
            return name
    for name in private.members(experts):
        if name not in _KNOWN_PARTS:
            return str(name)
    weights = experts.down_proj
    if weights.dtype not in _TYPES or not (weights.is_cuda or weights.is_cpu or weights.is_meta):
        return f"{weights.dtype} weights on {weights.device.type}"
    return _unknown_hook(type(experts))  # type: ignore[no-any-return]


# torch.compile runs these two while it traces, and leaves them out of the graph.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unknown_hook(kind: type) -> str | None:
    return _first_unknown_hook(kind)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(kind: type, part: str) -> None:
    _warn_once(kind, part)


@cache
def _first_unknown_hook(kind: type) -> str | None:
    hooks = {name for name in dir(kind) if name.startswith("_apply_")}
    return min(hooks - _KNOWN_HOOKS, default=None)


@cache
def _warn_once(kind: type, part: str) -> None:
    warnings.warn(
        f"{_NAME} does not support {part} in {kind.__name__}, so transformers' own implementation "
        "runs these experts.",
        stacklevel=2,
    )


def _forward(self: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """An id past the last expert is another rank's. Its rows are in no group, so come out zero."""
    routing = Routing.of(top_k_index, self.num_experts, top_k_index.shape[-1])

    def project(x: Any, name: str) -> Any:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        weights, trans_b = getattr(self, name), not self.is_transposed
        return ragged_matmul(x, weights, offsets=routing.offsets, bias=bias, trans_b=trans_b)

    x = routing.spread(hidden_states)
    x = (
        self._apply_gate(project(x, "gate_up_proj"))
        if self.has_gate
        else self.act_fn(project(x, "up_proj"))
    )
    y = project(x, "down_proj") * top_k_weights.flatten()[routing.order, None]
    return routing.collect(y).to(hidden_states.dtype)
