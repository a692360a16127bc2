"""Loads gpt-oss's experts as its checkpoints hold them. Those of transformers have no registry."""

from typing import Any

import torch
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer, auto
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ..._frameworks.torch_steps import can_compile
from . import packed
from .modules import NAME

_PROJECTIONS = "gate_up_proj", "down_proj"


def register() -> None:
    auto.AUTO_QUANTIZER_MAPPING["mxfp4"] = _Undecided


class _Undecided(Mxfp4HfQuantizer):  # type: ignore[misc]
    """Becomes ours or transformers' own, once the model shows which implementation it has."""

    _environment: Any = (), {}

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        self._environment = args, kwargs

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = (
            model.config._experts_implementation == NAME
            and self.pre_quantized
            and not (self.quantization_config.dequantize or kwargs.get("use_kernels"))
            and any(type(module) is GptOssExperts for module in model.modules())
        )
        self.__class__ = _Quantizer if is_ours else Mxfp4HfQuantizer
        positional, named = self._environment
        self.validate_environment(*positional, **named)
        return self.preprocess_model(model, *args, **kwargs)


class _Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # adapters can be trained around the frozen experts
    is_compileable = can_compile(())

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        dense = self.get_modules_to_not_convert(
            model, self.quantization_config.modules_to_not_convert, model._keep_in_fp32_modules
        )
        for path, module in model.named_modules():
            if type(module) is GptOssExperts and should_convert_module(path, dense):
                _expect_blocks(module)
        plan = model._ep_plan or {}  # which has to shard the codes and scales as it does the biases
        for key in [key for key in plan if key.endswith(_PROJECTIONS)]:
            plan.update({key + ending: plan[key] for ending in packed.MXFP4_ENDINGS})

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for module in model.modules():
            if packed.is_mxfp4(module) and not packed.is_borrowing(module):
                for name in _PROJECTIONS:
                    packed.pack(module, name)

    def get_state_dict_and_metadata(self, model: Any, *_: Any) -> tuple[Any, dict[str, str]]:
        return packed.state_as_stored(model), {}


def _expect_blocks(experts: Any) -> None:
    """Gives the experts parameters under the checkpoint's own names, so that they are loaded and
    saved like any other.
    """
    for name in _PROJECTIONS:
        groups, k, n = getattr(experts, name).shape
        shapes = (groups, n, k // 32, 16), (groups, n, k // 32)
        for ending, shape in zip(packed.MXFP4_ENDINGS, shapes, strict=True):
            empty = torch.empty(shape, dtype=torch.uint8, device="meta")
            setattr(experts, name + ending, torch.nn.Parameter(empty, requires_grad=False))
        setattr(experts, name, None)
    setattr(experts, packed.LOADED_AS_MXFP4, True)
    experts._is_hf_initialized = True
    experts.register_forward_pre_hook(_require_our_implementation)


def _require_our_implementation(experts: Any, _: object) -> None:
    """Refuses another implementation for experts that are packed anew in each call."""
    if (name := experts.config._experts_implementation) != NAME and experts.down_proj is None:
        raise ValueError(
            f"These MXFP4 experts were loaded for {NAME!r}, so {name!r} cannot run them. "
            f"Load the model again with experts_implementation={name!r}."
        )
