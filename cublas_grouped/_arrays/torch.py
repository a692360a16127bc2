"""PyTorch tensors."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch.autograd import forward_ad

from .._cuda.stream import LEGACY_STREAM, Stream
from .._dtypes import COMPLEX, TYPES, UINT8, DType, named
from .._errors import require_version
from .._pairs import CONJUGATED, ENTRY, KINDS
from .._problem import HOST, View, contiguous_strides
from .library import Library, Matcher, Packing, Results, UnusableArray

require_version("PyTorch", torch.__version__, (2, 4))

_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in (*TYPES, UINT8)}
_KINDS = {_TORCH_DTYPES[t]: (kind, t.size, t in COMPLEX) for t, kind in KINDS.items()}

# What torch.compile's own output allocates and checks its inputs with. That takes half the time of
# torch.empty, and a fifth of that of reading each tensor's attributes.
_guards = torch._C._dynamo.guards
_pointer = torch.Tensor.data_ptr
_COUNTS_IN_BULK = torch.__version__ >= "2.5"
_HAS_PRECISIONS = hasattr(torch.backends.cuda.matmul, "fp32_precision")  # allow_tf32 may then raise


@lru_cache(maxsize=1024)
def _layout(dtype: torch.dtype, steps: tuple[int, ...]) -> tuple[DType, tuple[int, ...]]:
    size = dtype.itemsize
    return named(str(dtype).removeprefix("torch."), size), tuple(step * size for step in steps)


def _needs_gradient(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and array.requires_grad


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
                if not pointer and rows and columns:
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
            return list(map(_pointer, others)) if check(*distinct) else None

        return match

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        allocate = _guards._empty_strided_cpu if device == HOST else _guards._empty_strided_cuda
        strides = (shape[1], 1) if len(shape) == 2 else contiguous_strides(shape, 1)
        tensor = allocate(shape, strides, _TORCH_DTYPES[dtype])
        return tensor, tensor.data_ptr()

    def packed_results(self, packing: Packing, device: int) -> Results:
        shapes, dtypes, sizes, columns, starts, nbytes = packing
        strides, firsts = list(zip(columns.tolist(), repeat(1))), (starts // sizes).tolist()
        first_type, *other_types = set(dtypes)

        def allocate() -> tuple[list[Any], Any]:
            whole, pointer = self.empty((1, nbytes // first_type.size), first_type, device)
            typed = {dtype: whole.view(_TORCH_DTYPES[dtype]) for dtype in other_types}
            typed[first_type] = whole
            # These share memory but are no views, so each has its own version and history.
            parts = map(
                _guards._reinterpret_tensor, map(typed.get, dtypes), shapes, strides, firsts
            )
            return list(parts), starts + pointer

        return Results(shapes, dtypes, allocate)

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        tensor = _guards._empty_strided_cuda((nbytes,), (1,), torch.uint8)
        return tensor, tensor.data_ptr()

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
        is_active = torch._C._is_any_autocast_enabled() or is_recording_operators()
        return is_active and all(isinstance(x, torch.Tensor) for x in matrices)

    def reserves_scratch(self) -> bool:
        """torch.compile's graphs have a pool, and refuse tensors that stay alive in it."""
        return getattr(self.compiled, "is_running", False)

    def mark_written(self, arrays: Sequence[Any]) -> None:
        for some in [arrays] if _COUNTS_IN_BULK else arrays:
            torch.autograd.graph.increment_version(some)

    def retain(self, arrays: Sequence[Any]) -> Callable[[], None]:
        memory = [array.detach() for array in arrays]  # a tensor can be given other memory
        has_leaves = any(array.requires_grad for array in arrays)

        def check(keep: object = memory) -> None:
            if has_leaves and torch.is_grad_enabled():
                raise TypeError(
                    "A tensor of this plan needs a gradient, which a plan cannot give. "
                    "Run it under torch.no_grad(), or plan on detached tensors."
                )

        return check


LIBRARY = PyTorch()
