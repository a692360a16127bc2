"""The backends, none of which imports another, and the helpers that they share."""

from collections.abc import Callable
from typing import Protocol

from .._cuda.device import Device
from .._cuda.stream import Stream
from .._problem import Product
from .staging import Copy


class GpuBackend(Protocol):
    """A module with these names. Only `prepare` may touch the GPU, which is current by then."""

    READS_SIZES_BACK: bool

    def fault(self, device: Device) -> str | None:
        """Why it cannot run anything on the device."""

    def refusal(self, products: list[Product], device: Device) -> str | None:
        """Why it cannot run this problem."""

    def copies(self, products: list[Product]) -> list[Copy]:
        """The operands that it would not use in place."""

    def prepare(
        self, products: list[Product], device: Device
    ) -> Callable[[list[Product], Stream], None]:
        """The launch, which also serves every other problem with the same `_dispatch._key`."""
