"""Experts that transformers itself has loaded as codes and scales, in FP8 or MXFP4.

Each projection's two parameters become one `QuantizedTensor`, so that only one copy takes memory.
They come back, with the same bits, in a saved folder and for transformers' own FP8 kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._api.quantized import QuantizedWeights
from ..._arrays import torch_private as private
from ..._core.dtypes import name_of
from ..._core.locks import new_lock
from ..._core.problem import ceil_div
from .._torch.tensor import QuantizedTensor
from .modules import NAME, gathered, is_dtensor, projections_of

LOADED_AS_MXFP4 = "_cublas_grouped_mxfp4"  # an attribute
_RECORD = "_cublas_grouped_stored"  # an attribute: for each projection, its two `_Stored`s
_BLOCK = 128

FP8_ENDINGS, MXFP4_ENDINGS = ("", "_scale_inv"), ("_blocks", "_scales")  # of codes and scales

_lock = new_lock()


class _Stored(NamedTuple):
    """Describes the codes or the scales as transformers had them."""

    shape: tuple[int, ...]  # of one expert's
    dtype: Any


def is_mxfp4(experts: Any) -> bool:
    return LOADED_AS_MXFP4 in vars(experts)


def has_been_packed(module: Any) -> bool:
    return _RECORD in vars(module)


def _names(experts: Any, projection: str) -> list[str]:
    """Returns the names of a projection's codes and scales."""
    return [projection + end for end in (MXFP4_ENDINGS if is_mxfp4(experts) else FP8_ENDINGS)]


