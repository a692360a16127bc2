"""Describes a call that has passed all checks. Its first run and its guard follow from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._arrays.library import Call
from .._core.dtypes import Arithmetic, DType
from .._core.problem import HOST, MAX_EXTENT, View
from .._cuda.stream import Stream
from .planning import Launches, MakePlan, Temporaries, launches_of


class Input(NamedTuple):
    """Says how the launch takes one of the call's arrays, and how that may differ in a repeat."""

    address: Any  # or for integers on the host, their bytes
    free_axis: int | None = None  # whose extent may change in proportion to the call's length
    alignment: int = 16
    read_on_host: Callable[[Any, int], bytes | None] | None = None  # see `sizes.quick_reader`
    copy_as: str | None = None  # the type of the contiguous copy that has to stand in for it


def dense_input(view: View, dtype: str | None = None, free_axis: int | None = 0) -> Input:
    """Returns the `Input` of an array that a pass reads, which takes neither strides nor casts."""
    dtype = dtype or view.dtype.name
    is_dense = view.is_contiguous() and view.pointer % 16 == 0 and not view.conjugated
    is_usable = view.dtype.name == dtype and (is_dense or view.device == HOST or 0 in view.shape)
    return Input(view.pointer, free_axis, copy_as=None if is_usable else dtype)


class Output(NamedTuple):
    """Describes one of the call's results."""

    shape: tuple[int, ...]
    dtype: DType
    is_ragged: bool = False  # its first axis changes in proportion to the call's length
    address: int | None = None  # of the caller's `out`. Otherwise the call makes the array.


@dataclass(slots=True)
class CheckedCall:
    """Describes a checked call.

    Its plan's launch takes the `length`, an address for each array, the `scalars` and a stream.

    An input or an output that is None is absent, and its address is null.
    """

    call: Call
    key: object  # of its launches in the cache: all that they may depend on
    make_plan: MakePlan
    length: int  # of the ragged axis
    inputs: Sequence[Input | None]
    outputs: Sequence[Output | None]
    scalars: tuple[complex, ...] = ()  # alpha and beta, if it has them
    order: Sequence[int] | None = None  # in which the launch takes the inputs and then the outputs
    arithmetic: Arithmetic | None = None
    precision: str | None = None  # as the caller gave it, which with None leaves it to a setting
    shortest: int = 2  # 1 if its plan takes the strides of dense arrays, and so suits a single row
    is_repeatable: bool = True
    temporaries: Callable[[], Temporaries] | None = None  # if it has an arena

    def writing_to(self, out: Sequence[View] | None) -> "CheckedCall":
        """Has the results go to XLA's buffers, if there are any, and returns this call."""
        if out:
            expected = [(x.shape, x.dtype.name) for x in self.outputs if x]
            if [(x.shape, x.dtype.name) for x in out] != expected:
                raise ValueError(f"The results must have the shapes and types {expected}.")
            addresses = (view.pointer for view in out)
            self.outputs = [x and x._replace(address=next(addresses)) for x in self.outputs]
        return self

    def launches(self) -> Launches:
        return launches_of(self.key, self.make_plan, self.call.gpu())

    def arranged(self, inputs: Sequence[Any], outputs: Sequence[Any], absent: Any = 0) -> list[Any]:
        """Puts a value for each input, and each output that is present, in the launch's order."""
        remaining = iter(outputs)
        values = [*inputs, *(next(remaining) if each else absent for each in self.outputs)]
        return [values[i] for i in self.order] if self.order else values

    def launch_once(self, launches: Launches) -> list[Any]:
        """Launches, and returns the results that it has made."""
        if self.length > MAX_EXTENT:
            raise ValueError(f"There are {self.length} slots, but there must be fewer than 2^31.")
        call, outputs = self.call, [each for each in self.outputs if each]
        new = [each for each in outputs if each.address is None]
        results = call.library.results([x.shape for x in new], [x.dtype for x in new], call.device)
        inputs = [each.address if each else 0 for each in self.inputs]

        def work(made: Sequence[int], stream: Stream | None) -> None:
            addresses = self.arranged(inputs, made or [each.address for each in outputs])
            launches.for_length(self.length)(self.length, *addresses, *self.scalars, stream)

        return call.run(results, work)
