"""What the launches of ragged products and of lists both tell their kernels."""

from ctypes import Structure, c_bool, c_double, c_int64, c_uint16, c_uint64
from typing import Any


def layout_number(a_is_k_major: Any, b_is_k_major: Any) -> Any:
    """Of `Layout` in tiles.cuh, for one product or for arrays of them."""
    return a_is_k_major + 2 * b_is_k_major


def has_vectors(row_starts: Any, columns: Any, column_stride: Any, size: int, count: int) -> Any:
    """Whether an `out`, or each of an array of them, can be stored `count` elements at a time.

    `row_starts` is the bitwise or of its pointer and its outer strides.
    """
    return (row_starts % min(count * size, 16) | columns % count == 0) & (column_stride == size)


class Matrices(Structure):
    """`Matrices` in product.cuh"""

    _fields_ = (("data", c_uint64), ("strides", c_int64 * 3))


class Output(Structure):
    """`Output` in product.cuh"""

    _fields_ = (
        ("data", c_uint64),
        ("bias", c_uint64),
        ("alpha", c_double),
        ("alpha_imaginary", c_double),
        ("beta", c_double),
        ("beta_imaginary", c_double),
        ("strides", c_int64 * 3),
        ("bias_strides", c_int64 * 2),
        ("bias_has_result_type", c_uint16),
        ("has_vectors", c_uint16),
        ("conjugated", c_bool * 4),
    )
