"""Our own TMA and wgmma kernel, for 16-bit and TF32 products whose operands TMA can read."""

from abc import abstractmethod
from collections.abc import Callable

from .._cuda.compiler import Variant
from .._cuda.device import Device
from .._cuda.install import dotted
from .._cuda.launch import Launcher
from .._cuda.stream import Stream
from .._cuda.tensor_maps import TensorMap
from .._dtypes import DType
from .._problem import Form, Product, View, ceil_div
from . import own_launch, staging
from .own_launch import OwnLaunch, strides_with_groups
from .staging import Copy
from .structs import layout_number

READS_SIZES_BACK = False

THREADS, SHARED_BYTES, CLUSTER_BLOCKS = 384, 227 * 1024, 2
TILE_ROWS, TILE_COLUMNS, SLICE_COLUMNS, LINE_BYTES = 256, 256, 64, 128
_LEAST_PIECE = 1024


def macros(operand: DType, result: DType, layouts: set[int], overlapped: bool) -> dict[str, object]:
    """Those of roles.cuh."""
    return {
        "OPERAND": operand,
        "LAYOUTS": sum(1 << layout for layout in layouts),
        "EPILOGUE": f"{'Overlapped' if overlapped else 'Direct'}Epilogue<{result}>",
    }


def variant(
    operand: DType, result: DType, form: Form, k_major: bool, overlapped: bool, **more: object
) -> Variant:
    """`k_major` is about b."""
    layouts = {layout_number(form is not Form.K, k_major)}
    return Variant.of(
        "hopper_gemm", FORM=form.value, **macros(operand, result, layouts, overlapped), **more
    )


def fault(device: Device) -> str | None:
    if device.compute_capability != (9, 0):
        return f"it needs compute capability 9.0, not {dotted(device.compute_capability)}"
    return device.nvrtc.fault


def type_refusal(operand: DType, tf32: bool) -> str | None:
    if operand.size != 2 and not tf32:
        return f"it multiplies float16, bfloat16 and TF32, not {operand}"
    return None


def refusal(product: Product, device: Device) -> str | None:
    if reason := type_refusal(product.operand, product.tf32):
        return reason
    if product.form is Form.K and product.tf32:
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
        if not _suits_tma(view):
            return (
                f"{name} starts {view.pointer % 16} bytes past a multiple of 16 and has byte "
                f"strides {view.strides}, but TMA needs multiples of 16, from 0 to below 2^40"
            )
    return None


def _suits_tma(view: View) -> bool:
    outer = (*view.strides[:-2], max(view.strides[-2:]))
    return view.pointer % 16 == 0 and all(0 <= s < 1 << 40 and s % 16 == 0 for s in outer)


def copies(product: Product) -> list[Copy]:
    """Only what is no ordinary matrix. An operand that merely does not suit TMA is refused."""
    return staging.operand_copies(product) + own_launch.epilogue_copies(product)


def prepare(product: Product, device: Device) -> Callable[[Product, Stream], None]:
    kind = _RaggedK if product.form is Form.K else _FixedK
    return own_launch.prepare(kind, product, copies(product), device)


class _Launch(OwnLaunch):
    """The layouts of the tensor maps are explained in hopper/stage.cuh."""

    def __init__(
        self, product: Product, device: Device, a: TensorMap, b: TensorMap, k_major: bool
    ) -> None:
        super().__init__(product)
        assert product.form is not None
        out, tiling = product.out, self._tiling
        *outer_strides, column_stride = strides_with_groups(out)
        overlapped = (
            out.dtype.size == column_stride == 2
            and not any(value % 16 for value in (out.pointer, *outer_strides, 2 * tiling.columns))
            and not product.beta
        )
        self._a, self._b, self._has_sums = a, b, product.has_sums  # or else no map can be made
        self._aimed_at: tuple[int, int, int] | None = None
        self._clusters = device.multiprocessors // CLUSTER_BLOCKS
        self._launcher = Launcher(
            variant(product.operand, out.dtype, product.form, k_major, overlapped, **self._macros),
            device,
            (a.parameter, b.parameter, self._problem),
            self._clusters * CLUSTER_BLOCKS,
            THREADS,
            SHARED_BYTES,
            starts_early=True,
        )

    def _aim(self, length: int, a: int, b: int) -> Launcher:
        if (length, a, b) != self._aimed_at:  # allocators tend to repeat addresses at each step
            self._aimed_at = None
            self._retarget(length, a, b)
            self._aimed_at = length, a, b
        return self._launcher

    @abstractmethod
    def _retarget(self, length: int, a: int, b: int) -> None: ...

    def _column_tiles(self, narrow: bool) -> tuple[int, int]:
        """Their width, and their number."""
        width = TILE_COLUMNS // 2 if narrow else TILE_COLUMNS
        return width, ceil_div(self._tiling.columns, width)


