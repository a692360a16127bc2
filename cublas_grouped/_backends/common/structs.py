"""The kernels' parameters. Each class has the fields of the C struct of its name.

The tests prove that with a `static_assert` on every offset and size.
"""

import struct
from ctypes import (
    Structure,
    c_bool,
    c_char,
    c_double,
    c_float,
    c_int64,
    c_uint16,
    c_uint32,
    c_uint64,
    sizeof,
)
from functools import cache
from typing import Any

MOST_LISTED = 66  # offsets from the host that travel as kernel parameters, without an upload
LISTED_BYTES = 3520  # likewise, of a list's table


def layout_number(a_is_k_major: Any, b_is_k_major: Any) -> Any:
    """Returns the number of a `Layout` in tiles.cuh, for one product or for arrays of them."""
    return a_is_k_major + 2 * b_is_k_major


def has_vectors(row_starts: Any, columns: Any, column_stride: Any, size: int, count: int) -> Any:
    """Returns whether an `out`, or each of an array of them, can be stored `count` elements at a
    time.

    `row_starts` is the bitwise or of its pointer and its outer strides.
    """
    return (row_starts % min(count * size, 16) | columns % count == 0) & (column_stride == size)


_CODES = {c_bool: "?", c_uint32: "I", c_uint64: "Q", c_int64: "q", c_double: "d"}


def locate(kind: Any, path: str) -> tuple[int, Any]:
    """Returns the offset and the type of a field, whose path may lead through other structs."""
    offset, field = 0, kind
    for name in path.split("."):
        offset, field = offset + getattr(field, name).offset, dict(field._fields_)[name]
    return offset, field


@cache
def packer(kind: Any, *paths: str) -> struct.Struct:
    """Packs some fields, in their order, far quicker than ctypes sets them. Others become zeros."""
    text, end = "=", 0
    for path in paths:
        offset, field = locate(kind, path)
        code = _CODES.get(field, f"{sizeof(field)}s")  # a struct within it is given as bytes
        text, end = f"{text}{offset - end}x{code}", offset + sizeof(field)
    return struct.Struct(text)


def _fields_of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Scalar(Structure):
    _fields_ = _fields_of(c_double, "real imaginary")


class Strided(Structure):
    _fields_ = (("data", c_uint64), *_fields_of(c_int64, "plane_stride row_stride column_stride"))


class Matrices(Structure):
    _fields_ = (("data", c_uint64), *_fields_of(c_int64, "group_stride outer_stride k_stride"))


class DenseWeights(Matrices):
    _fields_ = (("second", c_uint64),)


class Conjugated(Structure):
    _fields_ = _fields_of(c_bool, "a b out bias")


class Output(Structure):
    _fields_ = (
        *_fields_of(c_uint64, "data bias"),
        *_fields_of(Scalar, "alpha beta"),
        *_fields_of(
            c_int64, "group_stride row_stride column_stride bias_group_stride bias_column_stride"
        ),
        *_fields_of(c_uint16, "bias_has_result_type has_vectors"),
        ("conjugated", Conjugated),
    )


class QuantizedWeights(Structure):
    _fields_ = (("data", c_uint64), *_fields_of(c_uint32, "slices units"), ("second", c_uint64))


class Activation(Structure):
    _fields_ = _fields_of(c_float, "alpha limit shift")


class RowScales(Structure):
    _fields_ = (("data", c_uint64), *_fields_of(c_int64, "row_stride block_stride"))


class Rows(Structure):
    _fields_ = (
        ("data", c_uint64),
        *_fields_of(c_int64, "row_stride column_stride"),
        ("scales", RowScales),
        ("has_vectors", c_uint64),
    )


# ---- Ragged products


class Integers(Structure):
    _fields_ = (
        ("data", c_uint64),
        *_fields_of(c_int64, "stride batch_stride"),
        ("max_positive", c_uint64),
        *_fields_of(c_uint32, "width load_bytes"),
    )


