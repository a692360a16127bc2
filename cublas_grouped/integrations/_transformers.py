"""The forward pass of a transformers experts module.

Any release may give experts a step that we have never heard of. So we run only those that consist
of known parts, and leave the others to transformers.
"""

import inspect
import warnings
from functools import cache
from typing import Any

import torch
from transformers import activations
from transformers.integrations import finegrained_fp8, moe

from .._api.routed import moe as layer
from .._arrays import torch_private as private
from .._core.activation import Activation, Function
from .._frameworks.torch_steps import can_compile

_NAME = "cublas_grouped"
_KNOWN_FLAGS = {"is_concatenated", "is_transposed", "has_bias", "has_gate"}
_KNOWN_HOOKS = {"_apply_gate"}
_PROJECTIONS = "gate_up_proj", "up_proj", "down_proj"
_KNOWN_PARTS = {*_PROJECTIONS, *(f"{name}_bias" for name in _PROJECTIONS)}
_KNOWN_PARTS |= {"act_fn", "parametrizations"}
_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

_DEFAULT_GATE = getattr(moe, "_default_apply_gate", object())
_FUNCTIONS: dict[type, Function] = {
    torch.nn.SiLU: "silu",
    torch.nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}
_ACTIVATIONS = {
    kind: (Activation(name, gated=False), Activation(name)) for kind, name in _FUNCTIONS.items()
}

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
    if type(weights).__name__ == "DTensor":
        return "DTensor weights"
    if torch.compiler.is_dynamo_compiling() and not can_compile(()):
        return "torch.compile before PyTorch 2.11"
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
    """An id past the last expert is another rank's, and so adds nothing."""
    first, has_bias = "gate_up_proj" if self.has_gate else "up_proj", self.has_bias
    y = layer(
        hidden_states,
        getattr(self, first),
        self.down_proj,
        top_k_index,
        top_k_weights,
        activation=_activation(self),
        bias_in=getattr(self, f"{first}_bias") if has_bias else None,
        bias_out=self.down_proj_bias if has_bias else None,
        trans_b=not self.is_transposed,
    )
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _activation(experts: Any) -> Any:
    """Ours only where the code that it replaces is known. Otherwise the module's own function."""
    own = experts._apply_gate if experts.has_gate else experts.act_fn
    if experts.has_gate and (
        type(experts)._apply_gate is not _DEFAULT_GATE or "_apply_gate" in vars(experts)
    ):
        return own
    function = experts.act_fn
    known = _ACTIVATIONS.get(type(function))
    if known is None or private.has_hooks(function) or "forward" in vars(function):
        return own
    return known[1 if experts.has_gate else 0]