class _FixedK(_Launch):
    def __init__(self, product: Product, device: Device) -> None:
        a, b, size = product.a, product.b, product.operand.size
        (groups, k, columns), block_k = b.shape, LINE_BYTES // size
        a_group_stride, a_row_stride, _ = strides_with_groups(a)
        is_batch, k_major = product.form is Form.BATCH, b.strides[2] != size
        a_map = TensorMap(
            size, (k, 0, groups if is_batch else 1), (a_row_stride, a_group_stride), (block_k, 0, 1)
        )
        b_map = TensorMap(
            size,
            (k, columns, groups) if k_major else (columns, k, groups),
            (b.strides[2 if k_major else 1], b.strides[0]),
            (block_k, SLICE_COLUMNS if k_major else block_k, 1),
        )
        super().__init__(product, device, a_map, b_map, k_major)
        if self._has_sums:
            b_map.encode(b.pointer)
        self._tiling.heavy_length, self._tiling.heavy_workers = TILE_ROWS, self._clusters // 2
        self._batch_rows = a.shape[1] if is_batch else 0
        self._wide, self._narrow = self._column_tiles(False), self._column_tiles(True)

        # Half-wide tiles pay while they all fit in one wave, however the rows are grouped.
        parts = self._clusters // self._narrow[1]
        if is_batch:
            self._narrow_rows, self._few_rows = parts // groups * TILE_ROWS, 16
        else:
            self._narrow_rows = parts if parts < groups else (parts - groups + 1) * TILE_ROWS
            self._few_rows = 8 * groups

    def _retarget(self, length: int, a: int, b: int) -> None:
        rows, tiling = self._batch_rows or length, self._tiling
        tiles = self._wide if rows > self._narrow_rows else self._narrow
        tiling.tile_columns, tiling.column_tiles = tiles
        # Each box costs the producer time, and each row past a group's end costs a load.
        tiling.row_step = box_rows = 16 if rows <= self._few_rows else 32
        if self._has_sums:
            self._a.shape[1], self._a.box[1] = rows, box_rows
            self._a.encode(a)
            self._b.move(b)


class _RaggedK(_Launch):
    def __init__(self, product: Product, device: Device) -> None:
        (_, rows, columns), block_k = product.out.shape, LINE_BYTES // 2
        a_map, b_map = (
            TensorMap(2, (outer, block_k, 0), (step, step), (block_k, block_k, 1))
            for outer, step in ((rows, product.a.strides[1]), (columns, product.b.strides[0]))
        )
        super().__init__(product, device, a_map, b_map, k_major=False)
        tiling, parts = self._tiling, ceil_div(rows, TILE_ROWS)
        tiling.row_step = 16
        tiling.heavy_length, tiling.heavy_workers = 2 * TILE_ROWS, 2 * self._clusters // 3
        tiling.tile_columns, tiling.column_tiles = self._column_tiles(False)
        tiles = parts * tiling.column_tiles
        self._split_long_groups(product, device, self._clusters, tiles, _LEAST_PIECE)

    def _retarget(self, length: int, a: int, b: int) -> None:
        if self._has_sums:
            self._a.shape[2] = self._b.shape[2] = length
            self._a.encode(a)
            self._b.encode(b)
