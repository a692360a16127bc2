"""The kernels that run before, between and after a routed product. See _kernels/routing.cuh.

They take the addresses of contiguous arrays on 16-byte boundaries, none of them empty.
"""

import struct
from ctypes import c_char, create_string_buffer
from functools import cache
from math import gcd
from typing import Any, NamedTuple

from ..._core.activation import Activation
from ..._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ..._core.locks import new_lock
from ..._core.problem import ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from . import structs

TYPES = FLOAT16, BFLOAT16, FLOAT32  # that they compute with. Rows of any type can be moved.
MOST_GROUPS = 1024  # `kMostKeys` in sort_slots.cu

_THREADS, _WARP = 256, 32
FEW_SLOTS = 2048  # for sort_few_rows, whose work grows with their square
_SLOTS_OF_A_BLOCK = 1024  # at least, in sort_slots
_PIECES = {16: "uint4", 8: "u64", 4: "u32", 2: "u16"}

# Each kernel's parameters, as `struct` spells them.
_PARAMETERS = {
    "sort_slots": "P I I I P P P P",
    "sort_few_rows": "P I I I P P P P I I P",
    "spread_rows": "P P I I I I P",
    "spread_weighted_rows": "P P P I I I P",
    "convert_rows": "56s 56s P I I I",
    "sum_slots": "P P P P I I I I P",
    "activate_rows": "P 12s I I P P",
    "activation_gradient": "P P P P P 12s I I I P P P",
}


class Pass:
    def __init__(self, variant: Variant, device: Device) -> None:
        codes = _PARAMETERS[variant.name].split()
        ends = [struct.calcsize("".join(codes[: i + 1])) for i in range(len(codes))]
        self._pack = struct.Struct("".join(codes)).pack_into
        self._packed, self._lock = create_string_buffer(ends[-1]), new_lock()
        parameters = [
            (c_char * size).from_buffer(self._packed, end - size)
            for size, end in zip(map(struct.calcsize, codes), ends, strict=True)
        ]
        self._launcher = Launcher(variant, device, parameters, 0, _THREADS, use_pdl=True)

    def launch(self, stream: Stream, threads: int, *arguments: Any) -> None:
        with self._lock:
            self._pack(self._packed, 0, *arguments)
            self._launcher.configuration.blocks = ceil_div(threads, _THREADS)
            self._launcher.launch(stream.handle)


@cache
def kernel(device: Device, name: str, **macros: object) -> Pass:
    return Pass(Variant.of(name, **macros), device)


class Routed(NamedTuple):
    """The addresses of a `Routing`."""

    order: int
    places: int
    offsets: int

    @staticmethod
    def nbytes(slots: int, groups: int) -> int:
        return 8 * (slots + groups + 1)

    @staticmethod
    def at(pointer: int, slots: int) -> "Routed":
        return Routed(pointer, pointer + 4 * slots, pointer + 8 * slots)


def id_type(ids: DType) -> str:
    return f"{ids.name[0]}{8 * ids.size}"


def activation_macros(activation: Activation) -> dict[str, str]:
    gate = "interleaved" if activation.interleaved else "halves" if activation.gated else "none"
    limit = "after" if activation.limit_after else "before" if activation.limit else "none"
    return {"FUNCTION": activation.function, "GATE": gate, "LIMIT": limit}


def activation_parameter(activation: Activation) -> structs.Activation:
    return structs.Activation(activation.alpha, activation.limit or 0, activation.shift)


