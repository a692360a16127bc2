"""The arguments of `quantize_rows` and `QuantizedRows`, and of a product that takes those."""

from collections.abc import Sequence
from typing import Any

from .._arrays.library import Call
from .._arrays.namespaces import namespace_of
from .._core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, REAL_NAMES, DType, name_of
from .._core.problem import Product, ScaledRows, View, round_down
from .._core.spec import Spec
from .._quant.rows import BLOCK, blocks
from . import companions, operands, ragged

_CODE_TYPES = "uint8", "int8", "float8_e4m3fn"


def without_history(array: Any, name: str) -> Any:
    """Returns the array in a library that we can compute with, and apart from its history."""
    array = companions.computable(array, name)
    return namespace_of(array).detached(array)


def checked_parts(data: Any, scales: Any) -> tuple[Any, Any]:
    """Checks the arguments of `QuantizedRows`, and returns the codes as uint8 with their scales
    beside them.

    Only shapes and types are read.
    """
    data = without_history(data, "data")
    scales = companions.on_same_device(without_history(scales, "scales"), "scales", data)
    operands.check_type_among(name_of(data.dtype), "data", _CODE_TYPES)
    operands.check_type_among(name_of(scales.dtype), "scales", ("float32",))
    _check_shapes(tuple(data.shape), tuple(scales.shape))
    ns = namespace_of(data)
    with ns.working_on(data):
        codes = data if name_of(data.dtype) == "uint8" else data.view(ns.xp.uint8)
        return codes, companions.beside(data, scales, "scales")


def _check_shapes(data: tuple[int, ...], scales: tuple[int, ...]) -> None:
    if len(data) != 2:
        raise ValueError(f"data has shape {data}, but must be (M, K).")
    if scales != (data[0], blocks(data[1])):
        raise ValueError(
            f"scales has shape {scales}, but must have shape {(data[0], blocks(data[1]))}: each "
            f"{BLOCK} columns of a row of data have one."
        )


def read_plain(a: Any) -> tuple[Call, View]:
    """Starts a call that quantizes rows, and returns their view too."""
    call, view = operands.begin_with(a, "a")
    if len(view.shape) != 2:
        raise ValueError(f"a has shape {view.shape}, but must be (M, K).")
    operands.check_type_among(view.dtype.name, "a", REAL_NAMES)
    return call, operands.matrices(view, "a", 0)


def read_scaled(call: Call, codes: View, by_block: Any, is_output: bool = False) -> ScaledRows:
    """Checks codes against their scales, which operations have transposed.

    A pytree's leaves can be replaced by anything.
    """
    scales = operands.read(call, by_block, "scales", is_output)
    operands.check_type_among(codes.dtype.name, "data", ("uint8",))
    operands.check_type_among(scales.dtype.name, "scales", ("float32",))
    _check_shapes(codes.shape, scales.shape[::-1])
    operands.check_extents(codes.shape, "data")
    if not scales.is_aligned(FLOAT32.size):
        raise ValueError("scales has elements that are not aligned to their size. Pass a copy.")
    return ScaledRows(codes.normalized(), scales.transposed())


def spec_for_scaled(spec: Spec, is_new: bool) -> Spec:
    """Returns the spec for a product of quantized rows, whose result `is_new` or else goes to an
    `out`.
    """
    if spec.precision not in (None, "fp8"):
        raise ValueError(f'precision is {spec.precision!r}, but QuantizedRows imply "fp8".')
    if spec.op_a:
        raise ValueError("trans_a is set, but quantized rows cannot be transposed.")
    spec = spec._replace(
        precision="fp8", out_dtype=spec.out_dtype or ("bfloat16" if is_new else None)
    )
    ragged.check_fp8(spec, "b")
    return spec


def parse(
    arrays: Sequence[Any], spec: Spec, out: Any = None, beta: Any = 0.0
) -> tuple[Call, Product]:
    """Checks a product as `ragged.parse` does.

    Its first array is the codes, and its last their scales.
    """
    a, b, bias, sizes, scales = arrays
    call, codes = operands.begin_with(a, "a")
    rows = read_scaled(call, codes, scales)
    stand_in = View.contiguous(
        a, round_down(codes.pointer, 16), codes.shape, _operand(spec, out, bias), call.device
    )
    inputs = [("a", codes), ("The scales of a", rows.scales)]
    product = ragged.parse_rest(call, stand_in, inputs, (b, bias, sizes, None), spec, out, beta)
    product.scaled = rows
    return call, product


def _operand(spec: Spec, out: Any, bias: Any) -> DType:
    """Returns the type that the rows stand for.

    That is the result's, or beside a float32 result that of a 16-bit bias.
    """
    result, addend = (
        None if x is None else operands.inspect(x, name)[1].dtype
        for x, name in ((out, "out"), (bias, "bias"))
    )
    result = BY_NAME[spec.out_dtype] if spec.out_dtype else result or BFLOAT16
    operands.check_type_among(result.name, "out_dtype" if spec.out_dtype else "out", REAL_NAMES)
    return addend if result is FLOAT32 and addend in (FLOAT16, BFLOAT16) else result
