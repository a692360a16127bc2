"""What to compute, already validated: pointers and integers, and no framework's types."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dtypes import DType

HOST = -1  # the device number of host memory


@dataclass(slots=True, eq=False)
class View:
    """A strided array. One that is yet to be allocated has no `array`, and a null pointer."""

    array: Any  # keeps the memory alive
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    device: int

    def transposed(self) -> "View":
        """With the last two axes swapped."""
        shape, strides = self.shape, self.strides
        return View(
            self.array,
            self.pointer,
            (*shape[:-2], shape[-1], shape[-2]),
            (*strides[:-2], strides[-1], strides[-2]),
            self.dtype,
            self.device,
        )

    def entry(self, index: int) -> "View":
        """`self[index]`"""
        pointer = self.pointer + index * self.strides[0]
        return View(self.array, pointer, self.shape[1:], self.strides[1:], self.dtype, self.device)

    def rows(self, start: int, stop: int) -> "View":
        """`self[start:stop]`"""
        pointer = self.pointer + start * self.strides[0]
        shape = (stop - start, *self.shape[1:])
        return View(self.array, pointer, shape, self.strides, self.dtype, self.device)

    def repeated(self, times: int) -> "View":
        """Broadcast along a new first axis."""
        return replace(self, shape=(times, *self.shape), strides=(0, *self.strides))

    def is_aligned(self, size: int) -> bool:
        """Whether every element's address is a multiple of `size`."""
        return not any(value % size for value in (self.pointer, *self.strides))

    def numpy(self) -> NDArray[Any]:
        """The same addresses as a NumPy array, which may be read only if they are the host's."""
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


def contiguous_strides(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(size)
        size *= extent
    return tuple(reversed(strides))


@dataclass(slots=True, eq=False)
class Product:
    """`out = alpha * a @ b + beta * out + bias`. A problem is a list of these.

    Without `sizes` the operands are matrices. With them, groups cut the rows of `a` and `out`, and
    `b` and `bias` have a first axis of groups. Sizes on the host are always checked int32 offsets.
    """

    a: View
    b: View
    out: View
    bias: View | None
    alpha: float
    beta: float
    operand: DType  # what `a` and `b` promote to
    tf32: bool
    sizes: View | None = None
    are_offsets: bool = False

    def group(self, index: int, start: int, stop: int) -> "Product":
        """The plain product of one group, given its rows."""
        a, b, out = self.a.rows(start, stop), self.b.entry(index), self.out.rows(start, stop)
        bias = self.bias and self.bias.entry(index)
        return Product(a, b, out, bias, self.alpha, self.beta, self.operand, self.tf32)

    def outside_groups(self, first_row: int, end_row: int) -> list["Product"]:
        """The rows before and after the groups, as plain products with nothing to sum over."""
        parts = []
        rows, columns = self.out.shape
        for start, stop in (0, first_row), (end_row, rows):
            a = replace(self.a, shape=(stop - start, 0))
            b = replace(self.b, shape=(0, columns), strides=self.b.strides[1:])
            out = self.out.rows(start, stop)
            parts.append(Product(a, b, out, None, self.alpha, self.beta, self.operand, self.tf32))
        return parts
