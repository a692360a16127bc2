"""The formats of quantized weights, and their layout in memory. See _kernels/formats.cuh."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._core.dtypes import FLOAT32, UINT8, DType

UNIT, UNIT_THREADS, THREAD_CODES = 64, 128, 32
ALL_K = 1 << 31

# The moves of _kernels/decoders.cuh, on words that hold the numbers of their own bits. Each
# function gives the numbers of the bits of one pair's two codes, from the lowest up.

_BITS = np.arange(32)


def _select(mask: int, first: Any, second: Any) -> Any:
    return np.where(mask >> _BITS % 16 & 1, first, second)


def _masked(mask: int, word: Any) -> Any:
    return word[mask >> _BITS % 16 & 1 == 1]


def _fp8_pair(pair: int) -> Any:
    return 16 * pair + _BITS[:16]


def _fp6_pair(pair: int) -> Any:
    x, y, z = (32 * (pair // 8 * 3 + i) + _BITS for i in range(3))
    rest = _select(0x8007, np.roll(x, 4), _select(0x0078, np.roll(y, -8), np.roll(z, -4)))
    return _masked(0x83E0, np.roll((x, y, z, rest)[pair % 8 // 2], pair % 2 * 5))


def _fp4_pair(pair: int) -> Any:
    word = 32 * (pair // 4) + _BITS
    placed = *(np.roll(word, by) for by in (6, 2, -4)), _select(0x0040, np.roll(word, -8), word)
    return _masked(0x81C0, placed[pair % 4])


def _int4_pair(pair: int) -> Any:
    return _masked(0x000F, np.roll(32 * (pair // 4) + _BITS, -4 * (pair % 4)))


@dataclass(frozen=True, eq=False)
class Format:
    """Describes a layout in memory.

    Several blocks of one public format may share it, or have one each.
    """

    name: str
    element: Any  # the type of a code in ml_dtypes, or None for an integer
    bits: int
    pair_bits: Callable[[int], Any]
    scale: DType  # as it is stored. A byte is an exponent, or with factors an e4m3.
    scale_columns: int
    scale_k: int
    header_bytes: int
    unit_scale_bytes: int
    has_zeros: bool = False
    has_factors: bool = False
    is_k_major: bool = False  # its codes lie as FP8 arithmetic reads them, in `Cores`
    header_step: int = 0  # bytes that each unit has in the header

    @property
    def block(self) -> "Block":
        """The weights that each stored scale covers."""
        return -1 if self.scale_k == ALL_K else self.scale_k, self.scale_columns

    @property
    def public_name(self) -> str:
        return next(name for name in BLOCKS if self.name.startswith(name))

    @cached_property
    def values(self) -> Any:
        """The value of each code. An integer's counts from the middle one."""
        codes = np.arange(1 << self.bits, dtype=np.uint8)
        if self.element is None:
            return codes.astype(np.float32) - (1 << self.bits - 1)
        return codes.view(self.element).astype(np.float32)

    @property
    def unit_bytes(self) -> int:
        return UNIT * UNIT * self.bits // 8 + self.unit_scale_bytes

    @cached_property
    def moves(self) -> list[tuple[int, int, int, int]]:
        """Where a thread's codes lie, as (code, word, shift, mask).

        The bits of a code's `mask` lie `shift` places up that word.
        """
        masks: defaultdict[tuple[int, int, int], int] = defaultdict(int)
        places = np.concatenate([self.pair_bits(pair) for pair in range(THREAD_CODES // 2)])
        for (code, bit), place in np.ndenumerate(places.reshape(THREAD_CODES, self.bits)):
            masks[code, int(place) // 32, int(place) % 32 - bit] |= 1 << bit
        return [(*where, mask) for where, mask in masks.items()]


FP8 = Format(
    "fp8_e4m3_blocks", ml_dtypes.float8_e4m3fn, 8, _fp8_pair, FLOAT32, 128, 128, 0, 0,
    is_k_major=True, header_step=16,
)  # fmt: skip
FP6 = Format("fp6_e3m2", ml_dtypes.float6_e3m2fn, 6, _fp6_pair, FLOAT32, 1, ALL_K, 4 * UNIT, 0)
MXFP4 = Format("mxfp4", ml_dtypes.float4_e2m1fn, 4, _fp4_pair, UINT8, 1, 32, 0, 2 * UNIT)
NVFP4 = replace(
    MXFP4,
    name="nvfp4",
    scale_k=16,
    header_bytes=8 * UNIT,
    unit_scale_bytes=4 * UNIT,
    has_factors=True,
)
PACKED = FP8, FP6, MXFP4  # those that `to_packed` has a layout for


def _by_column(stem: str, element: Any, bits: int, k: int, has_zeros: bool = False) -> Format:
    name, scale_bytes = f"{stem}_{k}{'_zeros' * has_zeros}", (4 + has_zeros) * UNIT * UNIT // k
    pair_bits = _fp8_pair if bits == 8 else _int4_pair
    return Format(name, element, bits, pair_bits, FLOAT32, 1, k, 0, scale_bytes, has_zeros)


FORMATS = {
    each.name: each
    for each in (
        *PACKED,
        NVFP4,
        *(_by_column("fp8_e4m3", FP8.element, 8, k) for k in (32, 64)),
        replace(_by_column("", FP8.element, 8, 64), name="fp8_e4m3_columns", is_k_major=True),
        *(
            _by_column(f"int{n}", None, n, k, has_zeros)
            for n, k, has_zeros in product((8, 4), (32, 64), (False, True))
        ),
    )
}

Block = tuple[int, int]  # the weights that share a scale, along K and N. A whole axis is -1.

# For each public format, those that `quantize` makes. The first is its default.
_GROUPS = (32, 1), (64, 1), (256, 1), (-1, -1)
BLOCKS: dict[str, tuple[Block, ...]] = {
    "fp8_e4m3": ((128, 128), (-1, 1), (128, 1), *_GROUPS),
    "fp6_e3m2": ((-1, 1),),
    "mxfp4": ((32, 1),),
    "nvfp4": ((16, 1),),
    "int8": ((-1, 1), (128, 1), *_GROUPS),
    "int4": ((128, 1), (-1, 1), *_GROUPS),
}


def format_for(name: str, block: Block, has_zeros: bool = False) -> Format:
    """Returns the layout for a public format with that block.

    Checkpoints may have more blocks than `quantize` makes.
    """
    is_fp8, (along_k, _) = name == FP8.public_name, block
    if (is_fp8 or name in FORMATS) and block == BLOCKS[name][0] and not has_zeros:
        return FP8 if is_fp8 else FORMATS[name]
    if is_fp8 and along_k == -1 and not has_zeros:
        return FORMATS["fp8_e4m3_columns"]
    stored = f"{name}_{64 if along_k < 0 or along_k % 64 == 0 else 32}{'_zeros' * has_zeros}"
    if stored not in FORMATS or not (along_k == -1 or (along_k > 0 and along_k % 32 == 0)):
        read = "-1 or a multiple of 32 along K" if f"{name}_32" in FORMATS else BLOCKS[name][0]
        zeros = " and zero points" * has_zeros
        raise ValueError(f"No kernel reads {name} with blocks of {block}{zeros}. They read {read}.")
    return FORMATS[stored]


class Quantization(NamedTuple):
    """Says how the (k, n) matrix of each group is quantized.

    It holds plain values, which frameworks can trace.
    """

    name: str
    k: int
    n: int

    @property
    def format(self) -> Format:
        if self.name not in FORMATS:  # only a stored program can name such a one
            raise ValueError(
                f"These weights are said to be in the layout {self.name!r}, which this release "
                "does not have. Load the weights, and export the program again."
            )
        return FORMATS[self.name]

    @property
    def slices(self) -> int:
        return -(-self.n // UNIT)

    @property
    def units(self) -> int:
        return max(-(-self.k // UNIT), 1)

    @property
    def header_bytes(self) -> int:
        steps = self.units * self.format.header_step
        return steps + 64 - steps % 64 if steps else self.format.header_bytes

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one group's bytes in memory."""
        return self.slices, self.header_bytes + self.units * self.format.unit_bytes

    @property
    def grid(self) -> tuple[int, int]:
        """How many scales are stored along the columns, and along k."""
        return self.scales_shape[0], (*self.scales_shape, 1)[1]

    # The rest is about `to_packed`, whose layouts are set out in docs/quantized.md.

    @property
    def stored_bits(self) -> int:
        """The bits that a code takes in `to_packed`.

        Blocks of 32 could not tell any other k, so such an MXFP4 code takes a byte.
        """
        return 8 if self.format is MXFP4 and self.k % 32 else self.format.bits

    @property
    def data_shape(self) -> tuple[int, ...]:
        if self.format is FP6:
            return self.k, -(-6 * self.n // 8)
        return (self.n, self.k // 32, 16) if self.stored_bits == 4 else (self.n, self.k)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        format = self.format
        columns = -(-self.n // format.scale_columns)
        return (columns,) if format is FP6 else (columns, -(-self.k // format.scale_k))
