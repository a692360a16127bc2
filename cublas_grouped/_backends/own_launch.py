"""What the ragged launches of our own kernels have in common: all but operands and tiles."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable

from .._cuda.compiler import Variant
from .._cuda.device import Device
from .._cuda.launch import Launcher
from .._cuda.stream import Stream
from .._dtypes import DType, accumulator
from .._locks import new_lock
from .._problem import HOST, Product, View, ceil_div
from . import staging
from .sizes import group_sizes, macros
from .staging import Copy
from .structs import MOST_LISTED, Output, Problem, has_vectors

NEVER = 1 << 31  # longer than any axis
_PIECE_STEP = 128  # `Pieces::kStep` in tiles.cuh
_WAVES = 2  # of pieces, to balance the load
_SHORT_PIECE = 768  # shorter ones cost more to add up than they balance, so come in one wave
_SUM_THREADS, _SUM_BLOCKS_EACH = 256, 3


_pack_head = struct.Struct("3Q4d").pack_into  # its first seven values, quicker than one by one


def strides_with_groups(view: View) -> tuple[int, ...]:
    return (0, *view.strides)[-3:]


def _set_strides(out: Output, *strides: int) -> None:
    out.group_stride, out.row_stride, out.column_stride = strides


def takes_vectors(out: View, count: int) -> bool:
    group_stride, row_stride, column_stride = strides_with_groups(out)
    row_starts = out.pointer | group_stride | row_stride
    return bool(has_vectors(row_starts, out.shape[-1], column_stride, out.dtype.size, count))


def sum_variant(operand: DType, result: DType, **macros: object) -> Variant:
    return Variant.of("sum_pieces", OPERAND=operand, RESULT=result, **macros)


def epilogue_copies(product: Product) -> list[Copy]:
    out, bias = product.out, product.bias
    needed = staging.element_copy("out", out, out.dtype)
    if bias:
        dtype = bias.dtype if bias.dtype is out.dtype else product.operand
        needed += staging.element_copy("bias", bias, dtype)
    return needed


def element_copies(product: Product) -> list[Copy]:
    """For a kernel that takes any strides."""
    needed = staging.element_copy("a", product.a, product.operand)
    return needed + staging.element_copy("b", product.b, product.operand) + epilogue_copies(product)


class OwnLaunch(ABC):
    """A kernel, with the arguments that its problems have in common already packed."""

    def __init__(self, product: Product) -> None:
        out, bias = product.out, product.bias
        (rows, columns), k = out.shape[-2:], product.a.shape[-1]
        self._problem = problem = Problem(sizes=group_sizes(product))
        self._out, self._tiling, self._sizes = problem.out, problem.tiling, problem.sizes
        self._entries, self._macros = self._sizes.entries, macros(product)
        self._listed = memoryview(self._sizes.listed).cast("B")
        self._lock = new_lock()
        self._pieces = 0

        tiling = self._tiling
        tiling.rows, tiling.columns, tiling.k = rows, columns, k
        tiling.piece_length = tiling.heavy_length = NEVER
        _set_strides(self._out, *strides_with_groups(out))
        self._out.has_vectors = takes_vectors(out, 4)
        views = product.a, product.b, out, bias
        self._out.conjugated = tuple(bool(view and view.conjugated) for view in views)
        if bias:
            self._out.bias_group_stride, self._out.bias_column_stride = bias.strides
            self._out.bias_has_result_type = bias.dtype is out.dtype

    def _split_long_groups(
        self, product: Product, device: Device, workers: int, tiles: int, least: int
    ) -> None:
        """Lets a ragged k be cut into pieces of `least` or more, if a group has too few `tiles`.

        Their number follows from that of the `workers`, which therefore bounds the scratch memory.
        """
        pieces = _WAVES * workers // tiles
        if pieces < 2:
            return
        # Each group's last piece is short, so leave room for those or a few would wait for a wave.
        self._pieces = pieces - min(_WAVES * product.groups, pieces // 4)
        self._least_piece = least
        _, rows, columns = product.out.shape
        size = accumulator(product.operand).size
        pitch = ceil_div(columns, 4) * 4 * size
        self._slot_bytes = rows * pitch
        self._partials = self._problem.partials
        _set_strides(self._partials, self._slot_bytes, pitch, size)
        self._sum = Launcher(
            sum_variant(product.operand, product.out.dtype, **self._macros),
            device,
            [self._problem],
            _SUM_BLOCKS_EACH * device.multiprocessors,
            _SUM_THREADS,
            starts_early=True,
        )

    @abstractmethod
    def _aim(self, length: int, a: int, b: int) -> Launcher:
        """Sets the operands, and whatever of the tiling depends on the ragged length."""

    def __call__(self, p: Product, stream: Stream) -> None:
        sizes: int | bytes = p.sizes.pointer if p.sizes else 0
        if p.sizes and not p.has_sizes_on_gpu:
            offsets = p.sizes.array.tobytes()
            sizes = offsets if p.sizes.array.size <= MOST_LISTED else stream.upload(offsets)
        self.start(
            p.length, p.a.pointer, p.b.pointer, p.out.pointer, p.bias.pointer if p.bias else 0,
            sizes, p.alpha, p.beta, stream.counters(), stream.handle,
            lambda nbytes: (None, stream.scratch(nbytes)), p.first,
        )  # fmt: skip

    def start(
        self,
        length: int,
        a: int,
        b: int,
        out: int,
        bias: int,
        sizes: int | bytes,
        alpha: complex,
        beta: complex,
        counters: int,
        stream: int,
        scratch: Callable[[int], tuple[object, int]],
        first: View | None = None,
    ) -> None:
        """`sizes` is an address or the offsets. `scratch` gives an owner and an address."""
        partials, piece_length = 0, NEVER
        if self._pieces:
            share = ceil_div(length, self._pieces)
            share = max(share * _WAVES if share < _SHORT_PIECE else share, self._least_piece)
            piece_length = ceil_div(share, _PIECE_STEP) * _PIECE_STEP
            if piece_length < length:
                _memory, partials = scratch((2 * length // piece_length + 1) * self._slot_bytes)
        with self._lock:
            _pack_head(
                self._problem, 0, counters, out, bias, alpha.real, alpha.imag, beta.real, beta.imag
            )
            self._sizes.length = length
            if isinstance(sizes, int):
                self._entries.data = sizes
            else:
                self._listed[: len(sizes)] = sizes
            if first and first.device == HOST:
                self._sizes.nesting.first_from_host = first.array.item()
            elif first:
                self._sizes.nesting.first.data = first.pointer
            if self._pieces:
                self._tiling.piece_length, self._partials.data = piece_length, partials
            self._aim(length, a, b).launch(stream)
            if partials:
                self._sum.launch(stream)
