"""The hopper kernel that applies a gated activation in its registers."""

from typing import Any

from ..._core.dtypes import DType
from ..._core.problem import Product
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.tensor_maps import TensorMap
from ..common.ragged_launch import is_in_halves
from ..common.structs import layout_number
from . import ragged
from .ragged import LINE_BYTES, SLICE_COLUMNS

_RUN = 8  # columns of the gate, and then of up. See hopper/gated_epilogue.cuh.


def can_reorder_columns(product: Product) -> bool:
    """Returns whether this kernel takes the product.

    TMA can reorder only columns that are lines of k, and lie in one stack.
    """
    is_one_dense_stack = not (product.quantization or product.second_b)
    return is_in_halves(product.activation) and is_one_dense_stack and product.b.strides[2] != 2


def variant(operand: DType, **more: Any) -> Variant:
    """Returns the build of hopper_gated.cu. `more` has the macros of the activation."""
    macros = ragged.macros(operand, operand, {layout_number(True, True)}, True)
    macros["EPILOGUE"] = f"GatedEpilogue<{operand}>"
    return Variant.of("hopper_gated", **macros, **more)


class GatedLaunch(ragged.FixedK):
    """Launches the kernel, with a tensor map that alternates runs of the gate's columns with its
    up's.
    """

    alternates = True

    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        (groups, k, columns), (group_stride, _, pitch) = product.b.shape, product.b.strides
        half, out = columns // 2, self._problem.out
        out.row_stride, out.column_stride = 2 * half, 2
        self._b = TensorMap(
            2,
            (k, _RUN, 2, half // _RUN, groups),
            (pitch, half * pitch, _RUN * pitch, group_stride),
            (LINE_BYTES // 2, _RUN, 2, SLICE_COLUMNS // (2 * _RUN), 1),
        )
        self._b.encode(product.b.pointer)
        kernel = variant(product.operand, **self._macros)
        self._tall = self._kernel(product, device, kernel, self._b.parameter)

    def _move_weights(self, b: int) -> None:
        self._b.move(b)
