"""Has transformers' own FP8 quantizer pack our experts as they are loaded, and save them again."""

from typing import Any

from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from . import packed
from .modules import NAME, is_dtensor, projections_of


def extend_quantizer() -> None:
    """Extends the class itself, since a model that is loaded already may get our hook later."""
    kind = FineGrainedFP8HfQuantizer
    finish, state_for_saving = kind.postprocess_model, kind.get_state_dict_and_metadata

    def postprocess_model(self: Any, model: Any, **options: Any) -> Any:
        result = finish(self, model, **options)
        for experts in filter(_can_stay_packed, model.modules()):
            for name in projections_of(experts):
                packed.pack(experts, name)
        return result

    def get_state_dict_and_metadata(self: Any, model: Any, *args: Any, **options: Any) -> Any:
        if not any(map(packed.has_been_packed, model.modules())):
            return state_for_saving(self, model, *args, **options)
        return packed.state_as_stored(model), {}

    kind.postprocess_model = postprocess_model
    kind.get_state_dict_and_metadata = get_state_dict_and_metadata


def _can_stay_packed(module: Any) -> bool:
    if not (isinstance(module, FP8Experts) and module.config._experts_implementation == NAME):
        return False
    if packed.is_borrowing(module) or packed.unsupported(module):
        return False
    weights = module.down_proj
    return not is_dtensor(weights) or all(each.is_shard(0) for each in weights.placements)
