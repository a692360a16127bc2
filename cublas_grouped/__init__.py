"""Grouped GEMM: many matrix products of different sizes in one call."""

from ._api.introspection import capabilities, explain
from ._api.plan import Plan
from ._api.products import grouped_gemm, plan, ragged_matmul
from ._api.quantized import QuantizedWeights, quantize
from ._arguments.blocks import Blocks
from ._core.errors import BackendError

__all__ = [
    "BackendError",
    "Blocks",
    "Plan",
    "QuantizedWeights",
    "capabilities",
    "explain",
    "grouped_gemm",
    "plan",
    "quantize",
    "ragged_matmul",
]
__version__ = "0.1.0"
