"""Grouped GEMM: many matrix products of different sizes in one call."""

from ._api import grouped_gemm, ragged_matmul
from ._errors import BackendError
from ._introspection import capabilities, explain

__all__ = ["BackendError", "capabilities", "explain", "grouped_gemm", "ragged_matmul"]
__version__ = "0.1.0"
