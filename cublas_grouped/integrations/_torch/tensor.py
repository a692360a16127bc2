"""The tensor subclass that holds quantized weights. operators.py says what each operator does."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._api.quantized import Packed, QuantizedWeights, new_weights, quantize
from ..._arguments.options import UNTRANSPOSED
from ..._arrays import torch_private as private
from ..._core.dtypes import name_of
from ..._quant.formats import BLOCKS, UNIT, Block, Quantization
from .. import as_parameter


@dataclass(frozen=True)
class Storage:
    """Says how a `QuantizedTensor`'s bytes stand for its values."""

    layout: Quantization
    block: Block
    is_transposed: bool  # its matrices are N × K, as those of `nn.Linear` are

    @property
    def matrix_shape(self) -> tuple[int, int]:
        k, n = self.layout.k, self.layout.n
        return (n, k) if self.is_transposed else (k, n)

    def transposed(self) -> "Storage":
        return replace(self, is_transposed=not self.is_transposed)

    def __str__(self) -> str:
        format = self.layout.format
        zeros = " and zero points" * format.has_zeros
        return f"{format.public_name} with blocks of {self.block}{zeros}"


class QuantizedTensor(torch.Tensor, Packed):  # type: ignore[misc]
    """Has the shape and the type of dense weights, but only the memory of quantized ones.

    Our products read that memory. It is moved, copied and cut along the groups as it is. Any other
    operator that reads the tensor gets its dequantized values, and any other that writes it raises.
    """

    packed: Any  # the bytes, with the groups first unless it is a single matrix
    stored_as: Storage

    __torch_function__ = private.no_torch_function

    def __new__(cls, other: "QuantizedTensor", requires_grad: bool = False) -> Any:
        """Makes a parameter as `torch.nn.Parameter` does. accelerate calls a parameter's class."""
        return torch.nn.Parameter(other, requires_grad)

    @staticmethod
    def of_bytes(packed: Any, stored_as: Storage, dtype: Any) -> "QuantizedTensor":
        shape = *packed.shape[:-2], *stored_as.matrix_shape
        tensor = private.new_wrapper(QuantizedTensor, shape, dtype=dtype, device=packed.device)
        tensor.packed, tensor.stored_as = packed, stored_as
        return tensor  # type: ignore[no-any-return]

    @staticmethod
    def of(weights: QuantizedWeights, is_transposed: bool, dtype: Any = None) -> "QuantizedTensor":
        """Returns a tensor on the weights' own memory, by default of their source's type."""
        stored_as = Storage(weights._layout, weights._block, is_transposed)
        dtype = dtype or getattr(torch, weights._dtype)
        return QuantizedTensor.of_bytes(weights._memory, stored_as, dtype)

    @staticmethod
    def on_meta(groups: int, stored_as: Storage, dtype: Any) -> "QuantizedTensor":
        packed = torch.empty((groups, *stored_as.layout.shape), dtype=torch.uint8, device="meta")
        return QuantizedTensor.of_bytes(packed, stored_as, dtype)

    def with_bytes(self, packed: Any) -> "QuantizedTensor":
        return self.of_bytes(packed, self.stored_as, self.dtype)

    def weights(self) -> QuantizedWeights:
        """Returns the same memory as `QuantizedWeights`, in which a single matrix is one group."""
        packed = self.packed if self.ndim == 3 else self.packed[None]
        return new_weights(self.stored_as.layout, self.stored_as.block, name_of(self.dtype), packed)

    def dequantize(self) -> Any:
        """Returns its values as a new, plain tensor."""
        if self.is_meta:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        values = self.weights().dequantize()
        return (values.mT if self.stored_as.is_transposed else values).reshape(self.shape)

    def _as_operand(self, trans_b: Any) -> tuple[Any, Quantization]:
        if self.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                "Quantized weights are frozen, but these require a gradient. Call their "
                "requires_grad_(False)."
            )
        if self.stored_as.is_transposed == (trans_b in UNTRANSPOSED):
            raise ValueError(
                f"Weights of shape {tuple(self.shape)} were quantized along their other axis than "
                "this product sums over. Pass their .mT."
            )
        return self.packed, self.stored_as.layout

    # ---- What PyTorch asks of a tensor that wraps another

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from . import operators

        return operators.run(operator, types, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["packed"], (self.stored_as, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> Any:
        return QuantizedTensor.of_bytes(inner["packed"], *context)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        """Takes on another's memory. PyTorch's own setter would leave ours as it was."""
        if not isinstance(other, QuantizedTensor):
            raise TypeError(
                "The data of quantized weights can be set only to quantized weights. Use copy_, "
                "which quantizes, or assign the module a new parameter."
            )
        torch.Tensor.data.__set__(self, other)
        self.packed, self.stored_as = other.packed, other.stored_as

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles it under public names, and in the weights' own stable format."""
        if self.ndim != 3:
            return self.dequantize().__reduce_ex__(protocol)
        return as_parameter, (self.weights(), self.stored_as.is_transposed)

    def __repr__(self, **_: Any) -> str:
        where = f"dtype={self.dtype}, device='{self.device}'"
        return f"QuantizedTensor({self.stored_as}, shape={tuple(self.shape)}, {where})"

    # ---- FSDP2 gathers the bytes, and not their values

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_shape: Any, strides: Any, module: Any, policy: Any
    ) -> tuple[Any, Any]:
        """Returns this rank's bytes. FSDP2 would pad a smaller share only by its dense shape."""
        if outer_shape[0] % mesh.size():
            raise ValueError(
                f"{outer_shape[0]} quantized experts cannot be shared equally by {mesh.size()} "
                "ranks. Pass them among the ignored_params of fully_shard."
            )
        return (self.packed,), None

    def fsdp_post_all_gather(self, gathered: Any, _: Any, dtype: Any, *, out: Any = None) -> Any:
        """Wraps all ranks' bytes. After the first time, `out` has that memory already."""
        (packed,) = gathered
        return None if out is not None else (self.of_bytes(packed, self.stored_as, dtype), gathered)


def factors_in(packed: Any) -> Any:
    """Returns a view of NVFP4's factors: what each column is multiplied, and then divided, by."""
    return packed[..., : 8 * UNIT].view(torch.float32).unflatten(-1, (UNIT, 2))


def quantized(values: Any, format: Any, block: Block | None) -> QuantizedWeights:
    """Does as `quantize`, but NVFP4's factor becomes a divisor, as compressed-tensors stores it."""
    weights = quantize(values, format, block=block)
    if weights._layout.format.has_factors:
        factors = factors_in(weights._memory)
        factors.copy_(factors.flip(-1).reciprocal())
    return weights


def quantized_like(example: QuantizedTensor, values: Any) -> QuantizedTensor:
    """Returns dense values of the example's shape in its format, block and orientation."""
    stored_as, format = example.stored_as, example.stored_as.layout.format
    if format.has_zeros or stored_as.block not in BLOCKS[format.public_name]:
        raise ValueError(
            f"These weights are {stored_as}, which only a checkpoint's maker produces. Copy "
            "weights of that kind into them, or assign the module a new parameter."
        )
    values = values if values.ndim == 3 else values[None]
    values = values.mT if stored_as.is_transposed else values
    packed = quantized(values, format.public_name, stored_as.block)._memory
    return example.with_bytes(packed.reshape(example.packed.shape))


def allow_in_torch_load() -> None:
    """Lets `torch.load` open stored ones. A `safe_globals` block undoes that when it ends."""
    torch.serialization.add_safe_globals([QuantizedWeights, as_parameter])


allow_in_torch_load()
