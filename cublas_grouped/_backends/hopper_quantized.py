"""The hopper kernel on quantized weights, which it decodes in registers."""

from collections.abc import Callable

from .._cuda.device import Device
from .._cuda.launch import Launcher
from .._cuda.stream import Stream
from .._problem import Form, Product
from . import hopper, own_launch, staging
from .hopper import SHORT, TALL, Shape
from .own_launch import OwnLaunch
from .staging import Copy
from .structs import QuantizedWeights

READS_SIZES_BACK = False


def decodes(product: Product) -> bool:
    """The weights lie as wgmma needs them for `a @ b`, and not for the gradient of `a`."""
    return bool(product.quantization) and product.operand.size == 2 and not product.is_b_flipped


def copies(product: Product) -> list[Copy]:
    """To copy `a` costs far less than to dequantize `b` for another backend."""
    a, needed = product.a, own_launch.epilogue_copies(product)
    if product.has_sums and not (a.strides[-1] == a.dtype.size and hopper.suits_tma(a)):
        needed.append(Copy("a", a.dtype, "is not in rows on 16-byte boundaries, as TMA needs"))
    return needed


def prepare(product: Product, device: Device) -> Callable[[Product, Stream], None]:
    return staging.prepare(_Launch, product, copies(product), device)


class _Launch(OwnLaunch):
    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        layout, form = product.quantization, product.form
        assert layout is not None and form is not None
        self._a, self._b = hopper.Rows(product), QuantizedWeights(0, layout.slices, layout.units)
        self._aimed_at: tuple[int, int] | None = None
        self._few_rows = SHORT.rows * (1 if form is Form.BATCH else product.groups)
        kind = product.operand, product.out.dtype, form, True, hopper.overlaps_stores(product)

        def kernel(shape: Shape) -> tuple[Launcher, hopper.RowTiles]:
            variant = hopper.variant(*kind, shape, FORMAT=layout.name, **self._macros)
            launcher = shape.launcher(variant, device, (self._a.parameter, self._b, self._problem))
            return launcher, hopper.RowTiles(product, shape, device)

        self._short, self._tall = kernel(SHORT), kernel(TALL)  # so that no later length waits
        self._launcher = self._tall[0]

    def _aim(self, length: int, a: int, b: int) -> Launcher:
        self._b.data = b
        if (length, a) != self._aimed_at:
            self._aimed_at, rows = None, self._a.count(length)
            self._launcher, tiles = self._short if rows <= self._few_rows else self._tall
            tiles.cut(rows, self._tiling)
            self._a.aim(a, rows, self._tiling.row_step)
            self._aimed_at = length, a
        return self._launcher
