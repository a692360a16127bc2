"""Which `Activation` an experts module applies, if any."""

from dataclasses import astuple
from functools import cache
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers import activations
from transformers.integrations import moe

from ..._arrays import torch_private as private
from ..._arrays.namespaces import namespace_of
from ..._core.activation import Activation, Function
from ..._ops.activation import activate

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
_PLAIN = {
    kind: (Activation(name, gated=False), Activation(name)) for kind, name in _FUNCTIONS.items()
}
_HUB_REPOSITORY = "kernels-community/activation"
_HUB_LAYERS = {
    activations.SiLUActivation: "Silu",
    activations.GELUActivation: "Gelu",
    activations.GELUTanh: "GeluTanh",
    activations.NewGELUActivation: "NewGELU",
}
_TOLERANCE = 1e-5  # some gates compute in float32

_Settings = tuple[tuple[str, Any], ...]


def activation_of(experts: Any) -> Any:
    """Ours only where it is known to be the same. Otherwise the module's own function."""
    function: Any = getattr(experts, "act_fn", None)
    kind, attributes = type(experts), vars(experts)
    is_stock = type(function) in _PLAIN and not private.has_hooks(function)
    if is_stock and "forward" in vars(function):
        is_stock = _has_stock_kernel(function)
    if not experts.has_gate:
        return _PLAIN[type(function)][0] if is_stock else function
    if "_apply_gate" in attributes or not (is_stock or function is None):
        return experts._apply_gate
    if is_stock and kind._apply_gate is _DEFAULT_GATE:
        return _PLAIN[type(function)][1]
    settings = tuple(
        (name, attributes[name])
        for name in _names_read(kind)
        if name in attributes and isinstance(attributes[name], (int, float, type(None)))
    )
    if torch.compiler.is_dynamo_compiling():
        settings = tuple((name, x if x is None else guard_scalar(x)) for name, x in settings)
        fields = _fields_of_match(kind, type(function), settings)
        return Activation(*fields) if fields else experts._apply_gate
    return _match(kind._apply_gate, function.__class__, settings) or experts._apply_gate


# torch.compile runs these three while it traces, and leaves them out of the graph.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_stock_kernel(function: Any) -> bool:
    """Returns whether the `forward` that a module has been given computes what its class's does.

    transformers puts a kernel from the hub there, and the kernels package notes from where.
    """
    given = getattr(function.forward, "__func__", None)
    source = vars(function).get("_kernel_repo")
    layer = _HUB_LAYERS.get(type(function))
    return given is type(function).forward or (
        getattr(source, "_repo_id", None) == _HUB_REPOSITORY
        and getattr(given, "__qualname__", None) == f"{layer}.forward"
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_read(kind: Any) -> tuple[str, ...]:
    """Returns the attributes that a gate of transformers' own reads.

    Any other gate may depend on more than a trial shows.
    """
    gate = kind._apply_gate
    return gate.__code__.co_names if _is_of_transformers(gate) else ()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _fields_of_match(kind: Any, function: type, settings: _Settings) -> tuple[Any, ...]:
    match = _match(kind._apply_gate, function, settings)
    return astuple(match) if match else ()


def _is_of_transformers(gate: Any) -> bool:
    return str(getattr(gate, "__globals__", {}).get("__name__")).startswith("transformers.")


class _StandIn(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # an AttributeError would let `getattr` take its default


def _match(gate: Any, function: Any, settings: _Settings) -> Activation | None:
    """Returns what a gate of transformers' own computes. Others stay out of the cache."""
    return _try_gate(gate, function, settings) if _is_of_transformers(gate) else None


@cache
def _try_gate(gate: Any, function: Any, settings: _Settings) -> Activation | None:
    """Runs a model's own gate once, on a stand-in that has nothing but these settings."""
    numbers = {name: x for name, x in settings if type(x) in (int, float) and 0 < x < 2**100}
    sizes = [2 ** (i / 2) for i in range(-20, 41)] + [2 * x for x in numbers.values()]
    values = torch.tensor([*sizes, *(-x for x in sizes)], dtype=torch.float64, device="cpu")
    gates, ups = torch.cartesian_prod(values, values).T
    h = torch.stack([gates, gates.roll(1000), ups, ups.roll(7)], 1)  # two of each, to tell layouts
    try:
        theirs = gate(_StandIn(**dict(settings), act_fn=function()), h.clone())
        errors = {
            each: float(
                ((activate(namespace_of(h), each, h)[0] - theirs) / (1 + theirs.abs())).abs().max()
            )
            for each in _candidates(_FUNCTIONS.get(function, "silu"), numbers)
        }
    except (LookupError, RuntimeError, TypeError, ValueError):  # it needs more, or another width
        return None
    best = min(errors, key=errors.__getitem__)
    return best if theirs.shape == (len(h), 2) and errors[best] < _TOLERANCE else None


def _candidates(function: Function, numbers: dict[str, float]) -> list[Activation]:
    limits = [(x, after) for name, x in numbers.items() if "limit" in name for after in (0, 1)]
    alphas = [("silu", x) for name, x in numbers.items() if "alpha" in name]
    return [
        Activation(name, True, interleaved, alpha, limit, bool(after), shift)  # type: ignore[arg-type]
        for (name, alpha), (limit, after), interleaved, shift in product(
            [(function, 1.0), *alphas], [(None, 0), *limits], (False, True), (0.0, 1.0)
        )
    ]
