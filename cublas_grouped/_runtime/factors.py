"""How the plans of a layer take its adapters' factors.

Training keeps them in float32. A plan rounds those itself, so that the call repeats without its
checks, and their gradients come straight from the accumulators.
"""

from typing import Any

from .._backends.common.passes import NarrowFactors
from .._core.dtypes import DType
from .._core.layer import FACTORS
from .._cuda.device import Device
from .checked import Input, dense_input


def factor_inputs(views: Any, wide_factors: tuple[int, ...]) -> dict[str, Input | None]:
    """Returns each factor's `Input` by its name. A product takes strides, but the pass does not."""
    inputs: dict[str, Input | None] = dict.fromkeys(FACTORS)
    for name in FACTORS:
        if view := getattr(views, name):
            inputs[name] = dense_input(view, None, None) if wide_factors else Input(view.pointer)
    return inputs


def factor_rounding(
    device: Device, dtype: DType, wide_factors: tuple[int, ...]
) -> NarrowFactors | None:
    """Returns the pass that rounds the factors, if they need it."""
    return NarrowFactors(device, dtype, wide_factors) if wide_factors else None
