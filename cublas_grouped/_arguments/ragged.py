"""The arguments of `ragged_matmul`, and of the drop-ins that are built on it."""

from collections.abc import Sequence
from typing import Any

from .._arrays.library import Call
from .._core.problem import Encoding, Form, Nesting, Product, View
from .._core.spec import NAMES, Spec
from .._quant.formats import FORMATS, Quantization
from . import operands, options, overlap, product, quantized, sizes

# By the operands' ranks. Ragged columns are run as the ragged rows of the transposed product.
_FORMS = {(2, 3): Form.ROWS, (2, 2): Form.K, (3, 2): Form.ROWS, (3, 3): Form.BATCH}

_FOR_FP8_ROWS = "fp8_e4m3", "mxfp4", "nvfp4", "int4"


def specify(
    group_sizes: Any,
    offsets: Any,
    alpha: Any,
    trans_a: Any,
    trans_b: Any,
    out_dtype: Any,
    precision: Any,
    backend: Any,
    quantization: Quantization | None,
) -> Spec:
    """Checks the options of a ragged product, and returns its spec."""
    if group_sizes is not None and offsets is not None:
        raise TypeError("Give exactly one of group_sizes and offsets, but both were given.")
    options.check_settings(precision, backend, has_fp8=True)
    encoding = Encoding.SIZES if offsets is None else Encoding.OFFSETS
    result = options.result_type(out_dtype)
    ops = options.matrix_op(trans_a, "trans_a"), options.matrix_op(trans_b, "trans_b")
    alpha = options.number(alpha, "alpha")
    spec = Spec(
        NAMES[encoding], encoding, *ops, alpha, result.name if result else None, precision, backend
    )
    if quantization is None:
        return spec
    if spec.op_b:
        raise ValueError(
            f"trans_b is {trans_b!r}, but quantized weights cannot be transposed. "
            "Quantize the transposed ones."
        )
    return spec._replace(format=quantization.name, k=quantization.k, n=quantization.n)


def parse(
    arrays: Sequence[Any], spec: Spec, out: Any = None, beta: Any = 0.0
) -> tuple[Call, Product]:
    """Checks a product whose arrays are a, b, the bias, the sizes and the group offset."""
    name = spec.names.partition(" ")[0]
    call, a = operands.begin_with(arrays[0], name)
    return call, parse_rest(call, a, [(name, a)], arrays[1:], spec, out, beta)


def check_fp8(spec: Spec, name: str) -> None:
    """Raises if rows in FP8 are to meet weights that are in neither FP8 nor 4 bits.

    Errors call the weights `name`.
    """
    if spec.precision != "fp8":
        return
    found = FORMATS[spec.format].public_name if spec.format else "not quantized"
    if found not in _FOR_FP8_ROWS:
        raise ValueError(
            f'{name} is {found}, but precision="fp8" and QuantizedRows need FP8 weights or 4-bit '
            'ones. Make them with quantize(b, "fp8_e4m3").'
        )


