"""Grouped GEMM: many matrix products of different sizes in one call."""

from ._api import grouped_gemm, plan, ragged_matmul
from ._errors import BackendError
from ._introspection import capabilities, explain
from ._plan import Plan
from ._quantized import QuantizedWeights, quantize

__all__ = [
    "BackendError",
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
