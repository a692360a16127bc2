"""Rows in e4m3: making them, dequantizing them, and their ragged product.

All three have the scales as (blocks, rows), in which a kernel reads them fastest.
"""

from collections.abc import Sequence
from typing import Any

from .._arguments import operands, rows
from .._core.dtypes import BY_NAME, FLOAT32, UINT8
from .._core.spec import Spec
from .._quant.rows import blocks
from .._runtime import scaled_rows as plans
from .._runtime.checked import CheckedCall, Output
from . import vmap
from .operation import Arrays, Framework, Operation, Result, Saved
from .planned import Planned
from .ragged import RAGGED, SIZES, Ragged
from .rule import ADDEND


class _Conversion(Planned):
    """Converts rows. Its arrays come without a history, so it has no gradient."""

    spec, is_promoted = Spec, False
    result_count: int

    def flops(self, arrays: Arrays, spec: Spec) -> int:
        return 0

    def parse(self, arrays: Arrays, spec: Spec, out: Any = None, beta: Any = 0.0) -> CheckedCall:
        source: Any
        if len(arrays) == 1:
            call, source = rows.read_plain(*arrays)
        else:
            call, codes = operands.begin_with(arrays[0], "data")
            source = rows.read_scaled(call, codes, arrays[1])
        results = self.results([source], spec)
        outputs = [Output(shape, BY_NAME.get(name, UINT8)) for shape, name in results]
        return plans.checked_conversion(call, source, outputs).writing_to(out)

    def dependencies(
        self, wanted: Sequence[bool], spec: Any
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        return [False] * len(wanted), [False] * self.result_count

    def gradients(self, dys: Arrays, saved: Saved) -> list[Any]:
        return [None] * len(saved.arrays)

    def tangents(self, *_: Any) -> list[list[Any]]:
        return [[]] * self.result_count

    def batched(self, framework: Framework, arrays: Arrays, spec: Spec) -> list[Any]:
        """Converts all batches at once.

        The rows are the first axis of the codes, and the second of the scales.
        """
        folded = [x.folded(axis) for axis, x in enumerate(arrays)]
        results, count = framework.apply(self, folded, spec), arrays[0].shape[0]
        return [vmap.split(y, arrays[0], axis, count) for axis, y in enumerate(results)]


class Quantize(_Conversion):
    """Rounds rows to e4m3, and gives their codes and their scales."""

    name, roles, result_count = "quantize_rows", ("a",), 2
    returns_list = True

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        count, columns = arrays[0].shape
        return [
            Result((count, columns), UINT8.name),
            Result((blocks(columns), count), FLOAT32.name),
        ]


class Dequantize(_Conversion):
    """Multiplies each code by its scale."""

    name, roles, result_count = "dequantize_rows", ("data", "scales"), 1

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        return [Result(tuple(arrays[0].shape), spec.out_dtype or "bfloat16")]


class Scaled(Ragged):
    """Multiplies rows in e4m3 by FP8 weights. Of its arrays only the bias has a gradient."""

    name, roles, is_promoted = (
        "scaled_ragged_matmul",
        ("a", "b", "bias?", "sizes?", "scales"),
        False,
    )
    read_product = staticmethod(rows.parse)

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        return [Result((arrays[0].shape[0], spec.n), spec.out_dtype or "bfloat16")]

    def parse(self, arrays: Arrays, spec: Spec, out: Any = None, beta: Any = 0.0) -> CheckedCall:
        call, product = self.read_product(arrays, spec, out and out[0], beta)
        return plans.checked_product(call, product, spec, arrays[SIZES])

    def gradients(self, dys: Arrays, saved: Saved) -> list[Any]:
        *product, _ = saved.arrays
        return RAGGED.gradients(dys, saved._replace(arrays=(*product, None)))

    def tangents(
        self, framework: Framework, arrays: Arrays, tangents: Arrays, spec: Spec
    ) -> list[list[Any]]:
        if (dbias := tangents[ADDEND]) is None:
            return [[]]
        a, b, _, sizes, _ = arrays
        rest = None, None, dbias, None, None
        return RAGGED.tangents(
            framework, (framework.ones((a.shape[0], 0), dbias), b, None, sizes, None), rest, spec
        )

    def batched(self, framework: Framework, arrays: Arrays, spec: Spec) -> list[Any]:
        *product, scales = arrays
        folded = scales.folded(1) if scales.size else framework.ones(scales.shape, scales.value)

        def multiply(some: Arrays, spec: Spec) -> Any:
            return framework.apply(self, (*some[:4], folded), spec)[0]

        return [vmap.ragged(multiply, (*product, None), spec)]

    def axes(self, arrays: Arrays, spec: Spec) -> tuple[str, Sequence[str], str]:
        return Operation.axes(self, arrays, spec)


QUANTIZE_ROWS, DEQUANTIZE_ROWS, SCALED = Quantize(), Dequantize(), Scaled()
