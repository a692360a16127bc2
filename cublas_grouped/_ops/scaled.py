"""Rows in e4m3: making them, dequantizing them, and their ragged product.

All three have the scales as (blocks, rows), in which a kernel reads them fastest.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import operands, rows
from .._arrays.library import Call, Results
from .._backends.common.rows import Rows, convert
from .._core.dtypes import BY_NAME, FLOAT32, UINT8
from .._core.problem import ScaledRows, View
from .._core.spec import Spec
from .._quant.rows import blocks
from . import vmap
from .operation import Arrays, Framework, Operation, Result
from .ragged import RAGGED, Ragged
from .rule import ADDEND


class _Conversion(Operation):
    """Its arrays come without a history, so it has no gradient."""

    spec, is_promoted = Spec, False

    def names(self, arrays: Arrays, spec: Spec) -> Sequence[str]:
        return self.roles

    def _source(self, arrays: Arrays) -> tuple[Call, Rows]:
        if len(arrays) == 1:
            return rows.values(*arrays)
        call, codes = operands.begin_with(arrays[0], "data")
        return call, rows.scaled(call, codes, arrays[1])

    def check(self, arrays: Arrays, spec: Spec) -> tuple[Callable[[Any], set[str]], Arrays, Spec]:
        self._source(arrays)
        return lambda _: set(), arrays, spec

    def run(
        self, arrays: Arrays, spec: Spec, out: Any = None, beta: Any = 0.0, key: object = None
    ) -> Sequence[Any]:
        call, source = self._source(arrays)
        shapes, names = zip(*self.results([source], spec), strict=True)
        dtypes = [BY_NAME.get(name, UINT8) for name in names]
        if out and [(x.shape, x.dtype) for x in out] != list(zip(shapes, dtypes, strict=True)):
            raise ValueError(f"The results must have the shapes {shapes} and the types {names}.")

        def work(pointers: list[int], stream: Any) -> None:
            places = zip(pointers or [x.pointer for x in out], shapes, dtypes, strict=True)
            first, *scales = (View.contiguous(True, *each, call.device) for each in places)
            convert(source, ScaledRows(first, scales[0].transposed()) if scales else first, stream)

        return (
            call.run(Results() if out else call.library.results(shapes, dtypes, call.device), work)
            or out
        )

    def dependencies(
        self, wanted: Sequence[bool], spec: Any
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        return [False] * len(wanted), [False] * self.result_count

    def gradients(self, framework: Framework, dys: Arrays, values: Arrays, *_: Any) -> list[Any]:
        return [None] * len(values)

    def tangents(self, *_: Any) -> list[list[Any]]:
        return [[]] * self.result_count

    def batched(self, framework: Framework, arrays: Arrays, spec: Spec) -> list[Any]:
        """The rows are the first axis of the codes, and the second of the scales."""
        folded = [x.folded(axis) for axis, x in enumerate(arrays)]
        results, count = framework.apply(self, folded, spec), arrays[0].shape[0]
        return [vmap.split(y, arrays[0], axis, count) for axis, y in enumerate(results)]


class Quantize(_Conversion):
    name, roles, result_count = "quantize_rows", ("a",), 2

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        count, columns = arrays[0].shape
        return [((count, columns), UINT8.name), ((blocks(columns), count), FLOAT32.name)]


class Dequantize(_Conversion):
    name, roles = "dequantize_rows", ("data", "scales")

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        return [(tuple(arrays[0].shape), spec.out_dtype or "bfloat16")]


class Scaled(Ragged):
    """Of its arrays only the bias has a gradient."""

    name, roles, is_promoted = (
        "scaled_ragged_matmul",
        ("a", "b", "bias?", "sizes?", "scales"),
        False,
    )
    parse = staticmethod(rows.parse)

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        return [((arrays[0].shape[0], spec.n), spec.out_dtype or "bfloat16")]

    def bind(self, arrays: Arrays, spec: Spec, out: Arrays) -> None:
        return None

    def gradients(
        self,
        framework: Framework,
        dys: Arrays,
        values: Arrays,
        operands: Sequence[Any],
        wanted: Sequence[bool],
        spec: Spec,
    ) -> list[Any]:
        return RAGGED.gradients(framework, dys, (*values[:4], None), operands, wanted, spec)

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
