"""One product of a layer's plan, over its sorted slots."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from .._arguments.routed import SortedProduct
from .._backends import routed
from .._backends.common import Launch
from .._core.problem import Product
from .._core.spec import backend_for_gradients
from .._cuda.device import Device
from .._cuda.stream import Stream
from . import ragged
from .planning import Description, Launches


class Slots(NamedTuple):
    """Holds what all of a call's products have in common."""

    stream: Stream
    length: int
    offsets: int


class SortedProductPlan:
    """Decides whether one kernel can gather a product's tokens, and add its further terms.

    `h_columns` are the layer's, which say whether gathering pays. With none it always does.
    """

    def __init__(
        self, of: SortedProduct, top_k: int, h_columns: int, backend: str, device: Device | None,
        names: tuple[str, str] = ("a", "b"),
    ) -> None:  # fmt: skip
        self._of, self._device, (_, self._weights) = of, device, names
        plain = of.by_stack or [of.product]
        self._plain = [ragged.RaggedPlan(each, backend, device, names) for each in plain]
        self._adding_backend = self.gathering_backend = self._term = None
        if device and (of.term or of.by_stack):
            self._adding_backend = routed.adding_backend(of.with_term, device, backend)
        if of.term and not self._adding_backend:
            self._term = ragged.RaggedPlan(of.term, backend_for_gradients(backend), device)
        if of.role and device and not self._term:
            self._gathering = replace(of.with_term, gathered=of.role, top_k=top_k)
            self.gathering_backend = routed.gathering_backend(
                self._gathering, h_columns, device, backend
            )

    def describe(self, length: int) -> Description:
        """Returns what the product does, and says so if its term takes a pass over the result."""
        plain = self._plain[0].describe(length)
        if self._adding_backend:
            return replace(plain, backend=self._adding_backend)
        apart = [f"the adapter of {self._weights} is added by a product of its own"]
        return replace(plain, copies=[*plain.copies, *apart]) if self._term else plain

    def backends(self, length: int) -> set[str]:
        if self._adding_backend:
            return {self._adding_backend}
        plans = filter(None, [*self._plain, self._term])
        return {name for plan in plans for name in plan.backends(length)}

    def prepare(self, may_gather: bool = False) -> Callable[..., None]:
        """Returns its launch. With an `order` that takes the tokens, and not their sorted rows.

        Weights in two stacks come as two addresses. `low_rank` has those of the term's narrow rows
        and of its factor.
        """
        of, device, on_tokens, adding = self._of, self._device, None, None
        assert device is not None
        if may_gather and self.gathering_backend:
            on_tokens = routed.prepare_fused(self.gathering_backend, self._gathering, device)
        if self._adding_backend:
            adding = routed.prepare_fused(self._adding_backend, of.with_term, device)
        elif of.by_stack:
            plain = Launches.always(_stack_by_stack(of.product, self._plain))
        else:
            plain = self._plain[0].shared_launches()
        term, is_swapped = self._term and self._term.shared_launches(), of.is_swapped
        alpha, beta = of.product.alpha, of.product.beta

        def launch(
            slots: Slots, order: int, first: int, second: Any, y: int, bias: int = 0,
            low_rank: tuple[int, int] | None = None,
        ) -> None:  # fmt: skip
            stream, count, offsets = slots
            a, b = (second, first) if is_swapped else (first, second)
            arguments = count, a, b, y, bias, offsets, 0, alpha, beta, stream
            if order and on_tokens:
                on_tokens.fused(order, 0, low_rank, *arguments)
            elif adding:
                adding.fused(0, 0, low_rank, *arguments)
            else:
                plain.for_length(count)(*arguments)
                if term and low_rank:
                    term.for_length(count)(count, *low_rank, y, 0, offsets, 0, 1.0, 1.0, stream)

        return launch


def _stack_by_stack(whole: Product, plans: list[ragged.RaggedPlan]) -> Launch:
    """Returns the launch of a product with two stacks, as a plain product with each.

    The whole's rows and result are temporaries, so the pointers of its parts count from null.
    """
    first_bias = whole.bias.pointer if whole.bias else 0
    parts = [(plan.product, plan.shared_launches()) for plan in plans]

    def launch(
        count: int, rows: int, stacks: tuple[int, int], y: int, bias: int, offsets: int, *rest: Any
    ) -> None:
        for (part, launches), stack in zip(parts, stacks, strict=True):
            own_bias = bias + part.bias.pointer - first_bias if part.bias else 0
            arrays = rows + part.a.pointer, stack, y + part.out.pointer, own_bias, offsets
            launches.for_length(count)(count, *arrays, 0, part.alpha, part.beta, rest[-1])

    return launch


def keys_of(products: list[SortedProduct], backend: str) -> tuple[object, ...]:
    """Returns all that the products' launches may depend on."""
    return tuple(
        (
            ragged.key_of(x.product, backend),
            x.product.alpha,
            x.term and ragged.key_of(x.term, backend),
            *(ragged.key_of(each, backend) for each in x.by_stack),
        )
        for x in products
    )


def with_terms(products: list[SortedProduct]) -> list[Product]:
    """Returns each product that may be launched for these."""
    return [each for x in products for each in (*(x.by_stack or [x.product]), x.term) if each]