class Spread:
    """Copies each token's row to the places of its slots."""

    def __init__(self, device: Device, row_bytes: int) -> None:
        piece = gcd(row_bytes, 16)
        self._kernel = kernel(device, "spread_rows", PIECE=_PIECES[piece])
        self._width = row_bytes // piece
        self._lane_bits = min((self._width - 1) // 4, _WARP - 1).bit_length()  # 4 pieces a lane

    def run(
        self, stream: Stream, tokens: int, places: int, slots: int, top_k: int, rows: int
    ) -> None:
        shape = slots, top_k, self._width, self._lane_bits
        self._kernel.launch(stream, slots << self._lane_bits, tokens, places, *shape, rows)


class SpreadWeighted:
    """Copies each token's row to the places of its slots, times each slot's weight."""

    def __init__(self, device: Device, row: DType, weight: DType, columns: int) -> None:
        count = gcd(columns, 16 // row.size)
        self._kernel = kernel(device, "spread_weighted_rows", ROW=row, WEIGHT=weight, COUNT=count)
        self._width = columns // count

    def run(
        self,
        stream: Stream,
        tokens: int,
        weights: int,
        places: int,
        slots: int,
        top_k: int,
        rows: int,
    ) -> None:
        shape = slots, top_k, self._width
        self._kernel.launch(stream, slots * self._width, tokens, weights, places, *shape, rows)


class Sort:
    """Sorts the slots by their group. Given `row_bytes`, it can also spread the tokens' rows."""

    def __init__(self, device: Device, ids: DType, groups: int, row_bytes: int = 0) -> None:
        piece, kind = gcd(row_bytes, 16), id_type(ids)
        self._few = kernel(device, "sort_few_rows", ID=kind, PIECE=_PIECES[piece])
        self._many = kernel(device, "sort_slots", ID=kind)
        self._spread = Spread(device, row_bytes) if row_bytes else None
        self._groups, self._width = groups, row_bytes // piece

    def run(
        self,
        stream: Stream,
        ids: int,
        first: int,
        slots: int,
        routed: Routed,
        tokens: int = 0,
        top_k: int = 1,
        rows: int = 0,
    ) -> None:
        keys = ids, first, self._groups, slots
        if slots <= FEW_SLOTS:
            threads, width = (slots + self._groups + 1) * _WARP, self._width if rows else 0
            self._few.launch(stream, threads, *keys, *routed, tokens, top_k, width, rows)
            return
        blocks = min(ceil_div(slots, _SLOTS_OF_A_BLOCK), stream.device.multiprocessors)
        table = stream.scratch(4 * blocks * (self._groups + 2))
        self._many.launch(stream, blocks * _THREADS, *keys, table, 0, 0, 0)
        self._many.launch(stream, blocks * _THREADS, *keys, table, *routed)
        if self._spread and rows:
            self._spread.run(stream, tokens, routed.places, slots, top_k, rows)


class Sum:
    """Adds up the sorted rows of each token's slots, each times its weight if it has one."""

    def __init__(
        self, device: Device, row: DType, weight: DType, result: DType, groups: int, columns: int
    ) -> None:
        count = gcd(columns, 16 // row.size)
        self._kernel = kernel(
            device, "sum_slots", ROW=row, WEIGHT=weight, RESULT=result, COUNT=count
        )
        self._groups, self._width = groups, columns // count

    def run(
        self,
        stream: Stream,
        rows: int,
        weights: int,
        routed: Routed,
        tokens: int,
        top_k: int,
        y: int,
    ) -> None:
        shape = self._groups, tokens, top_k, self._width
        self._kernel.launch(stream, tokens * self._width, rows, weights, *routed[1:], *shape, y)


class Activate:
    """From float32 sums to activated rows of `columns`. The sums are also `kept`, rounded."""

    def __init__(self, device: Device, activation: Activation, result: DType, columns: int) -> None:
        count, macros = gcd(columns, 4), activation_macros(activation)
        self._kernel = kernel(device, "activate_rows", RESULT=result, COUNT=count, **macros)
        self._activation, self._width = bytes(activation_parameter(activation)), columns // count

    def run(self, stream: Stream, sums: int, slots: int, activated: int, kept: int) -> None:
        shape = self._activation, slots, self._width
        self._kernel.launch(stream, slots * self._width, sums, *shape, activated, kept)


class ActivationGradient:
    """Its arrays are explained in activation_gradient.cu."""

    def __init__(
        self,
        device: Device,
        activation: Activation,
        row: DType,
        weight: DType,
        dot: DType,
        columns: int,
    ) -> None:
        count, macros = gcd(columns, 16 // row.size), activation_macros(activation)
        self._kernel = kernel(
            device, "activation_gradient", ROW=row, WEIGHT=weight, DOT=dot, COUNT=count, **macros
        )
        self._activation, self._width = bytes(activation_parameter(activation)), columns // count

    def run(
        self, stream: Stream, inputs: list[int], groups: int, slots: int, results: list[int]
    ) -> None:
        shape = self._activation, groups, slots, self._width
        self._kernel.launch(stream, slots * _WARP, *inputs, *shape, *results)
