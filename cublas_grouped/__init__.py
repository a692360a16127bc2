"""Grouped GEMM: many matrix products of different sizes in one call."""

from ._api import grouped_gemm, plan, ragged_matmul
from ._errors import BackendError
from ._introspection import capabilities, explain
from ._plan import Plan

__all__ = [
    "BackendError",
    "Plan",
    "capabilities",
    "explain",
    "grouped_gemm",
    "plan",
    "ragged_matmul",
]
__version__ = "0.1.0"
