"""The arguments of `ragged_matmul`."""

from typing import Any

from .._arrays.library import Call
from .._problem import Form, Product, View
from . import operands, options, overlap, product, sizes

_NAMES = product.Names("a", "b", "out", "bias", "alpha", "beta")

# By the operands' ranks. Ragged columns are run as the ragged rows of the transposed product.
_FORMS = {(2, 3): Form.ROWS, (2, 2): Form.K, (3, 2): Form.ROWS, (3, 3): Form.BATCH}


def parse(
    a: Any,
    b: Any,
    group_sizes: Any,
    offsets: Any,
    out: Any,
    bias: Any,
    alpha: Any,
    beta: Any,
    trans_a: Any,
    trans_b: Any,
    out_dtype: Any,
    precision: Any,
) -> tuple[Call, Product]:
    """Options at their defaults cost one comparison each."""
    library, a = operands.inspect(a, "a")
    call = operands.begin(library, a.device)
    operands.admit(call, library, a, "a")
    b = operands.read(call, b, "b")
    form = _FORMS.get((len(a.shape), len(b.shape)))
    if form is None:
        raise ValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, but each must have 2 or 3 axes."
        )
    transposed = len(a.shape) > len(b.shape)
    a = operands.matrices(a, "a", trans_a is not False and options.flip(trans_a, "trans_a"))
    b = operands.matrices(b, "b", trans_b is not False and options.flip(trans_b, "trans_b"))
    if out is not None:
        out = operands.read(call, out, "out", is_output=True)
    if bias is not None:
        bias = operands.read(call, bias, "bias")
    if out_dtype is not None:
        out_dtype = options.result_type(out_dtype)
    if precision is not None:
        options.check_precision(precision)

    if form is Form.BATCH:
        groups, entries, are_offsets = _batch_size(a, b, group_sizes, offsets), None, False
    else:
        axis = _ragged_axis(a, b)
        groups, entries, are_offsets = sizes.read(call, group_sizes, offsets, axis)
    stack = () if form is Form.ROWS else (groups,)
    bias_shape = groups, a.shape[1] if transposed else b.shape[-1]
    ragged = product.build(
        call, _NAMES, a, b, out, bias, alpha, beta, out_dtype, precision, stack, bias_shape
    )
    if out is not None:
        sizes_name = "group_sizes" if offsets is None else "offsets"
        overlap.check([("out", out)], [("a", a), ("b", b), ("bias", bias), (sizes_name, entries)])
    ragged.form, ragged.sizes, ragged.are_offsets = form, entries, are_offsets
    if transposed:
        ragged.is_transposed = True
        ragged.a, ragged.b, ragged.out = b.transposed(), a.transposed(), ragged.out.transposed()
    return call, ragged


def _ragged_axis(a: View, b: View) -> sizes.Axis:
    if len(b.shape) == 3:
        return sizes.Axis(a.shape[0], "rows", "a", operands.count_groups(b.shape[0], "b"), "b")
    if len(a.shape) == 3:
        return sizes.Axis(b.shape[1], "columns", "b", operands.count_groups(a.shape[0], "a"), "a")
    return sizes.Axis(b.shape[0], "rows", "b")


def _batch_size(a: View, b: View, group_sizes: Any, offsets: Any) -> int:
    if group_sizes is not None or offsets is not None:
        raise ValueError(
            f"{'offsets' if group_sizes is None else 'group_sizes'} was given, but a and b both "
            "have 3 axes, which is a plain batch with no ragged axis. Leave it out."
        )
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"b has {b.shape[0]} groups but a has {a.shape[0]}.")
    return operands.count_groups(a.shape[0], "a")
