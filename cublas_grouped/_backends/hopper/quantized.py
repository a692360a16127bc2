"""The hopper kernel on quantized weights, which it decodes in registers."""

from ..._core.problem import Form, Product
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..common import Copy, Launch, ragged_launch
from ..common.ragged_launch import RaggedLaunch
from ..common.structs import QuantizedWeights
from . import ragged
from .ragged import SHORT, TALL, Shape

READS_SIZES_BACK = False


def decodes(product: Product) -> bool:
    """The weights lie as wgmma needs them for `a @ b`, and not for the gradient of `a`."""
    return bool(product.quantization) and product.operand.size == 2 and not product.is_b_transposed


def unsupported_reason(product: Product, device: Device) -> str | None:
    return None


def copies(product: Product) -> list[Copy]:
    """To copy `a` costs far less than to dequantize `b` for another backend."""
    a, needed = product.a, ragged_launch.epilogue_copies(product)
    if product.has_sums and not (a.strides[-1] == a.dtype.size and ragged.suits_tma(a)):
        needed.append(Copy("a", a.dtype, "is not in rows on 16-byte boundaries, as TMA needs"))
    return needed


def prepare(product: Product, device: Device) -> Launch:
    return _Launch.prepare(product, copies(product), device)


class _Launch(RaggedLaunch):
    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        layout, form = product.quantization, product.form
        assert layout is not None and form is not None
        self._a, self._b = ragged.Rows(product), QuantizedWeights(0, layout.slices, layout.units)
        self._set_for: tuple[int, int] | None = None
        self._few_rows = SHORT.rows * (1 if form is Form.BATCH else product.groups)
        kind = product.operand, product.out.dtype, form, True, ragged.overlaps_stores(product)

        def kernel(shape: Shape) -> tuple[Launcher, ragged.RowTiles]:
            variant = ragged.variant(*kind, shape, FORMAT=layout.name, **self._macros)
            launcher = shape.launcher(variant, device, (self._a.parameter, self._b, self._problem))
            return launcher, ragged.RowTiles(product, shape, device)

        self._short, self._tall = kernel(SHORT), kernel(TALL)  # so that no later length waits
        self._launcher = self._tall[0]

    def _set_operands(self, length: int, a: int, b: int) -> Launcher:
        self._b.data = b
        if (length, a) != self._set_for:
            self._set_for, rows = None, self._a.count(length)
            self._launcher, tiles = self._short if rows <= self._few_rows else self._tall
            tiles.cut(rows, self._tiling)
            self._a.point_at(a, rows, self._tiling.row_step)
            self._set_for = length, a
        return self._launcher
