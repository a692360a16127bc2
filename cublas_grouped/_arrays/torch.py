"""PyTorch tensors."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import is_
from typing import Any

import torch
from torch.autograd import forward_ad

from .._cuda import driver
from .._cuda.stream import LEGACY_STREAM, Stream
from .._dtypes import COMPLEX, TYPES, UINT8, DType, named
from .._errors import require_version
from .._pairs import CONJUGATED, ENTRY, KINDS
from .._problem import HOST, View, contiguous_strides
from .library import Library, Matcher, UnusableArray

require_version("PyTorch", torch.__version__, (2, 4))

_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in (*TYPES, UINT8)}
_KINDS = {_TORCH_DTYPES[t]: (kind, t.size, t in COMPLEX) for t, kind in KINDS.items()}

# What torch.compile's own output allocates and checks its inputs with. That takes half the time of
# torch.empty, and a fifth of that of reading each tensor's attributes.
_guards = torch._C._dynamo.guards
_pointer = torch.Tensor.data_ptr
_COUNTS_IN_BULK = torch.__version__ >= "2.5"
_HAS_PRECISIONS = hasattr(torch.backends.cuda.matmul, "fp32_precision")  # allow_tf32 may then raise

# The pointer of a tensor whose storage has no memory is only its offset, which is far below this.
_SURELY_MEMORY = 1 << 40


@lru_cache(maxsize=1024)
def _layout(dtype: torch.dtype, steps: tuple[int, ...]) -> tuple[DType, tuple[int, ...]]:
    size = dtype.itemsize
    return named(str(dtype).removeprefix("torch."), size), tuple(step * size for step in steps)


def _needs_gradient(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and array.requires_grad


def _has_memory(tensor: Any) -> bool:
    return bool(tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize)


def _fits_its_storage(tensor: Any) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((extent - 1) * step for extent, step in axes)
    return bool(last * tensor.itemsize < tensor.untyped_storage().nbytes())


def _is_collective(kind: type) -> bool:
    """Whether it wraps a result that may still be on its way from other ranks."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and kind is module.AsyncCollectiveTensor


def needs_operator(array: Any) -> bool:
    """Whether it has no memory that we could read, but may know what to do with an operator."""
    if not isinstance(array, torch.Tensor):
        return False
    kind = type(array)
    has_own_rules = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if has_own_rules:
        return not _is_collective(kind)
    return bool(array.is_meta or torch._is_functional_tensor(array))


