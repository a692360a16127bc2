"""What a backend has to offer, and the helpers that several share."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..._core.activation import Activation
from ..._core.columns import Column
from ..._core.dtypes import DType
from ..._core.pairs import Pairs, Values
from ..._core.problem import Form, Product
from ..._cuda.device import Device
from ..._cuda.stream import Stream

# Takes `Product.arguments()` and a Stream, or on the host None. It serves every product with the
# same types, layouts, fixed axes and alignment.
Launch = Callable[..., None]

# Takes the values of its own pairs. It has to `enqueue` its work, so that a `Plan` can repeat it.
ListLaunch = Callable[[Values, Any], None]


class Copy(NamedTuple):
    """Names an array of a ragged product that a backend cannot use in place, and says why."""

    role: str  # "a", "b", "bias" or "out"
    dtype: DType
    reason: str


class ListCopy(NamedTuple):
    """Holds the matrices of one role that a backend cannot use in place, for one reason."""

    role: int
    where: Column
    dtype: DType  # of the copies
    reason: str


class RaggedMethod(Protocol):
    """States how a backend runs ragged products.

    Only `prepare` may touch the GPU, which is current by then.
    """

    def unsupported_reason(self, product: Product, device: Device) -> str | None: ...

    def copies(self, product: Product) -> list[Copy]:
        """Returns the operands that it would not use in place."""

    def prepare(self, product: Product, device: Device) -> Launch: ...


class FusedMethod(Protocol):
    """States how a backend fuses other work into a layer's products."""

    def activates(self, product: Product, activation: Activation) -> bool: ...

    def pays_to_gather(self, form: Form, columns: int) -> bool:
        """Returns whether gathering beats a sorted copy, in a layer whose h has those columns."""

    def gathers(self, product: Product) -> bool:
        """Returns whether it can read the `gathered` operand."""

    def adds_terms(self, product: Product) -> bool:
        """Returns whether it can add any `low_rank` term to its sums, and any second stack's."""

    def prepare(self, product: Product, device: Device) -> Any:
        """Returns a `RaggedLaunch`, whose `fused` method runs the product."""


class ListMethod(Protocol):
    """States how a backend runs lists."""

    def unsupported_reason(self, pairs: Pairs, device: Device) -> str | None: ...

    def copies(self, pairs: Pairs) -> list[ListCopy]:
        """Returns what it would not use in place."""

    def prepare(self, pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
        """Returns the pairs' launch. `is_reused` says that host time spent now does not count."""


def launch_of(product: Product, run: Callable[[Product, Stream], None]) -> Launch:
    """Returns the launch of a backend that has nothing to prepare, and takes a whole product each
    time.
    """
    template = product.bind(*product.arguments())  # which keeps no array alive
    return lambda *arguments: run(template.bind(*arguments[:-1]), arguments[-1])
