"""Buffers and a stream that XLA lends to a callback. The arrays of this library are views."""

import threading
from typing import Any

from .._core.dtypes import DType, name_of, named
from .._core.problem import View
from .._cuda import driver
from .._cuda.stream import Stream
from .library import Library


def describe(x: Any, symbols: dict[Any, int] | None = None) -> View:
    """An array that has no memory yet. It is said to be on a GPU, where integers are not read.

    An extent that is a symbol gets a large value of its own, which is kept among the `symbols`.
    """
    dtype, known = named(name_of(x.dtype), x.dtype.itemsize), {} if symbols is None else symbols
    shape = tuple(
        n if isinstance(n, int) else known.setdefault(n, (1 << 30) + 64 * len(known))
        for n in x.shape
    )
    return View.contiguous(True, 0, shape, dtype, 0)


class _Scratch:
    """XLA has no allocator to lend, so this is CUDA's own stream-ordered one."""

    def __init__(self, nbytes: int, stream: Stream) -> None:
        self.pointer = int(driver.call("cuMemAllocAsync", nbytes, stream.handle))
        self._place = driver.context(stream.device.index), stream.handle

    def __del__(self) -> None:
        if hasattr(self, "_place"):
            context, handle = self._place
            with context:  # which gives the default stream its meaning
                driver.call("cuMemFreeAsync", self.pointer, handle)


class Borrowed(Library):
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
