"""Converts FP8 weights as JAX's pytree had them in commit 296675f, which users may have stored.

A slice was then its units end to end. Each had its codes in the order of the threads that decode
them, and then its 16 bytes of scale. Today the scales come first, and the codes are in `Cores`.
See _kernels/formats.cuh.
"""

from typing import Any

import numpy as np

from .formats import FP8, UNIT, Quantization

_CODE_BYTES = UNIT * UNIT
_UNIT_BYTES = _CODE_BYTES + FP8.header_step


def is_first_leaf(leaf: Any, layout: Quantization) -> bool:
    """Returns whether a leaf holds FP8 weights in the old layout, and so has to be `converted`.

    The shape alone tells the two layouts apart. Today's always pads its scales, so its slices are
    longer than the old one's.
    """
    shape = layout.slices, layout.units * _UNIT_BYTES
    return layout.format is FP8 and getattr(leaf, "shape", ())[-2:] == shape


def converted(leaf: Any, layout: Quantization, xp: Any) -> Any:
    """Returns today's leaf with the same codes and scales. `xp` is `numpy` or `jax.numpy`."""
    slices = leaf.shape[:-1]
    units = leaf.reshape(*slices, layout.units, _UNIT_BYTES)
    scales = units[..., _CODE_BYTES:].reshape(*slices, layout.units * FP8.header_step)
    padding = [(0, 0)] * len(slices) + [(0, layout.header_bytes - scales.shape[-1])]
    codes = units[..., _places_of_codes()].reshape(*slices, layout.units * _CODE_BYTES)
    return xp.concatenate([xp.pad(scales, padding), codes], -1)


def _places_of_codes() -> Any:
    """Returns where each of a unit's codes was, in today's order."""
    eight_columns, sixteen_k, in_eight, in_sixteen = np.indices((8, 4, 8, 16)).reshape(4, -1)
    column, k = 8 * eight_columns + in_eight, 16 * sixteen_k + in_sixteen
    thread = column // 16 * 32 + column % 8 * 4 + k % 8 // 2
    in_thread = k // 8 * 4 + column // 8 % 2 * 2 + k % 2  # which has two vectors of 16 bytes
    return (in_thread // 16 * 128 + thread) * 16 + in_thread % 16
