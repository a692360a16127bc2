"""Reads the quantized matrices of a checkpoint, each only when transformers asks for it.

transformers takes a state dict of safetensors' slices. It indexes each, and moves the result to the
parameter's device. The classes here stand in for slices, and do their work in that last step.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._api.quantized import QuantizedWeights
from ..._arguments import checkpoints
from ..._arguments.checkpoints import writers
from ..._arguments.checkpoints.tensors import OF_ACTIVATIONS
from ..._arguments.checkpoints.writers import Kind, Template
from ..._arguments.quantized import on_host
from ..._core.dtypes import name_of
from .._torch.tensor import QuantizedTensor, Storage
from .files import Checkpoint
from .names import Piece, key_of

_CODES = "weight", "weight_packed", "weight_blocks", "qweight"


class Source(NamedTuple):
    """Holds a quantized checkpoint with its config."""

    checkpoint: Checkpoint
    matrices: Mapping[str, list[str]]  # by dense key, the names of its tensors
    config: Mapping[str, Any]
    config_path: str

    def _key_of_codes(self, dense_key: str) -> str:
        names = self.matrices[dense_key]
        return key_of(dense_key, next((name for name in _CODES if name in names), names[0]))

    def count_stacked(self, dense_key: str) -> int | None:
        """Returns how many matrices the key has stacked, or None if it is a single one."""
        shape = self.checkpoint[self._key_of_codes(dense_key)].get_shape()
        return shape[0] if len(shape) > 2 else None

    @contextmanager
    def reading(self, dense_key: str) -> Iterator[None]:
        """Has an error name the matrix, its file and the config's."""
        try:
            yield
        except (TypeError, ValueError) as error:
            path = self.checkpoint.path_of(self._key_of_codes(dense_key))
            where = f"{dense_key} in {path} cannot be read as {self.config_path} describes it."
            raise type(error)(f"{where} {error}") from None

    def tensors(self, dense_key: str, device: Any, groups: slice | None = None) -> dict[str, Any]:
        """Returns a matrix's tensors, or those of some `groups` of a stack.

        Only the codes go to the device, since the others are read on the host.
        """
        found = {}
        for name in self.matrices[dense_key]:
            if name not in OF_ACTIVATIONS:
                tensor = self.checkpoint.read(key_of(dense_key, name))
                tensor = tensor if groups is None else tensor[groups]
                found[name] = tensor.to(device) if name in _CODES else tensor
        return found

    def weights(self, piece: Piece, groups: slice, device: Any) -> QuantizedWeights:
        """Returns some experts of a piece, packed on that device."""
        if piece.is_stacked:
            with self.reading(piece.keys[0]):
                tensors = self.tensors(piece.keys[0], device, groups)
                return QuantizedWeights.from_checkpoint(tensors, self.config)
        experts = [self.tensors(key, device) for key in piece.keys[groups]]
        try:
            return QuantizedWeights.from_checkpoint(experts, self.config)
        except (TypeError, ValueError):
            for key, expert in zip(piece.keys[groups], experts, strict=True):  # which one is it?
                with self.reading(key):
                    QuantizedWeights.from_checkpoint([experts[0], expert], self.config)
            raise

    def describe(self, dense_key: str) -> tuple[Template, Storage]:
        """Returns how a matrix, or the first of a stack, is stored, and how it would be packed."""
        with self.reading(dense_key):
            if self.count_stacked(dense_key) is None:
                tensors = self.tensors(dense_key, "cpu")
            else:
                tensors = {k: x[0] for k, x in self.tensors(dense_key, "cpu", slice(1)).items()}
            parsed = checkpoints.parse([tensors], self.config)
        format, kinds, constants = parsed.layout.format.public_name, {}, {}
        for name, x in tensors.items():
            if writers.is_made_from_the_matrix(name, parsed.scheme, format):
                kinds[name] = Kind(name_of(x.dtype), tuple(x.shape))
            else:
                constants[name] = on_host(x, name).copy()
        template = Template(parsed.scheme, format, parsed.block, parsed.layout.n, kinds, constants)
        return template, Storage(parsed.layout, parsed.block, is_transposed=True)


class _Deferred(NamedTuple):
    """Stands for a tensor that is made on the device to which it is moved."""

    make: Callable[[Any, Any], Any]

    def to(self, device: Any = None, dtype: Any = None) -> Any:
        return self.make("cpu" if device is None else device, dtype)


class PackedExperts:
    """Stands in for the slice of a projection's dense weights, and gives them packed."""

    def __init__(self, source: Source, pieces: Sequence[Piece], like: QuantizedTensor) -> None:
        self._source, self._pieces, self._like = source, pieces, like

    def get_shape(self) -> list[int]:
        return list(self._like.shape)

    def __getitem__(self, index: Any) -> _Deferred:
        index = index if isinstance(index, tuple) else (slice(None) if index is ... else index,)
        groups, *others = index
        axes = zip(others, map(range, self._like.shape[1:]), strict=False)
        if any(axis[part] != axis for part, axis in axes):
            raise ValueError("Quantized experts can be sharded by expert, but not within a matrix.")
        return _Deferred(partial(self._read, groups))

    def _read(self, groups: slice, device: Any, dtype: Any) -> Any:
        parts = [self._source.weights(piece, groups, device) for piece in self._pieces]
        with self._source.reading(self._pieces[-1].keys[0]):
            weights = QuantizedWeights.concatenate(parts) if len(parts) > 1 else parts[0]
        tensor = QuantizedTensor.of(weights, self._like.stored_as.is_transposed, dtype)
        return torch.nn.Parameter(tensor, requires_grad=False)


class DequantizedLayer:
    """Stands in for the slice of any other quantized matrix or stack, and gives it dense."""

    def __init__(self, source: Source, dense_key: str) -> None:
        self._source, self._key = source, dense_key

    def get_shape(self) -> list[int]:
        count, (_, stored_as) = (
            self._source.count_stacked(self._key),
            self._source.describe(self._key),
        )
        return [*([] if count is None else [count]), *stored_as.matrix_shape]

    def __getitem__(self, index: Any) -> Any:
        return _Deferred(self._read) if index is ... else self._read("cpu", torch.float32)[index]

    def _read(self, device: Any, dtype: Any) -> Any:
        is_stacked = self._source.count_stacked(self._key) is not None
        weights = self._source.weights(Piece((self._key,), is_stacked, 0), slice(None), device)
        values = weights.dequantize(dtype).mT
        return (values if is_stacked else values[0]).contiguous()
