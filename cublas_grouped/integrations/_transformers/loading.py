"""Opens a checkpoint with its quantized experts packed. transformers does all the rest."""

import copy
from collections import defaultdict
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.core_model_loading import dot_natural_key
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ..._arguments.checkpoints import configs
from ..._arguments.checkpoints.tensors import OF_ACTIVATIONS
from .._torch.tensor import QuantizedTensor, Storage
from . import names
from .files import HUB_OPTIONS, Checkpoint
from .modules import NAME, experts_in, projections_of
from .names import Piece, Target, Targets, key_of
from .quantizer import PackedExpertsConfig
from .reading import DequantizedLayer, PackedExperts, Source
from .saving import Origin, StoredPiece


def from_pretrained(name_or_folder: Any, options: dict[str, Any]) -> Any:
    """Does the work of the public function of that name."""
    for name in "experts_implementation", "quantization_config", "state_dict":
        if options.pop(name, None) not in (None, NAME):
            raise TypeError(f"{name} is ours to choose. Use transformers' own from_pretrained.")
    hub_options = {name: options[name] for name in HUB_OPTIONS if name in options}
    checkpoint = Checkpoint(name_or_folder, hub_options, options.get("variant"))
    if not (matrices := names.quantized_matrices(checkpoint)):
        return AutoModelForCausalLM.from_pretrained(
            name_or_folder, experts_implementation=NAME, **options
        )

    config, options = _read_config(name_or_folder, options)
    source = _take_quantization(config, checkpoint, matrices)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    loads = _Loads(source, empty, options.get("key_mapping"))
    if "generation_config" not in options and checkpoint.find(GENERATION_CONFIG_NAME):
        options["generation_config"] = GenerationConfig.from_pretrained(
            name_or_folder, **hub_options
        )
    is_all_used = type(empty.config) is type(config)  # and not only the text of several modalities
    result = type(empty).from_pretrained(
        None,
        config=config if is_all_used else config.get_text_config(),
        state_dict=loads.state,
        quantization_config=PackedExpertsConfig(loads.placeholders, loads.origin),
        experts_implementation=NAME,
        **options,
    )
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = str(name_or_folder)
    return result


def _read_config(name_or_folder: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the model's config, with any options that change it, and the other options."""
    others = dict(options)
    dtype = others.pop("dtype", None) or others.pop("torch_dtype", None)
    given = others.pop("config", None) or name_or_folder
    if hasattr(given, "to_dict"):
        config = copy.deepcopy(given)
    else:
        config, others = AutoConfig.from_pretrained(given, return_unused_kwargs=True, **others)
    dtype = config.dtype or torch.bfloat16 if dtype in (None, "auto") else dtype
    return config, {k: x for k, x in others.items() if k != "name_or_path"} | {"dtype": dtype}


def _take_quantization(config: Any, checkpoint: Checkpoint, matrices: Any) -> Source:
    """Returns the checkpoint with its quantization config, which the model's config then lacks."""
    found = None
    for each in config.get_text_config(decoder=True), config:
        if given := vars(each).pop("quantization_config", None):
            mapping = given if isinstance(given, dict) else given.to_dict()
            found = str(checkpoint.find(CONFIG_NAME)), mapping
    if not (found := found or checkpoint.other_config()):
        raise ValueError(
            f"{checkpoint.find(CONFIG_NAME)} has no quantization_config, but {min(matrices)} is "
            "quantized."
        )
    path, quantization = found
    try:
        configs.read(quantization)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path} cannot be read. {error}") from None
    return Source(checkpoint, matrices, quantization, path)


