"""The portable kernel's tile shapes. None depends on the ragged length."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

from ..._core.dtypes import COMPLEX, DOUBLES, Arithmetic, DType, accumulator
from ..._core.problem import round_up
from ..._cuda.device import Device
from ..._quant.formats import UNIT, Format

_SCHEDULER_BYTES = 2176  # the rest of `Shared` in portable_gemm.cu
_RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, by CUDA for each block
_LEAST_STAGE_BYTES, _LARGE_STAGE_BYTES = 8 * 1024, 32 * 1024

# Blocks on a multiprocessor, by the registers that a thread's sums take. More would spill.
_BLOCKS = {128: 2, 64: 4, 32: 5, 16: 6}
_WIDE_BLOCKS = {64: 3, 32: 5, 16: 5}  # where the operands take many registers too


class Warps(NamedTuple):
    """Says how many of a block's warps lie along each axis of its tile."""

    down: int
    across: int
    in_k: int


@dataclass(frozen=True)
class Tile:
    """Describes the part of a product that one block multiplies, and how it does so."""

    operand: DType
    rows: int
    columns: int
    block_k: int
    warps: Warps
    stages: int
    blocks: int  # on a multiprocessor; it limits the registers
    math: str  # a class in portable/warp_tile.cuh
    gathers: bool = False  # which takes a word of shared memory for each row
    panels: int = 1  # of b: two for a gate in halves
    format: Format | None = None  # of b, if it is quantized
    is_transposed: bool = False  # its slices then lie along k
    fetches_ahead: bool = False  # see portable/block_tile.cuh

    def __hash__(self) -> int:
        return self.rows + self.columns  # a list looks its kernel up by the tile, at every call

    @property
    def threads(self) -> int:
        return 32 * self.warps.down * self.warps.across * self.warps.in_k

    @property
    def shared_bytes(self) -> int:
        """The shared memory of a block, as the kernel's `Shared` lays it out."""
        a, b = (side * self.block_k * self.operand.size for side in (self.rows, self.columns))
        if self.format:
            slices, units = self.columns // self.panels // UNIT, self.block_k // UNIT
            header = 0
            if self.is_transposed:
                slices, units, header = units, slices, self.format.header_bytes
            run = units * (self.format.unit_bytes + self.format.header_step) + header
            b = self.panels * round_up(slices * round_up(run, 64), 128)
        stages: int = self.stages * (a + b)
        sums = self.warps.in_k * self.rows * (self.columns + 8) * accumulator(self.operand).size
        return max(stages, sums) + _SCHEDULER_BYTES + 4 * self.rows * self.gathers

    def resident(self, device: Device) -> int:
        """Returns the blocks that a multiprocessor really holds."""
        block_bytes = self.shared_bytes + _RESERVED_BYTES
        return min(self.blocks, device.multiprocessor_shared_bytes // block_bytes)

    def fitted(self, device: Device) -> "Tile":
        """Returns the tile with fewer stages, and then fewer blocks, until they fit."""
        tile = self
        while tile.stages > 2 and tile.resident(device) < min(self.blocks, 4):
            tile = replace(tile, stages=tile.stages - 1)
        return replace(tile, blocks=tile.resident(device))

    def gathering(self, device: Device) -> "Tile":
        tile = replace(self, gathers=True)
        return replace(tile, blocks=tile.resident(device))

    def for_all_of(self, k: int, device: Device) -> "Tile":
        """Returns the tile with one more stage, if all of `k` is then on its way at once."""
        deeper = replace(self, stages=self.stages + 1)
        is_one_short = (self.stages - 1) * self.block_k < k <= self.stages * self.block_k
        if is_one_short and deeper.resident(device) >= max(self.blocks - 1, 2):
            return replace(deeper, blocks=deeper.resident(device))
        return self

    def macros(self, result: DType) -> dict[str, object]:
        """Returns the macros that portable/block_tile.cuh needs."""
        down, across, in_k = self.warps
        chosen: dict[str, object] = {
            "HALVES": self.panels - 1,
            "FETCHES_AHEAD": int(self.fetches_ahead),
        }
        chosen["FORMAT"] = self.format and self.format.name
        return {name: value for name, value in chosen.items() if value} | dict(
            OPERAND=self.operand, RESULT=result, MATH=self.math,
            TILE_ROWS=self.rows, TILE_COLUMNS=self.columns, BLOCK_K=self.block_k,
            WARPS_DOWN=down, WARPS_ACROSS=across, WARPS_IN_K=in_k, STAGES=self.stages,
            BLOCKS=self.blocks, SHARED_BYTES=self.shared_bytes,
        )  # fmt: skip


def _power_of_two(extent: int, least: int, most: int) -> int:
    return max(min(1 << (extent - 1).bit_length(), most), least)


def _warps(height: int, width: int, warps: int, area: int) -> Warps:
    """Halves the longer side down to `area`, and 32 a side. The warps left over divide k."""
    down = across = 1
    while down * across < warps:
        rows, columns = height // down, width // across
        if max(rows, columns) <= 32 and rows * columns <= area:
            break
        if rows > columns:
            down *= 2
        else:
            across *= 2
    return Warps(down, across, warps // (down * across))


def _math(arithmetic: Arithmetic, device: Device) -> str:
    if arithmetic.has_wgmma:
        return "TensorCores"
    return "Float64Cores" if arithmetic.operand in DOUBLES or device.is_like_h100 else "FloatUnits"


@lru_cache(maxsize=256)
def choose(
    arithmetic: Arithmetic, rows: int | None, columns: int, k: int | None, device: Device
) -> Tile:
    """Returns the tile for dense matrices of these extents. The ragged axis is given as None."""
    operand = arithmetic.operand
    math, is_complex = _math(arithmetic, device), operand in COMPLEX
    in_float64 = math == "Float64Cores"

    height, width = _power_of_two(rows or 128, 16, 128), _power_of_two(columns, 16, 128)
    if is_complex:  # its sums take twice the registers
        height = min(height, 64)
        width = min(width, 32 if height == 64 else 64)
    elif in_float64 and min(height, width) >= 64:
        height = width = 64
    elif math == "FloatUnits" and height == width == 128:
        width = 64
    # 16-bit operands may have to be loaded synchronously, which takes more warps to hide.
    has_eight_warps = operand.size == 2 and height == width == 128
    warps = _warps(height, width, 8 if has_eight_warps else 4, 512 if is_complex else 1024)

    # Narrow tiles wait on memory, which is best read in whole cache lines.
    step_bytes = (height + width) * operand.size  # in a stage, for each k
    block_k = 64 if operand.size == 2 and k is not None and not has_eight_warps else 32
    block_k = 16 if operand.size == 16 else block_k
    while block_k * step_bytes < _LEAST_STAGE_BYTES:
        block_k *= 2
    least_k = max(warps.in_k * (16 if operand.size == 2 else 8), 16)
    block_k = _power_of_two(k or block_k, least_k, block_k)

    sums = height * width * warps.in_k // 128 * (2 if in_float64 else 1)
    blocks = (_BLOCKS if math == "TensorCores" else _WIDE_BLOCKS)[max(sums, 16)]
    if is_complex:
        blocks = 3
    elif height == width == 64:  # with a ragged k, each further block is one more split to add up
        blocks = 3 if k is None else 4

    # Other blocks hide a block's waits better than more stages do.
    is_large = block_k * step_bytes >= _LARGE_STAGE_BYTES
    stages = 2 if (is_large if k is None else k <= 2 * block_k) else 4
    return Tile(operand, height, width, block_k, warps, stages, blocks, math).fitted(device)


def decoding(
    operand: DType, format: Format, short_k: int | None, panels: int, device: Device,
    is_transposed: bool = False,
) -> Tile:  # fmt: skip
    """Returns the tile for quantized weights.

    A panel has whole slices, and a warp's step is a unit.

    `short_k` is the block of k of a short tile, and None asks for a tall one.
    """
    kind = partial(
        Tile,
        operand,
        math="DecodingCores",
        panels=panels,
        format=format,
        is_transposed=is_transposed,
    )
    if short_k is None:
        return kind(128, 128, UNIT, Warps(2, 4, 1), 4, 2).fitted(device)
    tile = kind(16, UNIT * panels, short_k, Warps(1, 2 * panels, 2), 2, 4 // panels).fitted(device)
    # A launch may start in what the one before it leaves free, and would then crowd there.
    while (deeper := replace(tile, stages=tile.stages + 1)).resident(device) == tile.blocks:
        tile = deeper
    return tile


def large(tile: Tile, device: Device) -> Tile:
    """Returns what replaces a 16-bit tile of 128 × 128, if its operands come 16 bytes at a time.

    Warps of 64 × 64 read a third less from shared memory, but are too few to hide any wait.
    """
    other = replace(tile, block_k=32, warps=Warps(2, 2, 1), stages=4, blocks=2, fetches_ahead=True)
    return other if other.gathering(device).blocks == 2 else tile