def is_recording_operators() -> bool:
    """As make_fx, fake tensors, selective checkpoints and torch.jit.trace do."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


class PyTorch(Library):
    name = "PyTorch"
    binding = "torch"

    def __init__(self) -> None:
        self.compiled = threading.local()  # `is_running` within a compiled graph

    def view(self, array: Any) -> View:
        if array.requires_grad and torch.is_grad_enabled():
            raise UnusableArray(
                "needs a gradient, which neither a plan nor a call with out can give. "
                "Pass it detached, or call under torch.no_grad()."
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise UnusableArray("needs a gradient in forward mode, which is not supported.")
        if _is_collective(type(array)):
            array = array.trigger_wait()
        if array.is_neg():
            raise UnusableArray("is a lazily negated view. Pass its resolve_neg().")
        if not (array.is_cuda or array.is_cpu):
            raise UnusableArray(f"is on {array.device}. Move it to the CPU or a CUDA device.")
        try:
            pointer, steps = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise UnusableArray(f"has no strided memory ({error}). Pass a dense tensor.") from None
        if array.numel() and not (_has_memory(array) and _fits_its_storage(array)):
            raise UnusableArray(
                f"is a {type(array).__name__} with no memory of its own, or whose storage has been "
                "freed. Pass a dense tensor."
            )
        dtype, strides = _layout(array.dtype, steps)
        shape, conjugated = tuple(array.shape), dtype in COMPLEX and array.is_conj()
        return View(array, pointer, shape, strides, dtype, array.get_device(), conjugated)

    def entries(self, arrays: Sequence[Any], rank: int, device: int) -> bytes | None:
        if forward_ad._current_level >= 0:
            return None
        packed, pack, kinds, is_matrix = [], ENTRY.pack, _KINDS, rank == 2
        is_recording, on_gpu = torch.is_grad_enabled(), device != HOST
        try:
            for x in arrays:
                rows, columns = x.shape if is_matrix else (1, *x.shape)
                down, across = x.stride() if is_matrix else (0, *x.stride())
                pointer, (kind, size, is_complex) = x.data_ptr(), kinds[x.dtype]
                if not (x.is_cuda and x.get_device() == device if on_gpu else x.is_cpu):
                    return None
                if x.is_neg() or (is_recording and x.requires_grad):
                    return None
                if pointer < _SURELY_MEMORY and rows and columns and not _has_memory(x):
                    return None
                if is_complex and x.is_conj():
                    kind |= CONJUGATED
                packed.append(pack(pointer, rows, columns, down * size, across * size, kind))
        except (KeyError, ValueError, RuntimeError):  # another type or rank, or no strided memory
            return None
        return b"".join(packed)

    def matcher(self, arrays: Sequence[Any], free_axes: Sequence[int]) -> Matcher | None:
        shapes = [list(array.shape) for array in arrays]
        for shape, axis in zip(shapes, free_axes, strict=False):
            shape[axis] = None
        # The guards refuse a tensor that stands twice, so they get each at its first place alone.
        seen: dict[int, int] = {}
        firsts = [seen.setdefault(id(array), i) for i, array in enumerate(arrays)]
        places, has_repeats = list(seen.values()), len(seen) < len(arrays)
        check = _guards.TensorGuards(
            *(arrays[i] for i in places),
            dynamic_dims_sizes=[shapes[i] for i in places],
            dynamic_dims_strides=[list(arrays[i].stride()) for i in places],
        ).check
        has_leaves = any(array.requires_grad for array in arrays)

        def match(others: Sequence[Any]) -> list[int] | None:
            if forward_ad._current_level >= 0 or (has_leaves and torch.is_grad_enabled()):
                return None
            distinct: Iterable[Any] = others
            if has_repeats:
                if not all(map(is_, others, map(others.__getitem__, firsts))):
                    return None
                distinct = map(others.__getitem__, places)
            if not check(*distinct):
                return None
            pointers = list(map(_pointer, others))
            if min(pointers) < _SURELY_MEMORY and not all(
                _has_memory(x) or not x.numel() for x in others
            ):
                return None
            return pointers

        return match

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        strides = (shape[1], 1) if len(shape) == 2 else contiguous_strides(shape, 1)
        if device == HOST:
            tensor = _guards._empty_strided_cpu(shape, strides, _TORCH_DTYPES[dtype])
        elif torch._C._cuda_getDevice() == device:
            tensor = _guards._empty_strided_cuda(shape, strides, _TORCH_DTYPES[dtype])
        else:  # rather than start a context on its current GPU, PyTorch leaves another one current
            tensor = torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=f"cuda:{device}")
            driver.context(device).restore()
        return tensor, tensor.data_ptr()

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        return self.empty((1, nbytes), UINT8, stream.device.index)

    def current_stream(self, device: int) -> int:
        # The public torch.cuda.current_stream takes 5 µs, a third of a whole call.
        return torch._C._cuda_getCurrentRawStream(device) or LEGACY_STREAM

    def allows_tf32(self) -> bool:
        # The public torch.backends.cuda.matmul takes 1.5 µs to ask these.
        if _HAS_PRECISIONS:
            return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")
        return bool(torch._C._get_cublas_allow_tf32())

    def is_tracing(self, matrices: Sequence[Any], integers: Sequence[Any]) -> bool:
        if torch.is_grad_enabled() and any(map(_needs_gradient, matrices)):
            return True
        if any(map(needs_operator, (*matrices, *integers))):
            return True
        is_active = torch._C._is_any_autocast_enabled() or is_recording_operators()
        is_active = is_active or torch._C._are_functorch_transforms_active()
        return is_active and all(isinstance(x, torch.Tensor) for x in matrices)

    def reserves_scratch(self) -> bool:
        """torch.compile's graphs have a pool, and refuse tensors that stay alive in it."""
        return getattr(self.compiled, "is_running", False)

    def mark_written(self, arrays: Sequence[Any]) -> None:
        for some in [arrays] if _COUNTS_IN_BULK else arrays:
            torch.autograd.graph.increment_version(some)

    def watcher(self, arrays: Sequence[Any]) -> Callable[[], bool]:
        distinct = list({id(array): array for array in arrays}.values())
        match, look_closely = self.matcher(distinct, ()), super().watcher(distinct)
        assert match and look_closely
        pointers = list(map(_pointer, distinct))
        return lambda: match(distinct) == pointers or look_closely()


LIBRARY = PyTorch()
