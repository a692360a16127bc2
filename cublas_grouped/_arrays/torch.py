"""PyTorch tensors."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from .._core.dtypes import COMPLEX, INT32, INT64, TYPES, UINT8, DType, name_of, named
from .._core.errors import require_version
from .._core.pairs import KINDS, Matrices
from .._core.problem import HOST, View, contiguous_strides
from .._cuda import driver
from .._cuda.stream import LEGACY_STREAM, Stream
from .library import Library, Matcher, Results, Shapes, UnusableArray

require_version("PyTorch", torch.__version__, (2, 4))

from . import torch_private as private  # noqa: E402 - an older release would fail in it

_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in (*TYPES, UINT8, INT32, INT64)}
_DTYPES = {_TORCH_DTYPES[dtype]: dtype for dtype in TYPES}
_PLAIN = torch.Tensor, torch.nn.Parameter
# Unbound, these methods are quicker to call.
_pointer = torch.Tensor.data_ptr
_offset, _storage = torch.Tensor.storage_offset, torch.Tensor.untyped_storage
_is_meta = attrgetter("is_meta")
_COUNTS_IN_BULK = torch.__version__ >= "2.5"

# The pointer of a tensor whose storage has no memory is only its offset, which is far below this.
_SURELY_MEMORY = 1 << 40


@lru_cache(maxsize=1024)
def _layout(dtype: torch.dtype, steps: tuple[int, ...]) -> tuple[DType, tuple[int, ...]]:
    size = dtype.itemsize
    return named(name_of(dtype), size), tuple(step * size for step in steps)


def _has_memory(tensor: Any) -> bool:
    return bool(
        tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize or not tensor.numel()
    )


def _span(shape: Sequence[int], steps: Sequence[int]) -> int:
    """Returns how many elements lie from a tensor's first to its last, if it has any."""
    return 1 + sum((extent - 1) * step for extent, step in zip(shape, steps, strict=True))


def _fits_its_storage(tensor: Any) -> bool:
    """Returns whether all of a tensor's elements lie within its storage.

    A storage can be resized under its tensors, as FSDP does, and they do not notice.
    """
    end = tensor.storage_offset() + _span(tensor.shape, tensor.stride())
    return bool(end * tensor.itemsize <= tensor.untyped_storage().nbytes() or not tensor.numel())


class _Reach(NamedTuple):
    """Says how far into its storage a tensor of a known layout reaches, past its offset."""

    itemsize: int
    fixed: int  # elements
    free_axis: int
    step: int  # further elements for each along that axis, or 0 if none is free

    @classmethod
    def of(cls, example: Any, free_axis: int | None) -> "_Reach":
        shape, steps = list(example.shape), example.stride()
        if free_axis is None:
            return cls(example.itemsize, _span(shape, steps) if example.numel() else 0, 0, 0)
        shape[free_axis] = 0
        return cls(example.itemsize, _span(shape, steps), free_axis, steps[free_axis])


def needs_operator(array: Any) -> bool:
    """Returns whether it has no memory that we could read, but may know what to do with an
    operator.
    """
    if not isinstance(array, torch.Tensor):
        return False
    kind = type(array)
    if kind not in _PLAIN and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return not private.is_collective(kind)
    return bool(array.is_meta or private.is_functional(array))


def any_needs_operator(arrays: Sequence[Any]) -> bool:
    """Returns whether any array `needs_operator`, sooner than by asking for each."""
    tensors = [x for x in arrays if type(x) in _PLAIN]
    if any(map(_is_meta, tensors)) or any(map(private.is_functional, tensors)):
        return True
    return any([needs_operator(x) for x in arrays if x is not None and type(x) not in _PLAIN])


def is_eager(arrays: Sequence[Any]) -> bool:
    """Returns whether autograd is all that there is between a call and its kernels."""
    is_traced = torch.compiler.is_dynamo_compiling() or private.is_recording_operators()
    return not (is_traced or private.is_under_torch_func() or any_needs_operator(arrays))


