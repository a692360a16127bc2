"""Checks that the arrays and options of one product fit together."""

from typing import Any, NamedTuple

from .._arrays.library import Call
from .._dtypes import FLOAT32, DType, promote
from .._problem import Product, View
from . import operands, options


class Names(NamedTuple):
    """What errors call the arguments of one product."""

    a: str
    b: str
    out: str
    bias: str
    alpha: str
    beta: str


def build(
    call: Call,
    names: Names,
    a: View,
    b: View,
    out: View | None,
    bias: View | None,
    alpha: Any,
    beta: Any,
    result: DType | None,
    precision: str | None,
) -> Product:
    """`a` and `b` are as they are multiplied. `b` may have a first axis of groups."""
    rows, inner = a.shape
    columns = b.shape[-1]
    if b.shape[-2] != inner:
        hint = ""
        if columns == inner:
            hint = f" If {names.b} is stored as (n, k), pass trans_b=True; if as (k, n), do not."
        raise ValueError(
            f"{names.b} has {b.shape[-2]} rows but {names.a} has {inner} columns.{hint}"
        )
    operand = a.dtype if a.dtype is b.dtype else promote(a.dtype, b.dtype)
    alpha = options.scalar(alpha, names.alpha, operand)
    beta = options.scalar(beta, names.beta, operand)
    if result is not None:
        options.check_result_type(result, operand, "out_dtype")

    if out is not None:
        _check_output(out, names.out, (rows, columns), operand, result)
    elif beta:
        raise ValueError(f"{names.beta} is {beta}, so there must be an out for it to scale.")
    else:
        result = result or operand
        strides = (columns * result.size, result.size)
        out = View(None, 0, (rows, columns), strides, result, call.device)
    if bias is not None:
        types = {a.dtype, b.dtype, operand, out.dtype}
        _check_bias(bias, names.bias, (*b.shape[:-2], columns), types)

    tf32 = operand is FLOAT32 and (precision == "tf32" if precision else call.library.allows_tf32())
    return Product(a, b, out, bias, alpha, beta, operand, tf32)


def _check_output(
    out: View, name: str, shape: tuple[int, int], operand: DType, result: DType | None
) -> None:
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape} but the result has shape {shape}.")
    if result is not None and result is not out.dtype:
        raise TypeError(f"out_dtype is {result} but {name} is {out.dtype}. They must match.")
    options.check_result_type(out.dtype, operand, name)
    if 1 in shape:
        out.strides = operands.settle_strides(out).strides


def _check_bias(bias: View, name: str, shape: tuple[int, ...], types: set[DType]) -> None:
    if bias.shape != shape:
        raise ValueError(f"{name} has shape {bias.shape} but must have shape {shape}.")
    if bias.dtype not in types:
        allowed = " or ".join(sorted(dtype.name for dtype in types))
        raise TypeError(
            f"{name} has type {bias.dtype}, but must have the operands' or the result's. "
            f"Cast it to {allowed}."
        )
