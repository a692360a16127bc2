"""Describes a ragged product's sizes to a kernel."""

import ctypes
from ctypes import c_int64, c_uint16, c_uint32, c_uint64
from typing import Any

from .._problem import HOST, Cuts, Product, View

MOST_LISTED = 66  # offsets from the host that travel as kernel parameters, without an upload


class _Integers(ctypes.Structure):
    """`Integers` in groups.cuh, like the structs below."""

    _fields_ = (
        ("data", c_uint64),
        ("stride", c_int64),
        ("batch_stride", c_int64),
        ("max_positive", c_uint64),
        ("width", c_uint32),
        ("load_bytes", c_uint32),
    )

    @classmethod
    def of(cls, view: View | None) -> "_Integers":
        """All but the address, of a vector or of one for each batch."""
        if view is None or 0 in view.shape:
            return cls()
        size, (batch_stride, stride) = view.dtype.size, (0, *view.strides)[-2:]
        load_bytes = size if view.is_aligned(size) else 1
        return cls(0, stride, batch_stride, view.dtype.max_integer, size, load_bytes)


class _Nesting(ctypes.Structure):
    _fields_ = (
        ("first", _Integers),
        ("first_from_host", c_uint32),
        ("batches", c_uint32),
        ("share", c_uint32),
        ("held", c_uint32),
        ("steps", c_uint32 * 2),
    )


class GroupSizes(ctypes.Structure):
    _fields_ = (
        ("entries", _Integers),
        ("length", c_uint32),
        ("groups", c_uint32),
        ("count", c_uint32),
        ("are_sums", c_uint16),
        ("has_start", c_uint16),
        ("nesting", _Nesting),
        ("turn", c_uint32 * 2),
        ("listed", c_uint32 * MOST_LISTED),
    )

    @classmethod
    def of(cls, product: Product) -> "GroupSizes":
        """All but the entries and the addresses. The plain batch form has no entries."""
        sizes, has_start = product.sizes, product.cuts == Cuts.OFFSETS
        count = sizes.shape[-1] if sizes else 0
        layout = cls(_Integers.of(sizes), product.length, product.groups, count)
        layout.are_sums, layout.has_start = product.cuts != Cuts.SIZES, has_start
        if nesting := product.nesting:
            first = product.first
            on_gpu = _Integers.of(first if first and first.device != HOST else None)
            layout.nesting = _Nesting(
                on_gpu, 0, nesting.batches, nesting.share, nesting.held, nesting.steps
            )
            # Matrices past the last entry get empty groups, so that a ragged k writes them.
            layout.groups = count - has_start + (nesting.held if first else 0)
        if product.turn:
            layout.turn = product.turn.start, len(product.turn)
        return layout


def macros(product: Product) -> dict[str, Any]:
    switches = {"NESTED": product.nesting, "IN_TURNS": product.turn}
    return {name: 1 for name, is_on in switches.items() if is_on}
