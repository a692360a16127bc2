"""Copies what a backend cannot use in place to scratch memory, and results back from there."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..._core.dtypes import DType
from ..._core.problem import ROLES, Form, Product, View, round_down, round_up
from ..._cuda.device import Device
from . import Copy, Launch
from .blend import Copier

_OUT = ROLES.index("out")


def leading_dimension(view: View) -> tuple[bool, int] | None:
    """Returns whether the matrices are column-major, and their pitch in elements, if BLAS can read
    them.
    """
    size = view.dtype.size
    if view.is_aligned(size):
        (rows, columns), (row_stride, column_stride) = view.shape[-2:], view.strides[-2:]
        if column_stride == size and columns <= row_stride // size < 1 << 31:
            return False, row_stride // size
        if row_stride == size and rows <= column_stride // size < 1 << 31:
            return True, column_stride // size
    return None


def element_copy(role: str, view: View, dtype: DType) -> list[Copy]:
    """Returns the copy, if any, after which `view` has aligned elements of `dtype`."""
    if 0 in view.shape:
        return []
    if view.dtype is not dtype:
        return [Copy(role, dtype, f"is cast from {view.dtype} to {dtype}")]
    if not view.is_aligned(dtype.size):
        return [Copy(role, dtype, "has elements that are not aligned to their size")]
    return []


def layout_copy(role: str, view: View, dtype: DType) -> list[Copy]:
    """Returns the copy, if any, that makes `view` an ordinary row- or column-major array of
    `dtype`.
    """
    needed = element_copy(role, view, dtype)
    if not needed and 0 not in view.shape and leading_dimension(view) is None:
        reason = f"is neither row- nor column-major (byte strides {view.strides})"
        return [Copy(role, dtype, reason)]
    return needed


def operand_copies(product: Product) -> list[Copy]:
    """Returns the copies after which both operands are ordinary matrices of the promoted type."""
    a, b, dtype = product.a, product.second_b or product.b, product.operand
    return layout_copy("a", a, dtype) + layout_copy("b", b, dtype)


def _packed(product: Product, copy: Copy) -> tuple[View, int]:
    """Returns a layout that every kernel takes, and its bytes.

    Groups that are broadcast stay so.
    """
    view, dtype = getattr(product, copy.role), copy.dtype
    if len(view.shape) == 1:
        nbytes = round_up(view.shape[0] * dtype.size, 16)
        return View(None, 0, view.shape, (dtype.size,), dtype, view.device), nbytes
    if product.form is Form.K:  # a ragged axis is best not contiguous
        column_major = copy.role == "a"
    else:
        column_major = copy.role == "b" and 0 < abs(view.strides[-2]) < abs(view.strides[-1])
    *groups, lines, length = (view.transposed() if column_major else view).shape
    pitch = round_up(length * dtype.size, 16)
    strides = (dtype.size, pitch) if column_major else (pitch, dtype.size)
    nbytes = lines * pitch
    if groups and view.strides[0]:
        return View(None, 0, view.shape, (nbytes, *strides), dtype, view.device), groups[0] * nbytes
    return View(None, 0, view.shape, (0,) * len(groups) + strides, dtype, view.device), nbytes


def _ends(packed: View, original: View) -> tuple[View, View]:
    """Returns the two ends of a copy. Of groups that are broadcast, one is enough."""
    if len(packed.shape) == 3 and not packed.strides[0]:
        return packed.entry(0), original.entry(0)
    return packed, original


def staged(product: Product, copies: list[Copy]) -> Product:
    """Returns the product as it is after the copies.

    Their addresses are only as aligned as scratch memory is, and good for a tensor map.
    """
    product = replace(product)
    for copy in copies:
        packed, _ = _packed(product, copy)
        packed.pointer = round_down(getattr(product, copy.role).pointer, 256)
        setattr(product, copy.role, packed)
    return product


def prepare(
    launch_for: Callable[[Product], Launch], product: Product, copies: list[Copy], device: Device
) -> Launch:
    """Prepares the copies, and between them the launch for the product as it is after them."""
    if not copies:
        return launch_for(product)
    slots, before, after = [], [], []
    for copy in copies:
        (packed, nbytes), original = _packed(product, copy), getattr(product, copy.role)
        slot, axis = ROLES.index(copy.role), product.ragged_axes.get(copy.role)
        slots.append((slot, nbytes, 0) if axis is None else (slot, 0, packed.strides[axis]))
        if slot == _OUT:
            after.append(Copier(original, packed, axis, device).launch)
        if slot != _OUT or product.beta:
            before.append((slot, Copier(*_ends(packed, original), axis, device).launch))
    multiply = launch_for(staged(product, copies))

    def launch(length: int, *given: Any) -> None:
        arguments, stream = list(given), given[-1]
        for slot, fixed_bytes, pitch in slots:
            arguments[slot] = stream.scratch(fixed_bytes + length * pitch)
        for slot, copy in before:
            copy(length, arguments[slot], given[slot], stream.handle)
        multiply(length, *arguments)
        for copy in after:
            copy(length, given[_OUT], arguments[_OUT], stream.handle)

    return launch