def unsupported(experts: Any) -> str | None:
    """Returns what we cannot read of FP8 experts, if anything. They may hold FP4, as int8."""
    for name in projections_of(experts):
        scales, codes = getattr(experts, f"{name}_scale_inv"), getattr(experts, name)
        if scales is None or isinstance(codes, QuantizedTensor):
            continue
        if not (codes.is_cuda or codes.is_cpu):
            return f"weights on {codes.device.type}"
        groups, n, k = codes.shape
        if codes.dtype == torch.int8:
            is_read = k % 16 == 0 and scales.shape == (groups, n, k // 16) and scales.itemsize == 1
        else:  # a gate and its up were quantized apart, so a block must not lie across them
            is_read = (
                codes.dtype == torch.float8_e4m3fn
                and tuple(experts.block_size or ()) == (_BLOCK, _BLOCK)
                and scales.shape == (groups, ceil_div(n, _BLOCK), ceil_div(k, _BLOCK))
                and (name != "gate_up_proj" or n % (2 * _BLOCK) == 0)
            )
        if not is_read:
            return f"{codes.dtype} of shape {n, k} with scales of {tuple(scales.shape[1:])}"
    return None


def weights_of(experts: Any, name: str) -> Any:
    """Returns a projection's weights, and packs them first if they are codes and scales."""
    codes_name, scales_name = _names(experts, name)
    if getattr(experts, scales_name) is not None:
        return pack(experts, name)
    weights, codes = getattr(experts, name), getattr(experts, codes_name)
    if codes is not None and codes.dtype.itemsize == 1:
        raise ValueError(f"{codes_name} has new codes, which need their {scales_name} as well.")
    return weights


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.inference_mode(False)  # type: ignore[untyped-decorator]
def pack(experts: Any, name: str) -> Any:
    """Returns a projection packed, which replaces its parameters unless those are lent."""
    with _lock:
        names = _names(experts, name)
        codes, scales = (getattr(experts, each) for each in names)
        if scales is None:  # another thread has been quicker
            return getattr(experts, name)
        is_lent = is_borrowing(experts) or not isinstance(scales, torch.nn.Parameter)
        if codes is None or isinstance(codes, QuantizedTensor):  # only the scales are new
            codes, _ = _as_stored(experts, name, getattr(experts, name))
        weights = _packed(experts, codes, scales)
        if not is_lent:
            if not has_been_packed(experts):
                experts.register_forward_pre_hook(_unpack_for_other_kernels)
                experts.register_load_state_dict_pre_hook(_pack_given_codes)
                setattr(experts, _RECORD, {})
            stored = [_Stored(tuple(x.shape[1:]), x.dtype) for x in (codes, scales)]
            getattr(experts, _RECORD)[name] = stored
            weights = torch.nn.Parameter(weights, requires_grad=False)
            private.replace_parameters(experts, dict.fromkeys(names) | {name: weights})
        return weights


def is_borrowing(experts: Any) -> bool:
    """Returns whether accelerate or FSDP2 brings the experts their tensors for each call."""
    is_offloaded = getattr(getattr(experts, "_hf_hook", None), "offload", False)
    return bool(is_offloaded or private.is_under_fsdp(experts))


def _on_shards(function: Callable[..., Sequence[Any]], *tensors: Any) -> Sequence[Any]:
    """Applies a function to tensors or, if they are sharded by expert, to this rank's shards."""
    first = tensors[0]
    if not is_dtensor(first):
        return function(*(x.detach() for x in tensors))
    results = function(*(x.detach().to_local() for x in tensors))
    return [type(first).from_local(y, first.device_mesh, first.placements) for y in results]


def _packed(experts: Any, codes: Any, scales: Any) -> Any:
    def of_shards(codes: Any, scales: Any) -> list[Any]:
        if codes.dtype == torch.float8_e4m3fn:
            wide = (scales.view(torch.float8_e8m0fnu) if scales.itemsize == 1 else scales).float()
            weights = QuantizedWeights.from_packed(codes, wide, "fp8_e4m3")
        else:
            weights = QuantizedWeights.from_packed(
                codes.reshape(*scales.shape, 16), scales, "mxfp4"
            )
        dtype = getattr(torch, name_of(experts.config.dtype or torch.get_default_dtype()))
        return [QuantizedTensor.of(weights, not experts.is_transposed, dtype)]

    return _on_shards(of_shards, codes, scales)[0]


def _as_stored(experts: Any, name: str, weights: Any) -> Sequence[Any]:
    """Returns the codes and the scales of packed weights, as transformers had them."""
    of_codes, of_scales = getattr(experts, _RECORD)[name]
    format = "fp8_e4m3" if of_codes.dtype == torch.float8_e4m3fn else "mxfp4"

    def of_shard(shard: Any) -> list[Any]:
        if not isinstance(shard, QuantizedTensor) or shard.weights().format != format:
            raise ValueError(
                f"{name} is no longer in {format}, which the model's config says it is."
            )
        codes, scales = shard.weights().to_packed()
        if format == "fp8_e4m3":
            narrow = scales.to(
                torch.float8_e8m0fnu if of_scales.dtype.itemsize == 1 else of_scales.dtype
            )
            scales = narrow if narrow.float().equal(scales) else scales  # new weights may need more
        scales = scales.view(of_scales.dtype) if scales.itemsize == 1 else scales
        codes = codes.view(of_codes.dtype).reshape(len(codes), *of_codes.shape)
        return [codes, scales.reshape(len(codes), *of_scales.shape)]

    return _on_shards(of_shard, weights)


def _packed_projections(experts: Any) -> list[str]:
    recorded = getattr(experts, _RECORD, ())
    return [name for name in recorded if getattr(experts, _names(experts, name)[1]) is None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.inference_mode(False)  # type: ignore[untyped-decorator]
def unpack(experts: Any) -> None:
    """Gives FP8 experts their codes and scales back."""
    with _lock:
        for name in _packed_projections(experts):
            tensors = _as_stored(experts, name, getattr(experts, name))
            parameters = (torch.nn.Parameter(x, requires_grad=False) for x in tensors)
            names = _names(experts, name)
            private.replace_parameters(experts, dict(zip(names, parameters, strict=True)))


def state_as_stored(model: Any) -> dict[str, Any]:
    """Returns the model's state with codes and scales again.

    They are on the host, since a second copy of every layer's might not fit the GPU.
    """
    layers = {path: module for path, module in model.named_modules() if has_been_packed(module)}
    for experts in layers.values():
        for name in getattr(experts, _RECORD):
            weights_of(experts, name)  # which takes up codes or scales that have been assigned
    state = model.state_dict()
    for path, experts in layers.items():
        for name in _packed_projections(experts):
            tensors = _as_stored(experts, name, gathered(state.pop(f"{path}.{name}")))
            for own_name, x in zip(_names(experts, name), tensors, strict=True):
                state[f"{path}.{own_name}"] = x.cpu()
    return {key: gathered(x) for key, x in state.items()}


def _unpack_for_other_kernels(experts: Any, _: object) -> None:
    if experts.config._experts_implementation != NAME and not is_mxfp4(experts):
        unpack(experts)


def _pack_given_codes(experts: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take codes and scales too, as a checkpoint has them."""
    for name in _packed_projections(experts):
        keys, held = [prefix + each for each in _names(experts, name)], getattr(experts, name)
        if state.keys() >= set(keys):
            given = [state.pop(key) for key in keys]
            state[prefix + name] = _packed(
                experts, *(x if held.is_meta else x.to(held.device) for x in given)
            )
