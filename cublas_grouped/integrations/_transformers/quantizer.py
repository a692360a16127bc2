"""What transformers asks about a model whose experts we have loaded or quantized."""

from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._frameworks.torch_steps import can_compile
from .._torch.tensor import QuantizedTensor, Storage
from . import saving
from .modules import NAME
from .saving import Origin


class PackedExpertsConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Tells the quantizer which parameters will be packed, and where they come from."""

    def __init__(self, placeholders: dict[str, Storage], origin: Origin | None) -> None:
        self.quant_method, self.placeholders, self.origin = NAME, placeholders, origin

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}


@register_quantizer(NAME)
class PackedExpertsQuantizer(HfQuantizer):  # type: ignore[misc]
    """Makes room for packed experts before they are loaded, and lays them out to be saved."""

    is_trainable = is_qat_trainable = True  # everything but the experts is dense
    is_compileable = can_compile(())

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("device_map has the disk, but packed experts have to be in memory.")

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for key, stored_as in self.quantization_config.placeholders.items():
            path, _dot, name = key.rpartition(".")
            dense = model.get_parameter(key)
            empty = QuantizedTensor.on_meta(len(dense), stored_as, dense.dtype)
            setattr(model.get_submodule(path), name, torch.nn.Parameter(empty, requires_grad=False))

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        """Returns the bytes for each weight, by which transformers places and reserves memory."""
        if stored_as := self.quantization_config.placeholders.get(param_name):
            slices, nbytes = stored_as.layout.shape
            return slices * nbytes / (stored_as.layout.k * stored_as.layout.n)  # type: ignore[no-any-return]
        return param.element_size()  # type: ignore[no-any-return]

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Becomes the model's quantizer. Its config says how it is quantized once it is saved."""
        self.model = model
        model.hf_quantizer, model.is_quantized, model.quantization_method = self, True, NAME
        vars(model.config).pop("quantization_config", None)

    def is_serializable(self) -> bool:
        """Raises if it is not, since this is asked before even the folder is made."""
        if not getattr(self.model, "_hf_peft_config_loaded", False):
            saving.check(self.model)
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        state, config = saving.state_and_config(model, self.quantization_config.origin)
        vars(model.config).pop("quantization_config", None)
        if config:
            model.config.quantization_config = config
        return state, {}
