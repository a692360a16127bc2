"""The kernels that run before, between and after a routed product. See _kernels/routing.cuh.

They take the addresses of contiguous arrays on 16-byte boundaries, none of them empty.
"""

import struct
from collections.abc import Sequence
from ctypes import c_char, create_string_buffer
from functools import cache
from itertools import accumulate
from math import gcd
from typing import Any, NamedTuple

from ..._core.activation import Activation
from ..._core.dtypes import DType, accumulator
from ..._core.locks import new_lock
from ..._core.problem import ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from . import structs

THREADS, WARP = 256, 32
PIECES = {16: "uint4", 8: "u64", 4: "u32", 2: "u16"}  # the types that move so many bytes

# A block of bias_gradient.cu reads at least a sector of each row, and at most `kMostLanes` pieces.
_LEAST_LANE_BITS, _MOST_LANE_BITS = 1, 4
_ENOUGH_BLOCKS = 512  # to fill any GPU. The order of a sum must not depend on which one it is.

# Each kernel's parameters, as `struct` spells them.
_PARAMETERS = {
    "sort_slots": "P P I I I I P P P P",
    "find_offsets": "P P I I I P",
    "sort_few_rows": "P I I I P P P P I I P",
    "spread_rows": "P P I I I I P",
    "spread_weighted_rows": "P P P I I I P",
    "convert_rows": "56s 56s P I I I",
    "narrow_factors": "P P P P Q Q Q Q P",
    "sum_slots": "P P P P I I I I P",
    "activate_rows": "P d d d I I P P",
    "activation_gradient": "P P P P P P d d d I I I I P P P",
    "bias_gradient": "P P P P P I I I I I P P",
}


class Pass:
    """Launches one of these kernels. Threads may share it."""

    def __init__(self, variant: Variant, device: Device) -> None:
        codes = _PARAMETERS[variant.name].split()
        ends = [struct.calcsize("".join(codes[: i + 1])) for i in range(len(codes))]
        self._pack = struct.Struct("".join(codes)).pack_into
        self._packed, self._lock = create_string_buffer(ends[-1]), new_lock()
        parameters = [
            (c_char * size).from_buffer(self._packed, end - size)
            for size, end in zip(map(struct.calcsize, codes), ends, strict=True)
        ]
        self._launcher = Launcher(variant, device, parameters, 0, THREADS, use_pdl=True)

    def launch(self, stream: Stream, threads: int, *arguments: Any) -> None:
        """Starts at least that many threads, with the kernel's parameters as `arguments`."""
        with self._lock:
            self._pack(self._packed, 0, *arguments)
            self._launcher.configuration.blocks = (threads + THREADS - 1) // THREADS
            self._launcher.launch(stream.handle)


@cache
def kernel(device: Device, name: str, **macros: object) -> Pass:
    """Returns the kernel of that name, which is built with the `macros` at its first use."""
    return Pass(Variant.of(name, **macros), device)


class Routed(NamedTuple):
    """Holds the addresses of a routing, whose int32 arrays _ops/routing.py explains."""

    order: int
    places: int
    offsets: int


def id_type(ids: DType) -> str:
    """Returns the name that the kernels have for a type of integers, such as "i64"."""
    return f"{ids.name[0]}{8 * ids.size}"


def activation_macros(activation: Activation) -> dict[str, str]:
    """Returns the macros with which activation.cuh is built for this activation."""
    gate = "interleaved" if activation.interleaved else "halves" if activation.gated else "none"
    limit = "after" if activation.limit_after else "before" if activation.limit else "none"
    return {"FUNCTION": activation.function, "GATE": gate, "LIMIT": limit}


def _numbers_of(activation: Activation) -> tuple[float, float, float]:
    return activation.alpha, activation.limit or 0.0, activation.shift


def activation_parameter(activation: Activation) -> structs.Activation:
    """Returns the activation's numbers as a product's epilogue takes them."""
    return structs.Activation(*_numbers_of(activation))


