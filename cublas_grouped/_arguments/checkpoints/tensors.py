"""One expert's tensors. Its codes stay where they are, and the small ones are read on the host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import library_for
from ..._arrays.library import Call
from ..._core.dtypes import UINT8
from ..._core.problem import MAX_EXTENT, View
from ..._quant.formats import Block
from ..._quant.forms import Coded
from .. import operands
from ..quantized import begin, detached, on_host

OF_ACTIVATIONS = {
    "activation_scale", "input_scale", "input_zero_point", "input_global_scale", "output_scale",
    "output_zero_point",
}  # fmt: skip


class Projection(NamedTuple):
    """Holds one expert's matrix from K to N, as a reader has found it."""

    format: str
    block: Block
    k: int
    n: int
    coded: Coded
    dtype: str = "bfloat16"  # what its maker dequantizes it to

    @property
    def kind(self) -> str:
        zeros = " and zero points" * (self.coded.zeros is not None)
        return f"{self.format} of {self.k} × {self.n}, with blocks of {self.block}{zeros}"


class _Source:
    """Holds a mapping's arrays. Those with codes, of all sources, join one call."""

    def __init__(self, arrays: Any, calls: list[Call]) -> None:
        if not isinstance(arrays, Mapping):
            raise TypeError(f"An expert is of type {type(arrays).__name__}, but must be a mapping.")
        self.arrays, self._calls = arrays, calls
        # Cached methods would make a cycle, which keeps the arrays alive until it is collected.
        self._views: dict[str, View] = {}
        self._on_host: dict[str, Any] = {}

    def view(self, name: str) -> View:
        if name not in self._views:
            self._views[name] = self._view(name)
        return self._views[name]

    def values(self, name: str) -> Any:
        if name not in self._on_host:
            self._on_host[name] = self._values(name)
        return self._on_host[name]

    def _view(self, name: str) -> View:
        array = self.arrays[name]
        if self._calls:
            return operands.read(self._calls[0], detached(array), name)
        call, view = begin(array, name)
        self._calls.append(call)
        return view

    def _values(self, name: str) -> Any:
        array = self.arrays[name]
        is_plain = isinstance(array, (int, float, list, tuple, np.generic))
        return np.asarray(array) if is_plain and not library_for(array) else on_host(array, name)


class Expert:
    """Hands out one expert's tensors, each once, so that one which nobody has read is noticed."""

    def __init__(self, source: _Source, index: int | None) -> None:
        """Takes the expert at that `index` of stacked arrays, or with None the only one."""
        self._source, self._index = source, index
        self._unused = [name for name in source.arrays if name not in OF_ACTIVATIONS]

    def anew(self) -> "Expert":
        """Returns the same expert with none of its tensors used, to be read in another way."""
        return Expert(self._source, self._index)

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def name_for(self, *endings: str) -> str:
        """Returns the first tensor whose name is one of them, or ends in _ and one."""
        names = (name for end in endings for name in self._unused if f"_{name}".endswith(f"_{end}"))
        return next(names, endings[0])

    def _take(self, name: str) -> None:
        if name not in self._unused:
            raise ValueError(f"There is no tensor {name!r}, but only {list(self._source.arrays)}.")
        self._unused.remove(name)

    def type_of(self, name: str) -> str:
        return self._source.view(name).dtype.name if name in self else ""

    def codes(self, name: str, types: Collection[str], axes: str) -> View:
        """Returns a view of the tensor's bytes, which are a last axis of their own unless it has
        bytes already.
        """
        self._take(name)
        view = self._source.view(name)
        operands.check_type_among(view.dtype.name, name, tuple(types))
        stacked = self._index is not None
        if len(view.shape) != axes.count(",") + 1 + stacked or max(view.shape) > MAX_EXTENT // 32:
            wanted = f"(experts, {axes})" if stacked else f"({axes})"
            raise ValueError(f"{name} has shape {view.shape}, but must be {wanted}.")
        view = view if self._index is None else view.entry(self._index)
        shape, strides = (*view.shape, view.dtype.size)[:3], (*view.strides, 1)[:3]
        return replace(view, shape=shape, strides=strides, dtype=UINT8)

    def values(self, name: str, types: Collection[str], shape: Sequence[int] | None = None) -> Any:
        """Returns a small tensor as a NumPy array, and checks its type and any `shape`."""
        self._take(name)
        values = self._source.values(name)
        values = np.asarray(values if self._index is None else values[self._index])
        operands.check_type_among(values.dtype.name, name, tuple(types))
        if shape is not None and values.shape != tuple(shape):
            raise ValueError(
                f"An expert's {name} has shape {values.shape}, but needs {tuple(shape)}."
            )
        return values

    def require_all_used(self) -> None:
        if self._unused:
            hint = " Pass a bias to the product." * any("bias" in str(x) for x in self._unused)
            raise ValueError(
                f"This layout has no use for {self._unused}, which may change the product.{hint}"
            )


def experts_of(tensors: Any) -> tuple[Callable[[], Call], list[Expert]]:
    """Returns the experts in the tensors, after a function that gives the call which their codes
    have joined by then.
    """
    calls: list[Call] = []
    if not isinstance(tensors, Mapping):
        if not isinstance(tensors, Sequence) or isinstance(tensors, str):
            raise TypeError(
                f"tensors is a {type(tensors).__name__}, but must be a mapping or a list of them."
            )
        return lambda: calls[0], [Expert(_Source(each, calls), None) for each in tensors]
    source, counts = _Source(tensors, calls), {}
    for name, array in tensors.items():
        if name not in OF_ACTIVATIONS:
            counts[name] = (
                array.shape if operands.has_shape(array) else source.values(name).shape
            )[:1]
    if len({*map(tuple, counts.values())}) > 1 or () in map(tuple, counts.values()):
        found = {name: count[0] if count else None for name, count in counts.items()}
        raise ValueError(
            f"Each tensor needs the same first axis of experts, but they have {found}."
        )
    (groups,) = next(iter(counts.values()), (0,))
    return lambda: calls[0], [
        Expert(source, i) for i in range(operands.count_groups(groups, "tensors"))
    ]
