"""The backends, none of which imports another, and the helpers that they share."""

from collections.abc import Callable
from typing import Protocol

from .._cuda.device import Device
from .._cuda.stream import Stream
from .._pairs import Pairs, Values
from .._problem import Product
from .staging import Copy


class Method(Protocol):
    """Runs ragged products. Only `prepare` may touch the GPU, which is current by then."""

    READS_SIZES_BACK: bool

    def copies(self, product: Product) -> list[Copy]:
        """The operands that it would not use in place."""

    def prepare(self, product: Product, device: Device) -> Callable[[Product, Stream], None]:
        """The launch, which also serves every other product with the same `_dispatch._key`."""


class GpuBackend(Method, Protocol):
    """A module with these names."""

    def fault(self, device: Device) -> str | None:
        """Why it cannot run anything on the device."""

    def refusal(self, product: Product, device: Device) -> str | None:
        """Why it cannot run this ragged product."""


class ListBackend(Protocol):
    """The same for lists."""

    def refusal(self, pairs: Pairs, device: Device) -> str | None: ...

    def copies(self, pairs: Pairs, values: Values) -> list[tuple[int, Copy]]:
        """Each with its pair's position in the list."""

    def prepare(self, pairs: Pairs, device: Device) -> Callable[[Values, Stream], None]:
        """The launch has to `enqueue` its work, so that a plan can repeat it."""
