"""The hopper kernel on quantized weights, which it decodes in registers."""

from ..._core.problem import Form, Product
from ..._cuda.device import Device
from ..common import Copy, Launch, ragged_launch
from ..common.ragged_launch import Weights, point_at
from ..common.structs import QuantizedWeights
from . import ragged
from .ragged import SHORT, TALL

_TALL = TALL._replace(row_steps=(16, 64))  # fewer boxes, as its producer also copies the units

# Where the groups average more rows, too many of them would need a second short tile.
_MOST_MEAN_ROWS = SHORT.rows * 7 // 8


def unsupported_reason(product: Product, device: Device) -> str | None:
    return None


def copies(product: Product) -> list[Copy]:
    """Returns the copies that it needs.

    To copy `a` costs far less than to dequantize `b` for another backend.
    """
    a, needed = product.a, ragged_launch.epilogue_copies(product)
    if product.has_sums and not (a.strides[-1] == a.dtype.size and ragged.suits_tma(a)):
        needed.append(Copy("a", a.dtype, "is not in rows on 16-byte boundaries, as TMA needs"))
    return needed


def prepare(product: Product, device: Device) -> Launch:
    return QuantizedLaunch.prepare(product, copies(product), device)


class QuantizedLaunch(ragged.FixedK):
    """Launches the kernel with short tiles for short groups, and with tall ones for others.

    The transposed weights of a gradient have only tall ones.
    """

    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        layout = product.quantization
        assert layout is not None
        self._b = QuantizedWeights(0, layout.slices, layout.units)
        self._macros["FORMAT"] = layout.name
        if product.is_b_transposed:
            self._tall = self._kernel(product, device, self._variant(product, True), self._b, _TALL)
            return
        is_batch = product.form is Form.BATCH
        self._short_rows = SHORT.rows if is_batch else _MOST_MEAN_ROWS * product.groups
        self._short, self._tall = (  # both now, so that no later length waits
            self._kernel(product, device, self._variant(product, True, shape), self._b, shape)
            for shape in (SHORT, _TALL)
        )

    def _move_weights(self, b: Weights) -> None:
        point_at(self._b, b)
