"""Lays a model's packed experts out as a checkpoint has them, with the config that says so."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import tqdm

from ..._arguments.checkpoints import writers
from ..._arguments.checkpoints.writers import Template
from ..._quant.forms import Coded
from ..._runtime.convert import disassemble
from .._torch.tensor import QuantizedTensor, Storage
from . import public_layouts
from .modules import experts_in, gathered, is_dtensor, projections_of
from .names import Piece, keep_keys_when_saving, key_of, module_of, pieces_for_saving


class StoredPiece(NamedTuple):
    """Says where a checkpoint has some columns of a projection, and in which tensors."""

    piece: Piece
    template: Template


class Origin(NamedTuple):
    """Holds what it takes to save experts in the layout of the checkpoint that they came from."""

    config: Mapping[str, Any]
    pieces: dict[str, list[StoredPiece]]  # by parameter
    activation_scales: dict[str, Any]  # by key. We have no use for them, but other readers do.
    dequantized: list[str]  # the dense keys of the other layers that were quantized


def _packed_parameters(model: Any) -> dict[str, Storage]:
    """Returns how each packed parameter is stored, and raises for one that no file can hold."""
    projections = {
        f"{path}.{name}": not experts.is_transposed
        for path, experts in experts_in(model).items()
        for name in projections_of(experts)
    }
    found = {}
    for key, parameter in model.named_parameters():
        if isinstance(
            x := parameter.to_local() if is_dtensor(parameter) else parameter, QuantizedTensor
        ):
            if projections.get(key) != x.stored_as.is_transposed or x.is_meta:
                raise ValueError(f"{key} cannot be saved: it is no expert's weights in memory.")
            found[key] = x.stored_as
    return found


def check(model: Any) -> None:
    """Raises for what can be told of a model that cannot be saved, without reading its weights."""
    for key, stored_as in _packed_parameters(model).items():
        if stored_as.layout.format.public_name not in public_layouts.FORMATS:
            raise ValueError(
                f"{key} is {stored_as}, for which checkpoints have no layout. Use torch.save on "
                "the model's state_dict()."
            )
    sharding = getattr(model.config, "distributed_config", None)
    if max(getattr(sharding, name, None) or 1 for name in ("fsdp_size", "dp_size")) > 1:
        raise ValueError(
            "With FSDP, transformers saves a state of its own, which has no place for packed "
            "experts. Use torch.distributed.checkpoint."
        )


def state_and_config(model: Any, origin: Origin | None) -> tuple[dict[str, Any], Any]:
    """Returns the tensors to be saved, and the `quantization_config` if any are quantized."""
    packed, state = _packed_parameters(model), model.state_dict()
    if not packed:
        return state, None
    tensors, others = None, {key: gathered(x) for key, x in state.items() if key not in packed}
    if origin and origin.pieces.keys() == packed.keys():
        with suppress(ValueError):  # they have been replaced by weights of another kind
            tensors = _write_all(state, origin.pieces) | origin.activation_scales
            config = _with_dense_layers(origin.config, list(map(module_of, origin.dequantized)))
    if tensors is None:
        pieces = {
            key: pieces_for_saving(model, key, len(state[key]), stored_as.layout.n)
            for key, stored_as in packed.items()
        }
        templates, config = public_layouts.choose(packed, pieces, _dense_layers(model, others))
        stored = {key: list(map(StoredPiece, pieces[key], templates[key])) for key in packed}
        tensors = _write_all(state, stored)

        # transformers cannot read stacked codes. Without these, it would go on with random experts.
        for piece in (piece for own in pieces.values() for piece in own if piece.is_stacked):
            tensors.setdefault(piece.keys[0], torch.empty(0))
    keep_keys_when_saving(model, tensors)
    return others | tensors, config


def _dense_layers(model: Any, others: Mapping[str, Any]) -> list[str]:
    """Returns the names of the layers with dense matrices, as the model and its files have them."""
    matrices = {key: torch.empty(x.shape, device="meta") for key, x in others.items() if x.ndim > 1}
    saved = revert_weight_conversion(model, matrices)
    modules = [key.rpartition(".")[0] for key in (*matrices, *saved) if "_proj_bias" not in key]
    return sorted(set(modules))


def _with_dense_layers(config: Mapping[str, Any], layers: list[str]) -> dict[str, Any]:
    """Returns a copy of a config which says that those layers and the KV cache are dense."""
    changed = copy.deepcopy(dict(config))
    method = changed.setdefault("quant_method", "modelopt")  # whose own file names none
    settings = changed.get("quantization", changed)
    for key in {"kv_cache_scheme", "kv_cache_quant_algo"} & settings.keys():
        settings[key] = None
    if not layers:
        return changed
    if method in ("gptq", "gptq_v2"):
        excluded: dict[str, Any] = {f"-:{re.escape(layer)}$": {} for layer in layers}
        changed["dynamic"] = excluded | (changed.get("dynamic") or {})
    elif method == "auto-round":
        dense = {layer: {"bits": 16, "data_type": "float"} for layer in layers}
        changed["extra_config"] = (changed.get("extra_config") or {}) | dense
    else:
        usual = (
            "ignore" if method in ("compressed-tensors", "modelopt") else "modules_to_not_convert"
        )
        for key in {usual} | ({"exclude_modules", "ignored_layers"} & settings.keys()):
            settings[key] = [*(settings.get(key) or ["lm_head"] * (method == "fp8")), *layers]
    return changed


def _write_all(state: Mapping[str, Any], stored: Mapping[str, list[StoredPiece]]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for key, pieces in tqdm(stored.items(), desc="Unpacking experts"):
        try:
            tensors.update(_write(gathered(state[key]), pieces))
        except ValueError as error:
            raise ValueError(f"{key} cannot be saved without changing a value. {error}") from None
    return tensors


def _write(weights: QuantizedTensor, pieces: Sequence[StoredPiece]) -> Iterator[tuple[str, Any]]:
    """Yields one projection's tensors with their keys, on the host."""
    layout, format = weights.stored_as.layout, weights.stored_as.layout.format
    by_column = format.block[0], 1

    def write_expert(memory: Any) -> list[dict[str, Any]]:
        matrix = disassemble(layout, memory).regridded(layout.k, layout.n, format.block, by_column)
        ends = np.cumsum([each.piece.n for each in pieces])
        if ends[-1] != layout.n:
            raise ValueError(f"It has {layout.n} columns, and not {ends[-1]}.")
        return [
            writers.write(
                template, format.public_name, _columns(matrix, end - piece.n, end), by_column
            )
            for (piece, template), end in zip(pieces, ends, strict=True)
        ]

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        experts = list(threads.map(write_expert, weights.packed.cpu().numpy()))
    for (piece, _), own in zip(pieces, zip(*experts, strict=True), strict=True):
        if piece.is_stacked:
            own = ({name: np.stack([each[name] for each in own]) for name in own[0]},)
        for dense_key, arrays in zip(piece.keys, own, strict=True):
            yield from ((key_of(dense_key, name), _as_tensor(x)) for name, x in arrays.items())


def _columns(matrix: Coded, start: int, end: int) -> Coded:
    codes, *others = matrix
    others = [None if x is None else x[start:end] for x in others]
    return Coded(codes._replace(data=codes.data[start:end]), *others)


def _as_tensor(array: Any) -> Any:
    """Returns a copy of an array, also of a type that NumPy itself lacks."""
    data = torch.from_numpy(array.flatten().view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)