class Nesting(Structure):
    _fields_ = (
        ("group_offset", Integers),
        *_fields_of(c_uint32, "host_group_offset batches share held batch_step group_step"),
    )


class GroupSizes(Structure):
    _fields_ = (
        ("entries", Integers),
        *_fields_of(c_uint32, "length groups count"),
        *_fields_of(c_uint16, "are_sums has_start"),
        ("nesting", Nesting),
        *_fields_of(c_uint32, "range_start range_length"),
        ("listed", c_uint32 * MOST_LISTED),
        ("report_to", c_uint64),
    )


class Tiling(Structure):
    _fields_ = (
        *_fields_of(c_uint32, "tile_columns column_tiles row_step split_length"),
        *_fields_of(c_uint32, "rows columns k heavy_length heavy_workers"),
        *_fields_of(c_uint32, "early_bytes has_block_for_each has_settled_sizes"),
    )


class Tokens(Structure):
    _fields_ = (
        *_fields_of(c_uint64, "data order"),
        *_fields_of(c_uint32, "columns row_bytes multiplier shift"),
    )


class LowRank(Structure):
    _fields_ = (
        *_fields_of(c_uint64, "rows right"),
        *_fields_of(c_int64, "group_stride rank_stride column_stride"),
        ("rank", c_uint32),
    )


class Problem(Structure):
    _fields_ = (
        ("counters", c_uint64),
        *_fields_of(Output, "out partials"),
        ("tokens", Tokens),
        ("kept", c_uint64),
        ("low_rank", LowRank),
        ("activation", Activation),
        ("tiling", Tiling),
        ("sizes", GroupSizes),
    )


# ---- Lists


class Pair(Structure):
    _fields_ = (
        *_fields_of(Matrices, "a b"),
        ("out", Output),
        *_fields_of(c_uint64, "rows columns k partials k_splits layout"),
    )


class List(Structure):
    _fields_ = (
        *_fields_of(c_uint64, "counters uploaded partials"),
        *_fields_of(c_uint32, "tiles jobs tile_columns reductions team k_lanes link_lanes maps"),
        ("_padding", c_uint64),
        *_fields_of(c_int64 * 32, "firsts steps"),
        ("listed", c_char * LISTED_BYTES),
    )


# ---- The small kernels


class BlendJob(Structure):
    _fields_ = (
        *_fields_of(Strided, "target source"),
        ("scale", Scalar),
        *_fields_of(c_uint32, "rows columns tile_columns aligned conjugates"),
    )


class ConvertJob(Structure):
    _fields_ = (
        *_fields_of(c_uint32, "k columns run block_k"),
        *_fields_of(c_uint64, "bad_group largest"),
    )


class Plain(Structure):
    _fields_ = (("array", Strided), ("alignment", c_uint32))


class Checkpoint(Structure):
    _fields_ = (
        ("data", Strided),
        ("byte_stride", c_int64),
        ("scales", Strided),
        ("bits", c_uint32),
    )


class Coded(Structure):
    _fields_ = (
        ("data", Strided),
        *_fields_of(c_uint64, "scales zeros factors"),
        *_fields_of(c_uint32, "word_bytes bits flip is_awq"),
    )


class Walk(Structure):
    _fields_ = _fields_of(c_int64, "base group_stride step")


class PointerJob(Structure):
    _fields_ = (
        ("matrices", Walk * 3),
        ("tables", c_uint64),
        ("pitch", c_uint32),
        ("extents", c_uint32 * 6),
        *_fields_of(c_uint32, "ragged first_group groups has_gaps skips_empty_sums"),
        ("sizes", GroupSizes),
    )


class FillJob(Structure):
    _fields_ = (
        ("blend", BlendJob),
        ("offsets", c_uint64),
        *_fields_of(c_uint32, "groups first_matrix matrices cut is_only_gaps"),
    )
