"""Weights in 4, 6 and 8 bits."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from .._arguments import checkpoints, quantized
from .._arrays import library_for
from .._arrays.namespaces import namespace_of
from .._core.dtypes import UINT8
from .._core.locks import once
from .._core.tracing import never_compiled
from .._frameworks import binding_for
from .._quant import first_leaf
from .._quant.formats import PACKED, Block, Quantization
from .._quant.forms import Checkpoint, Plain, Repacked
from .._runtime import convert
from . import joined, stored

PackedName = Literal["fp8_e4m3", "fp6_e3m2", "mxfp4"]
FormatName = Literal[PackedName, "nvfp4", "int8", "int4"]

_FIELDS = {1: ("format", "data", "scales", "dtype"), 2: ("format", "block", "k", "data", "dtype")}


class Packed:
    """Marks whatever our products take as quantized weights."""

    __slots__ = ()

    def _as_operand(self, trans_b: Any) -> tuple[Any, Quantization]:
        """Returns the array of bytes, and its layout."""
        raise NotImplementedError


class QuantizedWeights(Packed):
    """Holds frozen weights for `ragged_matmul`, `gather_matmul` and `moe`. See `quantize`.

    Example:
        >>> weights = cg.quantize(np.ones((2, 32, 4), np.float32), "mxfp4")
        >>> weights.format, weights.shape, weights.block
        ('mxfp4', (2, 32, 4), (32, 1))
    """

    __slots__ = ("_block", "_dtype", "_layout", "_memory")

    _memory: Any  # an array of bytes, with the groups first
    _layout: Quantization
    _block: Block
    _dtype: str  # the source's

    def __init__(self) -> None:
        raise TypeError(
            "Make QuantizedWeights with quantize(), from_checkpoint() or from_packed()."
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights that they stand for, which is (G, K, N)."""
        return *self._memory.shape[:-2], self._layout.k, self._layout.n

    @property
    def format(self) -> str:
        return self._layout.format.public_name

    @property
    def block(self) -> tuple[int, int]:
        """The weights that share a scale, along K and along N. A whole axis is -1."""
        return self._block

    @property
    def nbytes(self) -> int:
        """The bytes that they take in memory, with the scales and with K and N padded to multiples
        of 64.
        """
        return int(self._memory.nbytes)

    def __repr__(self) -> str:
        groups = getattr(self._memory, "shape", ())[:-2]  # JAX prints trees with any leaves
        shape = *groups, self._layout.k, self._layout.n
        return f"QuantizedWeights(shape={shape}, format={self.format!r})"

    @never_compiled
    def dequantize(self, dtype: Any = None) -> Any:
        """Returns a new (G, K, N) array of each code times its scale, in float32 and then in
        `dtype`.

        Args:
            dtype: A real type. By default it is the source's. After loading it is bfloat16, or
                float16 if the checkpoint's scales are.

        Example:
            >>> cg.quantize(np.array([[[6.0], [2.6]]], np.float32), "mxfp4").dequantize().ravel()
            array([6., 3.], dtype=float32)
        """
        result = quantized.value_type(self._dtype if dtype is None else dtype)
        if traced := getattr(binding_for([self._memory]), "dequantize", None):
            return traced(self._memory, self._layout, result)
        return self._convert(Plain, [(self._layout.k, self._layout.n)], [result])[0]

    @never_compiled
    def to_packed(self) -> tuple[Any, Any]:
        """Returns new arrays `(data, scales)` in the layout of a checkpoint. `data` is of uint8.

        Example:
            >>> data, scales = cg.quantize(np.ones((2, 64, 4), np.float32), "mxfp4").to_packed()
            >>> data.shape, scales.shape
            ((2, 4, 2, 16), (2, 4, 2))
        """
        if self._layout.format not in PACKED:
            raise ValueError(
                f"{self.format} with blocks of {self.block} has no packed layout. Pickle the "
                "weights, which stores every kind."
            )
        shapes = self._layout.data_shape, self._layout.scales_shape
        data, scales = self._convert(Checkpoint, shapes, [UINT8, self._layout.format.scale])
        return data, scales

    @staticmethod
    @never_compiled
    def from_packed(data: Any, scales: Any, format: PackedName) -> "QuantizedWeights":
        """Takes a checkpoint's weights as they are, on their own device.

            format    data                     scales
            fp8_e4m3  (G, N, K)                (G, ceil(N / 128), ceil(K / 128)) floats
            fp6_e3m2  (G, K, ceil(6 N / 8))    (G, N) floats
            mxfp4     (G, N, K / 32, 16)       (G, N, K / 32) bytes

        Raises:
            TypeError, ValueError: For a wrong type or shape, or NaN or Inf in codes or scales.

        Example:
            >>> data = np.full((1, 3, 2), 0x38, np.uint8)  # 1.0 in e4m3
            >>> scales = np.ones((1, 1, 1), np.float32)
            >>> cg.QuantizedWeights.from_packed(data, scales, "fp8_e4m3").shape
            (1, 2, 3)
        """
        call, layout, source = quantized.read_packed(data, scales, format)
        return new_weights(
            layout, layout.format.block, "bfloat16", convert.repack(call, layout, source)
        )

    @staticmethod
    @never_compiled
    def from_checkpoint(
        tensors: Mapping[str, Any] | Sequence[Mapping[str, Any]], layout: str | Mapping[str, Any]
    ) -> "QuantizedWeights":
        """Takes one projection of a checkpoint's experts as it is, on the device of its codes.

        Args:
            tensors: The checkpoint's own names, such as "weight" and "weight_scale_inv", with
                arrays stacked over the experts. Or one such mapping for each expert.
            layout: The model's `quantization_config` as a mapping, or one of "fp8", "mxfp4",
                "compressed-tensors", "modelopt", "gptq", "gptq_v2" and "awq".

        Raises:
            TypeError, ValueError: For a wrong type or shape, NaN or Inf, a tensor that the layout
                has no use for, or weights that we cannot represent.

        Example:
            >>> expert = {
            ...     "weight": np.full((256, 128), 0x38, np.uint8),
            ...     "weight_scale_inv": np.ones((2, 1), np.float32),
            ... }
            >>> config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
            >>> cg.QuantizedWeights.from_checkpoint([expert, expert], config).shape
            (2, 128, 256)
        """
        call, own, block, dtype, matrices, _ = checkpoints.parse(tensors, layout)
        return new_weights(
            own, block, dtype, convert.assemble(call, own, block, len(matrices), matrices)
        )

    @staticmethod
    @never_compiled
    def concatenate(weights: Iterable["QuantizedWeights"]) -> "QuantizedWeights":
        """Joins them along N, such as a gate and its up. No value changes.

        Raises:
            TypeError, ValueError: Unless they have one format, device, G, K and block along K.

        Example:
            >>> gate = up = cg.quantize(np.ones((2, 128, 8), np.float32), "int4")
            >>> cg.QuantizedWeights.concatenate([gate, up]).shape
            (2, 128, 16)
        """
        if not (given := list(weights)) or not all(isinstance(x, QuantizedWeights) for x in given):
            raise TypeError("weights must be one QuantizedWeights or more.")
        memory, layout, block = joined.join(
            [joined.Part(x._memory, x._layout, x._block) for x in given]
        )
        return new_weights(layout, block, given[0]._dtype, memory)

    def _as_operand(self, trans_b: Any) -> tuple[Any, Quantization]:
        return self._memory, self._layout

    def _convert(self, kind: Any, shapes: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
        call, memory = quantized.begin(self._memory, "The array in these weights")
        quantized.check_memory(memory, self._layout, "these weights")
        return convert.into_new(call, self._layout, Repacked(memory), kind, shapes, dtypes)

    # What pickle stores has to open in every later release.

    def __getstate__(self) -> dict[str, Any]:
        if self._layout.format not in PACKED:
            quantized.check_memory(
                quantized.begin(self._memory, "")[1], self._layout, "these weights"
            )
            matrices = joined.matrices_of(self._memory, self._layout)
            return stored.state_of(self._memory, self._layout, self._block, matrices) | {
                "dtype": self._dtype
            }
        data, scales = self.to_packed()
        return dict(version=1, format=self.format, data=data, scales=scales, dtype=self._dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        given = state if isinstance(state, dict) else {}
        if (version := given.get("version", 1)) not in (1, 2):
            raise ValueError(
                f"These weights were stored in version {version} of their format, but "
                "this release reads versions 1 and 2. Upgrade cublas_grouped."
            )
        for field in "version", *_FIELDS[version]:
            if field not in given:
                raise ValueError(f"These stored weights are damaged: they have no {field!r}.")
        if version == 1:
            weights = self.from_packed(state["data"], state["scales"], state["format"])
        else:
            memory, layout, block = stored.restore(state)
            weights = new_weights(layout, block, "", memory)
        self._memory, self._layout, self._block = weights._memory, weights._layout, weights._block
        self._dtype = quantized.value_type(state["dtype"]).name


@never_compiled
def quantize(
    b: Any, format: FormatName, *, block: tuple[int, int] | None = None
) -> QuantizedWeights:
    """Rounds weights to the nearest even code, on their own device.

    Args:
        b: Real weights of shape (G, K, N), with any strides. No gradient flows back to them.
        format: "fp8_e4m3", "fp6_e3m2", "mxfp4", "nvfp4", "int8" or "int4".
        block: The weights that share a scale, along K and along N, with -1 for a whole axis. By
            default it is, in that order of the formats, (128, 128), (-1, 1), (32, 1), (16, 1),
            (-1, 1) and (128, 1).

    Raises:
        TypeError, ValueError: For a bad argument, or NaN or Inf in `b`.

    Example:
        >>> weights = cg.quantize(np.ones((2, 32, 1), np.float32), "mxfp4")
        >>> cg.ragged_matmul(np.ones((2, 32), np.float32), weights, [1, 1]).ravel()
        array([32., 32.], dtype=float32)
    """
    call, layout, source, block = quantized.read_values(b, format, block)
    return new_weights(
        layout, block, source.values.dtype.name, convert.repack(call, layout, source, block)
    )


def unpacked(b: Any, trans_b: Any = False) -> tuple[Any, Quantization | None]:
    """Returns the array in `b`, and its layout if it is quantized."""
    if not isinstance(b, Packed):
        return b, None
    return type(b)._as_operand(b, trans_b)  # torch.compile would not look into a tensor's method


def new_weights(layout: Quantization, block: Block, dtype: str, memory: Any) -> QuantizedWeights:
    """Returns weights on that memory, which is not checked."""
    if "jax" in sys.modules:
        _register_pytree()
    weights = object.__new__(QuantizedWeights)
    weights._memory, weights._layout, weights._dtype = memory, layout, dtype
    weights._block = block
    return weights


@once
def _register_pytree() -> None:
    sys.modules["jax"].tree_util.register_pytree_node(
        QuantizedWeights,
        lambda weights: ([weights._memory], (weights._layout, weights._block, weights._dtype)),
        _of_leaves,
    )


def _of_leaves(fixed: Any, leaves: Any) -> QuantizedWeights:
    """Puts weights together for JAX. A leaf may be anything, such as a description of an array."""
    (layout, block, dtype), (memory,) = fixed, leaves
    if first_leaf.is_first_leaf(memory, layout) and library_for(memory):
        memory = first_leaf.converted(memory, layout, namespace_of(memory).xp)
    return new_weights(layout, block, dtype, memory)
