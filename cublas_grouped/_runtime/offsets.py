"""The plan that turns a caller's sizes into the offsets which all of a layer's kernels read."""

import ctypes
from functools import partial
from typing import Any

from .._arrays.library import Call
from .._backends.common.sizes import SizesCheck
from .._core.dtypes import INT32
from .._core.problem import Product
from .._core.spec import Spec
from .._cuda.device import Device
from .._cuda.stream import Stream
from . import ragged
from .checked import CheckedCall, Input, Output
from .planning import Launches, LaunchPlan


def _copy(length: int, rows: int, packed: bytes, offsets: int, stream: Stream | None) -> None:
    """Puts offsets in their place that the host has made and checked already."""
    if stream is None:
        ctypes.memmove(offsets, packed, len(packed))
    else:
        stream.upload(packed, to=offsets)


class OffsetsPlan(LaunchPlan):
    """Has a kernel check and add up sizes that lie on the GPU."""

    def __init__(self, product: Product, device: Device | None) -> None:
        self._product, self._device = product, device

    def backends(self, length: int) -> set[str]:
        return set()

    def prepare(self) -> Launches:
        if not (self._device and self._product.has_sizes_on_gpu):
            return Launches.always(_copy)
        check = SizesCheck(self._product, self._device)
        return Launches.always(lambda length, rows, *rest: check.launch(length, *rest))


def checked_call(call: Call, product: Product, spec: Spec, given_sizes: Any) -> CheckedCall:
    """Describes the call, given a product that has its rows and its sizes, and no columns."""
    return CheckedCall(
        call,
        (OffsetsPlan, ragged.key_of(product, spec.backend)),
        partial(OffsetsPlan, product),
        product.length,
        [Input(product.a.pointer, 0, 1), ragged.sizes_input(product, spec, given_sizes)],
        [Output((product.groups + 1,), INT32)],
    )
