"""Relates the keys of a checkpoint to the parameters of a model, by transformers' own rules.

A quantized matrix has several tensors. Their keys follow from its **dense key**, which is the one
that it would have if it were not quantized.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from .files import Checkpoint
from .modules import PROJECTIONS

_STACKED = re.compile(rf"(.*\.(?:{'|'.join(PROJECTIONS)}))(_(?!bias$)\w+)?")
_SIGNS_OF_QUANTIZATION = {
    "qweight", "weight_blocks", "weight_packed", "weight_scale", "weight_scale_inv"
}  # fmt: skip
_ARE_NOT_OF_THE_MATRIX = {"bias", "k_scale", "v_scale"}


def key_of(dense_key: str, name: str) -> str:
    """Returns the key of the tensor that a layout calls `name`, such as "weight_scale"."""
    if name.startswith("weight"):
        return dense_key + name.removeprefix("weight")
    return (
        dense_key.removesuffix("weight") + name
        if dense_key.endswith(".weight")
        else (f"{dense_key}_{name}")
    )


def module_of(dense_key: str) -> str:
    """Returns what a config calls the layer that has that key."""
    return dense_key.removesuffix(".weight")


def quantized_matrices(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Returns the dense key of each quantized matrix or stack, with the names of its tensors."""
    groups = defaultdict(list)
    for key in checkpoint:
        if match := _STACKED.fullmatch(key):
            dense_key, ending = match[1], match[2] or ""
            name = ending[1:] if ending.startswith(("_activation", "_input")) else f"weight{ending}"
        else:
            module, _, name = key.rpartition(".")
            dense_key = f"{module}.weight"
        if name not in _ARE_NOT_OF_THE_MATRIX:
            groups[dense_key].append(name)
    return {
        dense_key: [name for name in names if not _is_marker(checkpoint, dense_key, name)]
        for dense_key, names in groups.items()
        if _SIGNS_OF_QUANTIZATION.intersection(names)
        or ("weight" in names and checkpoint[dense_key].get_dtype().startswith(("F8", "I8")))
    }


def _is_marker(checkpoint: Checkpoint, dense_key: str, name: str) -> bool:
    """Returns whether it is the empty tensor that saving.py puts in the place of dense weights."""
    return name == "weight" and checkpoint[dense_key].get_shape() == [0]


class Target(NamedTuple):
    """Says where transformers would load a dense key."""

    parameter: str
    piece: int  # its place among those that lie side by side, as a gate and its up do
    steps: tuple[Any, ...]  # transformers' operations on the way

    @property
    def is_one_expert(self) -> bool:
        return bool(self.steps) and isinstance(self.steps[0], rules.MergeModulelist)

    @property
    def keeps_matrices(self) -> bool:
        """Whether the steps only stack the experts and join their pieces."""
        axes = {rules.MergeModulelist: 0, rules.Concatenate: 1}
        return all(type(step) in axes and step.dim == axes[type(step)] for step in self.steps)


class Targets:
    """Finds the `Target` of any dense key in one model, which may be on the meta device."""

    def __init__(self, model: Any, key_mapping: Any) -> None:
        transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [x for x in transforms if isinstance(x, rules.WeightRenaming)]
        self._converters = [x for x in transforms if isinstance(x, rules.WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, model.state_dict()

    def of(self, dense_key: str) -> Target | None:
        """Returns None for a key that the model has no use for."""
        parameter, pattern = rules.rename_source_key(
            dense_key, self._renamings, self._converters, self._prefix, self._state
        )
        if parameter not in self._state:
            return Target(dense_key, 0, ()) if dense_key in self._state else None
        for converter in self._converters:
            if pattern in converter.source_patterns:
                piece = converter.source_patterns.index(pattern)
                return Target(parameter, piece, tuple(converter.operations))
        return Target(parameter, 0, ())


class Piece(NamedTuple):
    """Says under which dense keys a checkpoint has some columns of all experts."""

    keys: tuple[str, ...]  # one for each expert, or only one if they are stacked
    is_stacked: bool
    n: int


def pieces_for_saving(model: Any, parameter: str, groups: int, n: int) -> list[Piece]:
    """Returns the keys under which a projection is to be saved, from its first column on.

    They are one for each expert if transformers has such keys for this kind of model, since only
    then does it read compressed-tensors. To find them, it is given a stand-in whose values say
    where they came from. Otherwise the experts stay stacked, under the parameter's own name.
    """
    stand_in = torch.arange(groups * n).reshape(groups, n, 1).repeat(1, 1, 2)
    as_if_new = copy.copy(model)
    as_if_new._weight_conversions = None
    saved = rules.revert_weight_conversion(as_if_new, {parameter: stand_in})
    by_first_column = defaultdict(list)
    for key, part in sorted(saved.items(), key=lambda item: int(item[1].min())):
        by_first_column[int(part.min()) % n].append(key)
    pieces = []
    for start, keys in sorted(by_first_column.items()):
        columns = torch.stack([saved[key] for key in keys])
        if not columns.equal(stand_in[:, start : start + columns.shape[1]]):
            return [Piece((parameter,), True, n)]
        pieces.append(Piece(tuple(keys), False, columns.shape[1]))
    return pieces


def keep_keys_when_saving(model: Any, keys: Collection[str]) -> None:
    """Takes from the model each rule by which transformers would rename or rearrange those keys."""
    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        transforms = [each for each in usual if not isinstance(each, rules.PrefixChange)]

    def is_harmless(transform: Any) -> bool:
        reverse = transform.reverse_transform()
        return all(reverse.rename_source_key(key)[1] is None for key in keys)

    model._weight_conversions = list(filter(is_harmless, transforms))
