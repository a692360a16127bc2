"""Quantized experts, whose tensors give way to our layout so that only one copy takes memory.

The tensors come back, with the same bits, for a state dict and for any other implementation.
"""

from typing import Any, NamedTuple

import torch

from ..._api.quantized import QuantizedWeights, unpacked
from ..._core.problem import ceil_div
from ..._quant.formats import Quantization

NAME = "cublas_grouped"
RECORD = "_cublas_grouped_packed"  # an attribute: for each projection that is packed, its `_Packed`
LOADED_AS_MXFP4 = "_cublas_grouped_mxfp4"  # an attribute
_BLOCK = 128

# Of a projection's codes, its scales, and the buffer that replaces both.
FP8_ENDINGS, MXFP4_ENDINGS, BUFFER = ("", "_scale_inv"), ("_blocks", "_scales"), "_packed"


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: Any
    requires_grad: bool


class _Packed(NamedTuple):
    layout: Quantization
    tensors: tuple[_Tensor, ...]  # the codes and the scales


class _Weights(QuantizedWeights):
    """Stands for the weights in one call, since the module's buffer may have moved by the next."""

    def __init__(self, memory: Any, layout: Quantization) -> None:
        self._memory, self._layout = memory, layout


def is_mxfp4(experts: Any) -> bool:
    return LOADED_AS_MXFP4 in vars(experts)


def unsupported(experts: Any, projections: tuple[str, str]) -> str | None:
    """Returns what we cannot read of FP8 experts, if anything. They may hold FP4, as int8."""
    for name in projections:
        if name in getattr(experts, RECORD, ()):
            continue
        codes, scales = (getattr(experts, name + ending) for ending in FP8_ENDINGS)
        if type(codes).__name__ == "DTensor" or not (codes.is_cuda or codes.is_cpu):
            return f"{type(codes).__name__} weights on {codes.device.type}"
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


def weights_of(experts: Any, name: str, endings: tuple[str, str]) -> Any:
    if packed := getattr(experts, RECORD, {}).get(name):
        return _Weights(getattr(experts, name + BUFFER), packed.layout)
    return pack(experts, name, endings)


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.inference_mode(False)  # type: ignore[untyped-decorator]
def pack(experts: Any, name: str, endings: tuple[str, str]) -> Any:
    given = {name + ending: getattr(experts, name + ending) for ending in endings}
    codes, scales = (each.detach() for each in given.values())
    if codes.dtype != torch.float8_e4m3fn:
        weights = QuantizedWeights.from_packed(codes.reshape(*scales.shape, 16), scales, "mxfp4")
    else:
        weights = QuantizedWeights.from_packed(codes, _widened(scales), "fp8_e4m3")
    memory, layout = unpacked(weights)
    assert layout is not None
    if not (is_offloaded(experts) or any(map(_is_lent, given.values()))):
        if not hasattr(experts, RECORD):
            setattr(experts, RECORD, {})
            experts.register_forward_pre_hook(_before_forward)
            experts.register_state_dict_post_hook(_after_state_dict)
            experts.register_load_state_dict_pre_hook(_before_loading)
        tensors = (
            _Tensor(key, tuple(x.shape), x.dtype, x.requires_grad) for key, x in given.items()
        )
        getattr(experts, RECORD)[name] = _Packed(layout, tuple(tensors))
        experts.register_buffer(name + BUFFER, memory, persistent=False)
        for key in given:
            setattr(experts, key, None)
    return _Weights(memory, layout)


def is_offloaded(experts: Any) -> bool:
    """Returns whether accelerate has offloaded the experts, and so brings their tensors for each
    call.
    """
    return bool(getattr(getattr(experts, "_hf_hook", None), "offload", False))


def _is_lent(tensor: Any) -> bool:
    """Returns whether it stands in for a parameter during one call, as a rank's shard of a DTensor
    does.

    Packing it for good would lose the parameter, which is what gets saved.
    """
    return type(tensor) is not torch.nn.Parameter


def _widened(scales: Any) -> Any:
    """Returns scales as float32. A byte is an exponent."""
    return (scales.view(torch.float8_e8m0fnu) if scales.itemsize == 1 else scales).float()


def _tensors_of(experts: Any, name: str) -> list[tuple[_Tensor, Any]]:
    layout, tensors = getattr(experts, RECORD)[name]
    restored = []
    for kind, x in zip(
        tensors, _Weights(getattr(experts, name + BUFFER), layout).to_packed(), strict=True
    ):
        if x.itemsize > kind.dtype.itemsize == 1:
            x = x.to(torch.float8_e8m0fnu)
        x = x.view(kind.dtype) if x.itemsize == 1 else x.to(kind.dtype)
        restored.append((kind, x.reshape(kind.shape)))
    return restored


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.inference_mode(False)  # type: ignore[untyped-decorator]
def unpack(experts: Any) -> None:
    for name in list(record := getattr(experts, RECORD, {})):
        for kind, x in _tensors_of(experts, name):
            setattr(experts, kind.name, torch.nn.Parameter(x, kind.requires_grad))
        delattr(experts, name + BUFFER)
        del record[name]


def _before_forward(experts: Any, _: object) -> None:
    if experts.config._experts_implementation != NAME and getattr(experts, RECORD):
        unpack(experts)


def _after_state_dict(experts: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    """Adds the experts' tensors to a state dict on the host, since a second copy of every layer's
    might not fit the GPU.
    """
    for name in getattr(experts, RECORD):
        state.update({prefix + kind.name: x.cpu() for kind, x in _tensors_of(experts, name)})


def _before_loading(experts: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    _, _, missing, *_ = rest
    keys = [prefix + x.name for each in getattr(experts, RECORD).values() for x in each.tensors]
    if state.keys() & set(keys):
        unpack(experts)
    else:
        missing += keys
