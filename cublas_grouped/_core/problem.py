"""What to compute, already validated: pointers and integers, and no framework's types."""

from dataclasses import dataclass, replace
from enum import Enum
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .activation import Activation
from .dtypes import Arithmetic, DType

if TYPE_CHECKING:
    from .._quant.formats import Quantization

HOST = -1  # the device number of host memory
MAX_EXTENT, MAX_GROUPS = (1 << 31) - 1, 1 << 20


@dataclass(slots=True, eq=False)
class View:
    """Describes a strided array.

    One that is yet to be allocated has no `array`, and a null pointer.
    """

    array: Any  # keeps the memory alive
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    device: int
    conjugated: bool = False  # it stands for the conjugate of what is in memory

    @staticmethod
    def contiguous(
        array: Any, pointer: int, shape: tuple[int, ...], dtype: DType, device: int
    ) -> "View":
        return View(array, pointer, shape, contiguous_strides(shape, dtype.size), dtype, device)

    def _part(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        pointer = self.pointer + offset
        return View(self.array, pointer, shape, strides, self.dtype, self.device, self.conjugated)

    def at(self, pointer: int, device: int) -> "View":
        """Returns the same layout, in memory that somebody else keeps alive."""
        return View(True, pointer, self.shape, self.strides, self.dtype, device, self.conjugated)

    def holding(self, data: bytes) -> "View":
        """Returns the same contiguous layout on the host, with other contents."""
        array = np.frombuffer(data, self.dtype.numpy)
        return View(array, array.ctypes.data, self.shape, self.strides, self.dtype, HOST)

    def transposed(self) -> "View":
        """Returns the view with its last two axes swapped."""
        shape, strides = self.shape, self.strides
        return self._part(
            0, (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2])
        )

    def entry(self, index: int) -> "View":
        """Returns the view of `self[index]`."""
        return self._part(index * self.strides[0], self.shape[1:], self.strides[1:])

    def rows(self, start: int, stop: int) -> "View":
        """Returns the view of `self[start:stop]`."""
        return self._part(start * self.strides[0], (stop - start, *self.shape[1:]), self.strides)

    def repeated(self, times: int) -> "View":
        """Returns the view broadcast along a new first axis."""
        return replace(self, shape=(times, *self.shape), strides=(0, *self.strides))

    def normalized(self) -> "View":
        """Gives each axis of one element, whose stride is free, one that all kernels accept."""
        if 1 not in self.shape:
            return self
        *groups, rows, columns = self.shape
        *group_strides, row_stride, column_stride = self.strides
        size = self.dtype.size
        if columns == 1:
            is_free = rows == 1 or row_stride != size
            column_stride = size if is_free else round_up(rows * size, 16)
        if rows == 1:
            row_stride = size if column_stride != size else round_up(columns * size, 16)
        if groups == [1]:
            group_strides = [0]
        return self._part(0, self.shape, (*group_strides, row_stride, column_stride))

    def is_aligned(self, size: int) -> bool:
        """Returns whether every element's address is a multiple of `size`."""
        return not any(value % size for value in (self.pointer, *self.strides))

    def is_contiguous(self) -> bool:
        dense = contiguous_strides(self.shape, self.dtype.size)
        return self.strides == dense or all(
            extent == 1 or step == wanted
            for extent, step, wanted in zip(self.shape, self.strides, dense, strict=True)
        )

    def numpy(self) -> NDArray[Any]:
        """Returns the same addresses as a NumPy array, which may be read only if they are the
        host's.
        """
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        interface = {
            "version": 3,
            "data": (self.pointer, False),
            "shape": tuple(self.shape),
            "strides": self.strides,
            "typestr": f"|V{self.dtype.size}",
        }
        exporter = SimpleNamespace(__array_interface__=interface, array=self.array)
        return np.asarray(exporter).view(self.dtype.numpy)


