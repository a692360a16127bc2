"""Which modules of a transformers model are experts, and whether our hook can run them.

Any release may give experts a step that we have never heard of. So we run only those that consist
of known parts, and leave the others to transformers.
"""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.integrations import moe

from ..._arrays import torch_private as private
from ..._frameworks.torch_steps import can_compile

NAME = "cublas_grouped"
PROJECTIONS = "gate_up_proj", "up_proj", "down_proj"

_KNOWN_FLAGS = {"is_concatenated", "is_transposed", "has_bias", "has_gate"}
_KNOWN_HOOKS = {"_apply_gate"}
_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

# The decorator's other keywords, each with the value at which it asks for nothing.
_OTHER_FLAGS = {
    name: keyword.default
    for name, keyword in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in {"experts_class", "experts_interface", *_KNOWN_FLAGS}
}

# A parametrization, such as PEFT's, gives a module a new class in every step. None may be kept.
_unknown_hooks: WeakKeyDictionary[type, str | None] = WeakKeyDictionary()


def parts_with(*endings: str) -> set[str]:
    """Returns the parts of experts whose projections also have parameters with those endings."""
    return {"act_fn", *(name + end for name in PROJECTIONS for end in ("", "_bias", *endings))}


DENSE_PARTS = parts_with() | {"parametrizations"}


def is_experts(module: Any) -> bool:
    """Returns whether a module takes an experts implementation."""
    return bool(vars(module).keys() >= {"has_gate", "has_bias", "is_transposed"})


def experts_in(model: Any) -> dict[str, Any]:
    """Returns a model's experts by their paths."""
    return {path: module for path, module in model.named_modules() if is_experts(module)}


def projections_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def is_dtensor(x: Any) -> bool:
    return type(x).__name__ == "DTensor"


def gathered(x: Any) -> Any:
    """Returns a tensor, or all of a sharded one on the host. Every rank has to ask."""
    return x.detach().full_tensor().cpu() if is_dtensor(x) else x


def unknown_part(experts: Any, known: set[str]) -> str | None:
    """Returns a flag, a part or a hook of the experts that we do not know, if they have any."""
    for name, unused in _OTHER_FLAGS.items():
        if getattr(experts, name, unused) != unused:
            return name
    for name in private.members(experts):
        if name not in known:
            return str(name)
    if torch.compiler.is_dynamo_compiling() and not can_compile(()):
        return "torch.compile before PyTorch 2.11"
    return _unknown_hook(type(experts))  # type: ignore[no-any-return]


def unknown_weights(weights: Any) -> str | None:
    """Returns what keeps us from reading weights that have no scales beside them, if anything."""
    if weights.dtype not in _TYPES or not (weights.is_cuda or weights.is_cpu or weights.is_meta):
        return f"{weights.dtype} weights on {weights.device.type}"
    return "DTensor weights" if is_dtensor(weights) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unknown_hook(kind: type) -> str | None:
    """Returns a step of the class that we do not know. torch.compile runs this while it traces."""
    if kind not in _unknown_hooks:
        hooks = {name for name in dir(kind) if name.startswith("_apply_")}
        _unknown_hooks[kind] = min(hooks - _KNOWN_HOOKS, default=None)
    return _unknown_hooks[kind]
