"""The arguments of `grouped_gemm`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._arrays import library_of, numpy
from .._arrays.library import Call
from .._problem import HOST, View
from . import operands, options, overlap, product

_Reader = Callable[[Call, Any, str], View]


def parse(
    A_list: Any,
    B_list: Any,
    out: Any,
    bias: Any,
    alpha: Any,
    beta: Any,
    trans_a: Any,
    trans_b: Any,
    out_dtype: Any,
    precision: Any,
) -> Call:
    options.check_precision(precision)
    result = options.result_type(out_dtype)
    if not _is_sequence(A_list, "A_list"):
        call, _ = operands.begin(A_list, "A_list")
    elif A_list:
        call, _ = operands.begin(A_list[0], "A_list[0]")
    else:
        call = Call(numpy.LIBRARY, HOST)

    lefts = _entries(call, A_list, "A_list", None)
    count = len(lefts)
    rights = _entries(call, B_list, "B_list", count)
    absent = [None] * count
    if out is not None and not isinstance(out, Iterable):  # its entries are to be returned
        raise TypeError(f"out is of type {type(out).__name__}, but must be a sequence of matrices.")
    outs = absent if out is None else _entries(call, out, "out", count, operands.read_output)
    biases = absent if bias is None else _entries(call, bias, "bias", count, rank=1)
    alphas, betas = _each(alpha, "alpha", count), _each(beta, "beta", count)
    flips_a, flips_b = _each(trans_a, "trans_a", count), _each(trans_b, "trans_b", count)

    written: list[tuple[str, View]] = []
    inputs: list[tuple[str, View | None]] = []
    for i in range(count):
        (alpha, alpha_name), (beta, beta_name) = alphas[i], betas[i]
        names = product.Names(
            f"A_list[{i}]", f"B_list[{i}]", f"out[{i}]", f"bias[{i}]", alpha_name, beta_name
        )
        a = operands.matrices(lefts[i], names.a, options.transposes(*flips_a[i]))
        b = operands.matrices(rights[i], names.b, options.transposes(*flips_b[i]))
        pair = product.build(call, names, a, b, outs[i], biases[i], alpha, beta, result, precision)
        call.products.append(pair)
        if out is not None:
            written.append((names.out, pair.out))
            inputs += (names.a, a), (names.b, b), (names.bias, pair.bias)
    overlap.check(written, inputs)
    return call


def _is_sequence(value: Any, name: str) -> bool:
    """As opposed to one array, which stands for its entries along the first axis."""
    if library_of(value.__class__):
        return False
    if not isinstance(value, Sequence):
        raise TypeError(
            f"{name} is of type {type(value).__name__}, but must be a list, a tuple or an array."
        )
    return True


def _check_length(length: int, name: str, count: int | None) -> None:
    if length > operands.MAX_GROUPS:
        raise ValueError(f"{name} has {length} entries, but the limit is 2^20. Split the call.")
    if count is not None and length != count:
        raise ValueError(f"{name} has {length} entries but A_list has {count}.")


def _entries(
    call: Call,
    value: Any,
    name: str,
    count: int | None,
    read: _Reader = operands.read,
    rank: int = 2,
) -> list[Any]:
    """A view of each matrix, or of each vector, where None may stand instead."""
    if not _is_sequence(value, name):
        if count == 0:  # an empty A_list has no device to compare with
            call = operands.begin(value, name)[0]
        stack = read(call, value, name)
        if len(stack.shape) != rank + 1:
            raise ValueError(
                f"{name} is one array of shape {stack.shape}, so it must have {rank + 1} axes. "
                "Put a single entry in a list."
            )
        _check_length(stack.shape[0], name, count)
        return [stack.entry(i) for i in range(stack.shape[0])]

    _check_length(len(value), name, count)
    views = []
    for i, entry in enumerate(value):
        view = None if entry is None and rank == 1 else read(call, entry, f"{name}[{i}]")
        if view and len(view.shape) != rank:
            kind = "matrix" if rank == 2 else "vector"
            raise ValueError(f"{name}[{i}] has shape {view.shape}, but must be a {kind}.")
        views.append(view)
    return views


def _each(value: Any, name: str, count: int) -> list[tuple[Any, str]]:
    """Each pair's value of an option, with its name in errors."""
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    if not is_array and (isinstance(value, str) or not isinstance(value, Sequence)):
        return [(value, name)] * count
    _check_length(len(value), name, count)
    return [(entry, f"{name}[{i}]") for i, entry in enumerate(value)]
