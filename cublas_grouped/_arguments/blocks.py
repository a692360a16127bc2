"""Many matrices in one buffer."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from .._arrays import library_of
from .._arrays.namespaces import namespace_of
from .._core.columns import FEW, Column, Integers, largest, times
from .._core.problem import MAX_EXTENT, View
from .._core.tracing import never_compiled
from . import operands


class Blocks(Sequence[Any]):
    """Matrices in one 1-D array, described by integer arrays. It stands wherever a list does.

    An integer index gives a view. A slice or an integer array gives `Blocks` over the same buffer.

    Args:
        buffer: A 1-D array.
        shapes: The rows and columns of each block, as (n, 2) integers on the host.
        offsets: Where each starts, in elements. By default they follow one another.
        transposed: Whether each is stored by columns, rather than by rows.
        ld: The distance in elements between a block's stored rows, or columns if `transposed`: one
            integer, or one for each block. With it, the blocks can be tiles of one matrix.

    Raises:
        TypeError, ValueError: For a bad description, naming the block.

    Example:
        >>> blocks = cg.Blocks(np.arange(7.0), [(2, 2), (1, 3)])
        >>> blocks[1]
        array([[4., 5., 6.]])
    """

    __slots__ = ("_buffer", "_ld", "_length", "_offsets", "_shapes", "_transposed")

    @never_compiled
    def __init__(
        self,
        buffer: Any,
        shapes: Any,
        offsets: Any = None,
        *,
        transposed: bool = False,
        ld: Any = None,
    ) -> None:
        buffer = operands.native(buffer, "buffer", may_be_written=True)
        shapes = host_integers(shapes, "shapes")
        shapes = shapes.reshape(0, 2) if shapes.shape == (0,) else shapes
        if shapes.shape[1:] != (2,):
            raise ValueError(f"shapes has shape {shapes.shape}, but must have shape (n, 2).")
        if not isinstance(transposed, (bool, np.bool_)):
            raise TypeError(f"transposed is {transposed!r}, but must be False or True.")
        if np.count_nonzero(is_bad := shapes >> 31):
            block = np.flatnonzero(is_bad)[0] // 2
            raise ValueError(
                f"Block {block} has shape {tuple(shapes[block].tolist())}, but each axis must be "
                "from 0 to below 2^31."
            )
        line_counts, line_lengths = _lines(shapes, transposed)
        ld = None if ld is None else _leading_dimensions(ld, line_lengths, transposed)
        end = math.inf
        if offsets is None:  # a block past the buffer is found before any sum can overflow
            sizes = line_counts * (line_lengths if ld is None else ld)
            offsets = (ends := sizes.cumsum()) - sizes
            if len(ends) and largest(sizes) * len(ends) < 1 << 62:
                end = ends.item(-1)
        elif (offsets := host_integers(offsets, "offsets")).shape != shapes.shape[:1]:
            raise ValueError(
                f"offsets has shape {offsets.shape}, but there are {len(shapes)} shapes."
            )
        self._buffer, self._shapes, self._offsets, self._ld = buffer, shapes, offsets, ld
        self._transposed, self._length = bool(transposed), end
        self._check_within("")

    def _check_within(self, owner: str) -> None:
        """Raises unless all blocks lie within the buffer.

        They are known to fit in `_length` elements, but a tensor may have shrunk since.
        """
        if len(shape := tuple(self._buffer.shape)) != 1:
            raise ValueError(f"The buffer{owner} has shape {shape}, but must have one axis.")
        if (length := shape[0]) >= self._length:
            return
        spans = self._spans()
        if np.count_nonzero(is_outside := (self._offsets < 0) | (self._offsets > length - spans)):
            block = is_outside.argmax()
            raise ValueError(
                f"Block {block}{owner} spans {spans[block]} elements from offset "
                f"{self._offsets[block]}, but the buffer has {length}."
            )
        self._length = length

    def _spans(self) -> Integers:
        """Returns how many elements lie from each block's first to its last."""
        counts, lengths = _lines(self._shapes, self._transposed)
        if self._ld is None:
            return counts * lengths
        return np.where(counts * lengths > 0, (counts - 1) * self._ld + lengths, 0)

    @staticmethod
    @never_compiled
    def pack(arrays: Iterable[Any]) -> "Blocks":
        """Copies matrices of one library into a new buffer, in the type that they promote to.

        Example:
            >>> cg.Blocks.pack([np.eye(2), np.full((1, 1), 5.0)]).buffer
            array([1., 0., 0., 1., 5.])
        """
        matrices = [operands.native(x, f"arrays[{i}]") for i, x in enumerate(arrays)]
        library = library_of(matrices[0].__class__) if matrices else None
        for i, x in enumerate(matrices):
            if len(x.shape) != 2:
                raise ValueError(f"arrays[{i}] has shape {tuple(x.shape)}, but must be a matrix.")
            if library_of(x.__class__) is not library:
                raise TypeError(f"arrays[{i}] is of another library than arrays[0]. Convert it.")
        if library is None:
            return Blocks(np.empty(0), [])
        with namespace_of(matrices[0]).working_on(matrices[0]):
            buffer = library.concatenate([x.reshape(x.shape[0] * x.shape[1]) for x in matrices])
        return Blocks(buffer, [tuple(x.shape) for x in matrices])

    @property
    def buffer(self) -> Any:
        return self._buffer

    @property
    def shapes(self) -> Integers:
        """The rows and columns of each block, as a read-only copy."""
        return _read_only(self._shapes)

    @property
    def offsets(self) -> Integers:
        """Where each block starts, as a read-only copy."""
        return _read_only(self._offsets)

    @property
    def transposed(self) -> bool:
        return self._transposed

    @property
    def ld(self) -> Integers | None:
        """The distance between each block's stored rows, as a read-only copy, or None if none was
        given.
        """
        return None if self._ld is None else _read_only(self._ld)

    @property
    def dtype(self) -> Any:
        return self._buffer.dtype

    @property
    @never_compiled
    def mT(self) -> "Blocks":
        """The same blocks, each transposed, over the same buffer."""
        return self._with(self._shapes[:, ::-1], self._offsets, not self._transposed, self._ld)

    def __len__(self) -> int:
        return len(self._offsets)

    @never_compiled
    def __iter__(self) -> Iterator[Any]:
        lds = repeat(None) if self._ld is None else self._ld.tolist()
        return map(self._block, self._offsets.tolist(), self._shapes.tolist(), lds)

    @never_compiled
    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            if np.ndim(index) == 0:
                index = range(len(self))[operator.index(index)]
                ld = None if self._ld is None else int(self._ld[index])
                return self._block(int(self._offsets[index]), self._shapes[index].tolist(), ld)
            index = np.asarray(index) if len(index) else np.zeros(0, int)
            if index.ndim != 1:
                raise IndexError(f"The index has shape {index.shape}, but must have one axis.")
        lds = None if self._ld is None else self._ld[index]
        return self._with(self._shapes[index], self._offsets[index], self._transposed, lds)

    def _with(
        self, shapes: Integers, offsets: Integers, transposed: bool, ld: Integers | None
    ) -> "Blocks":
        return unchecked(self._buffer, self._length, shapes, offsets, transposed, ld)

    def _block(self, offset: int, shape: list[int], ld: int | None) -> Any:
        count, length = shape[::-1] if self._transposed else shape
        if ld is None or not (count and length):
            stored = self._buffer[offset : offset + count * length].reshape(count, length)
        else:
            span = self._buffer[offset : offset + (count - 1) * ld + length]
            stored = namespace_of(span).spaced_rows(span, count, length, ld)
        return stored.T if self._transposed else stored

    def __repr__(self) -> str:
        return f"Blocks({len(self)} blocks, in {self._buffer.shape[0]} elements of {self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the blocks as a call of the public constructor, so that every later release opens
        them.
        """
        arguments = self._buffer, self.shapes, self.offsets
        return partial(Blocks, transposed=self._transposed, ld=self.ld), arguments


def unchecked(
    buffer: Any,
    length: float,
    shapes: Any,
    offsets: Any,
    transposed: bool = False,
    ld: Integers | None = None,
) -> Blocks:
    """Returns `Blocks` without checking them.

    The description has to fit in `length` elements, and nobody else may be able to change it.
    """
    blocks = object.__new__(Blocks)
    blocks._buffer, blocks._length, blocks._transposed = buffer, length, transposed
    blocks._shapes, blocks._offsets, blocks._ld = shapes, offsets, ld
    return blocks


def with_buffer(blocks: Blocks, buffer: Any) -> Blocks:
    """Returns the same blocks in another buffer, which is not checked."""
    layout = blocks._shapes, blocks._offsets, blocks._transposed, blocks._ld
    return unchecked(buffer, blocks._length, *layout)


def fields(blocks: Blocks, buffer: View, name: str) -> list[Column]:
    """Returns the columns of the blocks' addresses, rows, columns and two strides, in bytes."""
    if len(buffer.shape) != 1 or buffer.shape[0] < blocks._length:
        blocks._check_within(f" of {name}")
    step, start = buffer.strides[0], buffer.pointer
    if len(blocks._offsets) <= FEW:
        heights, widths = map(tuple, blocks._shapes.T.tolist())
        pointers = tuple([start + offset * step for offset in blocks._offsets.tolist()])
        ld = None if blocks._ld is None else tuple(blocks._ld.tolist())
    else:
        both = blocks._shapes.T.copy()
        heights, widths, pointers, ld = both[0], both[1], blocks._offsets * step + start, blocks._ld
    line_lengths = heights if blocks._transposed else widths
    pitches = times(line_lengths if ld is None else ld, step)
    return [
        pointers,
        heights,
        widths,
        *((step, pitches) if blocks._transposed else (pitches, step)),
    ]


