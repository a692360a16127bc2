"""Ragged products on the hopper kernel."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._core.activation import Activation
from ..._core.dtypes import Arithmetic, DType
from ..._core.problem import Form, Product, View, ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.tensor_maps import TensorMap, TwoMaps
from ..common import Copy, Launch, ragged_launch, staging
from ..common.ragged_launch import (
    RaggedLaunch,
    Weights,
    is_in_halves,
    strides_with_groups,
    takes_vectors,
)
from ..common.structs import Tiling, layout_number

TILE_COLUMNS, SLICE_COLUMNS, LINE_BYTES = 256, 64, 128
CLUSTER_BLOCKS = 2
_LEAST_SPLIT = 1024


class Shape(NamedTuple):
    """Describes a block of the kernel, as hopper/shape.cuh does."""

    rows: int  # of a tile
    blocks: int  # on each multiprocessor
    row_steps: tuple[int, int]  # for groups of a few rows, and for longer ones
    threads: int = 384

    @property
    def shared_bytes(self) -> int:
        return (228 // self.blocks - 1) * 1024

    def clusters(self, device: Device) -> int:
        return device.multiprocessors // CLUSTER_BLOCKS * self.blocks

    def launcher(self, kernel: Variant, device: Device, parameters: Sequence[Any]) -> Launcher:
        grid = self.clusters(device) * CLUSTER_BLOCKS, self.threads, self.shared_bytes
        return Launcher(kernel, device, parameters, *grid, use_pdl=True)


TALL, SHORT = Shape(256, 1, (16, 32)), Shape(96, 2, (8, 16))
SCALED = Shape(192, 1, (16, 64), 512)


def macros(
    operand: DType, result: DType, layouts: set[int], overlapped: bool, shape: Shape = TALL
) -> dict[str, object]:
    """Returns the macros that roles.cuh needs."""
    return {
        "OPERAND": operand,
        "TILE_ROWS": shape.rows,
        "LAYOUTS": sum(1 << layout for layout in layouts),
        "EPILOGUE": f"{'Overlapped' if overlapped else 'Direct'}Epilogue<{result}>",
    }


def variant(
    operand: DType,
    result: DType,
    form: Form,
    k_major: bool,
    overlapped: bool,
    shape: Shape = TALL,
    **more: Any,
) -> Variant:
    """Returns a build of hopper_gemm.cu. `k_major` says whether k is the contiguous axis of b."""
    layouts = {layout_number(form is not Form.K, k_major)}
    return Variant.of(
        "hopper_gemm",
        FORM=form.value,
        **macros(operand, result, layouts, overlapped, shape),
        **more,
    )


def activating_variant(
    operand: DType, k_major: bool, activation: Activation, shape: Shape = TALL, **more: Any
) -> Variant:
    """Returns a build of hopper_gemm.cu that activates its sums.

    `more` has the macros of the activation.
    """
    own = macros(operand, operand, {layout_number(True, k_major)}, False, shape)
    own |= {"FORM": Form.ROWS.value, "EPILOGUE": f"ActivatingEpilogue<{operand}>"}
    if is_in_halves(activation):
        own |= {"FORM": "RaggedHalves", "HALVES": 1}
    return Variant.of("hopper_gemm", **own, **more)


def unsupported_type(arithmetic: Arithmetic) -> str | None:
    if arithmetic.has_wgmma:
        return None
    return f"it multiplies float16, bfloat16 and TF32, not {arithmetic.operand}"


def unsupported_reason(product: Product, device: Device) -> str | None:
    if reason := unsupported_type(product.arithmetic):
        return reason
    if product.form is Form.K and product.arithmetic is Arithmetic.TF32:
        return "wgmma takes TF32 only with k contiguous, which a ragged k cannot be"
    if not product.has_sums:
        return None
    copied = [copy.role for copy in staging.operand_copies(product)]
    a = product.a.transposed() if product.form is Form.K else product.a
    for role, view in ("a", a), ("b", product.b):
        if role in copied:
            continue
        name = product.name_of(role)
        if view.strides[-1] != product.operand.size and (role == "a" or product.form is Form.K):
            return (
                "the rows of a are not contiguous"
                if product.form is Form.BATCH
                else f"{name} is contiguous along the ragged axis, where TMA cannot start a box"
            )
        if not suits_tma(view):
            return (
                f"{name} starts {view.pointer % 16} bytes past a multiple of 16 and has byte "
                f"strides {view.strides}, but TMA needs multiples of 16, from 0 to below 2^40"
            )
    return None


def suits_tma(view: View) -> bool:
    """Returns whether an array's address and outer strides are ones that a tensor map can have."""
    outer = (*view.strides[:-2], max(view.strides[-2:]))
    return view.pointer % 16 == 0 and all(0 <= s < 1 << 40 and s % 16 == 0 for s in outer)


