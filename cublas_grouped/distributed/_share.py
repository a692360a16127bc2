"""One rank's part of a call: its own experts as plain tensors, and its tokens, all checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from .._api import layers
from .._api.explain import explain
from .._api.lora import LoRA
from .._arguments import layer as arguments
from .._arguments.layer import LayerOptions, by_token
from .._core.dtypes import REAL_NAMES, name_of
from .._core.layer import LayerArrays
from .._core.tracing import is_compiling
from .._frameworks import checked_sums, require_own
from .._frameworks import torch as binding
from .._ops import LAYER
from ._exchange import Terms

_DEFAULTS = {
    name: x for name, x in (layers.moe.__kwdefaults__ or {}).items() if name != "first_expert"
}


class Share(NamedTuple):
    """Holds what one rank brings. Its tokens, their ids and their weights are matrices."""

    tokens: Any
    ids: Any
    weights: Any
    stacks: tuple[Any, Any]  # w_in and w_out
    options: dict[str, Any]
    terms: Terms

    @property
    def experts(self) -> int:
        return self.terms.experts


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Returns an argument with each of its `DTensor`s changed, also within a tuple or a `LoRA`."""
    if isinstance(value, (tuple, list)):
        return tuple([_mapped(each, change) for each in value])
    if isinstance(value, LoRA):
        return LoRA(*_mapped((value.base, value.a, value.b), change), value.scale)  # type: ignore[call-arg]
    return change(value) if isinstance(value, DTensor) else value


def _expert_axes(tensor: Any) -> list[int]:
    """Returns the axes of a `DTensor`'s mesh along which its experts are sharded."""
    return [axis for axis, placement in enumerate(tensor.placements) if placement.is_shard(0)]


def group_of(given: Any, w_in: Any, w_out: Any, options: dict[str, Any]) -> Any:
    """Returns the call's process group. It checks nothing, as no error could be shared yet."""
    if given is not None:
        return given
    found: list[Any] = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    _mapped((w_in, w_out, options.get("bias_in"), options.get("bias_out")), note)
    for tensor in found:
        if axes := _expert_axes(tensor):
            return tensor.device_mesh.get_group(axes[-1])
    return dist.group.WORLD


def _local(value: Any, name: str, group: Any) -> Any:
    """Returns an argument with this rank's experts in the place of each `DTensor`."""

    def own_experts(tensor: Any) -> Any:
        axes, placements = _expert_axes(tensor), tensor.placements
        copies = [each for each in placements if each.is_replicate() and name != "accumulate_into"]
        if len(axes) != 1 or len(copies) != len(placements) - 1:
            raise ValueError(
                f"{name} has the placements {placements}, but must be Shard(0) on one axis of its "
                "mesh. Only weights and biases may be replicated on others."
            )
        theirs = dist.get_process_group_ranks(tensor.device_mesh.get_group(axes[0]))
        if theirs != (ours := dist.get_process_group_ranks(group)):
            raise ValueError(
                f"{name} is sharded over the ranks {theirs}, but the group has {ours}."
            )
        # A replica has tokens of its own, and so only a part of the gradient.
        of_gradient = [Partial() if each.is_replicate() else each for each in placements]
        return tensor.to_local(grad_placements=of_gradient)

    return _mapped(value, own_experts)


def checked(
    group: Any, x: Any, w_in: Any, w_out: Any, ids: Any, weights: Any, given: dict[str, Any]
) -> Share:
    """Raises whatever this rank's own layer would, before any token has left."""
    for name in given:
        if name not in _DEFAULTS:
            raise TypeError(f"{name} is given, but the options are {tuple(_DEFAULTS)}.")
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x is of type {type(x).__name__}, but must be a PyTorch tensor.")
    w_in, w_out = _local(w_in, "w_in", group), _local(w_out, "w_out", group)
    options = _DEFAULTS | {name: _local(value, name, group) for name, value in given.items()}
    settings = {name: value for name, value in options.items() if name != "accumulate_into"}
    arrays, chosen = layers.taken_apart(x, w_in, w_out, ids, weights, first_expert=0, **settings)
    layer = arguments.normalized(LayerArrays(*arrays), LayerOptions(*chosen))
    own, spec, experts = layer.beside_tokens(), layer.spec, layer.arrays.w_out.shape[0]
    if experts == 0:
        raise ValueError("w_out has no experts, but each rank must hold at least one.")
    require_own(binding.ARRAY, binding.OWN, LAYER, own, spec)
    if options["accumulate_into"] is not None:
        checked_sums(options["accumulate_into"], own, spec)
    if options["backend"] != "auto" and not is_compiling():  # which may refuse the call
        explain(layers.moe, x, w_in, w_out, ids, weights, **options)

    tokens = binding.autocast(own.x, None)
    result = arguments.types_of(_as_cast(own), spec).operand
    is_recording, adds = torch.is_grad_enabled(), options["accumulate_into"] is not None
    terms = Terms(
        experts,
        hidden=x.shape[-1],
        top_k=own.expert_ids.shape[-1],
        tokens_type=REAL_NAMES.index(name_of(tokens.dtype)),
        result_type=REAL_NAMES.index(result),
        has_float64_weights=int(own.expert_weights.dtype == torch.float64),
        tokens_need_gradient=int(is_recording and x.requires_grad),
        weights_need_gradient=int(is_recording and own.expert_weights.requires_grad),
        result_needs_gradient=int(
            is_recording and any([adds, *[y is not None and y.requires_grad for y in own]])
        ),
    )
    routing = by_token(own.expert_ids).long(), by_token(own.expert_weights)
    return Share(by_token(tokens), *routing, (w_in, w_out), options, terms)


def _as_cast(arrays: LayerArrays) -> LayerArrays:
    """Returns the arrays with only the types that autocast would give them, and nothing copied."""
    cast = list(arrays)
    if torch.is_autocast_enabled(arrays.x.device.type):
        for place in LAYER.cast_places(arrays):
            cast[place] = binding.autocast(arrays[place].new_empty(0), None)
    return LayerArrays(*cast)
