"""The operations. Each is stated once, for every array library and framework: see `Operation`."""

from .gather import GATHER
from .grouped import GROUPED
from .layer import LAYER
from .layer_gradient import FIRST_GRADIENT, LAYER_GRADIENT
from .offsets import OFFSETS
from .operation import Operation
from .ragged import RAGGED
from .scaled import DEQUANTIZE_ROWS, QUANTIZE_ROWS, SCALED
from .summed import SUMMED

__all__ = [
    "FIRST_GRADIENT",
    "GATHER",
    "GROUPED",
    "LAYER",
    "LAYER_GRADIENT",
    "OFFSETS",
    "OPERATIONS",
    "RAGGED",
    "SCALED",
    "SUMMED",
]

OPERATIONS: tuple[Operation, ...] = (
    RAGGED,
    GROUPED,
    SUMMED,
    SCALED,
    QUANTIZE_ROWS,
    DEQUANTIZE_ROWS,
    GATHER,
    OFFSETS,
    LAYER,
    LAYER_GRADIENT,
    FIRST_GRADIENT,
)
