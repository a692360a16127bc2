"""What the package needs of an array library, and how one call runs on its arrays."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._cuda import driver
from .._cuda.device import probe
from .._cuda.stream import Stream, order
from .._dtypes import TYPES, DType
from .._errors import BackendError
from .._pairs import SIZES, Integers
from .._problem import HOST, View, ceil_div

_RESULT_ALIGNMENT = 128  # of those that share an allocation

Shapes = Sequence[tuple[int, ...]]
Allocate = Callable[[], tuple[list[Any], Any]]  # gives new arrays, and their pointers
Matcher = Callable[[Sequence[Any]], list[int] | None]  # gives pointers, if the layouts are known
Work = Callable[[Any, Any], None]  # takes those pointers, and a Stream or on the host None


class UnusableArray(Exception):
    """The message completes a sentence that starts with the argument's name."""


class Results(NamedTuple):
    """The arrays that a call has to make."""

    shapes: Shapes = ()
    dtypes: Sequence[DType] = ()
    allocate: Allocate = lambda: ([], [])


class Packing(NamedTuple):
    """Matrices, one after another in one allocation."""

    shapes: Shapes
    dtypes: Sequence[DType]
    sizes: Integers  # of an element
    columns: Integers
    starts: Integers
    nbytes: int

    @classmethod
    def of(cls, rows: Integers, columns: Integers, kinds: Integers) -> "Packing":
        shapes, sizes = list(zip(rows.tolist(), columns.tolist(), strict=True)), SIZES[kinds]
        if (nbytes := (rows * columns) @ sizes.astype(float)) >= 2**62:
            raise MemoryError(f"The results would take {nbytes:.3g} bytes.")
        spans = ceil_div(rows * columns * sizes, _RESULT_ALIGNMENT) * _RESULT_ALIGNMENT
        dtypes, ends = list(map(TYPES.__getitem__, kinds.tolist())), spans.cumsum()
        return cls(shapes, dtypes, sizes, columns.copy(), ends - spans, int(ends[-1]))


class Library(ABC):
    name: str
    has_stream = True  # one that other libraries' work can be ordered against
    is_mutable = True
    binding = ""  # its module in _autodiff

    @abstractmethod
    def view(self, array: Any) -> View: ...

    def entries(self, arrays: Sequence[Any], rank: int, device: int) -> bytes | None:
        """The `_pairs.ENTRY` of each, far quicker than by `view`. None if any is unusual."""
        return None

    def matcher(self, arrays: Sequence[Any], free_axes: Sequence[int]) -> Matcher | None:
        """Recognises arrays like these. Each of the first few may differ in one free axis."""
        return None

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        """A C-contiguous array, and its pointer. The device has to be current."""

    def results(self, shapes: Shapes, dtypes: Sequence[DType], device: int) -> Results:
        """Each in an allocation of its own."""

        def allocate() -> tuple[list[Any], list[int]]:
            made = [self.empty(*each, device) for each in zip(shapes, dtypes, strict=True)]
            return [array for array, _ in made], [pointer for _, pointer in made]

        return Results(shapes, dtypes, allocate)

    def packed_results(self, packing: Packing, device: int) -> Results:
        """In one allocation, where the library can do that."""
        return self.results(packing.shapes, packing.dtypes, device)

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        raise NotImplementedError

    def current_stream(self, device: int) -> int:
        raise NotImplementedError

    def allows_tf32(self) -> bool:
        """Whether the library's own matmul would use it now."""
        return False

    def uses_tf32(self, precision: str | None) -> bool:
        """The variable overrides every setting of NVIDIA's libraries, and so ours too."""
        is_allowed = precision == "tf32" if precision else self.allows_tf32()
        return is_allowed and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"

    def is_tracing(self, matrices: Sequence[Any], integers: Sequence[Any]) -> bool:
        """Whether a call on these, of which some are its own, has to go through its `binding`."""
        return False

    def reserves_scratch(self) -> bool:
        """Whether its allocator keeps memory for the graph that is being captured."""
        return False

    def is_writable(self, view: View) -> bool:
        return self.is_mutable

    def mark_written(self, arrays: Sequence[Any]) -> None:  # noqa: B027 - most keep no record
        """Called for arrays that exist already, before they are written."""

    def original(self, array: Any) -> Any:
        """The caller's own object, given a view's `array`."""
        return array

    def watcher(self, arrays: Sequence[Any]) -> Callable[[], bool] | None:
        """For a plan: what tells whether they still lie where they do now, if that can change.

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

    def run(self, call: "Call", results: Results, work: Work) -> list[Any]:
        """Makes and returns the results and does the work, for a call that this library leads."""
        if call.device == HOST:
            arrays, pointers = results.allocate()
            work(pointers, None)
            return arrays
        with driver.context(call.device):
            arrays, pointers = results.allocate()
            self._submit(
                call, work, pointers, self.current_stream(call.device), call.guest_streams()
            )
        return arrays

    def _submit(
        self, call: "Call", work: Work, pointers: Any, handle: int, guest_streams: set[int]
    ) -> None:
        stream = Stream(handle, probe(call.device), self)
        guest_streams.discard(handle)
        if guest_streams and stream.is_capturing():
            raise BackendError(
                f"{self.name} is capturing a CUDA graph, but another library in this call is on a "
                "different stream. Make the capturing stream current in both."
            )
        for guest in guest_streams:
            order(call.device, guest, handle)
        for library, view in call.guests:
            library.lend(view, stream)
        try:
            work(pointers, stream)
        finally:
            stream.finish()
            for guest in guest_streams:
                order(call.device, handle, guest)


class Call:
    """The libraries that a call's arrays come from. That of the first operand leads."""

    __slots__ = ("device", "guests", "inputs", "library", "outputs")

    def __init__(self, library: Library, device: int) -> None:
        self.library = library
        self.device = device
        self.guests: list[tuple[Library, View]] = []  # GPU arrays that the lead does not own
        self.inputs: list[tuple[Library, Sequence[Any]]] = []  # what keeps their memory alive
        self.outputs: list[tuple[Library, Sequence[Any]]] = []  # likewise, for `out`

    def run(self, results: Results, work: Work) -> list[Any]:
        for library, arrays in self.outputs:
            library.mark_written(arrays)
        return self.library.run(self, results, work)

    def guest_streams(self) -> set[int]:
        if not self.guests:
            return set()
        libraries = {library for library, _ in self.guests if library.has_stream}
        return {library.current_stream(self.device) for library in libraries}
