"""What a step has to state. A framework traces through it, and takes its word for the gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .._core.spec import Spec
from .operation import Arrays, Framework, Operation

Apply = Callable[[Operation, Arrays, Any], Sequence[Any]]


class Saved(NamedTuple):
    """All that a step's gradient has besides `dy`."""

    framework: Framework
    arrays: Arrays  # the first as it was `kept`
    operands: Sequence[Any]  # describe them as they were given
    wanted: Sequence[bool]
    spec: Spec


class Step(Protocol):
    """Operations between passes of the array library, with one result and a gradient of its own.

    Its arrays are those that may have gradients, and then integers.
    """

    def run(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any: ...

    def kept(self, first: Any) -> Any:
        """What `gradients` gets in place of the first array, which may be narrower."""

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        """Of each array but the integers. They have to be linear in `dy`."""


def run_plainly(step: Step, arrays: Arrays, spec: Spec) -> Any:
    """Unseen by any framework."""
    return step.run(lambda operation, *rest: operation.run(*rest), arrays, spec)
