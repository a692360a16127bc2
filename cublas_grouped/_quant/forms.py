"""The forms between which weights are converted. Their arrays have the groups first."""

from typing import Any, NamedTuple

import numpy as np

from .._core.dtypes import UINT8, DType
from .._core.problem import View, round_up
from .formats import Block, Quantization

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each column in one of AWQ's words


class Plain(NamedTuple):
    """Holds weights as (G, K, N) numbers."""

    values: View


class Checkpoint(NamedTuple):
    """Holds weights in the layout of `to_packed`."""

    data: View
    scales: View


class Repacked(NamedTuple):
    """Holds weights in the layout that our kernels read, which is C-contiguous. See formats.cuh."""

    memory: View


class Codes(NamedTuple):
    """Holds one matrix's codes in lines along k, one for each column.

    Each code has its low bits first.

    AWQ's lines run along the columns, and a word has the columns 0, 2, 4, 6, 1, 3, 5 and 7.
    """

    data: Any  # bytes, as (line, word, byte): a view, or a NumPy array
    bits: int  # that a code takes: 4 or 8
    flip: int = 0  # bits to invert, which makes a signed byte count from the middle
    is_awq: bool = False


class Coded(NamedTuple):
    """Holds one matrix, with no axis of groups.

    All but its codes are NumPy arrays, columns first.
    """

    codes: Codes
    scales: Any  # float32
    zeros: Any = None  # the codes that stand for zero, one for each scale
    factors: Any = None  # (N, 2): what a column's scales are multiplied by, and then divided by

    def regridded(self, k: int, n: int, old: Block, new: Block) -> "Coded":
        """Returns the matrix with a scale for each `new` block, which is that of the block's first
        weight.
        """
        down, across = (
            np.arange(0, extent, step) // (extent + 1 if before < 0 else before)
            if step > 0
            else np.zeros(1, int)
            for extent, before, step in zip((k, n), old, new, strict=True)
        )
        scales, zeros = (
            x if x is None else x[np.ix_(across, down)] for x in (self.scales, self.zeros)
        )
        return self._replace(scales=scales, zeros=zeros)


Weights = Plain | Checkpoint | Repacked


def stand_in(memory: View, layout: Quantization, dtype: DType) -> View:
    """Returns the weights as they would lie once dequantized to scratch, but at the address of
    `memory`.
    """
    pitch = round_up(layout.n * dtype.size, 16)
    shape, strides = (memory.shape[0], layout.k, layout.n), (layout.k * pitch, pitch, dtype.size)
    return View(memory.array, memory.pointer, shape, strides, dtype, memory.device)


def memory_of(b: View, layout: Quantization) -> View:
    """Undoes `stand_in`."""
    shape = b.shape[0], *layout.shape
    return View.contiguous(b.array, b.pointer, shape, UINT8, b.device)
