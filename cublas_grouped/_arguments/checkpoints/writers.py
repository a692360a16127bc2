"""Lays one matrix out as a maker's checkpoint has it, which undoes layouts.py.

No value ever changes. Where a layout cannot hold the matrix, that is a ValueError.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..._core.dtypes import REAL_NAMES
from ..._quant.formats import Block
from ..._quant.forms import AWQ_PLACES, Coded
from .configs import Scheme


class Kind(NamedTuple):
    """Holds the type and the shape of one of a matrix's tensors."""

    dtype: str
    shape: tuple[int, ...]


class Template(NamedTuple):
    """Says which tensors a checkpoint has for one matrix of `n` columns."""

    scheme: Scheme
    format: str
    block: Block
    n: int
    kinds: Mapping[str, Kind]  # of those that are made from the matrix
    constants: Mapping[str, Any]  # those that are the same for any matrix, as NumPy arrays


class _Matrix(NamedTuple):
    """Holds a matrix with a code in each byte, and a scale for each of the template's blocks."""

    codes: Any
    scales: Any
    zeros: Any
    factors: Any
    bits: int


def is_made_from_the_matrix(name: str, scheme: Scheme, format: str) -> bool:
    """Returns whether a tensor depends on the weights' values, and so is none of the constants."""
    if name == "qzeros":
        return not scheme.is_symmetric
    return name in _WRITERS and (name != "weight_zero_point" or format.startswith("int"))


def write(template: Template, format: str, matrix: Coded, block: Block) -> dict[str, Any]:
    """Returns the template's tensors for a matrix in that `format`, with a scale for a `block`."""
    codes, bits = matrix.codes.data[..., 0], 4 if format.endswith("4") else 8
    n, k = codes.shape
    if (format, n) != (template.format, template.n):
        raise ValueError(f"It has {n} columns of {format}, not {template.n} of {template.format}.")
    own = matrix.regridded(k, n, block, template.block)
    again = own.regridded(k, n, template.block, block)
    if not (
        np.array_equal(again.scales, matrix.scales) and np.array_equal(again.zeros, matrix.zeros)
    ):
        raise ValueError(f"Its scales differ within blocks of {template.block}.")
    zeros = np.full(own.scales.shape, 1 << bits - 1, np.uint8) if own.zeros is None else own.zeros
    if (
        not {"qzeros", "weight_zero_point"} & template.kinds.keys()
        and (zeros != 1 << bits - 1).any()
    ):
        raise ValueError("It has zero points, for which the layout has no place.")

    given, tensors = _Matrix(codes, own.scales, zeros, own.factors, bits), {}
    for name, kind in template.kinds.items():
        values = np.ascontiguousarray(_WRITERS[name](given, kind, template.scheme))
        if values.size != math.prod(kind.shape):
            raise ValueError(
                f"Its {name} has {values.size} entries, and not the shape {kind.shape}."
            )
        tensors[name] = values.reshape(kind.shape)
    return tensors | dict(template.constants)


def _packed(fields: Any, bits: int, dtype: str) -> Any:
    """Packs fields along the last axis, from the lowest bits up, and pads it to whole elements."""
    in_an_element = 8 * np.dtype(dtype).itemsize // bits
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % in_an_element)])
    data = fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
    return np.ascontiguousarray(data).view(dtype)


def _in_awqs_order(fields: Any) -> Any:
    return fields.reshape(len(fields), -1, 8)[..., np.argsort(AWQ_PLACES)].reshape(fields.shape)


def _codes(matrix: _Matrix, kind: Kind, scheme: Scheme) -> Any:
    is_signed = kind.dtype == "int8" and matrix.bits == 8
    return _packed(matrix.codes ^ 0x80 if is_signed else matrix.codes, matrix.bits, kind.dtype)


def _qweight(matrix: _Matrix, kind: Kind, scheme: Scheme) -> Any:
    if scheme.layout == "awq":
        return _packed(_in_awqs_order(matrix.codes.T), matrix.bits, kind.dtype)
    return _packed(matrix.codes, matrix.bits, kind.dtype).T


def _qzeros(matrix: _Matrix, kind: Kind, scheme: Scheme) -> Any:
    fields = _in_awqs_order(matrix.zeros.T) if scheme.layout == "awq" else matrix.zeros.T
    words = _packed(fields, matrix.bits, "uint32")
    if scheme.layout == "gptq":  # which stores one less in each field, with borrows
        words = words - np.uint32(0xFFFFFFFF // ((1 << matrix.bits) - 1))
    return words.view(kind.dtype)


def _zero_point(matrix: _Matrix, kind: Kind, scheme: Scheme) -> Any:
    if kind.dtype == "int8":
        return (matrix.zeros.astype(int) - (1 << matrix.bits - 1)).astype(np.int8)
    return _packed(matrix.zeros.T, matrix.bits, kind.dtype).T


def _narrowed(values: Any, dtype: str, byte: Any = ml_dtypes.float8_e8m0fnu) -> Any:
    """Returns float32 values in that type, where plain bytes stand for the type `byte`.

    If a real type would round them, they stay as they are, since every maker's reader takes that.
    """
    with np.errstate(all="ignore"):
        narrow = values.astype(byte if dtype == "uint8" else dtype)
    if np.array_equal(narrow.astype(np.float32), values):
        return narrow.view(dtype)
    if dtype not in REAL_NAMES:
        raise ValueError(f"Its scales are no values of {narrow.dtype}.")
    return values


def _scales(matrix: _Matrix, kind: Kind, scheme: Scheme) -> Any:
    scales = matrix.scales
    if scheme.divides:
        scales = 1 / scales
        if not np.array_equal(1 / scales, matrix.scales):
            raise ValueError("Its scales are not the reciprocals of float32 values.")
    if matrix.factors is not None:
        return _narrowed(scales, kind.dtype, ml_dtypes.float8_e4m3fn)
    return _narrowed(scales, kind.dtype)


def _factor(divides: bool) -> Callable[[_Matrix, Kind, Scheme], Any]:
    """Returns the writer of what NVFP4's scales are multiplied by, or else divided by."""

    def write_factor(matrix: _Matrix, kind: Kind, scheme: Scheme) -> Any:
        own, other = matrix.factors[:, int(divides)], matrix.factors[:, int(not divides)]
        if (other != 1).any():
            raise ValueError(f"The layout's factor {'divides' if divides else 'multiplies'}.")
        return _narrowed(np.unique(own) if math.prod(kind.shape) == 1 else own, kind.dtype)

    return write_factor


_WRITERS: dict[str, Callable[[_Matrix, Kind, Scheme], Any]] = {
    **dict.fromkeys(["weight", "weight_packed", "weight_blocks"], _codes),
    **dict.fromkeys(["scale", "weight_scale", "weight_scale_inv", "weight_scales"], _scales),
    "weight_zero_point": _zero_point,
    "weight_scale_2": _factor(divides=False),
    "weight_global_scale": _factor(divides=True),
    "qweight": _qweight,
    "qzeros": _qzeros,
    "scales": lambda *arguments: _scales(*arguments).T,
}