class PyTorch(Library):
    """Adapts PyTorch's tensors."""

    name = "PyTorch"
    binding = "torch"
    ordinary_types = frozenset(_PLAIN)

    def __init__(self) -> None:
        self._compiled = threading.local()

    @contextmanager
    def in_compiled_graph(self) -> Iterator[None]:
        self._compiled.is_running = True
        try:
            yield
        finally:
            self._compiled.is_running = False

    def view(self, array: Any) -> View:
        if array.requires_grad and torch.is_grad_enabled():
            raise UnusableArray(
                "needs a gradient, which neither a plan nor a call with out can give. "
                "Pass it detached, or call under torch.no_grad()."
            )
        if private.is_in_forward_mode() and forward_ad.unpack_dual(array).tangent is not None:
            raise UnusableArray("needs a gradient in forward mode, which is not supported.")
        if private.is_collective(type(array)):
            array = array.trigger_wait()
        if array.is_neg():
            raise UnusableArray("is a lazily negated view. Pass its resolve_neg().")
        if not (array.is_cuda or array.is_cpu):
            raise UnusableArray(f"is on {array.device}. Move it to the CPU or a CUDA device.")
        try:
            pointer, steps = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise UnusableArray(f"has no strided memory ({error}). Pass a dense tensor.") from None
        if not (_has_memory(array) and _fits_its_storage(array)):
            raise UnusableArray(
                f"is a {type(array).__name__} with no memory of its own, or whose storage has been "
                "freed. Pass a dense tensor."
            )
        dtype, strides = _layout(array.dtype, steps)
        shape, conjugated = tuple(array.shape), dtype in COMPLEX and array.is_conj()
        return View(array, pointer, shape, strides, dtype, array.get_device(), conjugated)

    def device_of(self, array: Any) -> int | None:
        is_ordinary = type(array) in _PLAIN and (array.is_cuda or array.is_cpu)
        return array.get_device() if is_ordinary else None

    def listed(self, arrays: Sequence[Any], device: int, needs_addresses: bool) -> Matrices | None:
        if not {*map(type, arrays)}.issubset(_PLAIN) or private.is_in_forward_mode():
            return None
        first, is_recording = arrays[0], torch.is_grad_enabled()
        kind, dtype = first.dtype, _DTYPES.get(first.dtype)
        if dtype is None or not (first.is_cuda or first.is_cpu):
            return None
        size, is_matrix, is_complex = dtype.size, first.ndim == 2, dtype in COMPLEX
        fields: tuple[list[int], ...] = [], [], [], [], []
        pointers, heights, widths, downs, acrosses = fields
        try:
            for x in arrays:
                height, width = x.shape if is_matrix else (1, *x.shape)
                down, across = x.stride() if is_matrix else (0, *x.stride())
                if x.dtype is not kind or x.get_device() != device or x.is_neg():
                    return None
                if (is_recording and x.requires_grad) or (is_complex and x.is_conj()):
                    return None
                end = _offset(x) + (height - 1) * down + (width - 1) * across + 1
                if end * size > len(_storage(x)) and height and width:
                    return None
                pointers.append(_pointer(x))
                heights.append(height)
                widths.append(width)
                downs.append(down * size)
                acrosses.append(across * size)
        except (ValueError, RuntimeError):  # another rank, or no strided memory
            return None
        if min(pointers) < _SURELY_MEMORY and not all(
            _has_memory(x) and not needs_operator(x) for x in arrays
        ):
            return None
        return Matrices.of(fields, KINDS[dtype], 1 + is_matrix)

    def matcher(
        self, arrays: Sequence[Any], free_axes: Sequence[int | None], needs_gradients: bool = False
    ) -> Matcher | None:
        shapes = [list(array.shape) for array in arrays]
        for shape, axis in zip(shapes, free_axes, strict=True):
            if axis is not None:
                shape[axis] = None
        reaches = [(i, *_Reach.of(array, free_axes[i])) for i, array in enumerate(arrays)]
        # The guards refuse a tensor that stands twice, so they get each at its first place alone.
        seen: dict[int, int] = {}
        firsts = [seen.setdefault(id(array), i) for i, array in enumerate(arrays)]
        places, has_repeats = list(seen.values()), len(seen) < len(arrays)
        check = private.TensorGuards(
            *(arrays[i] for i in places),
            dynamic_dims_sizes=[shapes[i] for i in places],
            dynamic_dims_strides=[list(arrays[i].stride()) for i in places],
        ).check
        has_leaves, is_dual = any(x.requires_grad for x in arrays), private.is_in_forward_mode
        # The guards notice whether autocast is on, but not its type.
        kind = arrays[0].device.type
        cast_to = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

        def match(others: Sequence[Any]) -> list[int] | None:
            if has_leaves and torch.is_grad_enabled() is not needs_gradients:
                return None
            if is_dual() or private.has_modes():
                return None
            distinct: Iterable[Any] = others
            if has_repeats:
                if not all(map(is_, others, map(others.__getitem__, firsts))):
                    return None
                distinct = map(others.__getitem__, places)
            if not check(*distinct) or (cast_to and cast_to is not torch.get_autocast_dtype(kind)):
                return None
            pointers = []
            for place, itemsize, end, axis, step in reaches:  # which is quicker than a zip
                x = others[place]
                if step:
                    end += x.shape[axis] * step
                if (_offset(x) + end) * itemsize > len(_storage(x)):
                    return None
                pointers.append(_pointer(x))
            return pointers

        return match

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        strides = (shape[1], 1) if len(shape) == 2 else contiguous_strides(shape, 1)
        if device == HOST:
            tensor = private.empty_on_cpu(shape, strides, _TORCH_DTYPES[dtype])
        elif private.current_gpu() == device:
            tensor = private.empty_on_current_gpu(shape, strides, _TORCH_DTYPES[dtype])
        else:  # rather than start a context on its current GPU, PyTorch leaves another one current
            tensor = torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=f"cuda:{device}")
            driver.context(device).restore()
        return tensor, tensor.data_ptr()

    def list_results(self, shapes: Shapes, dtypes: Sequence[DType], device: int) -> Results:
        """Returns what makes a list's results, each with a storage of its own.

        Tensors that share one can be resized into each other.
        """
        strides = [(*shape[1:], 1) if shape else () for shape in shapes]
        types = list(map(_TORCH_DTYPES.__getitem__, dtypes))

        def allocate() -> tuple[list[Any], Sequence[int]]:
            if device != HOST and private.current_gpu() != device:
                return self.results(shapes, dtypes, device).allocate()
            empty = private.empty_on_cpu if device == HOST else private.empty_on_current_gpu
            tensors = list(map(empty, shapes, strides, types))
            return tensors, tuple(map(_pointer, tensors))

        return Results(shapes, dtypes, allocate)

    def concatenate(self, arrays: list[Any]) -> Any:
        return torch.cat(arrays)

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        return self.empty((1, nbytes), UINT8, stream.device.index)

    intermediate = scratch  # a graph of PyTorch's has a pool, which the next layer takes it from

    def current_stream(self, device: int) -> int:
        return private.current_stream(device) or LEGACY_STREAM

    allows_tf32 = staticmethod(private.allows_tf32)

    def is_tracing(self, matrices: Sequence[Any], integers: Sequence[Any]) -> bool:
        if torch.is_grad_enabled():
            for x in matrices:
                if isinstance(x, torch.Tensor) and x.requires_grad:
                    return True
        if any(map(needs_operator, (*matrices, *integers))):
            return True
        is_active = private.is_any_autocast_enabled() or private.is_under_torch_func()
        return (is_active or private.is_recording_operators()) and all(
            x is None or isinstance(x, torch.Tensor) for x in matrices
        )

    def reserves_scratch(self) -> bool:
        """Returns whether a compiled graph is running.

        Those have a pool, and refuse tensors that stay alive in it.
        """
        return getattr(self._compiled, "is_running", False)

    def mark_written(self, arrays: Sequence[Any]) -> None:
        for some in [arrays] if _COUNTS_IN_BULK else arrays:
            torch.autograd.graph.increment_version(some)

    def watcher(self, arrays: Sequence[Any]) -> Callable[[], bool]:
        distinct = list({id(array): array for array in arrays}.values())
        match = self.matcher(distinct, [None] * len(distinct))
        look_closely = super().watcher(distinct)
        assert match and look_closely
        pointers = list(map(_pointer, distinct))
        return lambda: match(distinct) == pointers or look_closely()


LIBRARY = PyTorch()
