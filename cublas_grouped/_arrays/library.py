"""What the package needs of an array library, and how one call runs on its arrays."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core.dtypes import EXACT, FLOAT32, UINT8, Arithmetic, DType
from .._core.errors import BackendError
from .._core.pairs import Columns
from .._core.problem import HOST, View
from .._cuda import bad_sizes, driver
from .._cuda.device import Device, probe
from .._cuda.stream import Stream, order

Extents = Sequence[int]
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


class Library(ABC):
    name: str
    has_stream = True  # one that other libraries' work can be ordered against
    is_mutable = True
    is_called_by_user = True  # and not by a compiled program, which has nobody to raise to
    binding = ""  # its module in _frameworks

    @abstractmethod
    def view(self, array: Any) -> View: ...

    def columns(self, arrays: Sequence[Any], rank: int) -> Columns | None:
        """Far quicker than by `view`. None unless all are its own, ordinary, and alike in type."""
        return None

    def matcher(self, arrays: Sequence[Any], free_axes: Sequence[int | None]) -> Matcher | None:
        """Recognises arrays like these. Each may differ in its free axis."""
        return None

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        """A C-contiguous array, and its pointer. The device has to be current."""

    def matrices(self, rows: Extents, columns: Extents, dtype: DType, device: int) -> Allocate:
        """As `empty`, for a list's results."""
        return self._separate(list(zip(rows, columns, strict=True)), [dtype] * len(rows), device)

    def _separate(self, shapes: Shapes, dtypes: Sequence[DType], device: int) -> Allocate:
        def allocate() -> tuple[list[Any], list[int]]:
            made = [self.empty(*each, device) for each in zip(shapes, dtypes, strict=True)]
            return [array for array, _ in made], [pointer for _, pointer in made]

        return allocate

    def results(self, shapes: Shapes, dtypes: Sequence[DType], device: int) -> Results:
        if (
            len(shapes) > 1
            and {*map(len, shapes)} == {2}
            and dtypes.count(dtypes[0]) == len(dtypes)
        ):
            rows, columns = zip(*shapes, strict=True)
            return Results(shapes, dtypes, self.matrices(rows, columns, dtypes[0], device))
        return Results(shapes, dtypes, self._separate(shapes, dtypes, device))

    def concatenate(self, arrays: list[Any]) -> Any:
        """Of vectors."""
        raise NotImplementedError

    def upload(self, data: bytes, device: int) -> Any:
        """As a vector of bytes. Nothing waits for the GPU, and a graph keeps the data."""

        def work(pointers: Any, stream: Stream) -> None:
            if data:
                stream.upload(data, to=pointers[0])

        return Call(self, device).run(self.results([(len(data),)], [UINT8], device), work)[0]

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        raise NotImplementedError

    def intermediate(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        """As `scratch`, for what is too large to be set aside for each call in a graph."""
        return None, stream.scratch(nbytes)

    def current_stream(self, device: int) -> int:
        raise NotImplementedError

    def allows_tf32(self) -> bool:
        """Whether the library's own matmul would use it now."""
        return False

    def arithmetic(self, operand: DType, precision: str | None) -> Arithmetic:
        """The variable overrides every setting of NVIDIA's libraries, and so ours too."""
        is_tf32 = operand is FLOAT32 and (precision == "tf32" if precision else self.allows_tf32())
        if is_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
            return Arithmetic.TF32
        return EXACT[operand]

    def stream_of(self, view: View) -> int | None:
        """That other libraries' work on the array has to be ordered against."""
        return self.current_stream(view.device) if self.has_stream else None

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
                call, work, pointers, self.current_stream(call.device), call.foreign_streams()
            )
        return arrays

    def _submit(
        self, call: "Call", work: Work, pointers: Any, handle: int, foreign_streams: set[int]
    ) -> None:
        stream = Stream(handle, probe(call.device), self)
        foreign_streams.discard(handle)
        if foreign_streams and stream.is_capturing():
            raise BackendError(
                f"{self.name} is capturing a CUDA graph, but another library in this call is on a "
                "different stream. Make the capturing stream current in both."
            )
        for other in foreign_streams:
            order(call.device, other, handle)
        for library, view in call.foreign:
            library.lend(view, stream)
        try:
            work(pointers, stream)
        finally:
            stream.finish()
            for other in foreign_streams:
                order(call.device, handle, other)


class Call:
    """The libraries that a call's arrays come from. That of the first operand leads."""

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
        return self.library.run(self, results, work)

    def foreign_streams(self) -> set[int]:
        if not self.foreign:
            return set()
        return {library.stream_of(view) for library, view in self.foreign} - {None}  # type: ignore[return-value]

    def gpu(self) -> Device | None:
        return None if self.device == HOST else probe(self.device)