def parse_rest(
    call: Call,
    a: View,
    inputs: list[tuple[str, Any]],
    arrays: Sequence[Any],
    spec: Spec,
    out: Any,
    beta: Any,
) -> Product:
    """Checks all of a product but its first operand.

    The `arrays` are those that follow `a`, and the `inputs` have the memory that `a` stands for.
    """
    b, bias, given_sizes, group_offset = arrays
    *stems, sizes_name = spec.names.split()
    names = product.Names._make((*stems, "alpha", "beta", stems[1] == "b" and not spec.format))
    check_fp8(spec, names.b)
    b = stored_b = operands.read(call, b, names.b)
    if quantization := Quantization(spec.format, spec.k, spec.n) if spec.format else None:
        b = quantized.as_operand(stored_b, quantization, a, names)
    form = _FORMS.get((len(a.shape), len(b.shape)))
    if form is None:
        raise ValueError(
            f"{names.a} has shape {a.shape} and {names.b} has shape {b.shape}, but each must have "
            "2 or 3 axes."
        )
    if spec.precision == "fp8" and form is not Form.ROWS:
        raise ValueError(f'{names.a} has shape {a.shape}, but with precision="fp8" must be (M, K).')
    transposed = len(a.shape) > len(b.shape)
    a, b = operands.matrices(a, names.a, spec.op_a), operands.matrices(b, names.b, spec.op_b)
    if out is not None:
        out = operands.read(call, out, names.out, is_output=True)
    if bias is not None:
        bias = operands.read(call, bias, names.bias)

    entries, kind, nesting = None, spec.encoding, None
    if form is Form.BATCH:
        groups = _batch_size(a, b, given_sizes, names, sizes_name)
    elif given_sizes is None:
        raise TypeError(_missing(spec, names, sizes_name))
    else:
        axis = _ragged_axis(a, b, names)
        if group_offset is None and spec.batches == 1:
            groups, entries, kind = sizes.read(call, given_sizes, sizes_name, spec, axis)
        else:
            groups, entries, kind, nesting, group_offset = _nest(
                call, given_sizes, group_offset, sizes_name, spec, axis
            )
    stack = () if form is Form.ROWS else (groups,)
    bias_shape = groups, a.shape[1] if transposed else b.shape[-1]
    result = options.result_type(spec.out_dtype)
    ragged = product.build(
        call, names, a, b, out, bias, spec.alpha, beta, result, spec.precision, stack, bias_shape
    )
    if out is not None:
        inputs = [*inputs, (names.b, stored_b), (names.bias, bias), (sizes_name, entries)]
        overlap.check([(names.out, out)], inputs)
    ragged.form, ragged.sizes, ragged.encoding = form, entries, kind
    ragged.reports_bad_sizes = ragged.has_sizes_on_gpu and not spec.clamps
    ragged.nesting, ragged.group_offset = nesting, group_offset
    ragged.quantization, ragged.is_b_transposed = quantization, bool(quantization and spec.op_b)
    ragged.is_fp8 = spec.precision == "fp8"
    if transposed:
        ragged.is_transposed = True
        ragged.a, ragged.b, ragged.out = b.transposed(), a.transposed(), ragged.out.transposed()
    return ragged


def _missing(spec: Spec, names: product.Names, sizes_name: str) -> str:
    if spec.names in NAMES.values():
        return "Give exactly one of group_sizes and offsets, but neither was given."
    return f"{sizes_name} is None, but the ranks of {names.a} and {names.b} call for groups."


def _ragged_axis(a: View, b: View, names: product.Names) -> sizes.Axis:
    if len(b.shape) == 3:
        groups = operands.count_groups(b.shape[0], names.b)
        return sizes.Axis(a.shape[0], "rows", names.a, groups, names.b)
    if len(a.shape) == 3:
        groups = operands.count_groups(a.shape[0], names.a)
        return sizes.Axis(b.shape[1], "columns", names.b, groups, names.a)
    return sizes.Axis(b.shape[0], "rows", names.b)


def _nest(
    call: Call, given_sizes: Any, group_offset: Any, name: str, spec: Spec, axis: sizes.Axis
) -> tuple[int, View, int, Nesting, View | None]:
    """Reads the sizes of nested groups.

    It returns what `sizes.read` does, and then the product's nesting and its `group_offset`.
    """
    owners = spec.batches // spec.share  # of matrices
    held = None if axis.groups is None else axis.groups // owners
    batch = axis._replace(
        length=axis.length // spec.batches, groups=held if group_offset is None else None
    )
    listed, entries, kind = sizes.read(call, given_sizes, name, spec, batch)
    if held is None:
        held = listed if spec.held < 0 else spec.held
    operands.count_groups(spec.batches * listed, name)
    if group_offset is not None:
        group_offset = sizes.read_group_offset(call, group_offset, listed, spec.batches)
    nesting = Nesting(
        spec.batches, spec.share, held, (1, owners) if spec.is_group_major else (held, 1)
    )
    return held * owners, entries, kind, nesting, group_offset


def _batch_size(a: View, b: View, given_sizes: Any, names: product.Names, sizes_name: str) -> int:
    if given_sizes is not None:
        raise ValueError(
            f"{sizes_name} was given, but {names.a} and {names.b} both have 3 axes, which is a "
            "plain batch with no ragged axis. Leave it out."
        )
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"{names.b} has {b.shape[0]} groups but {names.a} has {a.shape[0]}.")
    return operands.count_groups(a.shape[0], names.a)
