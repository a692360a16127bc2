"""The operations. Each is stated once, for every array library and framework: see `Operation`."""

from .grouped import GROUPED
from .operation import Operation
from .ragged import RAGGED

__all__ = ["GROUPED", "OPERATIONS", "RAGGED"]

OPERATIONS: tuple[Operation, ...] = RAGGED, GROUPED
