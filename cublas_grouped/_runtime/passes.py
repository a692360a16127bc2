"""Runs the passes around a routed product one at a time, for a layer that runs in steps."""

import math
from collections.abc import Sequence
from typing import Any

from .._arguments import operands
from .._arrays.library import Call
from .._arrays.namespaces import Namespace, namespace_of
from .._backends.common import passes, sorting
from .._backends.common.passes import Routed
from .._core.activation import Activation
from .._core.dtypes import BY_NAME, INT32, REAL_NAMES, name_of
from .._core.problem import MAX_EXTENT, View
from .._cuda.stream import Stream
from .checked import dense_input


def can_move(ns: Namespace, *arrays: Any) -> bool:
    """Returns whether these arrays can be given to `spread`."""
    return ns.suits_kernels(arrays) and all(0 not in x.shape for x in arrays)


def can_compute(ns: Namespace, *arrays: Any) -> bool:
    """Returns whether these arrays can be given to `summed` and `activation_gradient`."""
    return can_move(ns, *arrays) and all(name_of(x.dtype) in REAL_NAMES for x in arrays)


def can_sort(ns: Namespace, ids: Any) -> bool:
    """Returns whether these ids can be given to `sort`."""
    return can_move(ns, ids) and math.prod(ids.shape) <= MAX_EXTENT


def _read(*arrays: Any) -> tuple[Call, list[View]]:
    """Begins a call on these arrays. Each that is not contiguous and aligned is copied."""
    call, _ = operands.begin_with(arrays[0], "An array")
    views = []
    for x in arrays:
        view = operands.read(call, x, "An array")
        if dense_input(view).copy_as:
            view = operands.read(call, namespace_of(x).dense_copy(x), "An array")
        views.append(view)
    return call, views


def sort(ids: Any, groups: int, first: int) -> list[Any]:
    """Returns the order, the places and the offsets of (tokens, top_k) ids."""
    (call, (keys,)), slots = _read(ids), math.prod(ids.shape)

    def work(routing: list[int], stream: Stream) -> None:
        nbytes = slots * sorting.WORKSPACE_BYTES_A_SLOT + sorting.WORKSPACE_BYTES_MORE
        _memory, workspace = stream.owner.intermediate(nbytes, stream)
        kernel = sorting.Sort(stream.device, keys.dtype, groups)
        kernel.launch(stream, keys.pointer, first, slots, Routed(*routing), workspace)

    shapes = (slots,), keys.shape, (groups + 1,)
    return call.run(call.library.results(shapes, [INT32] * 3, call.device), work)


def spread(tokens: Any, places: Any, top_k: int) -> Any:
    """Returns an array whose row `places.flat[i]` is row `i // top_k` of `tokens`."""
    call, (rows, to) = _read(tokens, places)
    slots, columns = rows.shape[0] * top_k, rows.shape[1]

    def work(results: list[int], stream: Stream) -> None:
        kernel = passes.Spread(stream.device, columns * rows.dtype.size)
        kernel.launch(stream, rows.pointer, to.pointer, slots, top_k, *results)

    return call.run(call.library.results([(slots, columns)], [rows.dtype], call.device), work)[0]


def summed(slots: Any, weights: Any, routing: Sequence[Any], dtype: str) -> Any:
    """Returns the sum of each token's sorted rows, each times its weight if there are `weights`."""
    call, (rows, order, places, offsets, *given) = _read(
        slots, *routing, *([] if weights is None else [weights])
    )
    (tokens, top_k), groups, columns = places.shape, offsets.shape[0] - 1, rows.shape[1]
    routed, result = Routed(order.pointer, places.pointer, offsets.pointer), BY_NAME[dtype]
    weight, factors = (given[0].dtype, given[0].pointer) if given else (rows.dtype, 0)

    def work(results: list[int], stream: Stream) -> None:
        kernel = passes.SumSlots(stream.device, rows.dtype, weight, result, groups, columns, top_k)
        kernel.launch(stream, rows.pointer, factors, routed, tokens, *results)

    return call.run(call.library.results([(tokens, columns)], [result], call.device), work)[0]


def activation_gradient(
    activation: Activation, h: Any, t: Any, weights: Any, routing: Sequence[Any], wide: str,
    wanted: Sequence[bool],
) -> list[Any]:  # fmt: skip
    """Returns the three results of activation_gradient.cu, with None for each that is not `wanted`.

    The last has the type `wide`.
    """
    call, (sums, incoming, factors, *indices) = _read(h, h if t is None else t, weights, *routing)
    routed, groups = Routed(*(view.pointer for view in indices)), indices[-1].shape[0] - 1
    (slots, width), dtype, dot = sums.shape, sums.dtype, BY_NAME[wide]
    columns = width // (1 + activation.gated)
    kinds = ((slots, columns), dtype), (sums.shape, dtype), (factors.shape, dot)
    shapes, dtypes = zip(*(x for x, is_so in zip(kinds, wanted, strict=True) if is_so), strict=True)

    def work(results: list[int], stream: Stream) -> None:
        types = dtype, factors.dtype, dot
        kernel = passes.ActivationGradient(stream.device, activation, *types, groups, columns)
        inputs = sums.pointer, 0 if t is None else incoming.pointer, factors.pointer, routed
        kernel.launch(stream, slots, *inputs, *among(results, wanted, 0))

    return among(call.run(call.library.results(shapes, dtypes, call.device), work), wanted, None)


def among(made: Sequence[Any], wanted: Sequence[object], absent: Any) -> list[Any]:
    """Puts what was `made` at the places of what was `wanted`, and `absent` at the others."""
    remaining = iter(made)
    return [next(remaining) if is_so else absent for is_so in wanted]
