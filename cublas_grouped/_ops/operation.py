"""What an operation has to state, and what a framework lends it to state that with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._cuda.device import Device
from .._runtime.guard import Miss

if TYPE_CHECKING:
    from .step import Step

Arrays = Sequence[Any]  # flat, by role, with None for those that are absent


class Result(NamedTuple):
    """Describes one result of an operation."""

    shape: tuple[int, ...]
    dtype: str


class Operand(NamedTuple):
    """Holds what a gradient has to know about an array, whether or not its values were kept."""

    shape: tuple[int, ...]
    dtype: Any
    is_transposed: bool = False  # in memory, and so its gradient has to be too
    wide_dtype: Any = None  # float32 if autocast has cast it from that, as its gradient then stays

    @property
    def gradient_dtype(self) -> Any:
        return self.dtype if self.wide_dtype is None else self.wide_dtype


class Framework(Protocol):
    """Lets an operation state its derivatives once, for PyTorch and for JAX."""

    conjugates: bool  # PyTorch's gradients are the conjugates of JAX's
    xp: Any  # torch or jax.numpy

    def apply(self, operation: "Operation", arrays: Arrays, spec: Any) -> Sequence[Any]:
        """Runs an operation such that the framework can differentiate and trace it."""

    def compose(self, step: "Step", arrays: Arrays, spec: Any) -> Any:
        """Runs a step such that the framework traces through it, and takes its own gradient."""

    def cast(self, x: Any, dtype: Any) -> Any:
        """Returns the array in that type. A cast to a real type keeps the real part."""

    def ones(self, shape: tuple[int, int], like: Any) -> Any:
        """Returns ones with the type of `like`, and on its device."""

    def max(self, first: int, second: int) -> int:
        """Returns the larger of two extents, which may be symbols."""


class Saved(NamedTuple):
    """Holds all that a backward pass has besides the gradients of the results."""

    framework: Framework
    arrays: Arrays  # None for those whose values were not needed
    operands: Sequence[Any]  # an `Operand` for each array that may have a gradient
    wanted: Sequence[bool]  # which arrays need a gradient
    spec: Any

    # Only for an operation that is `keeping` further results.
    kept: list[Any] | None = None
    release: Callable[[], None] | None = None  # lets autograd free those before the pass ends
    needs_history: bool = False  # the gradients will be differentiated too

    # For each array None, or else what its gradient may be added to in place of being returned.
    sums: Arrays = ()


class Checked(NamedTuple):
    """Holds what `Operation.check` has found."""

    backends: Callable[[Device | None], set[str]]  # names those that run it, or raises if none does
    arrays: Arrays  # with its integers from the host in a form that needs no further check
    spec: Any


class Operation(ABC):
    """States one computation for every library.

    Its arguments are arrays and a `spec`, which is a NamedTuple of plain values.
    """

    name: str
    spec: Any  # the class
    roles: tuple[str, ...]  # of the arrays. One that may be absent ends in a question mark.
    integers = 0  # how many of the last roles are sizes, which may lie on the host in any form
    is_list = False  # each role then has one array for each pair
    returns_list = False  # as PyTorch's operator, which otherwise returns one tensor
    is_promoted = True  # it is a product of numbers, which autocast and XLA may cast beforehand
    has_gradient = True  # of its own. One that has none is differentiated through its steps.
    has_arena = False  # of temporaries as large as its rows
    copied_roles: tuple[int, ...] = ()  # that autograd saves a copy of, so that they may be reused
    uncast_roles: tuple[int, ...] = ()  # that autocast leaves alone, as it does the last `integers`
    added_role: int | None = None  # of an array that it adds to in place, if that is present
    most_results = 1  # if it has such a role

    def may_be_absent(self, index: int, arrays: Arrays) -> bool:
        return "?" in self.roles[index * len(self.roles) // len(arrays)]

    def cast_places(self, arrays: Arrays) -> list[int]:
        """Returns the places of the arrays that are present, and that autocast applies to."""
        places = range(len(arrays) - self.integers if self.is_promoted else 0)
        return [i for i in places if arrays[i] is not None and i not in self.uncast_roles]

    def names(self, arrays: Arrays, spec: Any) -> Sequence[str]:
        """Returns what errors call each array but the integers."""
        return [role.rstrip("?") for role in self.roles]

    @abstractmethod
    def results(self, arrays: Arrays, spec: Any) -> list[Result]:
        """Returns the shape and type of each result.

        Extents may be symbols, so it checks nothing.
        """

    @abstractmethod
    def flops(self, arrays: Arrays, spec: Any) -> int:
        """Returns twice the multiplications of its products, as if every row were in a group."""

    @abstractmethod
    def check(self, arrays: Arrays, spec: Any) -> Checked:
        """Raises as `run` would. A `View` may stand for an array that has no memory yet."""

    @abstractmethod
    def run(
        self, arrays: Arrays, spec: Any, out: Any = None, beta: Any = 0.0, miss: Miss | None = None
    ) -> Sequence[Any]:
        """Computes on arrays that have memory, and returns the results, or `out` with one for each.

        A `miss` says that the caller has asked the guard about these very arrays already.
        """

    def bind(self, arrays: Arrays, spec: Any, out: Arrays) -> Callable[..., None] | None:
        """Returns a launch for these very shapes, if it has one, for XLA's callback to keep.

        That takes a stream, the addresses of the arrays, and those of the results.
        """
        return None

    # ---- Derivatives. An operation that has steps leaves any of these that it lacks to those.

    def keeping(self, spec: Any) -> Any:
        """Returns the spec for a forward pass that a backward pass will follow.

        If that differs, the results after the first are what the backward pass gets as `kept`.
        """
        return spec

    def dependencies(
        self, wanted: Sequence[bool], spec: Any
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        """Returns which arrays' values the `wanted` gradients need, and which results have any."""
        raise NotImplementedError

    def gradients(self, dys: Arrays, saved: Saved) -> list[Any]:
        """Returns the gradient of each array, or None, in terms of operations."""
        raise NotImplementedError

    def tangents(
        self, framework: Framework, arrays: Arrays, tangents: Arrays, spec: Any
    ) -> list[list[Any]]:
        """Returns, for each result, the terms that add up to its tangent."""
        raise NotImplementedError

    def batched(self, framework: Framework, arrays: Arrays, spec: Any) -> list[Any] | None:
        """Returns the results under vmap, with the mapped axis first. Arrays are `vmap.Batched`."""
        return None

    # ---- Sharding and layout

    def one_by_one(self, framework: Framework, arrays: Arrays, spec: Any) -> Sequence[Any]:
        """Runs a list as one call for each pair, so that each can be sharded in its own way."""
        raise NotImplementedError

    def axes(self, arrays: Arrays, spec: Any) -> tuple[str, Sequence[str], str]:
        """Returns a letter for each axis of the result and of each array, and those to shard."""
        return "", [""] * len(arrays), ""

    def row_major(self, arrays: Arrays, spec: Any) -> tuple[Arrays, Any]:
        """Returns the same call, arranged for a framework that stores every array by rows."""
        return arrays, spec
