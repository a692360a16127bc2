"""One product of a layer's plan, over its sorted slots."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from .._arguments.routed import SortedProduct
from .._backends import routed
from .._core.problem import Product
from .._core.spec import backend_for_gradients
from .._cuda.device import Device
from .._cuda.stream import Stream
from . import ragged
from .planning import Description


class Slots(NamedTuple):
    """Holds what all of a call's products have in common."""

    stream: Stream
    length: int
    offsets: int


class SortedProductPlan:
    """Decides whether a product can gather its tokens, and add its low-rank term, by itself.

    `h_columns` are the layer's, which say whether gathering pays. With none it always does.
    """

    def __init__(
        self, of: SortedProduct, top_k: int, h_columns: int, backend: str, device: Device | None,
        names: tuple[str, str] = ("a", "b"),
    ) -> None:  # fmt: skip
        self._of, self._device, (_, self._weights) = of, device, names
        self._plain = ragged.RaggedPlan(of.product, backend, device, names)
        self._adding_backend = self.gathering_backend = self._term = None
        if of.term:
            self._adding_backend = device and routed.adding_backend(of.with_term, device, backend)
            if not self._adding_backend:
                self._term = ragged.RaggedPlan(of.term, backend_for_gradients(backend), device)
        if of.role and device and not self._term:
            self._gathering = replace(of.with_term, gathered=of.role, top_k=top_k)
            self.gathering_backend = routed.gathering_backend(
                self._gathering, h_columns, device, backend
            )

    def describe(self, length: int) -> Description:
        """Returns what the product does, and says so if its term takes a pass over the result."""
        plain = self._plain.describe(length)
        if self._adding_backend:
            return replace(plain, backend=self._adding_backend)
        apart = [f"the adapter of {self._weights} is added by a product of its own"]
        return replace(plain, copies=[*plain.copies, *apart]) if self._term else plain

    def backends(self, length: int) -> set[str]:
        if self._adding_backend:
            return {self._adding_backend}
        return self._plain.backends(length) | (self._term.backends(length) if self._term else set())

    def prepare(self, may_gather: bool = False) -> Callable[..., None]:
        """Returns its launch. With an `order` that takes the tokens, and not their sorted rows.

        `low_rank` has the addresses of the term's narrow rows and of its factor.
        """
        of, device, on_tokens, adding = self._of, self._device, None, None
        assert device is not None
        if may_gather and self.gathering_backend:
            on_tokens = routed.prepare_fused(self.gathering_backend, self._gathering, device)
        if self._adding_backend:
            adding = routed.prepare_fused(self._adding_backend, of.with_term, device)
        else:
            plain = self._plain.shared_launches()
        term, alpha = self._term and self._term.shared_launches(), of.product.alpha

        def launch(
            slots: Slots, order: int, first: int, second: int, y: int, bias: int = 0,
            low_rank: tuple[int, int] | None = None,
        ) -> None:  # fmt: skip
            stream, count, offsets = slots
            a, b = (second, first) if of.is_swapped else (first, second)
            arguments = count, a, b, y, bias, offsets, 0, alpha, 0.0, stream
            if order and of.role:
                on_tokens.fused(order, 0, low_rank, *arguments)  # type: ignore[union-attr]
            elif adding:
                adding.fused(0, 0, low_rank, *arguments)
            else:
                plain.for_length(count)(*arguments)
                if term and low_rank:
                    term.for_length(count)(count, *low_rank, y, 0, offsets, 0, 1.0, 1.0, stream)

        return launch


def keys_of(products: list[SortedProduct], backend: str) -> tuple[object, ...]:
    """Returns all that the products' launches may depend on."""
    return tuple(
        (
            ragged.key_of(x.product, backend),
            x.product.alpha,
            x.term and ragged.key_of(x.term, backend),
        )
        for x in products
    )


def with_terms(products: list[SortedProduct]) -> list[Product]:
    """Returns each product that may be launched for these."""
    return [each for x in products for each in (x.product, x.term) if each]