def copies(product: Product) -> list[Copy]:
    """Returns copies only of what is no ordinary matrix.

    An operand that merely does not suit TMA is refused.
    """
    return staging.operand_copies(product) + ragged_launch.epilogue_copies(product)


def prepare(product: Product, device: Device) -> Launch:
    return launch_class(product).prepare(product, copies(product), device)


def launch_class(product: Product) -> "type[_RaggedK | _Dense]":
    return _RaggedK if product.form is Form.K else _Dense


def overlaps_stores(product: Product) -> bool:
    """Returns whether `out` suits the OverlappedEpilogue."""
    return product.out.dtype.size == 2 and takes_vectors(product.out, 8) and not product.beta


class Rows(TensorMap):
    """Holds the tensor map of `a`, in a product whose k is fixed."""

    def __init__(self, product: Product) -> None:
        a, size = product.a, product.operand.size
        groups, self._batch_rows = a.shape[:2] if product.form is Form.BATCH else (1, 0)
        strides = strides_with_groups(a)[1::-1]
        super().__init__(size, (a.shape[-1], 0, groups), strides, (LINE_BYTES // size, 0, 1))
        self._has_sums = product.has_sums  # or else no map can be made

    def count(self, length: int) -> int:
        """Returns how many rows one matrix of `a` has, given the ragged length."""
        return self._batch_rows or length

    def point_at(self, pointer: int, rows: int, box_rows: int) -> None:
        if self._has_sums:
            self.shape[1], self.box[1] = rows, box_rows
            self.encode(pointer)


class RowTiles:
    """Says how a product with a fixed k is cut, by the rows of `a`."""

    def __init__(self, product: Product, shape: Shape, device: Device, is_whole: bool) -> None:
        """Works the cuts out. A kernel that `is_whole` needs tiles of the full width."""
        groups, columns, clusters = product.groups, product.out.shape[-1], shape.clusters(device)
        self._wide, self._narrow = (
            (width, ceil_div(columns, width)) for width in (TILE_COLUMNS, TILE_COLUMNS // 2)
        )
        self._queues, self._row_steps = (shape.rows, clusters // 2), shape.row_steps

        # Half-wide tiles pay while they all fit in one wave, however the rows are grouped.
        _, narrow_tiles = self._narrow
        parts = clusters // narrow_tiles
        if product.form is Form.BATCH:
            self._narrow_rows, self._few_rows = parts // groups * shape.rows, 16
        else:
            self._narrow_rows = parts if parts < groups else (parts - groups + 1) * shape.rows
            self._few_rows = 8 * groups
        if is_whole:
            self._narrow_rows = -1

    def cut(self, rows: int, tiling: Tiling) -> None:
        tiles = self._wide if rows > self._narrow_rows else self._narrow
        tiling.tile_columns, tiling.column_tiles = tiles
        tiling.heavy_length, tiling.heavy_workers = self._queues
        # Each box costs the producer time, and each row past a group's end costs a load.
        tiling.row_step = self._row_steps[rows > self._few_rows]


class FixedK(RaggedLaunch):
    """Launches a product with a fixed k, on any kind of weights.

    The layouts of the tensor maps are explained in hopper/stage.cuh.
    """

    _short: tuple[Launcher, RowTiles]
    _tall: tuple[Launcher, RowTiles]
    alternates = False  # a gate's columns with those of its up, so that any tile has both

    def __init__(self, product: Product) -> None:
        super().__init__(product)
        self._a, self._short_rows = Rows(product), -1
        self._rows_at: tuple[int, int] | None = None
        self._weights_at: Weights | None = None

    def _kernel(
        self, product: Product, device: Device, kernel: Variant, b: Any, shape: Shape = TALL
    ) -> tuple[Launcher, RowTiles]:
        launcher = shape.launcher(kernel, device, (self._a.parameter, b, self._problem))
        has_halves = is_in_halves(product.activation) and not self.alternates
        return launcher, RowTiles(product, shape, device, has_halves or product.is_b_transposed)

    def _variant(self, product: Product, k_major: bool, shape: Shape = TALL) -> Variant:
        assert product.form is not None
        if activation := product.activation:
            return activating_variant(product.operand, k_major, activation, shape, **self._macros)
        kind = product.operand, product.out.dtype, product.form, k_major, overlaps_stores(product)
        return variant(*kind, shape, **self._macros)

    @abstractmethod
    def _move_weights(self, b: Any) -> None: ...

    def _set_operands(self, length: int, a: int, b: Weights) -> Launcher:
        """Updates only those tensor maps whose address or length has changed."""
        if b != self._weights_at:  # allocators tend to repeat addresses at each step
            self._weights_at = None
            self._move_weights(b)
            self._weights_at = b
        if (length, a) != self._rows_at:
            self._rows_at, rows = None, self._a.count(length)
            self._launcher, tiles = self._short if rows <= self._short_rows else self._tall
            tiles.cut(rows, self._tiling)
            self._a.point_at(a, rows, self._tiling.row_step)
            self._rows_at = length, a
        return self._launcher


class _Dense(FixedK):
    """Launches a product with a fixed k, on dense weights."""

    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        b, size = product.second_b or product.b, product.operand.size
        (groups, k, columns), block_k, k_major = b.shape, LINE_BYTES // size, b.strides[2] != size
        self._b = (TwoMaps if product.second_b else TensorMap)(
            size,
            (k, columns, groups) if k_major else (columns, k, groups),
            (b.strides[2 if k_major else 1], b.strides[0]),
            (block_k, SLICE_COLUMNS if k_major else block_k, 1),
        )
        self._tall = self._kernel(
            product, device, self._variant(product, k_major), self._b.parameter
        )
        self._has_sums = product.has_sums  # or else no map can be made
        if self._has_sums:
            self._b.encode(b.pointer)

    def _move_weights(self, b: Any) -> None:
        if self._has_sums:
            self._b.move(b)


class _RaggedK(RaggedLaunch):
    """Launches a product whose groups cut k, as a weight's gradient is."""

    def __init__(self, product: Product, device: Device) -> None:
        super().__init__(product)
        (_, rows, columns), block_k = product.out.shape, LINE_BYTES // 2
        self._a, self._b = (
            TensorMap(2, (outer, block_k, 0), (step, step), (block_k, block_k, 1))
            for outer, step in ((rows, product.a.strides[1]), (columns, product.b.strides[0]))
        )
        if product.beta and product.out.dtype.size == 4:
            self._macros["ADDS_IN_CACHE"] = 1
        kind = product.operand, product.out.dtype, Form.K, False, overlaps_stores(product)
        parameters = self._a.parameter, self._b.parameter, self._problem
        self._launcher = TALL.launcher(variant(*kind, **self._macros), device, parameters)
        self._has_sums = product.has_sums  # or else no map can be made
        self._set_for: tuple[int, int, int] | None = None

        tiling, clusters = self._tiling, TALL.clusters(device)
        tiling.row_step = 16
        tiling.heavy_length, tiling.heavy_workers = 2 * TALL.rows, 2 * clusters // 3
        tiling.tile_columns, tiling.column_tiles = TILE_COLUMNS, ceil_div(columns, TILE_COLUMNS)
        tiles = ceil_div(rows, TALL.rows) * tiling.column_tiles
        self._split_long_groups(product, device, clusters, tiles, _LEAST_SPLIT)

    def _set_operands(self, length: int, a: int, b: int) -> Launcher:
        if self._has_sums and (length, a, b) != self._set_for:
            self._set_for = None
            self._a.shape[2] = self._b.shape[2] = length
            self._a.encode(a)
            self._b.encode(b)
            self._set_for = length, a, b
        return self._launcher
