"""States what a plan has to offer. A plan holds every decision about how a call runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._backends.common import Launch
from .._core.problem import Product
from .._cuda import driver
from .._cuda.device import Device
from . import cache
from .arena import Arena


class Launches(NamedTuple):
    """Holds a plan's launches for a short ragged axis and for a long one.

    Both are built at once, so that no later length has to wait for a compiler.
    """

    short_length: float
    short: Launch
    long: Launch

    @classmethod
    def always(cls, launch: Launch) -> "Launches":
        return cls(-1, launch, launch)

    def for_length(self, length: int) -> Launch:
        return self.short if length <= self.short_length else self.long


@dataclass(frozen=True)
class Description:
    """Says, for `explain`, what a plan does in one call."""

    backend: str
    refused: dict[str, str]  # each refusing backend's reason
    copies: Sequence[str] = ()
    reads_back: bool = False  # the host waits for sizes from the GPU
    helpers: Sequence[str] = ()  # other backends, each with its share
    cublas_calls: Sequence[str] = ()
    traced_backends: frozenset[str] = frozenset()  # that would run it if JAX traced it


class Temporaries(NamedTuple):
    """Says what a sequence of launches may need scratch memory for, on any GPU."""

    arena: Arena[Any]
    products: Sequence[Product]  # whose backends may borrow some of their own


class LaunchPlan(ABC):
    """Decides as it is made, and builds nothing until `prepare`. So `explain` can read it."""

    @abstractmethod
    def backends(self, length: int) -> set[str]:
        """Returns the backends that multiply in a call of that ragged length."""

    @abstractmethod
    def prepare(self) -> Launches:
        """Builds the kernels. The GPU is current by then, and the result keeps no array alive."""

    def describe(self, length: int) -> Description:
        """Returns what a call of that ragged length does. Only public calls have a description."""
        raise NotImplementedError


MakePlan = Callable[[Device | None], LaunchPlan]


def launches_of(key: object, make_plan: MakePlan, device: Device | None) -> Launches:
    """Returns the launches that the cache has under the `key`, or else makes and keeps them.

    A key of None says that they are as quickly made as found.
    """
    launches: Launches | None = cache.find(key)
    if launches is None:
        plan = make_plan(device)
        if device is None:
            launches = plan.prepare()
        else:
            with driver.context(device.index):
                launches = plan.prepare()
        if key is not None:
            cache.add(key, launches)
    return launches
