"""The one route of every operation but the lists: its guard, checks, plan and launch."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import operands
from .._arrays.namespaces import namespace_of
from .._core.dtypes import name_of
from .._core.problem import HOST
from .._runtime import guard
from .._runtime.checked import CheckedCall
from .._runtime.guard import Miss, Scalars
from .operation import Arrays, Checked, Framework, Operation
from .step import Untraced


class Planned(Operation):
    """Runs an operation that states only `parse`.

    Eager calls, graphs, JAX programs and `explain` all go through that.
    """

    @abstractmethod
    def parse(self, arrays: Arrays, spec: Any, out: Any = None, beta: Any = 0.0) -> CheckedCall:
        """Makes all checks, and describes the call. `out` has an array for each result, if any."""

    def guarded_settings(self, spec: Any, beta: Any) -> tuple[Scalars, tuple[Any, ...]]:
        """Returns the scalars that may change in a repeat of the call, and all that may not."""
        return (), (False, self, spec)

    def check(self, arrays: Arrays, spec: Any) -> Checked:
        checked = self.parse(arrays, spec)
        return Checked(lambda gpu: checked.make_plan(gpu).backends(checked.length), arrays, spec)

    def run(
        self, arrays: Arrays, spec: Any, out: Any = None, beta: Any = 0.0, miss: Miss | None = None
    ) -> Sequence[Any]:
        if miss is None and not (out and len(out) > 1):
            watched = *arrays, out[0] if out else None
            results, miss = guard.run_if_repeated(watched, *self.guarded_settings(spec, beta))
            if results is not None:
                return results
        return self.run_with_checks(arrays, spec, out, beta, miss)

    def run_with_checks(
        self, arrays: Arrays, spec: Any, out: Any, beta: Any, miss: Miss | None
    ) -> Sequence[Any]:
        """Runs a call that the guard has not recognised."""
        checked = self.parse(arrays, spec, out, beta)
        types = [each and each.copy_as for each in checked.inputs]
        if any(types):
            return self.run(list(map(_stand_in, arrays, types)), spec, out, beta)
        launches = checked.launches()
        results = checked.launch_once(launches)
        if miss:
            guard.remember(miss, checked, launches)
        return out or results

    def bind(self, arrays: Arrays, spec: Any, out: Arrays) -> Callable[..., None]:
        checked = self.parse(arrays, spec, out)
        launch, length, scalars = checked.launches().for_length, checked.length, checked.scalars
        count, results = len(arrays), range(len(arrays), len(arrays) + len(out))
        places = checked.arranged(range(count), results, absent=-1)

        def bound(stream: Any, *addresses: int) -> None:
            padded = *addresses, 0
            launch(length)(length, *[padded[i] for i in places], *scalars, stream)

        return bound


def _stand_in(array: Any, dtype: str | None) -> Any:
    """Returns the array itself, or a copy that comes closer to what a launch needs."""
    if dtype is None:
        return array
    ns = namespace_of(array)
    return ns.dense_copy(array) if name_of(array.dtype) == dtype else ns.cast(array, dtype)


class Composite(Planned):
    """Runs an operation that is also stated in steps of the array library, which are its reference.

    They run where there is nothing to launch: on the host, and on empty arrays. A framework also
    traces through them for whatever derivative the operation does not state itself.
    """

    returns_list = has_arena = True
    has_gradient = False

    @abstractmethod
    def in_steps(self, framework: Framework, arrays: Arrays, spec: Any) -> list[Any]:
        """Returns the results, as products and passes of the array library give them."""

    @abstractmethod
    def count_slots(self, arrays: Arrays) -> Any:
        """Returns the number of slots, which may be a symbol."""

    def fixed_extents(self, arrays: Arrays) -> list[Any]:
        """Returns the extents that do not count tokens or slots."""
        fixed = []
        for role, x in zip(self.roles, arrays, strict=True):
            if x is not None and role != "order?":
                fixed += (
                    x.shape
                    if role.startswith(("w_", "a_", "b_", "bias", "offsets"))
                    else x.shape[-1:]
                )
        return fixed

    def is_empty(self, arrays: Arrays) -> bool:
        return any(x is not None and 0 in x.shape for x in arrays)

    def run_with_checks(
        self, arrays: Arrays, spec: Any, out: Any, beta: Any, miss: Miss | None
    ) -> Sequence[Any]:
        _, first = operands.inspect(arrays[0], self.roles[0])
        if first.device != HOST and not self.is_empty(arrays):
            return super().run_with_checks(arrays, spec, out, beta, miss)
        ns = namespace_of(arrays[0])
        return [ns.as_result(y) for y in self.in_steps(Untraced(ns), arrays, spec)]
