"""The operations. Each is stated once, for every array library and framework: see `Operation`."""

from .grouped import GROUPED
from .operation import Operation
from .ragged import RAGGED
from .scaled import DEQUANTIZE_ROWS, QUANTIZE_ROWS, SCALED

__all__ = ["GROUPED", "OPERATIONS", "RAGGED", "SCALED"]

OPERATIONS: tuple[Operation, ...] = RAGGED, GROUPED, SCALED, QUANTIZE_ROWS, DEQUANTIZE_ROWS
