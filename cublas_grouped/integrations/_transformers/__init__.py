"""The forward pass of a transformers experts module.

Any release may give experts a step that we have never heard of. So we run only those that consist
of known parts, and leave the others to transformers.
"""

import inspect
import warnings
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.integrations import finegrained_fp8, moe

from ..._api.routed import moe as layer
from ..._arrays import torch_private as private
from ..._frameworks.torch_steps import can_compile
from . import packed
from .gates import activation_of
from .packed import FP8_ENDINGS, MXFP4_ENDINGS, NAME

_KNOWN_FLAGS = {"is_concatenated", "is_transposed", "has_bias", "has_gate"}
_KNOWN_HOOKS = {"_apply_gate"}
_PROJECTIONS = "gate_up_proj", "up_proj", "down_proj"
_DENSE, _FP8, _MXFP4 = (  # the parts that each kind of experts may have
    {"act_fn", *others, *(name + end for name in _PROJECTIONS for end in ("", "_bias", *endings))}
    for endings, others in (
        ((), ["parametrizations"]),
        ((*FP8_ENDINGS, packed.BUFFER, "_activation_scale"), []),
        ((*MXFP4_ENDINGS, packed.BUFFER), []),
    )
)
_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

# The decorator's other keywords, each with the value at which it asks for nothing.
_OTHER_FLAGS = {
    name: keyword.default
    for name, keyword in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in {"experts_class", "experts_interface", *_KNOWN_FLAGS}
}

# A parametrization, such as PEFT's, gives a module a new class in every step. None may be kept.
_unknown_hooks: WeakKeyDictionary[type, str | None] = WeakKeyDictionary()


def register() -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
    finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _fp8_forward)


def experts_forward(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    if packed.is_mxfp4(self):
        if unknown := _unknown_part(self, _MXFP4):
            raise ValueError(f"{NAME} does not support {unknown} in MXFP4 experts.")
        return _forward(self, MXFP4_ENDINGS, hidden_states, *args, **kwargs)
    if unknown := _unknown_part(self, _DENSE) or _unknown_weights(self.down_proj):
        _warn(type(self), unknown)
        return _default(moe.ALL_EXPERTS_FUNCTIONS)(self, hidden_states, *args, **kwargs)
    return _forward(self, None, hidden_states, *args, **kwargs)


def _fp8_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (unknown := _unknown_part(self, _FP8) or packed.unsupported(self, _projections(self))):
        return _forward(self, FP8_ENDINGS, *args, **kwargs)
    _warn(type(self), unknown)
    packed.unpack(self)
    if self.activation_scheme == "static":  # which only the class's own loop takes
        return inspect.unwrap(type(self).forward)(self, *args, **kwargs)
    return _default(finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)(self, *args, **kwargs)


def _default(implementations: Any) -> Any:
    """Returns the implementation that transformers runs for a model which names none."""
    return implementations["auto" if "auto" in implementations else "grouped_mm"]


def _unknown_part(experts: Any, known: set[str]) -> str | None:
    for name, unused in _OTHER_FLAGS.items():
        if getattr(experts, name, unused) != unused:
            return name
    for name in private.members(experts):
        if name not in known:
            return str(name)
    if torch.compiler.is_dynamo_compiling() and not can_compile(()):
        return "torch.compile before PyTorch 2.11"
    return _unknown_hook(type(experts))  # type: ignore[no-any-return]


def _unknown_weights(weights: Any) -> str | None:
    if weights.dtype not in _TYPES or not (weights.is_cuda or weights.is_cpu or weights.is_meta):
        return f"{weights.dtype} weights on {weights.device.type}"
    return "DTensor weights" if type(weights).__name__ == "DTensor" else None


# torch.compile runs these two while it traces, and leaves them out of the graph.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unknown_hook(kind: type) -> str | None:
    if kind not in _unknown_hooks:
        hooks = {name for name in dir(kind) if name.startswith("_apply_")}
        _unknown_hooks[kind] = min(hooks - _KNOWN_HOOKS, default=None)
    return _unknown_hooks[kind]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(kind: type, part: str) -> None:
    _warn_once(kind.__name__, part)


@cache
def _warn_once(class_name: str, part: str) -> None:
    warnings.warn(
        f"{NAME} does not support {part} in {class_name}, so transformers' own implementation "
        "runs these experts.",
        stacklevel=2,
    )


def _projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _forward(
    self: Any, endings: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any
) -> Any:
    """Runs the experts as one layer.

    An id past the last expert is another rank's, and so adds nothing.
    """
    (first, second), has_bias = _projections(self), self.has_bias
    y = layer(
        hidden_states,
        packed.weights_of(self, first, endings) if endings else getattr(self, first),
        packed.weights_of(self, second, endings) if endings else self.down_proj,
        top_k_index,
        top_k_weights,
        activation=activation_of(self),
        bias_in=getattr(self, f"{first}_bias") if has_bias else None,
        bias_out=self.down_proj_bias if has_bias else None,
        trans_b=not self.is_transposed,
    )
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
