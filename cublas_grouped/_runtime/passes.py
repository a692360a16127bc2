"""The passes around a routed product, each by itself and on the arrays of one library."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._arguments import operands
from .._arrays.library import Call
from .._arrays.namespaces import Namespace, namespace_of
from .._backends.common import passes
from .._core.activation import Activation
from .._core.dtypes import BY_NAME, FLOAT32, INT32, INT64, DType, name_of
from .._core.problem import MAX_EXTENT, View
from .._cuda.stream import Stream

_NAMES = tuple(dtype.name for dtype in passes.TYPES)


def can_move(ns: Namespace, *arrays: Any) -> bool:
    """Whether these can be given to `spread`."""
    return ns.suits_kernels(arrays) and all(0 not in x.shape for x in arrays)


def can_compute(ns: Namespace, *arrays: Any) -> bool:
    """Whether they can be given to `summed` and `activation_gradient`."""
    return can_move(ns, *arrays) and all(name_of(x.dtype) in _NAMES for x in arrays)


def can_sort(ns: Namespace, ids: Any, groups: int) -> bool:
    return ns.suits_kernels([ids]) and is_sortable(ids.shape, groups)


def is_sortable(slots: Sequence[int], groups: int) -> bool:
    return 0 < groups <= passes.MOST_GROUPS and 0 < math.prod(slots) <= MAX_EXTENT


def read(*arrays: Any) -> tuple[Call, list[View]]:
    """As the kernels need them: each that is not contiguous and aligned is copied."""
    call, _ = operands.begin_with(arrays[0], "An array")
    views = []
    for x in arrays:
        view = operands.read(call, x, "An array")
        if view.pointer % 16 or view.conjugated or not view.is_contiguous():
            (copy := namespace_of(x).empty_like(x))[...] = x
            view = operands.read(call, copy, "An array")
        views.append(view)
    return call, views


def among(made: Sequence[Any], wanted: Sequence[object], absent: Any) -> list[Any]:
    """What was `made`, at the places of what was `wanted`."""
    remaining = iter(made)
    return [next(remaining) if is_so else absent for is_so in wanted]


def routing_results(slots: Sequence[int], groups: int) -> tuple[list[Any], list[Any]]:
    """The shapes and types of a `Routing`."""
    return [(slots[0] * slots[1],), tuple(slots), (groups + 1,)], [INT32, INT32, INT64]


class Kept(NamedTuple):
    """What a layer keeps for its gradient."""

    top_k: int
    groups: int
    columns: int  # of h
    dtype: DType

    def __call__(self, tokens: int) -> tuple[list[Any], list[Any]]:
        """The shapes and types of h and the routing."""
        shapes, dtypes = routing_results((tokens, self.top_k), self.groups)
        return [(tokens * self.top_k, self.columns), *shapes], [self.dtype, *dtypes]


def sort(ids: Any, groups: int, first: int) -> list[Any]:
    call, (keys,) = read(ids)

    def work(routed: list[int], stream: Stream) -> None:
        kernel, slots = passes.Sort(stream.device, keys.dtype, groups), ids.shape[0] * ids.shape[1]
        kernel.run(stream, keys.pointer, first, slots, passes.Routed(*routed))

    return call.run(call.library.results(*routing_results(ids.shape, groups), call.device), work)


def spread(tokens: Any, places: Any, top_k: int) -> Any:
    """Row `places.flat[i]` of the result is row `i // top_k` of `tokens`."""
    call, (rows, to) = read(tokens, places)
    shape = rows.shape[0] * top_k, rows.shape[1]

    def work(results: list[int], stream: Stream) -> None:
        kernel = passes.Spread(stream.device, shape[1] * rows.dtype.size)
        kernel.run(stream, rows.pointer, to.pointer, shape[0], top_k, *results)

    return call.run(call.library.results([shape], [rows.dtype], call.device), work)[0]


def summed(slots: Any, weights: Any, routing: Sequence[Any], dtype: str) -> Any:
    call, (rows, places, offsets, *rest) = read(
        slots, *routing[1:], *([] if weights is None else [weights])
    )
    (tokens, top_k), groups, columns = places.shape, offsets.shape[0] - 1, rows.shape[1]
    routed, result = passes.Routed(0, places.pointer, offsets.pointer), BY_NAME[dtype]
    weight, factors = (rest[0].dtype, rest[0].pointer) if rest else (rows.dtype, 0)

    def work(results: list[int], stream: Stream) -> None:
        kernel = passes.Sum(stream.device, rows.dtype, weight, result, groups, columns)
        kernel.run(stream, rows.pointer, factors, routed, tokens, top_k, *results)

    return call.run(call.library.results([(tokens, columns)], [result], call.device), work)[0]


def activation_gradient(
    activation: Activation, h: Any, t: Any, weights: Any, routing: Sequence[Any], wanted: Any
) -> list[Any]:
    """The three results of activation_gradient.cu, with None for each that is not `wanted`."""
    call, views = read(h, h if t is None else t, weights, routing[0], routing[2])
    (slots, width), groups, dtype = h.shape, views[4].shape[0] - 1, views[0].dtype
    columns, inputs = width // (1 + activation.gated), [view.pointer for view in views]
    inputs[1] *= t is not None
    kinds = ((slots, columns), dtype), ((slots, width), dtype), (views[2].shape, FLOAT32)
    shapes, dtypes = zip(*(x for x, is_so in zip(kinds, wanted, strict=True) if is_so), strict=True)

    def work(results: list[int], stream: Stream) -> None:
        kernel = passes.ActivationGradient(
            stream.device, activation, dtype, views[2].dtype, FLOAT32, columns
        )
        kernel.run(stream, inputs, groups, slots, among(results, wanted, 0))

    return among(call.run(call.library.results(shapes, dtypes, call.device), work), wanted, None)
