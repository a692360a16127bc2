"""Describes a ragged product's sizes to a kernel, and has it check them."""

from ctypes import c_uint64
from typing import Any

from ..._core.locks import new_lock
from ..._core.problem import HOST, Encoding, Product, View
from ..._cuda import bad_sizes
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..._cuda.stream import Stream
from . import Launch
from .structs import GroupSizes, Integers, Nesting


def _integers(view: View | None) -> Integers:
    """Describes a vector of integers, or one for each batch, but for its address."""
    if view is None or 0 in view.shape:
        return Integers()
    size, (batch_stride, stride) = view.dtype.size, (0, *view.strides)[-2:]
    load_bytes = size if view.is_aligned(size) else 1
    return Integers(0, stride, batch_stride, view.dtype.max_integer, size, load_bytes)


def group_sizes(product: Product) -> GroupSizes:
    """Describes a product's groups, but for their entries and addresses.

    A plain batch has no entries.
    """
    sizes, has_start = product.sizes, product.encoding == Encoding.OFFSETS
    count = sizes.shape[-1] if sizes else 0
    layout = GroupSizes(_integers(sizes), product.length, product.groups, count)
    layout.are_sums, layout.has_start = product.encoding != Encoding.SIZES, has_start
    if nesting := product.nesting:
        offset = product.group_offset
        on_gpu = _integers(offset if offset and offset.device != HOST else None)
        layout.nesting = Nesting(
            on_gpu, 0, nesting.batches, nesting.share, nesting.held, *nesting.steps
        )
        # Matrices past the last entry get empty groups, so that a ragged k writes them.
        layout.groups = count - has_start + (nesting.held if offset else 0)
    if product.group_range:
        layout.range_start = product.group_range.start
        layout.range_length = len(product.group_range)
    if sizes and product.reports_bad_sizes and layout.range_start == 0:  # once for all ranges
        layout.report_to = bad_sizes.record_address(sizes.device)
    return layout


def macros(product: Product) -> dict[str, Any]:
    """Returns the macros with which groups.cuh is built for this product."""
    switches = {"NESTED": product.nesting, "GROUP_RANGE": product.group_range}
    return {name: 1 for name, is_on in switches.items() if is_on}


class SizesCheck:
    """Launches check_sizes.cu on a product's sizes. Threads may share it."""

    def __init__(self, product: Product, device: Device) -> None:
        self._sizes, self._offsets, self._lock = group_sizes(product), c_uint64(), new_lock()
        kernel = Variant.of("check_sizes", **macros(product))
        self._launcher = Launcher(kernel, device, [self._sizes, self._offsets], 1, 32)

    def launch(self, length: int, entries: int, offsets: int, stream: Stream) -> None:
        """Reports bad sizes, and writes the clamped `offsets` unless that is null."""
        with self._lock:
            self._sizes.length, self._sizes.entries.data = length, entries
            self._offsets.value = offsets
            self._launcher.step(stream)


def prepare_check(product: Product, device: Device) -> Launch:
    """Returns a launch that only reports bad sizes, for a product with an empty result."""
    check = SizesCheck(product, device)

    def launch(length: int, a: Any, b: int, out: int, bias: int, entries: int, *rest: Any) -> None:
        check.launch(length, entries, 0, rest[-1])

    return launch
