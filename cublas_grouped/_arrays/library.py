"""What the package needs of an array library, and how one call runs on its arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._cuda import driver
from .._cuda.device import probe
from .._cuda.stream import Stream, order
from .._dtypes import DType
from .._errors import BackendError
from .._problem import HOST, Product, View

Launch = Callable[[list[Product], Any], None]  # the second argument is a Stream, or None on the CPU


class UnusableArray(Exception):
    """The message completes a sentence that starts with the argument's name."""


class Matcher(NamedTuple):
    """The quickest way to tell that arrays have a layout seen before, and to find them."""

    matches: Callable[..., bool]
    pointer: Callable[[Any], int]


class Library(ABC):
    name: str
    has_stream = True  # one that other libraries' work can be ordered against

    @abstractmethod
    def view(self, array: Any) -> View: ...

    def matcher(self, arrays: Sequence[Any], free_axes: Sequence[int]) -> Matcher | None:
        """Recognises arrays like these. Each of the first few may differ in one free axis."""
        return None

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        """A C-contiguous array, and its pointer. The device has to be current."""

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        raise NotImplementedError

    def current_stream(self, device: int) -> int:
        raise NotImplementedError

    def allows_tf32(self) -> bool:
        """Whether the library's own matmul would use it now."""
        return False

    def is_writable(self, view: View) -> bool:
        return True

    def mark_written(self, view: View) -> None:  # noqa: B027 - most libraries keep no record
        """Called for each `out` that the caller gave."""

    def lend(self, view: View, stream: Stream) -> None:  # noqa: B027
        """Prepares an array for work on `stream`, which may be another library's."""

    def run(self, call: "Call", launch: Launch) -> None:
        """Allocates the missing outputs and does the work, for a call that this library leads."""
        if call.device == HOST:
            self._allocate_outputs(call)
            launch(call.products, None)
            return
        with driver.context(call.device):
            self._allocate_outputs(call)
            self._submit(call, launch, self.current_stream(call.device), call.guest_streams())

    def _allocate_outputs(self, call: "Call") -> None:
        for product in call.products:
            out = product.out
            if out.array is None:
                out.array, out.pointer = self.empty(call.shape_of(out), out.dtype, out.device)

    def _submit(self, call: "Call", launch: Launch, handle: int, guest_streams: set[int]) -> None:
        stream = Stream(handle, probe(call.device), self)
        guest_streams.discard(handle)
        if guest_streams and stream.is_capturing():
            raise BackendError(
                f"{self.name} is capturing a CUDA graph, but another library in this call is on a "
                "different stream. Make the capturing stream current in both."
            )
        for guest in guest_streams:
            order(guest, handle)
        for library, view in call.guests:
            library.lend(view, stream)
        try:
            launch(call.products, stream)
        finally:
            stream.finish()
            for guest in guest_streams:
                order(handle, guest)


class Call:
    """A problem, and the libraries that its arrays come from. That of the first operand leads."""

    __slots__ = ("device", "guests", "library", "outputs", "products", "transposed")

    def __init__(self, library: Library, device: int) -> None:
        self.library = library
        self.device = device
        self.products: list[Product] = []
        self.guests: list[tuple[Library, View]] = []  # GPU arrays that the lead does not own
        self.outputs: list[tuple[Library, View]] = []  # those that the caller gave
        self.transposed = False  # the product is the transpose of what the caller asked for

    def shape_of(self, out: View) -> tuple[int, ...]:
        """As the caller sees it."""
        return out.shape[::-1] if self.transposed else out.shape

    def guest_streams(self) -> set[int]:
        if not self.guests:
            return set()
        libraries = {library for library, _ in self.guests if library.has_stream}
        return {library.current_stream(self.device) for library in libraries}
