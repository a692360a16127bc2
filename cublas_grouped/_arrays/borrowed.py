"""Buffers and a stream that XLA lends to a callback. The arrays of this library are views."""

import threading
from collections.abc import Sequence
from typing import Any

from .._core.dtypes import DType, name_of, named
from .._core.problem import View
from .._cuda import driver
from .._cuda.stream import Stream
from .library import Library


class Symbols:
    """Gives each extent that is a symbol a large value, so that the usual checks can run.

    If they `are_related`, one that is a multiple of earlier ones gets the same multiple of theirs.
    """

    def __init__(self, are_related: bool = False) -> None:
        self._values: dict[Any, int] = {}
        self._are_related = are_related

    def value_of(self, extent: Any) -> int:
        if isinstance(extent, int):
            return extent
        if extent in self._values:
            return self._values[extent]
        for known, value in self._values.items() if self._are_related else ():
            if extent % known == 0:
                return value * self.value_of(extent // known)
        return self._values.setdefault(extent, (1 << 30) + 64 * len(self._values))


def describe(x: Any, symbols: Symbols | None = None) -> View:
    """Returns a view of an array that has no memory yet.

    It is said to be on a GPU, where integers are not read.
    """
    dtype, symbols = named(name_of(x.dtype), x.dtype.itemsize), symbols or Symbols()
    return View.contiguous(True, 0, tuple(map(symbols.value_of, x.shape)), dtype, 0)


def describe_all(arrays: Sequence[Any], are_related: bool = False) -> list[Any]:
    """Describes each array that is present, with one value for each symbol that they share."""
    symbols = Symbols(are_related)
    return [x if x is None else describe(x, symbols) for x in arrays]


class _Scratch:
    """Owns memory from CUDA's stream-ordered allocator, since XLA has no allocator to lend."""

    def __init__(self, nbytes: int, stream: Stream) -> None:
        self.pointer = int(driver.call("cuMemAllocAsync", nbytes, stream.handle))
        self._place = driver.context(stream.device.index), stream.handle

    def __del__(self) -> None:
        if hasattr(self, "_place"):
            context, handle = self._place
            with context:  # which gives the default stream its meaning
                driver.call("cuMemFreeAsync", self.pointer, handle)


class Borrowed(Library):
    """Adapts views of memory that XLA owns."""

    name = "XLA"
    is_called_by_user = False

    def __init__(self) -> None:
        self.lent = threading.local()  # has the `stream`, which may be a tape

    def view(self, array: Any) -> View:
        return array.at(array.pointer, array.device)  # type: ignore[no-any-return]

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        raise TypeError("XLA makes the results.")

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        memory = _Scratch(nbytes, stream)
        return memory, memory.pointer

    def current_stream(self, device: int) -> int:
        return self.lent.stream  # type: ignore[no-any-return]


LIBRARY = Borrowed()
