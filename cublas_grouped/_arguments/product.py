"""Checks that the arrays and options of one product fit together."""

from typing import Any, NamedTuple

from .._arrays.library import Call
from .._core.dtypes import DType, promote
from .._core.problem import Product, View
from . import options


class Names(NamedTuple):
    """Says what errors call the arguments of one product."""

    a: str
    b: str
    out: str
    bias: str
    alpha: str
    beta: str
    has_trans_b: bool  # as a remedy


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
    stack: tuple[int, ...] = (),
    bias_shape: tuple[int, ...] | None = None,
) -> Product:
    """Checks that the arguments fit together, and returns their product.

    `a` and `b` are as they are multiplied, and `stack` has the result's axis of groups, if any.
    """
    rows, inner = a.shape[-2:]
    columns = b.shape[-1]
    shape = (*stack, rows, columns)
    if b.shape[-2] != inner:
        hint = ""
        if columns == inner and names.has_trans_b:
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
        _check_output(out, names.out, shape, operand, result)
    elif beta:
        raise ValueError(f"{names.beta} is {beta}, so there must be an out for it to scale.")
    else:
        result = result or operand
        out = View.contiguous(None, 0, shape, result, call.device)
    if bias is not None:
        types = {a.dtype, b.dtype, operand, out.dtype}
        _check_bias(bias, names.bias, bias_shape or (columns,), types)

    return Product(a, b, out, bias, alpha, beta, call.library.arithmetic(operand, precision))


def _check_output(
    out: View, name: str, shape: tuple[int, ...], operand: DType, result: DType | None
) -> None:
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape} but the result has shape {shape}.")
    if result is not None and result is not out.dtype:
        raise TypeError(f"out_dtype is {result} but {name} is {out.dtype}. They must match.")
    options.check_result_type(out.dtype, operand, name)
    out.strides = out.normalized().strides


def _check_bias(bias: View, name: str, shape: tuple[int, ...], types: set[DType]) -> None:
    if bias.shape != shape:
        raise ValueError(f"{name} has shape {bias.shape} but must have shape {shape}.")
    if bias.dtype not in types:
        allowed = " or ".join(sorted(dtype.name for dtype in types))
        raise TypeError(
            f"{name} has type {bias.dtype}, but must have the operands' or the result's. "
            f"Cast it to {allowed}."
        )
