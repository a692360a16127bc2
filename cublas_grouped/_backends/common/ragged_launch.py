"""What the ragged launches of our own kernels have in common: all but operands and tiles."""

from abc import ABC, abstractmethod
from typing import Any

from ..._core.activation import Activation
from ..._core.dtypes import DType, accumulator
from ..._core.locks import new_lock
from ..._core.problem import Form, Product, View, ceil_div, round_up
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from ..._quant.formats import UNIT
from . import Copy, Launch, staging
from .passes import activation_macros, activation_parameter
from .sizes import group_sizes, macros
from .structs import (
    MOST_LISTED,
    DenseWeights,
    LowRank,
    Output,
    Problem,
    QuantizedWeights,
    Tokens,
    has_vectors,
    packer,
)

Weights = int | tuple[int, int]  # the address of `b`, or those of its two stacks

NEVER = 1 << 31  # longer than any axis
SPLIT_STEP = 128  # `KSplits::kStep` in tiles.cuh
_WAVES = 2  # of splits, to balance the load
_SHORT_SPLIT = 768  # shorter ones cost more to add up than they balance, so come in one wave
_SUM_THREADS, _SUM_BLOCKS_EACH = 256, 3

_SCALARS = (f"out.{name}.{part}" for name in ("alpha", "beta") for part in ("real", "imaginary"))
_pack_head = packer(Problem, "counters", "out.data", "out.bias", *_SCALARS).pack_into


def strides_with_groups(view: View) -> tuple[int, ...]:
    """Returns a view's three strides. That between the groups of a matrix is zero."""
    return (0, *view.strides)[-3:]


def _set_strides(out: Output, *strides: int) -> None:
    out.group_stride, out.row_stride, out.column_stride = strides


def takes_vectors(out: View, count: int) -> bool:
    """Returns whether a kernel can store `count` elements of `out` at a time."""
    group_stride, row_stride, column_stride = strides_with_groups(out)
    row_starts = out.pointer | group_stride | row_stride
    return bool(has_vectors(row_starts, out.shape[-1], column_stride, out.dtype.size, count))


def sum_variant(operand: DType, result: DType, **macros: object) -> Variant:
    return Variant.of("sum_k_splits", OPERAND=operand, RESULT=result, **macros)


def split_length(share: int, least: int) -> int:
    """Returns how long a split of k is, if each split in two waves would have that `share`."""
    length = max(share * _WAVES if share < _SHORT_SPLIT else share, least)
    return round_up(length, SPLIT_STEP)  # type: ignore[no-any-return]