def _piece_length(columns: int, dtype: DType) -> int:
    """Returns how many elements of a row one thread moves at a time."""
    return gcd(columns, 16 // dtype.size)


class Spread:
    """Copies each token's row to the places of its slots."""

    def __init__(self, device: Device, row_bytes: int) -> None:
        piece = gcd(row_bytes, 16)
        self._kernel = kernel(device, "spread_rows", PIECE=PIECES[piece])
        self._width = row_bytes // piece
        self._lane_bits = min((self._width - 1) // 4, WARP - 1).bit_length()  # 4 pieces a lane

    def launch(
        self, stream: Stream, tokens: int, places: int, slots: int, top_k: int, rows: int
    ) -> None:
        shape = slots, top_k, self._width, self._lane_bits
        self._kernel.launch(stream, slots << self._lane_bits, tokens, places, *shape, rows)


class NarrowFactors:
    """Rounds the four float32 factors of a layer's adapters, in one launch.

    `sizes` are their elements, which are multiples of 8, or zero for one that is absent.
    """

    def __init__(self, device: Device, dtype: DType, sizes: Sequence[int]) -> None:
        self._kernel = kernel(device, "narrow_factors", RESULT=dtype)
        self._ends = [end // 4 for end in accumulate(sizes)]
        self._starts = [start * dtype.size for start in accumulate(sizes[:-1], initial=0)]

    def launch(self, stream: Stream, factors: Sequence[int], result: int) -> list[int]:
        """Returns the addresses of the rounded factors, which lie end to end in `result`."""
        self._kernel.launch(stream, self._ends[-1], *factors, *self._ends, result)
        return [result + start for start in self._starts]


class SpreadWeighted:
    """Copies each token's row to the places of its slots, times each slot's weight."""

    def __init__(self, device: Device, row: DType, weight: DType, columns: int) -> None:
        count = _piece_length(columns, row)
        self._kernel = kernel(device, "spread_weighted_rows", ROW=row, WEIGHT=weight, COUNT=count)
        self._width = columns // count

    def launch(
        self, stream: Stream, tokens: int, weights: int, places: int, slots: int, top_k: int,
        rows: int,
    ) -> None:  # fmt: skip
        shape = slots, top_k, self._width
        self._kernel.launch(stream, slots * self._width, tokens, weights, places, *shape, rows)


def _wide_type(row: DType, weight: DType) -> DType:
    """Returns the type that a pass computes in, which narrows neither rows nor their weights."""
    return weight if weight.size == 8 else accumulator(row)


class SumSlots:
    """Adds up the sorted rows of each token's slots, each times its weight if it has one."""

    def __init__(
        self, device: Device, row: DType, weight: DType, result: DType, groups: int, columns: int,
        top_k: int,
    ) -> None:  # fmt: skip
        count, batch = _piece_length(columns, row), 2 if top_k <= 2 else 4 if top_k <= 4 else 8
        types = {"ROW": row, "WEIGHT": weight, "RESULT": result, "WIDE": _wide_type(row, weight)}
        self._kernel = kernel(device, "sum_slots", **types, COUNT=count, BATCH=batch)
        self._groups, self._top_k, self._width = groups, top_k, columns // count

    def launch(
        self, stream: Stream, rows: int, weights: int, routed: Routed, tokens: int, y: int
    ) -> None:
        arrays = rows, weights, routed.places, routed.offsets
        shape = self._groups, tokens, self._top_k, self._width
        self._kernel.launch(stream, tokens * self._width, *arrays, *shape, y)


class Activate:
    """Turns unrounded sums into activated rows of `columns`. It can also keep the sums, rounded."""

    def __init__(self, device: Device, activation: Activation, result: DType, columns: int) -> None:
        count, macros = _piece_length(columns, accumulator(result)), activation_macros(activation)
        self._kernel = kernel(device, "activate_rows", RESULT=result, COUNT=count, **macros)
        self._numbers, self._width = _numbers_of(activation), columns // count

    def launch(self, stream: Stream, sums: int, slots: int, activated: int, kept: int) -> None:
        arguments = sums, *self._numbers, slots, self._width, activated, kept
        self._kernel.launch(stream, slots * self._width, *arguments)


class ActivationGradient:
    """Does what lies between a layer's backward products. See activation_gradient.cu."""

    def __init__(
        self, device: Device, activation: Activation, row: DType, weight: DType, dot: DType,
        groups: int, columns: int,
    ) -> None:  # fmt: skip
        count, macros = _piece_length(columns, row), activation_macros(activation)
        types = {"ROW": row, "WEIGHT": weight, "DOT": dot, "WIDE": _wide_type(row, weight)}
        self._kernel = kernel(device, "activation_gradient", **types, COUNT=count, **macros)
        self._numbers, self._groups, self._width = _numbers_of(activation), groups, columns // count

    def launch(
        self, stream: Stream, slots: int, h: int, t: int, weights: int, routed: Routed,
        activated: int, dh: int, dweights: int, bias_dots: int = 0, bias_tiles: int = 0,
    ) -> None:  # fmt: skip
        inputs = h, t, weights, routed.order, routed.offsets, bias_dots, *self._numbers
        shape = self._groups, slots, self._width, bias_tiles
        self._kernel.launch(stream, slots * WARP, *inputs, *shape, activated, dh, dweights)


class BiasTiles(NamedTuple):
    """Says how bias_gradient.cu cuts the columns of a bias among its blocks."""

    piece_length: int
    width: int  # of a row, in pieces
    lane_bits: int
    tiles: int

    @classmethod
    def of(cls, groups: int, columns: int, row: DType) -> "BiasTiles":
        """Returns the widest tiles that still give enough blocks."""
        length = _piece_length(columns, row)
        width = columns // length
        bits = min((width - 1).bit_length(), _MOST_LANE_BITS)
        while bits > _LEAST_LANE_BITS and groups * ceil_div(width, 1 << bits) < _ENOUGH_BLOCKS:
            bits -= 1
        return cls(length, width, bits, ceil_div(width, 1 << bits))


class BiasGradient:
    """Adds up each group's rows. See bias_gradient.cu.

    Given the types of the slots' `weight` and of the `bias`, it is for a layer's second bias.
    """

    def __init__(
        self, device: Device, row: DType, result: DType, groups: int, columns: int,
        weight: DType | None = None, bias: DType | None = None,
    ) -> None:  # fmt: skip
        self._groups, self.cut = groups, BiasTiles.of(groups, columns, row)
        types = {"ROW": row, "WEIGHT": weight or row, "BIAS": bias or row, "RESULT": result}
        sizes = {"COUNT": self.cut.piece_length, "OF_TOKENS": int(weight is not None)}
        wide = _wide_type(row, weight or row)
        self._kernel = kernel(device, "bias_gradient", **types, WIDE=wide, **sizes)

    def launch(
        self, stream: Stream, slots: int, rows: int, routed: Routed, sums: int,
        top_k: int = 1, weights: int = 0, bias: int = 0, dots: int = 0,
    ) -> None:  # fmt: skip
        inputs, cut = (rows, weights, bias, routed.order, routed.offsets), self.cut
        shape = self._groups, slots, top_k, cut.width, cut.lane_bits
        self._kernel.launch(stream, self._groups * cut.tiles * THREADS, *inputs, *shape, sums, dots)
