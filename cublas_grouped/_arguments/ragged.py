"""The arguments of `ragged_matmul`."""

from typing import Any, NoReturn

from .._arrays.library import Call
from .._problem import View
from . import operands, options, overlap, product, sizes

_NAMES = product.Names("a", "b", "out", "bias", "alpha", "beta")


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
) -> Call:
    """Every warm call passes here, so options at their defaults cost one comparison each."""
    call, a = operands.begin(a, "a")
    b = operands.read(call, b, "b")
    if len(a.shape) != 2 or len(b.shape) != 3:
        _refuse_form(a, b)
    groups = b.shape[0]
    if groups > operands.MAX_GROUPS:
        raise ValueError(f"b has {groups} groups, but the limit is 2^20. Split the call.")
    a = operands.matrices(a, "a", trans_a is not False and options.transposes(trans_a, "trans_a"))
    b = operands.matrices(b, "b", trans_b is not False and options.transposes(trans_b, "trans_b"))
    if out is not None:
        out = operands.read_output(call, out, "out")
    if bias is not None:
        bias = operands.read(call, bias, "bias")
    if out_dtype is not None:
        out_dtype = options.result_type(out_dtype)
    if precision is not None:
        options.check_precision(precision)

    ragged = product.build(call, _NAMES, a, b, out, bias, alpha, beta, out_dtype, precision)
    ragged.sizes, ragged.are_offsets = sizes.read(call, group_sizes, offsets, groups, a.shape[0])
    if out is not None:
        sizes_name = "group_sizes" if offsets is None else "offsets"
        inputs = ("a", a), ("b", b), ("bias", bias), (sizes_name, ragged.sizes)
        overlap.check([("out", out)], inputs)
    call.products.append(ragged)
    return call


def _refuse_form(a: View, b: View) -> NoReturn:
    raise ValueError(
        f"a has shape {a.shape} and b has shape {b.shape}, but ragged_matmul takes only "
        "(M, K) and (G, K, N) so far. For other products, pass lists to grouped_gemm."
    )
