"""What the package needs of an array library, and how one call runs on its arrays."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core.dtypes import EXACT, FLOAT32, UINT8, Arithmetic, DType
from .._core.errors import BackendError
from .._core.pairs import Matrices
from .._core.problem import HOST, View
from .._cuda import bad_sizes, driver
from .._cuda.device import Device, probe
from .._cuda.stream import Stream, order

Shapes = Sequence[tuple[int, ...]]
Allocate = Callable[[], tuple[list[Any], Any]]  # gives new arrays, and their pointers
Matcher = Callable[[Sequence[Any]], list[int] | None]  # gives pointers, if the layouts are known
Work = Callable[[Any, Any], None]  # takes those pointers, and a Stream or on the host None


class UnusableArray(Exception):
    """Says why an array cannot be used.

    The message completes a sentence that starts with the argument's name.
    """


class Results(NamedTuple):
    """Holds the arrays that a call has to make."""

    shapes: Shapes = ()
    dtypes: Sequence[DType] = ()
    allocate: Allocate = lambda: ([], [])


NO_RESULTS = Results()


class Library(ABC):
    """Adapts one array library: it views and allocates its arrays, and knows its current stream."""

    name: str
    has_stream = True  # one that other libraries' work can be ordered against
    is_mutable = True
    has_allocator = True  # which scratch memory can come from
    is_called_by_user = True  # and not by a compiled program, which has nobody to raise to
    ordinary_types: frozenset[type] = frozenset()  # the classes that `matcher` takes
    binding = ""  # its module in _frameworks

    @abstractmethod
    def view(self, array: Any) -> View: ...

    def device_of(self, array: Any) -> int | None:
        """Returns where an array is, if that can be told far sooner than by `view`."""
        return None

    def listed(self, arrays: Sequence[Any], device: int, needs_addresses: bool) -> Matrices | None:
        """Reads a list far sooner than `view` would, and raises no error.

        It returns None unless all are ordinary matrices or vectors of its own, on that device, and
        alike in rank. It may also do so if they differ in type.
        Unless it `needs_addresses`, an array may stand for its address.
        """
        return None

    def matcher(
        self, arrays: Sequence[Any], free_axes: Sequence[int | None], needs_gradients: bool = False
    ) -> Matcher | None:
        """Returns what recognises arrays like these, each of which may differ in its free axis.

        It takes calls whose gradients are being recorded if it `needs_gradients`, and else others.
        """
        return None

    def recogniser(self, arrays: Sequence[Any]) -> Callable[[Sequence[Any]], bool] | None:
        """Returns a test of whether as many other arrays have these layouts and addresses."""
        match = self.matcher(arrays, [None] * len(arrays))
        if match is None or (pointers := match(arrays)) is None:
            return None
        return lambda others: match(others) == pointers

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        """Returns a C-contiguous array, and its pointer. The device has to be current."""

    def results(self, shapes: Shapes, dtypes: Sequence[DType], device: int) -> Results:
        """Returns what makes some new arrays, each as `empty` does."""

        def allocate() -> tuple[list[Any], list[int]]:
            made = [self.empty(*each, device) for each in zip(shapes, dtypes, strict=True)]
            return [array for array, _ in made], [pointer for _, pointer in made]

        return Results(shapes, dtypes, allocate)

    def list_results(self, shapes: Shapes, dtypes: Sequence[DType], device: int) -> Results:
        """Does as `results`, for the many results of a list, none of which has over two axes."""
        return self.results(shapes, dtypes, device)

    def concatenate(self, arrays: list[Any]) -> Any:
        """Joins vectors of its own into a new one."""
        raise NotImplementedError

    def upload(self, data: bytes, device: int) -> Any:
        """Copies bytes to a new vector on the GPU.

        Nothing waits for the GPU, and a graph keeps the data.
        """

        def work(pointers: Any, stream: Stream) -> None:
            if data:
                stream.upload(data, to=pointers[0])

        return Call(self, device).run(self.results([(len(data),)], [UINT8], device), work)[0]

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        raise NotImplementedError

    def intermediate(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        """Borrows memory as `scratch` does, for what is too large to be set aside for each call in
        a graph.
        """
        return None, stream.scratch(nbytes)

    def current_stream(self, device: int) -> int:
        raise NotImplementedError

    def allows_tf32(self) -> bool:
        """Returns whether the library's own matmul would use it now."""
        return False

    def arithmetic(self, operand: DType, precision: str | None) -> Arithmetic:
        """Returns how operands of that type are multiplied.

        NVIDIA_TF32_OVERRIDE overrides every setting of NVIDIA's libraries, and so ours too.
        """
        is_tf32 = operand is FLOAT32 and (precision == "tf32" if precision else self.allows_tf32())
        if is_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
            return Arithmetic.TF32
        return EXACT[operand]

    def stream_of(self, view: View) -> int | None:
        """Returns the stream that other libraries' work on the array has to be ordered against, if
        any.
        """
        return self.current_stream(view.device) if self.has_stream else None

    def is_tracing(self, matrices: Sequence[Any], integers: Sequence[Any]) -> bool:
        """Returns whether a call on these, of which some are its own, has to go through its
        `binding`.
        """
        return False

    def reserves_scratch(self) -> bool:
        """Returns whether its allocator keeps memory for the graph that is being captured."""
        return False

    def is_writable(self, view: View) -> bool:
        return self.is_mutable

    def are_writable(self, arrays: Sequence[Any]) -> bool:
        """Returns whether all of some arrays that `listed` has read can be written."""
        return self.is_mutable

    def mark_written(self, arrays: Sequence[Any]) -> None:  # noqa: B027 - most keep no record
        """Notes that arrays which exist already are about to be written."""

    def original(self, array: Any) -> Any:
        """Returns the caller's own object, given a view's `array`."""
        return array

    def watcher(self, arrays: Sequence[Any]) -> Callable[[], bool] | None:
        """Returns a test of whether a plan's arrays still lie where they do now, or None if that
        cannot change.

        It raises `UnusableArray` for one that could not be given to a new plan.
        """
        views = [self.view(self.original(array)) for array in arrays]

        def layout(view: View) -> object:
            return view.pointer, view.shape, view.strides, view.dtype, view.conjugated

        return lambda: all(
            layout(self.view(self.original(view.array))) == layout(view) for view in views
        )

    def lend(self, view: View, stream: Stream) -> None:  # noqa: B027
        """Prepares an array for work on `stream`, which may be another library's."""

    def allocate_and_run(self, call: "Call", results: Results, work: Work) -> list[Any]:
        """Makes and returns the results and does the work, for a call that this library leads."""
        if call.device == HOST:
            arrays, pointers = results.allocate()
            work(pointers, None)
            return arrays
        if not (context := driver.context(call.device)).is_current():
            with context:
                return self.allocate_and_run(call, results, work)
        arrays, pointers = results.allocate()
        self.submit(call, work, pointers, self.current_stream(call.device))
        return arrays

    def submit(
        self, call: "Call", work: Work, pointers: Any, handle: int, others: set[int] | None = None
    ) -> None:
        """Does the work on a stream, in the order of the `others` that foreign arrays are on."""
        stream = Stream(handle, probe(call.device), self)
        if call.foreign:
            others = (call.foreign_streams() if others is None else others) - {handle}
            self._wait_for_foreign(call, stream, others)
        try:
            work(pointers, stream)
        finally:
            stream.finish()
            if others:
                for other in others:
                    order(call.device, handle, other)

    def _wait_for_foreign(self, call: "Call", stream: Stream, others: set[int]) -> None:
        """Makes the stream wait for the `others`, and has each foreign array's library lend it."""
        if others and stream.is_capturing():
            raise BackendError(
                f"{self.name} is capturing a CUDA graph, but another library in this call is on a "
                "different stream. Make the capturing stream current in both."
            )
        for other in others:
            order(call.device, other, stream.handle)
        for library, view in call.foreign:
            library.lend(view, stream)


class Call:
    """Holds the libraries that a call's arrays come from. That of the first operand leads."""

    __slots__ = ("device", "foreign", "inputs", "library", "outputs")

    def __init__(self, library: Library, device: int) -> None:
        self.library = library
        self.device = device
        self.foreign: list[tuple[Library, View]] = []  # GPU arrays that the lead does not own
        self.inputs: list[tuple[Library, Sequence[Any]]] = []  # what keeps their memory alive
        self.outputs: list[tuple[Library, Sequence[Any]]] = []  # likewise, for `out`

    def run(self, results: Results, work: Work) -> list[Any]:
        if self.library.is_called_by_user:
            bad_sizes.raise_if_reported(self.device)
        for library, arrays in self.outputs:
            library.mark_written(arrays)
        return self.library.allocate_and_run(self, results, work)

    def foreign_streams(self) -> set[int]:
        if not self.foreign:
            return set()
        return {library.stream_of(view) for library, view in self.foreign} - {None}  # type: ignore[return-value]

    def gpu(self) -> Device | None:
        return None if self.device == HOST else probe(self.device)
