"""The operations. Each is stated once, for every array library and framework: see `Operation`."""

from .grouped import GROUPED
from .operation import Operation
from .ragged import RAGGED
from .scaled import DEQUANTIZE_ROWS, QUANTIZE_ROWS, SCALED
from .summed import SUMMED

__all__ = ["GROUPED", "OPERATIONS", "RAGGED", "SCALED", "SUMMED"]

OPERATIONS: tuple[Operation, ...] = (
    RAGGED,
    GROUPED,
    SUMMED,
    SCALED,
    QUANTIZE_ROWS,
    DEQUANTIZE_ROWS,
)
