"""The hopper kernel with a gated activation as its epilogue."""

from typing import Any

from ..._core.activation import Activation
from ..._core.dtypes import DType
from ..._core.problem import Product
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.tensor_maps import TensorMap
from ..common.passes import activation_macros, activation_parameter
from ..common.ragged_launch import RaggedLaunch
from ..common.structs import Output, layout_number
from . import ragged
from .ragged import LINE_BYTES, SLICE_COLUMNS, TALL

_RUN = 8  # columns of the gate, and then of up. See hopper/gated_epilogue.cuh.


def takes(product: Product, activation: Activation) -> bool:
    """A product that suits the plain kernel. TMA can reorder only columns that are lines of k."""
    return (
        activation.gated
        and not (activation.interleaved or product.quantization or ragged.copies(product))
        and product.operand.size == 2
        and product.b.strides[2] != 2
        and product.b.shape[2] % (2 * _RUN) == 0
    )


def variant(operand: DType, activation: Activation) -> Variant:
    macros = ragged.macros(operand, operand, {layout_number(True, True)}, True)
    macros["EPILOGUE"] = f"GatedEpilogue<{operand}>"
    return Variant.of("hopper_gated", **macros, **activation_macros(activation))


class GatedLaunch(RaggedLaunch):
    """The product describes the float32 sums. What is written are contiguous activated rows."""

    def __init__(self, product: Product, device: Device, activation: Activation) -> None:
        super().__init__(product)
        (groups, k, columns), (group_stride, _, pitch) = product.b.shape, product.b.strides
        half, out = columns // 2, self._problem.out
        out.row_stride, out.column_stride = 2 * half, 2
        self._kept = Output(row_stride=2 * columns, column_stride=2)
        self._a, self._tiles = ragged.Rows(product), ragged.RowTiles(product, TALL, device)
        self._b = TensorMap(
            2,
            (k, _RUN, 2, half // _RUN, groups),
            (pitch, half * pitch, _RUN * pitch, group_stride),
            (LINE_BYTES // 2, _RUN, 2, SLICE_COLUMNS // (2 * _RUN), 1),
        )
        self._b.encode(product.b.pointer)
        maps = self._a.parameter, self._b.parameter
        parameters = *maps, self._problem, self._kept, activation_parameter(activation)
        self._launcher = TALL.launcher(variant(product.operand, activation), device, parameters)
        self._set_for: tuple[int, int] | None = None

    def run(self, kept: int, *arguments: Any) -> None:
        """As `launch`. The sums are also `kept` rounded, unless that is null."""
        with self._lock:
            self._kept.data = kept
            self.launch(*arguments)

    def _set_operands(self, length: int, a: int, b: int) -> Launcher:
        self._b.move(b)
        if (length, a) != self._set_for:
            self._set_for = None
            self._tiles.cut(length, self._tiling)
            self._a.point_at(a, length, self._tiling.row_step)
            self._set_for = length, a
        return self._launcher
