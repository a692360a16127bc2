"""Draws lists of CuPy arrays so quickly that none has to be passed twice."""

from functools import cache
from typing import Any

import cupy
import numpy as np
import torch

from .case import DTYPES

rng = np.random.default_rng(0)
POOL = 1 << 25  # elements


@cache
def pool(dtype: str, purpose: str = "operands") -> Any:
    """Returns random numbers, of which all arrays of that type and purpose are views."""
    return cupy.from_dlpack(torch.randn(POOL, dtype=DTYPES[dtype], device="cuda"))


def _views(memory: Any, shapes: Any, starts: Any) -> list[Any]:
    places = zip(shapes.tolist(), (starts * 256 * memory.itemsize).tolist(), strict=True)
    return [cupy.ndarray(shape, memory.dtype, memory.data + start) for shape, start in places]


def random_arrays(shapes: Any, dtype: str) -> list[Any]:
    """Returns arrays of random numbers, which are aligned as if each had been allocated."""
    return _views(pool(dtype), shapes, rng.integers(0, (POOL - shapes.prod(1)) // 256))


def random_outputs(shapes: Any, dtype: str) -> list[Any]:
    """Returns arrays that overlap neither each other nor any of `random_arrays`."""
    spans = shapes.prod(1) // 256 + 1
    first = rng.integers(0, POOL // 256 - spans.sum())
    return _views(pool(dtype, "outputs"), shapes, first + spans.cumsum() - spans)


def random_shapes(count: int, smallest: int, largest: int) -> tuple[Any, Any]:
    """Returns the shapes of the left and of the right operands."""
    m, n, k = rng.integers(smallest, largest + 1, (3, count))
    return np.stack([m, k], 1), np.stack([k, n], 1)


def loop(lefts: Any, rights: Any) -> list[Any]:
    return [a @ b for a, b in zip(lefts, rights, strict=True)]
