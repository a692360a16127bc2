"""The portable kernel's tile shapes. None depends on the ragged length."""

from dataclasses import dataclass, replace

from .._cuda.device import Device
from .._dtypes import FLOAT32, FLOAT64, DType

_SCHEDULER_BYTES = 2176  # the rest of `Shared` in portable_gemm.cu
_RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, by CUDA for each block
_LEAST_STAGE_BYTES, _LARGE_STAGE_BYTES = 8 * 1024, 32 * 1024

# Blocks on a multiprocessor, by the registers that a thread's sums take. More would spill.
_BLOCKS = {128: 2, 64: 4, 32: 5, 16: 6}
_WIDE_BLOCKS = {64: 3, 32: 5, 16: 5}  # where the operands take many registers too


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    block_k: int
    warps: tuple[int, int, int]  # down, across, and along k
    stages: int
    blocks: int  # on a multiprocessor; it limits the registers
    math: str  # a struct in portable/warp_tile.cuh

    @property
    def threads(self) -> int:
        return 32 * self.warps[0] * self.warps[1] * self.warps[2]

    def shared_bytes(self, operand: DType) -> int:
        """As `Shared` lays it out."""
        stage = (self.rows + self.columns) * self.block_k * operand.size
        sums = self.warps[2] * self.rows * (self.columns + 8) * max(operand.size, 4)
        return max(self.stages * stage, sums) + _SCHEDULER_BYTES

    def resident(self, operand: DType, device: Device) -> int:
        """The blocks that a multiprocessor really holds."""
        block_bytes = self.shared_bytes(operand) + _RESERVED_BYTES
        return min(self.blocks, device.multiprocessor_shared_bytes // block_bytes)


def _power_of_two(extent: int, least: int, most: int) -> int:
    return max(min(1 << (extent - 1).bit_length(), most), least)


def _warps(height: int, width: int, warps: int) -> tuple[int, int, int]:
    """Halves the longer side until a warp has 32 × 32. The warps left over divide k."""
    down = across = 1
    while down * across < warps and max(height // down, width // across) > 32:
        if height // down > width // across:
            down *= 2
        else:
            across *= 2
    return down, across, warps // (down * across)


def choose(
    operand: DType, tf32: bool, rows: int | None, columns: int, k: int | None, device: Device
) -> Tile:
    """The ragged axis is given as None."""
    math = "TensorCores"
    if operand is FLOAT32 and not tf32:
        math = "Float64Cores" if device.is_like_h100 else "FloatUnits"
    in_float64 = operand is FLOAT64 or math == "Float64Cores"

    height, width = _power_of_two(rows or 128, 16, 128), _power_of_two(columns, 16, 128)
    if in_float64 and min(height, width) >= 64:
        height = width = 64
    elif math == "FloatUnits" and height == width == 128:
        width = 64
    # 16-bit operands may have to be loaded synchronously, which takes more warps to hide.
    has_eight_warps = operand.size == 2 and height == width == 128
    warps = _warps(height, width, 8 if has_eight_warps else 4)

    # Narrow tiles wait on memory, which is best read in whole cache lines.
    block_k = 64 if operand.size == 2 and k is not None and not has_eight_warps else 32
    while (height + width) * block_k * operand.size < _LEAST_STAGE_BYTES:
        block_k *= 2
    least_k = max(warps[2] * (16 if operand.size == 2 else 8), 16)
    block_k = _power_of_two(k or block_k, least_k, block_k)

    sums = height * width * warps[2] // 128 * (2 if in_float64 else 1)
    blocks = (_WIDE_BLOCKS if in_float64 or math == "FloatUnits" else _BLOCKS)[max(sums, 16)]
    if height == width == 64:  # with a ragged k, each further block is one more piece to add up
        blocks = 3 if k is None else 4

    # Other blocks hide a block's waits better than more stages do.
    is_large = (height + width) * block_k * operand.size >= _LARGE_STAGE_BYTES
    stages = 2 if (is_large if k is None else k <= 2 * block_k) else 4
    tile = Tile(height, width, block_k, warps, stages, blocks, math)
    while tile.stages > 2 and tile.resident(operand, device) < min(blocks, 4):
        tile = replace(tile, stages=tile.stages - 1)
    return replace(tile, blocks=tile.resident(operand, device))
