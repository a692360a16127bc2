"""What an operation has to state, and what a framework lends it to state that with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

Arrays = Sequence[Any]  # flat, by role, with None for those that are absent
Result = tuple[tuple[int, ...], str]  # a shape, and a type's name


class Operand(NamedTuple):
    """What a gradient has to know about an array, whether or not its values were kept."""

    shape: tuple[int, ...]
    dtype: Any
    is_transposed: bool = False  # in memory, and so its gradient has to be too


class Framework(Protocol):
    conjugates: bool  # PyTorch's gradients are the conjugates of JAX's
    xp: Any  # torch or jax.numpy

    def apply(self, operation: "Operation", arrays: Arrays, spec: Any) -> Sequence[Any]:
        """Runs it such that the framework can differentiate and trace it."""

    def cast(self, x: Any, dtype: Any) -> Any:
        """To a real type, it keeps the real part."""

    def ones(self, shape: tuple[int, int], like: Any) -> Any: ...

    def max(self, first: int, second: int) -> int:
        """Of extents, which may be symbols."""


class Operation(ABC):
    """Its arguments are arrays and a `spec`, which is a NamedTuple of plain values."""

    name: str
    spec: Any  # the class
    roles: tuple[str, ...]  # of the arrays. One that may be absent ends in a question mark.
    integers = 0  # how many of the last roles have no gradient
    is_list = False  # each role then has one array for each pair
    result_count = 1  # of one that is no list
    is_promoted = True  # it is a product of numbers, which autocast and XLA may cast beforehand

    def may_be_absent(self, index: int, arrays: Arrays) -> bool:
        return "?" in self.roles[index * len(self.roles) // len(arrays)]

    @abstractmethod
    def names(self, arrays: Arrays, spec: Any) -> Sequence[str]:
        """What errors call each array but the integers."""

    @abstractmethod
    def results(self, arrays: Arrays, spec: Any) -> list[Result]:
        """The shape rule. Extents may be symbols, so it checks nothing."""

    @abstractmethod
    def check(self, arrays: Arrays, spec: Any) -> tuple[Callable[[Any], set[str]], Arrays, Any]:
        """Raises as `run` would. A `View` may stand for an array that has no memory yet.

        Returns:
            What names the backends that run it on a given `Device`, or raises if none does, and
            the same call with its integers from the host in a form that needs no further check.
        """

    @abstractmethod
    def run(
        self, arrays: Arrays, spec: Any, out: Any = None, beta: Any = 0.0, key: object = None
    ) -> Sequence[Any]:
        """On arrays that have memory: the cpu backend is the reference. `out` has each result's."""

    def bind(self, arrays: Arrays, spec: Any, out: Arrays) -> Callable[..., None] | None:
        """For fixed shapes: a launch that takes a stream and the addresses of all the arrays."""
        return None

    @abstractmethod
    def dependencies(
        self, wanted: Sequence[bool], spec: Any
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        """Given which arrays need gradients: those whose values that takes, and the results that
        have any."""

    @abstractmethod
    def gradients(
        self,
        framework: Framework,
        dys: Arrays,
        values: Arrays,
        operands: Sequence[Any],
        wanted: Sequence[bool],
        spec: Any,
    ) -> list[Any]:
        """Of each array, in terms of operations. `operands` describe them."""

    @abstractmethod
    def tangents(
        self, framework: Framework, arrays: Arrays, tangents: Arrays, spec: Any
    ) -> list[list[Any]]:
        """The terms of each result's."""

    @abstractmethod
    def batched(self, framework: Framework, arrays: Arrays, spec: Any) -> list[Any]:
        """Under vmap. The arrays are `vmap.Batched`, and each result has the mapped axis first."""

    def one_by_one(self, framework: Framework, arrays: Arrays, spec: Any) -> Sequence[Any]:
        """For a list, whose members are sharded in their own ways."""
        raise NotImplementedError

    def axes(self, arrays: Arrays, spec: Any) -> tuple[str, Sequence[str], str]:
        """A letter for each axis of the result and of each array, and those that may be sharded."""
        return "", [""] * len(arrays), ""

    def row_major(self, arrays: Arrays, spec: Any) -> tuple[Arrays, Any]:
        """The same call, arranged for a framework that stores every array by rows."""
        return arrays, spec
