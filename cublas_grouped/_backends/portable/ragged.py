"""Ragged products on the portable kernel."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..._core.dtypes import Arithmetic, DType
from ..._core.problem import Form, Product, View, ceil_div, round_down
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._quant.forms import memory_of
from ..common import Copy, Launch, ragged_launch
from ..common.ragged_launch import (
    RaggedLaunch,
    Weights,
    is_in_halves,
    point_at,
    strides_with_groups,
)
from ..common.structs import DenseWeights, Matrices, QuantizedWeights
from . import tiles
from .tiles import Tile

_SHORT_ROWS, _SHORT_COLUMNS = 16, 32  # narrow, so that even one group occupies many blocks
_HALVED_COLUMNS = 64  # at least, so that no warp has both halves
_LEAST_SPLIT = 128
_SHALLOW_SIDE, _SHALLOW_K = 64, 32  # of a tile for a short ragged k
_FEW_GROUPS = 30  # a warp has a lane for each, and for the rows before and after
_EARLY_BYTES = 8 << 20  # of weights, which arrive in about the time that finding a tile takes


class Reading(NamedTuple):
    """Says how an operand is loaded."""

    k_major: bool
    load_bytes: int


def is_k_major(outer_stride: Any, k_stride: Any, size: int) -> Any:
    """Returns whether an operand, or each of an array of them, is best read along k."""
    return (k_stride == size) | ((outer_stride != size) & (abs(k_stride) < abs(outer_stride)))


def readings(product: Product) -> tuple[Reading, Reading]:
    """Returns how the kernel loads each operand."""
    ragged_k = product.form is Form.K
    a = _reading(product.a, product.form is Form.ROWS, ragged_k)
    return a, _reading(product.b.transposed(), False, ragged_k)


def _reading(view: View, ragged_outer: bool, ragged_k: bool) -> Reading:
    """Returns how to load an operand whose last axis is k.

    Groups start anywhere, so a ragged axis is loaded an element at a time.
    """
    size, (group_stride, outer_stride, k_stride) = view.dtype.size, strides_with_groups(view)
    k_major = is_k_major(outer_stride, k_stride, size)
    step, pitch = (k_stride, outer_stride) if k_major else (outer_stride, k_stride)
    line_bytes = view.shape[-1 if k_major else -2] * size
    if step == size and not (ragged_k if k_major else ragged_outer):
        for load_bytes in 16, max(size, 4):
            if (view.pointer | group_stride | pitch | line_bytes) % load_bytes == 0:
                return Reading(k_major, load_bytes)
    return Reading(k_major, size)


def variant(
    result: DType, form: Form, tile: Tile, a: Reading, b: Reading, **more: object
) -> Variant:
    return Variant.of(
        "portable_gemm", FORM=form.value, **tile.macros(result), **more,
        A_K_MAJOR=int(a.k_major), A_LOAD_BYTES=a.load_bytes,
        B_K_MAJOR=int(b.k_major), B_LOAD_BYTES=b.load_bytes,
    )  # fmt: skip


def unsupported_reason(product: Product, device: Device) -> str | None:
    return None


def copies(product: Product) -> list[Copy]:
    return ragged_launch.element_copies(product)


def prepare(product: Product, device: Device) -> Launch:
    return PortableLaunch.prepare(product, copies(product), device)


def _early_bytes(product: Product) -> int:
    b = memory_of(product.b, product.quantization) if product.quantization else product.b
    nbytes = 0 if product.group_range or product.second_b else math.prod(b.shape) * b.dtype.size
    is_whole = (b.is_contiguous() or b.transposed().is_contiguous()) and b.pointer % 16 == 0
    return round_down(nbytes, 16) if is_whole and nbytes <= _EARLY_BYTES else 0


def _tile(product: Product, device: Device, rows: int | None, columns: int) -> Tile:
    """Returns the tile for a product. `rows` is None for tall tiles of a ragged axis."""
    panels, k = 1 + is_in_halves(product.activation), product.a.shape[-1]
    if layout := product.quantization:
        is_long = k > 128 and readings(product)[0].load_bytes > 2  # a thread has two of a row
        block_k = None if rows is None else 256 if is_long else 128
        return tiles.decoding(
            product.operand, layout.format, block_k, panels, device, product.is_b_transposed
        )
    columns = max(columns, _HALVED_COLUMNS) if panels == 2 else columns
    tile = tiles.choose(
        product.arithmetic, rows, columns, None if product.form is Form.K else k, device
    )
    return replace(tile, panels=panels)


def short_tile(product: Product, device: Device) -> Tile:
    """Returns the tile for groups of a few rows."""
    return _tile(product, device, _SHORT_ROWS, min(product.out.shape[-1], _SHORT_COLUMNS))


def tall_tile(product: Product, device: Device) -> Tile:
    """Returns the tile for long groups, or for a ragged k."""
    rows, columns = product.out.shape[-2:]
    tile = _tile(product, device, rows if product.form is Form.K else None, columns)
    is_full = tile.rows == tile.columns == 128 and tile.operand.size == 2 and not tile.format
    if is_full and all(each.load_bytes == 16 for each in readings(product)):
        return tiles.large(tile, device)
    return tile


def shallow_tile(arithmetic: Arithmetic, device: Device) -> Tile:
    """Returns the tile for a ragged k that is very short."""
    return tiles.choose(arithmetic, _SHALLOW_SIDE, _SHALLOW_SIDE, _SHALLOW_K, device)


class _Kernel(NamedTuple):
    """Holds one build of the kernel, with the tiles that it cuts a product into."""

    launcher: Launcher
    workers: int
    tile_columns: int
    column_tiles: int
    tile_rows: int


class PortableLaunch(RaggedLaunch):
    """Launches the kernel, in one build for a short ragged axis and in another for a long one."""

    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        self._a = Matrices(0, *strides_with_groups(product.a))
        self._b: DenseWeights | QuantizedWeights = DenseWeights(
            0, *strides_with_groups(product.b.transposed())
        )
        if layout := product.quantization:
            self._b = QuantizedWeights(0, layout.slices, layout.units)
        self._short_length, self._tiles, self._early_bytes = -1, 0, 0
        self._groups = product.groups
        self._has_few_groups = product.groups <= _FEW_GROUPS and not product.nesting
        self._set_for: int | None = None
        build = self._build_ragged_k if product.form is Form.K else self._build_fixed_k
        build(product, device)  # both kernels now, so that no later length has to wait for one

    def _build_ragged_k(self, product: Product, device: Device) -> None:
        """Builds the kernel for a ragged k, and a shallow one too if the tiles are few."""
        tall, groups = tall_tile(product, device), product.groups
        self._main = main = self._kernel(product, device, tall)
        self._tiles = ceil_div(self._tiling.rows, tall.rows) * main.column_tiles
        self._split_long_groups(product, device, main.workers, self._tiles, _LEAST_SPLIT)

        # With next to no k, the time is that of writing the tiles, which more blocks then share.
        is_one_wave = self._has_few_groups and groups * self._tiles <= main.workers
        if is_one_wave and min(tall.rows, tall.columns) > _SHALLOW_SIDE:
            self._macros["FEW_GROUPS"], self._short_length = 1, _SHALLOW_K * groups
            self._short = self._kernel(product, device, shallow_tile(product.arithmetic, device))

    def _build_fixed_k(self, product: Product, device: Device) -> None:
        """Builds a tall kernel and a short one.

        Short tiles are for short groups, and for too few tall tiles to occupy the GPU.
        """
        tall, short = tall_tile(product, device), short_tile(product, device)
        tiling, groups, kernel = (
            self._tiling,
            product.groups,
            partial(self._kernel, product, device),
        )
        column_tiles = ceil_div(tiling.columns, tall.columns)
        few_rows = max(
            2 * _SHORT_ROWS * groups, device.multiprocessors // 4 // column_tiles * tall.rows
        )
        if product.form is Form.BATCH:
            self._main = kernel(short if groups * tiling.rows <= few_rows else tall)
            return
        self._main, self._short_length = kernel(tall), few_rows
        if self._has_few_groups:
            self._macros["FEW_GROUPS"], short = 1, short.for_all_of(tiling.k, device)
        self._short, self._early_bytes = kernel(short), _early_bytes(product)

    def _kernel(self, product: Product, device: Device, tile: Tile) -> _Kernel:
        assert product.form is not None
        tile = tile.gathering(device) if product.gathered else tile
        workers = device.multiprocessors * tile.blocks
        launcher = Launcher(
            variant(product.out.dtype, product.form, tile, *readings(product), **self._macros),
            device,
            (self._a, self._b, self._problem),
            workers,
            tile.threads,
            tile.shared_bytes,
            use_pdl=True,
        )
        column_tiles = ceil_div(self._tiling.columns, tile.columns)
        return _Kernel(launcher, workers, tile.columns, column_tiles, tile.rows)

    def _set_operands(self, length: int, a: int, b: Weights) -> Launcher:
        self._a.data = a
        point_at(self._b, b)
        if length != self._set_for:
            self._set_for, tiling = None, self._tiling
            kernel = self._main if length > self._short_length else self._short
            tiling.tile_columns, tiling.column_tiles = kernel.tile_columns, kernel.column_tiles
            tiling.row_step = kernel.tile_rows
            tiling.early_bytes = tiling.has_block_for_each = 0
            if self._tiles:  # a ragged k: tiles over an eighth of a worker's share go first
                tiling.heavy_length = min(length * self._tiles // (8 * kernel.workers), length)
                tiling.heavy_workers = kernel.workers
            elif length <= self._short_length:
                self._start_sooner(length)
            self._launcher, self._set_for = kernel.launcher, length
        return self._launcher

    def _start_sooner(self, length: int) -> None:
        """Trims the grid of a short product.

        That is so soon done that idle blocks, and each wait at its start, show.
        """
        tiling, launcher, workers = self._tiling, self._short.launcher, self._short.workers
        segments = self._groups + 2
        blocks = segments * ceil_div(length, _SHORT_ROWS) * tiling.column_tiles
        if self._has_few_groups and blocks <= workers:
            tiling.has_block_for_each = True
        else:
            blocks = (min(segments, length) + length // _SHORT_ROWS) * tiling.column_tiles
        launcher.configuration.blocks = max(min(blocks, workers), 1)
        if length >= 2 * self._groups:  # most of which then have rows
            tiling.early_bytes = self._early_bytes
