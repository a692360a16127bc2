"""The hopper kernel that multiplies in e4m3."""

from typing import Any

from ..._core.activation import Activation
from ..._core.dtypes import UINT8, DType
from ..._core.problem import Form, Product, ScaledRows, View
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from ..._cuda.tensor_maps import TensorMap
from ..common import Copy, Launch, ragged_launch, rows
from ..common.ragged_launch import RaggedLaunch, Weights, is_in_halves, point_at
from ..common.structs import QuantizedWeights, RowScales, layout_number
from . import ragged
from .ragged import LINE_BYTES, SCALED


def multiplies(product: Product) -> bool:
    """Returns whether this kernel takes the product."""
    layout = product.quantization
    is_fp8 = product.is_fp8 and layout is not None and layout.format.is_k_major
    return is_fp8 and product.operand.size <= 4 and product.has_sums


def activates(product: Product, activation: Activation) -> bool:
    """Returns whether the kernel can apply the activation.

    Each activated row has to start on a 16-byte boundary.
    """
    is_known = activation.gated and product.operand.size == 2
    return is_known and ragged_launch.suits_epilogue(product, activation, 16)


def unsupported_reason(product: Product, device: Device) -> str | None:
    return None


def _suits_tma(codes: View) -> bool:
    return codes.strides[1] == 1 and ragged.suits_tma(codes) and codes.strides[0] >= codes.shape[1]


def copies(product: Product) -> list[Copy]:
    needed = ragged_launch.epilogue_copies(product)
    if not product.scaled:
        needed.append(Copy("a", UINT8, "is quantized to e4m3"))
    elif not _suits_tma(product.scaled.codes):
        needed.append(Copy("a", UINT8, "is not in rows on 16-byte boundaries, as TMA needs"))
    return needed


def prepare(product: Product, device: Device) -> Launch:
    """Returns a launch that first quantizes or copies the rows, unless TMA can read them as they
    are.
    """
    multiply = Fp8Launch.prepare(product, ragged_launch.epilogue_copies(product), device)
    source, k = rows.source_of(product), product.a.shape[1]
    converter = rows.Converter(device, UINT8 if product.scaled else product.a.dtype, UINT8)

    def launch(length: int, a: Any, *rest: Any) -> None:
        if not (isinstance(a, ScaledRows) and _suits_tma(a.codes)):
            stream: Stream = rest[-1]
            _memory, pointer = stream.owner.intermediate(rows.scratch_bytes(length, k), stream)
            given, a = source(length, a), rows.scaled_at(pointer, length, k, device.index)
            converter.launch(stream, given, a)
        multiply(length, a, *rest)

    return launch


def variant(
    operand: DType, result: DType, has_vectors: bool, activation: Activation | None, **more: Any
) -> Variant:
    """Returns the build of hopper_fp8.cu.

    `more` has the FORMAT, and the macros of the activation.
    """
    macros = ragged.macros(operand, result, {layout_number(True, True)}, False, SCALED)
    macros |= {"FORM": Form.ROWS.value, "EPILOGUE": f"ElementEpilogue<{result}>"}
    if activation:
        macros["EPILOGUE"] = f"QuantizingEpilogue<{operand}>"
        macros |= {"FORM": "RaggedHalves", "HALVES": 1} if is_in_halves(activation) else {}
    elif has_vectors:
        macros["EPILOGUE"] = f"StagedEpilogue<{result}>"
    return Variant.of("hopper_fp8", **macros, **more)


class Fp8Launch(RaggedLaunch):
    """Launches a product in e4m3, whose `a` is `ScaledRows`."""

    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        layout, activation = product.quantization, product.activation
        assert layout is not None
        self._a = TensorMap(1, (layout.k, 0, 1), (0, 0), (LINE_BYTES, 0, 1))
        self._b = QuantizedWeights(0, layout.slices, layout.units)
        self._scales, self._out_scales = RowScales(), RowScales()
        kind = product.operand, product.out.dtype, ragged.overlaps_stores(product), activation
        kernel = variant(*kind, **self._macros, FORMAT=layout.name)
        parameters = self._a.parameter, self._b, self._problem, self._scales, self._out_scales
        self._launcher = SCALED.launcher(kernel, device, parameters)
        self._tiles = ragged.RowTiles(product, SCALED, device, is_whole=True)

    def fused(
        self, order: int, kept: int, low_rank: Any, length: int, a: Any, b: Weights, *rest: Any
    ) -> None:
        """Launches a product with an activation, whose `out` is `ScaledRows` too."""
        out, *others = rest
        with self._lock:
            _describe(self._out_scales, out.scales)
            super().fused(order, kept, low_rank, length, a, b, out.codes.pointer, *others)

    def _set_operands(self, length: int, a: Any, b: Weights) -> Launcher:
        codes, tensor = a.codes, self._a
        self._tiles.cut(length, self._tiling)
        tensor.shape[1], tensor.strides[0] = length, codes.strides[0]
        tensor.box[1] = self._tiling.row_step
        tensor.encode(codes.pointer)
        _describe(self._scales, a.scales)
        point_at(self._b, b)
        return self._launcher


def _describe(parameter: RowScales, scales: View) -> None:
    parameter.data, (parameter.row_stride, parameter.block_stride) = scales.pointer, scales.strides
