"""Our own mma.sync and FMA kernel, for every real type, form and layout."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from .._cuda.compiler import Variant
from .._cuda.device import Device
from .._cuda.install import dotted
from .._cuda.launch import Launcher
from .._cuda.stream import Stream
from .._dtypes import DType
from .._problem import Form, Product, View
from . import own_launch, portable_tiles, staging
from .own_launch import OwnLaunch, ceil_div, strides_with_groups
from .portable_tiles import Tile
from .staging import Copy

READS_SIZES_BACK = False

_SHORT_ROWS, _SHORT_COLUMNS = 16, 32  # narrow, so that even one group occupies many blocks
_LEAST_PIECE = 128


class _Matrices(ctypes.Structure):
    """`Matrices` in portable/panel.cuh"""

    _fields_ = (("data", ctypes.c_uint64), ("strides", ctypes.c_int64 * 3))


class Reading(NamedTuple):
    """How an operand is loaded."""

    k_major: bool
    load_bytes: int


def readings(product: Product) -> tuple[Reading, Reading]:
    ragged_k = product.form is Form.K
    a = _reading(product.a, product.form is Form.ROWS, ragged_k)
    return a, _reading(product.b.transposed(), False, ragged_k)


def _reading(view: View, ragged_outer: bool, ragged_k: bool) -> Reading:
    """`view` has k last. Groups start anywhere, so a ragged axis is loaded an element at a time."""
    size, (group_stride, outer_stride, k_stride) = view.dtype.size, strides_with_groups(view)
    k_major = k_stride == size or (outer_stride != size and abs(k_stride) < abs(outer_stride))
    step, pitch = (k_stride, outer_stride) if k_major else (outer_stride, k_stride)
    line_bytes = view.shape[-1 if k_major else -2] * size
    if step == size and not (ragged_k if k_major else ragged_outer):
        for load_bytes in 16, max(size, 4):
            if (view.pointer | group_stride | pitch | line_bytes) % load_bytes == 0:
                return Reading(k_major, load_bytes)
    return Reading(k_major, size)


def variant(
    operand: DType, result: DType, form: Form, tile: Tile, a: Reading, b: Reading
) -> Variant:
    down, across, in_k = tile.warps
    return Variant.of(
        "portable_gemm", OPERAND=operand, RESULT=result, MATH=tile.math, FORM=form.value,
        TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, BLOCK_K=tile.block_k,
        WARPS_DOWN=down, WARPS_ACROSS=across, WARPS_IN_K=in_k, STAGES=tile.stages,
        BLOCKS=tile.blocks, SHARED_BYTES=tile.shared_bytes(operand),
        A_K_MAJOR=int(a.k_major), A_LOAD_BYTES=a.load_bytes,
        B_K_MAJOR=int(b.k_major), B_LOAD_BYTES=b.load_bytes,
    )  # fmt: skip


def fault(device: Device) -> str | None:
    if device.compute_capability < (8, 0):
        return f"it needs compute capability 8.0 or later, not {dotted(device.compute_capability)}"
    return device.nvrtc.fault


def refusal(products: list[Product], device: Device) -> str | None:
    return own_launch.refusal(products)


def copies(products: list[Product]) -> list[Copy]:
    (product,) = products
    needed = staging.element_copy(0, "a", product.a, product.operand)
    needed += staging.element_copy(0, "b", product.b, product.operand)
    return needed + own_launch.epilogue_copies(product)


def prepare(products: list[Product], device: Device) -> Callable[[list[Product], Stream], None]:
    return own_launch.prepare(_Launch, products, copies(products), device)


class _Kernel(NamedTuple):
    launcher: Launcher
    workers: int
    tiling: tuple[int, int, int]  # the first fields of `Tiling`


class _Launch(OwnLaunch):
    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        self._a = _Matrices(0, strides_with_groups(product.a))
        self._b = _Matrices(0, strides_with_groups(product.b.transposed()))
        tiling, groups = self._tiling, product.groups
        self._short_length, self._tiles = -1, 0

        if product.form is Form.K:
            self._main = main = self._kernel(product, device, tiling.rows, tiling.columns, None)
            self._tiles = ceil_div(tiling.rows, main.tiling[2]) * main.tiling[1]
            tiling.heavy_workers = main.workers
            self._split_long_groups(product, device, main.workers, self._tiles, _LEAST_PIECE)
            return

        # Short tiles are for short groups, and for too few tall tiles to occupy the GPU.
        # Both kernels are built now, so that no later length has to wait for one.
        self._main = self._kernel(product, device, None, tiling.columns, tiling.k)
        short = _SHORT_ROWS, min(tiling.columns, _SHORT_COLUMNS)
        self._short = self._kernel(product, device, *short, tiling.k)
        _, column_tiles, tile_rows = self._main.tiling
        few_rows = max(
            2 * _SHORT_ROWS * groups, device.multiprocessors // 4 // column_tiles * tile_rows
        )
        if product.form is Form.ROWS:
            self._short_length = few_rows
        elif groups * tiling.rows <= few_rows:
            self._main = self._short

    def _kernel(
        self, product: Product, device: Device, rows: int | None, width: int, k: int | None
    ) -> _Kernel:
        assert product.form is not None
        operand, columns, (a, b) = product.operand, self._tiling.columns, readings(product)
        tile = portable_tiles.choose(operand, product.tf32, rows, width, k, device)
        workers = device.multiprocessors * tile.resident(operand, device)
        launcher = Launcher(
            variant(operand, product.out.dtype, product.form, tile, a, b),
            device,
            (self._a, self._b, self._problem),
            workers,
            tile.threads,
            tile.shared_bytes(operand),
            starts_early=True,
        )
        return _Kernel(
            launcher, workers, (tile.columns, ceil_div(columns, tile.columns), tile.rows)
        )

    def _aim(self, length: int, a: int, b: int) -> Launcher:
        self._a.data, self._b.data, tiling = a, b, self._tiling
        kernel = self._main if length > self._short_length else self._short
        tiling.tile_columns, tiling.column_tiles, tiling.row_step = kernel.tiling
        if self._tiles:  # a ragged k: tiles that take over an eighth of a worker's share go first
            tiling.heavy_length = min(length * self._tiles // (8 * kernel.workers), length)
        return kernel.launcher
