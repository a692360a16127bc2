"""Describes a ragged product's sizes to a kernel."""

import ctypes
from ctypes import c_int64, c_uint16, c_uint32, c_uint64

from .._problem import Product

MOST_LISTED = 66  # offsets from the host that travel as kernel parameters, without an upload


class GroupSizes(ctypes.Structure):
    """`GroupSizes` in groups.cuh"""

    _fields_ = (
        ("data", c_uint64),
        ("length", c_uint32),
        ("groups", c_uint32),
        ("stride", c_int64),
        ("max_positive", c_uint64),
        ("width", c_uint16),
        ("load_bytes", c_uint16),
        ("are_offsets", c_uint32),
        ("listed", c_uint32 * MOST_LISTED),
    )

    @classmethod
    def of(cls, product: Product) -> "GroupSizes":
        """All but the entries or their address. A batch has none."""
        sizes = product.sizes
        layout = cls(0, product.length, product.groups, are_offsets=product.are_offsets)
        if sizes and sizes.shape[0]:
            (layout.stride,), layout.max_positive = sizes.strides, sizes.dtype.max_integer
            layout.width = sizes.dtype.size
            layout.load_bytes = layout.width if sizes.is_aligned(layout.width) else 1
        return layout