def split_count(workers: int, tiles: int, groups: int) -> int:
    """Returns how many splits two waves of workers hold.

    Each group's last is short, so a few more would wait for a third wave.
    """
    splits = _WAVES * workers // tiles
    return splits - min(_WAVES * groups, splits // 4)


def epilogue_copies(product: Product) -> list[Copy]:
    """Returns the copies of `out` and of the bias that any of our kernels needs."""
    out, bias = product.out, product.bias
    needed = staging.element_copy("out", out, out.dtype)
    if bias:
        dtype = bias.dtype if bias.dtype is out.dtype else product.operand
        needed += staging.element_copy("bias", bias, dtype)
    return needed


def element_copies(product: Product) -> list[Copy]:
    """Returns the copies that a kernel needs even though it takes any strides."""
    needed = staging.element_copy("a", product.a, product.operand)
    return needed + staging.element_copy("b", product.b, product.operand) + epilogue_copies(product)


def is_in_halves(activation: Activation | None) -> bool:
    """Returns whether h has a gate in its first half, and its up in the second."""
    return activation is not None and activation.gated and not activation.interleaved


def suits_epilogue(product: Product, activation: Activation, step: int = 8) -> bool:
    """Returns whether the activated columns suit an epilogue whose threads take `step` each.

    Each half of quantized weights also has to start a slice.
    """
    step = UNIT if product.quantization and is_in_halves(activation) else step
    return product.b.shape[2] // (1 + activation.gated) % step == 0 and product.has_like_stacks


def point_at(weights: DenseWeights | QuantizedWeights, b: Weights) -> None:
    """Gives a kernel's parameter the address of its weights, or those of their two stacks."""
    if isinstance(b, tuple):
        weights.data, weights.second = b
    else:
        weights.data = b


def gathered_number(role: str) -> int:
    """Returns the number that `Gathered` in tokens.cuh has for the operand of that role."""
    return 1 + "ab".index(role)


def tokens_of(product: Product) -> Tokens:
    """Describes the gathered operand to a kernel, but for its addresses.

    The division by top_k is exact for slots below 2^31.
    """
    view = product.a if product.gathered == "a" else product.b
    if product.gathered == "a" and product.form is Form.K:
        view = view.transposed()
    shift = 31 + (product.top_k - 1).bit_length()
    return Tokens(0, 0, view.shape[1], view.strides[0], ceil_div(1 << shift, product.top_k), shift)


class RaggedLaunch(ABC):
    """Launches a kernel, with the arguments that its products have in common already packed."""

    def __init__(self, product: Product) -> None:
        out, bias = product.out, product.bias
        self._problem = problem = Problem(sizes=group_sizes(product))
        self._tiling, self._sizes = problem.tiling, problem.sizes
        self._entries, self._macros = self._sizes.entries, macros(product)
        self._listed = memoryview(self._sizes.listed).cast("B")
        self._lock = new_lock()
        self._k_splits = 0

        tiling, output = self._tiling, problem.out
        (tiling.rows, tiling.columns), tiling.k = out.shape[-2:], product.a.shape[-1]
        tiling.split_length = tiling.heavy_length = NEVER
        tiling.has_settled_sizes = product.has_settled_sizes
        _set_strides(output, *strides_with_groups(out))
        output.has_vectors = takes_vectors(out, 4)
        views = product.a, product.b, out, bias
        output.conjugated = tuple(bool(view and view.conjugated) for view in views)
        if bias:
            output.bias_group_stride, output.bias_column_stride = bias.strides
            output.bias_has_result_type = bias.dtype is out.dtype
        self._gathered, self._tokens = product.gathered, problem.tokens
        if product.gathered:
            problem.tokens = tokens_of(product)
            self._macros["GATHERED"] = gathered_number(product.gathered)
        if product.activation:
            problem.activation = activation_parameter(product.activation)
            self._macros |= activation_macros(product.activation)
        if product.is_b_transposed:
            self._macros["TRANSPOSED"] = 1
        if product.second_b:
            self._macros["TWO_STACKS"] = 1
        self._low_rank = problem.low_rank
        if factor := product.low_rank:
            problem.low_rank = LowRank(0, 0, *factor.strides, factor.shape[1])
            self._macros["LOW_RANK"] = 1

    @classmethod
    def prepare(cls, product: Product, copies: list[Copy], device: Device) -> Launch:
        return staging.prepare(lambda staged: cls(staged, device).launch, product, copies, device)  # type: ignore[call-arg]

    def _split_long_groups(
        self, product: Product, device: Device, workers: int, tiles: int, least: int
    ) -> None:
        """Lets a ragged k be split into `least` or more, if a group has too few `tiles`.

        The number of splits follows from that of the `workers`, which so bounds the scratch memory.
        Two would gain nothing, as two waves of halves take as long as one wave of wholes.
        """
        if (count := split_count(workers, tiles, product.groups)) <= _WAVES:
            return
        self._k_splits, self._least_split = count, least
        _, rows, columns = product.out.shape
        size = accumulator(product.operand).size
        pitch = round_up(columns, 4) * size
        self._slot_bytes, self._partials = rows * pitch, self._problem.partials
        _set_strides(self._partials, self._slot_bytes, pitch, size)
        kernel = sum_variant(product.operand, product.out.dtype, **self._macros)
        blocks = _SUM_BLOCKS_EACH * device.multiprocessors
        self._sum = Launcher(kernel, device, [self._problem], blocks, _SUM_THREADS, use_pdl=True)

    @abstractmethod
    def _set_operands(self, length: int, a: Any, b: Any) -> Launcher:
        """Sets the operands' addresses and whatever depends on the ragged length, and returns the
        launcher.
        """

    def fused(
        self, order: int, kept: int, low_rank: tuple[int, int] | None, length: int, a: Any,
        b: Weights, *rest: Any,
    ) -> None:  # fmt: skip
        """Launches a product with other work fused in.

        A gathered operand is read in the slots' `order`. Sums that are activated are also `kept`
        rounded, unless that is null. `low_rank` has the addresses of that term's two factors.
        """
        with self._lock:
            if self._gathered:
                self._tokens.data, self._tokens.order = a if self._gathered == "a" else b, order
            if low_rank:
                self._low_rank.rows, self._low_rank.right = low_rank
            self._problem.kept = kept
            self.launch(length, a, b, *rest)

    def launch(
        self,
        length: int,
        a: Any,
        b: Weights,
        out: int,
        bias: int,
        sizes: int | bytes,
        group_offset: int | bytes,
        alpha: complex,
        beta: complex,
        stream: Stream,
    ) -> None:
        """Launches the product with what varies between calls.

        Sizes from the host come as bytes.
        """
        partials, counters = 0, stream.counters()
        if self._k_splits:
            split = split_length(ceil_div(length, self._k_splits), self._least_split)
            nbytes = (2 * length // split + 1) * self._slot_bytes
            if split < length and stream.can_spare(nbytes):
                partials = stream.brief_scratch(nbytes)
            else:
                split = NEVER
        if type(sizes) is bytes and len(sizes) > 4 * MOST_LISTED:
            sizes = stream.upload(sizes)
        with self._lock:
            _pack_head(
                self._problem, 0, counters, out, bias, alpha.real, alpha.imag, beta.real, beta.imag
            )
            self._sizes.length = length
            if type(sizes) is bytes:
                self._listed[: len(sizes)] = sizes
            else:
                self._entries.data = sizes
            if type(group_offset) is bytes:
                self._sizes.nesting.host_group_offset = int.from_bytes(group_offset, "little")
            elif group_offset:
                self._sizes.nesting.group_offset.data = group_offset
            if self._k_splits:
                self._tiling.split_length, self._partials.data = split, partials
            self._set_operands(length, a, b).launch(stream.handle)
            if partials:
                self._sum.launch(stream.handle)
