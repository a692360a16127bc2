"""Our own TMA and wgmma kernel for 16-bit products whose groups cut the rows."""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import partial

from .._cuda.compiler import Variant
from .._cuda.device import Device
from .._cuda.install import dotted
from .._cuda.launch import Launcher, TensorMap
from .._cuda.stream import Stream
from .._dtypes import FLOAT32, DType
from .._problem import Product, View
from . import sizes, staging
from .staging import Copy

READS_SIZES_BACK = False

_THREADS, _SHARED_BYTES, _CLUSTER_BLOCKS = 384, 227 * 1024, 2
_TILE_ROWS, _TILE_COLUMNS, _SLICE_COLUMNS, _BLOCK_K = 256, 256, 64, 64
_OUTPUT_FORMAT = "Qqq Qqq ffI4x"  # `Output` in epilogue.cuh
_TILING_FORMAT = "4I"  # `Tiling` in scheduler.cuh
_ARGUMENTS = struct.Struct(f"{sizes.SIZES_FORMAT} {_OUTPUT_FORMAT} Q {_TILING_FORMAT} I")


def variant(operand: DType, result: DType, k_major: bool, overlapped: bool) -> Variant:
    epilogue = f"{'Overlapped' if overlapped else 'Direct'}Epilogue<{result}>"
    defines = f"OPERAND={operand}", f"WEIGHTS_K_MAJOR={int(k_major)}", f"EPILOGUE={epilogue}"
    return Variant("hopper_ragged_rows", defines)


def fault(device: Device) -> str | None:
    if device.compute_capability != (9, 0):
        return f"it needs compute capability 9.0, not {dotted(device.compute_capability)}"
    return device.nvrtc.fault


def refusal(products: list[Product], device: Device) -> str | None:
    if not products or products[0].sizes is None:
        return "it runs ragged_matmul, and not yet lists"
    (product,) = products
    if product.operand.size != 2:
        return f"it multiplies float16 and bfloat16, not {product.operand}"
    for name, view in ("out", product.out), ("bias", product.bias):
        if view and not view.is_aligned(view.dtype.size):
            return f"the elements of {name} are not aligned to their size"
    if 0 in product.a.shape or 0 in product.b.shape:
        return None
    copied = [copy.role for copy in copies(products)]
    if "a" not in copied and product.a.strides[1] != 2:
        return "a is column-major"
    for name, view in ("a", product.a), ("b", product.b):
        if name not in copied and not _suits_tma(view):
            return (
                f"{name} starts {view.pointer % 16} bytes past a multiple of 16 and has byte "
                f"strides {view.strides}, but TMA needs multiples of 16, from 0 to below 2^40"
            )
    return None


def _suits_tma(view: View) -> bool:
    outer = (*view.strides[:-2], max(view.strides[-2:]))
    return view.pointer % 16 == 0 and all(0 <= s < 1 << 40 and s % 16 == 0 for s in outer)


def copies(products: list[Product]) -> list[Copy]:
    """Only what no kernel can read in place: other layouts are refused, and left to cuBLAS."""
    return staging.operand_copies(0, products[0])


def prepare(products: list[Product], device: Device) -> Callable[[list[Product], Stream], None]:
    if needed := copies(products):
        return partial(_run_staged, needed)
    return _Launch(products[0], device)


def _run_staged(needed: list[Copy], products: list[Product], stream: Stream) -> None:
    def launch(staged: list[Product], stream: Stream) -> None:
        _Launch(staged[0], stream.device)(staged, stream)

    staging.run(products, needed, stream, launch)


class _Launch:
    """The kernel and the arguments that its problems have in common."""

    def __init__(self, product: Product, device: Device) -> None:
        a, b, out, bias = product.a, product.b, product.out, product.bias
        groups, k, columns = b.shape
        k_major = b.strides[2] != 2
        overlapped = (
            out.dtype.size == out.strides[1] == 2
            and (out.pointer | out.strides[0] | 2 * columns) % 16 == 0
            and not product.beta
        )
        self._a = TensorMap((k, 0), a.strides[:1], (_BLOCK_K, 0))
        self._b = TensorMap(
            (k, columns, groups) if k_major else (columns, k, groups),
            (b.strides[2 if k_major else 1], b.strides[0]),
            (_BLOCK_K, _SLICE_COLUMNS, 1),
        )
        self._k_blocks = -(-k // _BLOCK_K) if groups else 0
        if self._k_blocks:  # or else the maps are never read, and could not be made
            self._b.encode(b.pointer)
        self._arguments = ctypes.create_string_buffer(_ARGUMENTS.size)
        clusters = device.multiprocessors // _CLUSTER_BLOCKS
        self._launcher = Launcher(
            variant(product.operand, out.dtype, k_major, overlapped),
            device,
            (self._a.parameter, self._b.parameter, self._arguments),
            clusters * _CLUSTER_BLOCKS,
            _THREADS,
            _SHARED_BYTES,
            starts_early=True,
        )
        self._lock = threading.Lock()

        self._groups, self._columns = groups, columns
        self._narrow_rows = _most_rows_for_narrow_tiles(groups, columns, clusters)
        self._sizes_layout = sizes.layout(product)
        self._out_strides = out.strides
        self._bias_strides = bias.strides if bias else (0, 0)
        self._bias_is_float32 = bias is not None and bias.dtype is FLOAT32

    def __call__(self, products: list[Product], stream: Stream) -> None:
        (p,) = products
        self.start(
            p.a.shape[0], p.a.pointer, p.b.pointer, p.out.pointer, p.bias.pointer if p.bias else 0,
            sizes.address(p, stream), p.alpha, p.beta, stream.counters(), stream.handle,
        )  # fmt: skip

    def start(
        self,
        rows: int,
        a: int,
        b: int,
        out: int,
        bias: int,
        sizes: int,
        alpha: float,
        beta: float,
        counters: int,
        stream: int,
    ) -> None:
        columns = self._columns
        tile_columns = _TILE_COLUMNS if rows > self._narrow_rows else _TILE_COLUMNS // 2
        # Each box costs the producer time, and each row past a group's end costs a load.
        box_rows = 16 if rows <= 8 * self._groups else 32
        with self._lock:
            if self._k_blocks:
                self._a.shape[1], self._a.box[1] = rows, box_rows
                self._a.encode(a)
                self._b.move(b)
            _ARGUMENTS.pack_into(
                self._arguments, 0, sizes, *self._sizes_layout, rows, out, *self._out_strides,
                bias, *self._bias_strides, alpha, beta, self._bias_is_float32,
                counters, columns, tile_columns, -(-columns // tile_columns), box_rows,
                self._k_blocks,
            )  # fmt: skip
            self._launcher.launch(stream)


def _most_rows_for_narrow_tiles(groups: int, columns: int, clusters: int) -> int:
    """Half-wide tiles pay while they all fit in one wave, however the rows are grouped."""
    parts = clusters // -(-columns // (_TILE_COLUMNS // 2))
    return parts if parts < groups else (parts - groups + 1) * _TILE_ROWS
