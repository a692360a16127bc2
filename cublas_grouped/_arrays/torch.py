"""PyTorch tensors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.autograd import forward_ad

from .._cuda.stream import LEGACY_STREAM, Stream
from .._dtypes import FLOATS, DType, named
from .._problem import HOST, View
from .library import Library, Matcher, UnusableArray

_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in FLOATS}

# What torch.compile's own output allocates and checks its inputs with. That takes half the time of
# torch.empty, and a fifth of that of reading each tensor's attributes.
_guards = torch._C._dynamo.guards


@lru_cache(maxsize=1024)
def _layout(dtype: torch.dtype, steps: tuple[int, ...]) -> tuple[DType, tuple[int, ...]]:
    size = dtype.itemsize
    return named(str(dtype).removeprefix("torch."), size), tuple(step * size for step in steps)


def _no_gradient(remedy: str) -> UnusableArray:
    return UnusableArray(f"needs a gradient, which cublas_grouped cannot give yet. {remedy}")


class PyTorch(Library):
    name = "PyTorch"

    def view(self, array: Any) -> View:
        if array.requires_grad and torch.is_grad_enabled():
            raise _no_gradient("Pass it detached, or call under torch.no_grad().")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise _no_gradient("Pass its primal.")
        if array.is_neg():
            raise UnusableArray("is a lazily negated view. Pass its resolve_neg().")
        if not (array.is_cuda or array.is_cpu):
            raise UnusableArray(f"is on {array.device}. Move it to the CPU or a CUDA device.")
        try:
            pointer, steps = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise UnusableArray(f"has no strided memory ({error}). Pass a dense tensor.") from None
        if not pointer and array.numel():
            raise UnusableArray(f"is a {type(array).__name__} with no memory. Pass a dense tensor.")
        dtype, strides = _layout(array.dtype, steps)
        return View(array, pointer, tuple(array.shape), strides, dtype, array.get_device())

    def matcher(self, arrays: Sequence[Any], free_axes: Sequence[int]) -> Matcher | None:
        shapes = [list(array.shape) for array in arrays]
        for shape, axis in zip(shapes, free_axes, strict=False):
            shape[axis] = None
        strides = [list(array.stride()) for array in arrays]
        check = _guards.TensorGuards(
            *arrays, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides
        ).check
        has_leaves = any(array.requires_grad for array in arrays)

        def matches(*others: Any) -> bool:
            is_recording = forward_ad._current_level >= 0 or (
                has_leaves and torch.is_grad_enabled()
            )
            return not is_recording and check(*others)

        return Matcher(matches, torch.Tensor.data_ptr)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        allocate = _guards._empty_strided_cpu if device == HOST else _guards._empty_strided_cuda
        strides = (shape[1], 1) if len(shape) == 2 else (shape[1] * shape[2], shape[2], 1)
        tensor = allocate(shape, strides, _TORCH_DTYPES[dtype])
        return tensor, tensor.data_ptr()

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        tensor = _guards._empty_strided_cuda((nbytes,), (1,), torch.uint8)
        return tensor, tensor.data_ptr()

    def current_stream(self, device: int) -> int:
        # The public torch.cuda.current_stream takes 5 µs, a third of a whole call.
        return torch._C._cuda_getCurrentRawStream(device) or LEGACY_STREAM

    def allows_tf32(self) -> bool:
        matmul = torch.backends.cuda.matmul
        if hasattr(matmul, "fp32_precision"):  # since 2.9, whose allow_tf32 may raise
            return bool(matmul.fp32_precision == "tf32")
        return bool(matmul.allow_tf32)

    def mark_written(self, view: View) -> None:
        torch.autograd.graph.increment_version(view.array)


LIBRARY = PyTorch()