def needed_length(blocks: Blocks) -> int:
    """Returns how many elements a buffer must have to hold all the blocks."""
    return int((blocks._offsets + blocks._spans()).max(initial=0))


def _lines(shapes: Integers, transposed: bool | np.bool_) -> tuple[Integers, Integers]:
    """Returns how many lines each block is stored in, and how long they are.

    A line is a row, or a column if the blocks are `transposed`.
    """
    heights, widths = shapes[:, 0], shapes[:, 1]
    return (widths, heights) if transposed else (heights, widths)


def _leading_dimensions(ld: Any, line_lengths: Integers, transposed: bool | np.bool_) -> Integers:
    """Checks `ld`, and returns it with an entry for each block."""
    given = host_integers(ld, "ld")
    if given.shape not in ((), line_lengths.shape):
        raise ValueError(f"ld has shape {given.shape}, but there are {len(line_lengths)} shapes.")
    each = np.full(line_lengths.shape, given)
    if (is_bad := (each < line_lengths) | (each > MAX_EXTENT)).any():
        block, lines = is_bad.argmax(), "columns" if transposed else "rows"
        raise ValueError(
            f"Block {block} has an ld of {each[block]}, but it must be from {line_lengths[block]}, "
            f"the length of its {lines}, to below 2^31."
        )
    return each


def host_integers(values: Any, name: str) -> Integers:
    """Returns integers on the host, in any spelling, as a new int64 array."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array of integers on the host ({error}).") from None
    if array.dtype == object and all(type(x) is int for x in array.flat):
        array = np.array(array.clip(-1 << 62, 1 << 62), np.int64)  # still too large for any buffer
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} has type {array.dtype}, but must be integers.")
    return array.astype(np.int64, "C")


@never_compiled
def _read_only(array: Integers) -> Integers:
    copy = array.copy()
    copy.flags.writeable = False
    return copy
