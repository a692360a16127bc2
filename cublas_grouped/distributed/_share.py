"""One rank's part of a call: its own experts as plain tensors, and its tokens, all checked."""

from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from .._api import layers
from .._api.explain import explain
from .._api.lora import LoRA
from .._arguments import layer as arguments
from .._arguments.layer import LayerOptions, by_token
from .._core.activation import Activation
from .._core.dtypes import REAL_NAMES, name_of
from .._core.layer import LayerArrays, LayerSpec
from .._core.tracing import is_compiling
from .._frameworks import checked_sums, require_own
from .._frameworks import torch as binding
from .._ops import LAYER
from .._quant.formats import Quantization
from .._runtime import cache
from ._exchange import Terms

_DEFAULTS = {
    name: x for name, x in (layers.moe.__kwdefaults__ or {}).items() if name != "first_expert"
}
_PLAIN_OPTIONS = {NoneType, bool, int, float, str, Activation, Quantization}
_PLAIN_ARRAYS = {NoneType, torch.Tensor, torch.nn.Parameter}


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
    sums = options["accumulate_into"]

    # The checks take longer than a layer's launches, so a call like an earlier one skips them.
    signature = None if is_compiling() else _signature(arrays, chosen, sums)
    if (terms := cache.find(signature) if signature else None) is None:
        layer = arguments.normalized(LayerArrays(*arrays), LayerOptions(*chosen))
        own = layer.beside_tokens()
        terms = _checked_terms(own, layer.spec, sums)
        if options["backend"] != "auto" and not is_compiling():  # which may refuse the call
            explain(layers.moe, x, w_in, w_out, ids, weights, **options)
        if signature and own.expert_ids is ids and own.expert_weights is weights:
            cache.add(signature, terms)
        x, ids, weights = own.x, own.expert_ids, own.expert_weights
    tokens, ids, weights = [
        each if each.ndim == 2 else by_token(each)
        for each in (binding.autocast(x, None), ids.long(), weights)
    ]
    return Share(tokens, ids, weights, (w_in, w_out), options, terms)


def _signature(arrays: Sequence[Any], chosen: tuple[Any, ...], sums: Any) -> Hashable:
    """Returns all that the checks depend on, or None if an argument is not of the plain kind."""
    if (
        not isinstance(sums, (tuple, list, NoneType))
        or not set(map(type, chosen)) <= _PLAIN_OPTIONS
    ):
        return None
    given = [*arrays, *(sums or ())]
    if not set(map(type, given)) <= _PLAIN_ARRAYS:
        return None
    layouts = [
        None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
        for x in given
    ]
    kind = arrays[0].device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return Terms, chosen, sums is None, torch.is_grad_enabled(), autocast, *layouts


def _checked_terms(own: LayerArrays, spec: LayerSpec, sums: Any) -> Terms:
    """Makes the checks that `normalized` has left, and returns what the ranks must agree on."""
    if own.w_out.shape[0] == 0:
        raise ValueError("w_out has no experts, but each rank must hold at least one.")
    require_own(binding.ARRAY, binding.OWN, LAYER, own, spec)
    if sums is not None:
        checked_sums(sums, own, spec)
    cast, is_recording = _as_cast(own), torch.is_grad_enabled()
    needs_gradient = any([sums is not None, *[x is not None and x.requires_grad for x in own]])
    result = arguments.types_of(cast, spec).operand
    return Terms(
        experts=own.w_out.shape[0],
        hidden=own.x.shape[-1],
        top_k=own.expert_ids.shape[-1],
        tokens_type=REAL_NAMES.index(name_of(cast.x.dtype)),
        result_type=REAL_NAMES.index(result),
        has_float64_weights=int(own.expert_weights.dtype == torch.float64),
        tokens_need_gradient=int(is_recording and own.x.requires_grad),
        weights_need_gradient=int(is_recording and own.expert_weights.requires_grad),
        result_needs_gradient=int(is_recording and needs_gradient),
    )


def _as_cast(arrays: LayerArrays) -> LayerArrays:
    """Returns the arrays with only the types that autocast would give them, and nothing copied."""
    cast = list(arrays)
    if torch.is_autocast_enabled(arrays.x.device.type):
        for place in LAYER.cast_places(arrays):
            cast[place] = binding.autocast(arrays[place].new_empty(0), None)
    return LayerArrays(*cast)
