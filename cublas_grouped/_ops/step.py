"""What a step has to state. A framework traces through it, and takes its word for the gradient."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._arrays.namespaces import Namespace
from .._core.dtypes import name_of
from .._core.spec import Spec
from .operation import Arrays, Operation, Saved

Apply = Callable[[Operation, Arrays, Any], Sequence[Any]]


class Step(Protocol):
    """States operations between passes of the array library, with one result and a gradient of its
    own.

    Its arrays are those that may have gradients, and then integers.
    """

    def forward(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any:
        """Returns the result, and has `apply` run each operation."""

    def kept(self, first: Any) -> Any:
        """Returns what `gradients` gets in place of the first array, which may be narrower."""

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        """Returns the gradient of each array but the integers. They have to be linear in `dy`."""


class Untraced:
    """Stands for a framework where none is watching. Its arrays are real, and of one library."""

    conjugates = False

    def __init__(self, ns: Namespace) -> None:
        self._ns, self.xp = ns, ns.xp

    def apply(self, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
        return operation.run(arrays, spec)

    def compose(self, step: Step, arrays: Arrays, spec: Any) -> Any:
        return step.forward(self.apply, arrays, spec)

    def cast(self, x: Any, dtype: Any) -> Any:
        return self._ns.cast(x, name_of(dtype))

    def ones(self, shape: tuple[int, int], like: Any) -> Any:
        return self._ns.ones(shape, like)

    def max(self, first: int, second: int) -> int:
        return max(first, second)