class _Loads:
    """Works out what goes into each parameter of an `empty` model, and checks that it fits.

    Attributes:
        state: What transformers is to load.
        placeholders: For each parameter that will be packed, how.
        origin: What it takes to save those in the same layout again.
    """

    def __init__(self, source: Source, empty: Any, key_mapping: Any) -> None:
        self._source, self._targets = source, Targets(empty, key_mapping)
        self._shapes = {key: list(x.shape) for key, x in empty.state_dict().items()}
        self._experts = {
            f"{path}.{name}": experts
            for path, experts in experts_in(empty).items()
            for name in projections_of(experts)
        }
        self.state: dict[str, Any] = {}
        self.placeholders: dict[str, Storage] = {}
        self.origin = Origin(source.config, {}, {}, [])

        keys_of: defaultdict[str, dict[str, Target]] = defaultdict(dict)
        for key in sorted(source.matrices, key=dot_natural_key):
            if (target := self._targets.of(key)) and target.parameter in self._experts:
                keys_of[target.parameter][key] = target
            else:
                self._add_dense(key, DequantizedLayer(source, key))
                self.origin.dequantized.append(key)
        for parameter, keys in keys_of.items():
            self._add_packed(parameter, keys)
        taken = {key_of(key, x) for key, own in source.matrices.items() for x in ("weight", *own)}
        for key in source.checkpoint.keys() - taken:
            if not self._is_superfluous(key):
                self._add_dense(key, source.checkpoint[key])

    def _error(self, dense_key: str, problem: str) -> ValueError:
        source = self._source
        key = key_of(dense_key, source.matrices.get(dense_key, ["weight"])[0])
        return ValueError(f"{dense_key} in {source.checkpoint.path_of(key)} {problem}")

    def _is_superfluous(self, key: str) -> bool:
        """Returns whether it is a scale of the KV cache, or a bias that AutoGPTQ made up."""
        module, _, name = key.rpartition(".")
        if (
            name != "bias"
            or f"{module}.weight" not in self._source.matrices
            or self._targets.of(key)
        ):
            return name in ("k_scale", "v_scale")
        if self._targets.of(f"{module}.weight") and self._source.checkpoint.read(key).any():
            raise self._error(key, f"is not zero, but {self._source.config_path} has no such bias.")
        return True

    def _add_dense(self, key: str, tensor: Any) -> None:
        """Adds a tensor. With a quantizer, some releases of transformers do not check its shape."""
        target = self._targets.of(key)
        if target and target.parameter in self.placeholders:
            raise self._error(key, f"is dense, but others of {target.parameter} are quantized.")
        if target and not target.steps:
            self._check_shape(key, list(tensor.get_shape()), self._shapes[target.parameter])
        self.state[key] = tensor

    def _check_shape(self, key: str, found: list[int], needed: list[int]) -> None:
        if found != needed:
            config = self._source.checkpoint.find(CONFIG_NAME)
            raise self._error(key, f"makes weights of shape {found}, but {config} needs {needed}.")

    def _add_packed(self, parameter: str, targets: dict[str, Target]) -> None:
        """Adds one projection of a layer's experts, which those dense keys make up."""
        source, by_place, stored = self._source, defaultdict(list), []
        for key, target in targets.items():
            if not target.keeps_matrices:
                raise self._error(key, f"would have to be rearranged by {target.steps}.")
            by_place[target.piece].append(key)
        for _, keys in sorted(by_place.items()):
            (template, stored_as), first = source.describe(keys[0]), keys[0]
            is_stacked = not targets[first].is_one_expert
            count = source.count_stacked(first) if is_stacked else len(keys)
            if count != (groups := self._shapes[parameter][0]):
                config = source.checkpoint.find(CONFIG_NAME)
                raise self._error(first, f"is of {count or 1} experts, but {config} has {groups}.")
            stored.append(StoredPiece(Piece(tuple(keys), is_stacked, template.n), template))

        layout = stored_as.layout._replace(n=sum(each.template.n for each in stored))
        stored_as = Storage(layout, stored_as.block, not self._experts[parameter].is_transposed)
        self._check_shape(first, [groups, *stored_as.matrix_shape], self._shapes[parameter])
        like = QuantizedTensor.on_meta(groups, stored_as, torch.bfloat16)
        self.state[parameter] = PackedExperts(source, [each.piece for each in stored], like)
        self.placeholders[parameter], self.origin.pieces[parameter] = stored_as, stored
        for dense_key in targets:
            for name in OF_ACTIVATIONS.intersection(source.matrices[dense_key]):
                key = key_of(dense_key, name)
                self.origin.activation_scales[key] = source.checkpoint.read(key).clone()