def ceil_div(value: Any, step: Any) -> Any:
    """Divides integers, or arrays of them, and rounds up."""
    return -(-value // step)


def round_up(value: Any, step: int) -> Any:
    """Returns the least multiple of `step` that is not below an integer, or each in an array."""
    return -(-value // step) * step


def round_down(value: int, step: int) -> int:
    """Returns the greatest multiple of `step` that is not above an integer."""
    return value - value % step


def contiguous_strides(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Returns the strides of a C-contiguous array whose elements have that size."""
    if len(shape) == 2:  # nearly every call
        return shape[1] * size, size
    strides = []
    for extent in reversed(shape):
        strides.append(size)
        size *= extent
    return tuple(reversed(strides))


class ScaledRows(NamedTuple):
    """Holds rows in e4m3 with their scales. See _quant/rows.py."""

    codes: View
    scales: View

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


class Form(Enum):
    """Says what groups cut. The values name the structs in _kernels/tiles.cuh."""

    ROWS = "RaggedRows"  # (M, K) × (G, K, N) = (M, N)
    K = "RaggedK"  # (M, K) × (K, N) = (G, M, N)
    BATCH = "Batch"  # (G, M, K) × (G, K, N) = (G, M, N), without sizes


class Encoding:
    """Says how integers describe the groups on the ragged axis."""

    SIZES, OFFSETS, ENDS = range(3)


class Nesting(NamedTuple):
    """Says how the ragged axis is cut into equal batches, each with its own groups.

    See groups.cuh.
    """

    batches: int
    share: int  # how many batches in a row have the same matrices
    held: int  # the matrices of one batch
    steps: tuple[int, int]  # between the matrices of two batches, and of two groups

    def matrix(self, batch: int, group: int) -> int:
        return batch // self.share * self.steps[0] + group * self.steps[1]


def clamped_offsets(entries: NDArray[Any], encoding: int, length: int) -> NDArray[np.int32]:
    """Returns the offsets that a kernel would make of the entries along the last axis."""
    held = np.where(entries < 0, 0, entries).astype(np.uint64).clip(max=length).astype(np.int64)
    if encoding != Encoding.OFFSETS:
        held = np.insert(held, 0, 0, axis=-1)
    sums = (
        held.cumsum(-1).clip(max=length)
        if encoding == Encoding.SIZES
        else np.maximum.accumulate(held, -1)
    )
    return sums.astype(np.int32)


ROLES = "a", "b", "out", "bias", "sizes", "group_offset"


@dataclass(slots=True, eq=False)
class Product:
    """Describes `out = alpha * a @ b + beta * out + bias`.

    Without a `form` the operands are matrices. With one, `bias` has a first axis of groups. For a
    GPU, sizes on the host are always valid int32 offsets.
    """

    a: View
    b: View
    out: View
    bias: View | None
    alpha: complex  # a float unless the operands are complex
    beta: complex
    arithmetic: Arithmetic
    form: Form | None = None
    sizes: View | None = None
    encoding: int = Encoding.SIZES
    nesting: Nesting | None = None
    group_offset: View | None = None  # each batch's first group with a matrix: (batches or 1, 1)
    is_transposed: bool = False  # of what the caller asked for
    quantization: "Quantization | None" = None  # `b` is then a `forms.stand_in`
    is_b_transposed: bool = False  # it stands for the transpose of the quantized matrices
    group_range: range | None = None  # the only matrices to multiply by, which start `b` and `bias`
    reports_bad_sizes: bool = False  # they are on the GPU, and are not to be clamped silently
    has_settled_sizes: bool = False  # a kernel of ours runs between their writer and this product
    is_fp8: bool = False  # the rows of `a` are rounded to e4m3
    scaled: ScaledRows | None = None  # they have been, and a launch takes this for `a`, a stand-in

    # For `RaggedLaunch.fused`
    gathered: str | None = None  # the operand whose pointer is that of tokens yet to be sorted
    top_k: int = 1  # the slots of each of those
    activation: Activation | None = None  # of the sums that `out` describes, before they are stored
    low_rank: View | None = None  # the right factor, (G, r, N), of a term that is added to them
    second_b: View | None = None  # the second half of `b`, if that lies apart: see stacks.cuh

    def arguments(self) -> tuple[Any, ...]:
        """Returns all that may vary between the runs of one plan.

        Integers on the host come as bytes.
        """
        integers = (
            x and (x.array.tobytes() if x.device == HOST else x.pointer)
            for x in (self.sizes, self.group_offset)
        )
        a = self.scaled or self.a.pointer
        pointers = a, self.b.pointer, self.out.pointer, self.bias and self.bias.pointer
        return (
            self.length,
            *(0 if x is None else x for x in (*pointers, *integers)),
            self.alpha,
            self.beta,
        )

    def bind(self, length: int, *arguments: Any) -> "Product":
        """Returns the same product with other `arguments()`."""
        *places, alpha, beta = arguments
        views = {
            role: view.holding(place) if type(place) is bytes else view.at(place, view.device)
            for role, place in zip(ROLES, places, strict=True)
            if (view := getattr(self, role))
        }
        for role, axis in self.ragged_axes.items():
            views[role].shape = (
                (views[role].shape[0], length) if axis else (length, views[role].shape[1])
            )
        return replace(self, **views, alpha=alpha, beta=beta)

    @property
    def ragged_axes(self) -> dict[str, int]:
        """The ragged axis of each array that has one, by role."""
        if self.form is Form.ROWS:
            return {"a": 0, "out": 0}
        return {"a": 1, "b": 0} if self.form is Form.K else {}

    @property
    def operand(self) -> DType:
        """What `a` and `b` promote to."""
        return self.arithmetic.operand

    def name_of(self, role: str) -> str:
        """Returns the name by which the caller knows the operand of that role."""
        return {"a": "b", "b": "a"}.get(role, role) if self.is_transposed else role

    @property
    def groups(self) -> int:
        return (self.b if self.form is Form.ROWS else self.out).shape[0]

    @property
    def length(self) -> int:
        """The length of the ragged axis."""
        return 0 if self.form is Form.BATCH else self.a.shape[self.form is Form.K]

    @property
    def has_sizes_on_gpu(self) -> bool:
        return self.sizes is not None and self.sizes.device != HOST

    @property
    def has_sums(self) -> bool:
        """Whether any element of `a` meets any of `b`."""
        return 0 not in self.a.shape and 0 not in self.b.shape

    @property
    def has_like_stacks(self) -> bool:
        """Whether `b` is one stack, or two that differ in nothing but their addresses."""
        first, second = self.b, self.second_b
        return second is None or (
            (first.strides, first.dtype) == (second.strides, second.dtype)
            and (first.pointer - second.pointer) % 16 == 0
        )

    @property
    def is_decodable(self) -> bool:
        """Whether a kernel can decode the weights, which lie as 16-bit tensor cores need them."""
        return bool(self.quantization) and self.operand.size == 2

    def host_offsets(self) -> list[list[int]]:
        """Returns each batch's offsets, counted from its own start."""
        if self.sizes is None:
            return [[0] * (self.groups + 1)]
        batches = self.nesting.batches if self.nesting else 1
        offsets = clamped_offsets(self.sizes.numpy(), self.encoding, self.length // batches)
        return np.broadcast_to(offsets, (batches, offsets.shape[-1])).tolist()  # type: ignore[no-any-return]

    def group(self, index: int, start: int, stop: int) -> "Product":
        """Returns the plain product of one group, given its span of the ragged axis."""
        a, b, out = self.a, self.b, self.out
        if self.form is Form.ROWS:
            a, b, out = a.rows(start, stop), b.entry(index), out.rows(start, stop)
        elif self.form is Form.K:
            a = a.transposed().rows(start, stop).transposed()
            b, out = b.rows(start, stop), out.entry(index)
        else:
            a, b, out = a.entry(index), b.entry(index), out.entry(index)
        bias = self.bias and self.bias.entry(index)
        return Product(a, b, out, bias, self.alpha, self.beta, self.arithmetic)

    def outside(self, start: int, stop: int) -> "Product":
        """Returns rows that belong to no group, as a plain product with nothing to sum over."""
        a = replace(self.a, shape=(stop - start, 0))
        b = replace(self.b, shape=(0, self.out.shape[1]), strides=self.b.strides[1:])
        out = self.out.rows(start, stop)
        return Product(a, b, out, None, self.alpha, self.beta, self.arithmetic)
