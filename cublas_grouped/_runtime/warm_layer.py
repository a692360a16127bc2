"""Finds a layer's plan from the caller's own arrays, as `warm` does that of a ragged product.

A call repeats an earlier one if the two differ only in their addresses and in the first axis of the
tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from operator import itemgetter
from typing import Any

from .._arguments import operands
from .._arguments.routed import Layer
from .._arrays import library_for
from .._arrays.library import Library
from .._core.dtypes import FLOAT32
from .._core.problem import MAX_EXTENT, contiguous_strides
from .._core.tracing import is_tensor
from .._cuda import driver
from .._cuda.bad_sizes import raise_if_reported
from .._cuda.stream import Stream
from . import cache, warm
from .layer import LayerPlan


def run(arrays: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    """Returns the result and None, or else None and the key under which to `remember` this call.

    `arrays` are as `LayerPlan.run` takes them. `settings` are all other arguments.
    """
    try:
        key = arrays[0].__class__, arrays[3].shape, arrays[5] is None, arrays[6] is None, settings
        shortcuts = cache.find(key)
    except (AttributeError, TypeError, RuntimeError, ValueError):
        return None, None
    for shortcut in shortcuts or ():
        if (result := shortcut(arrays)) is not None:
            return result, None
    return None, key


@dataclass(frozen=True, slots=True)
class Known:
    """The two halves of a repeated call. Each takes the caller's arrays."""

    pointers: Callable[[Sequence[Any]], list[int] | None]  # None if they are of another call
    launch: Callable[[Sequence[Any], list[int], bool], Sequence[Any]]  # if it keeps, as `layer.run`

    def __call__(self, arrays: Sequence[Any]) -> Any:
        pointers = self.pointers(arrays)
        return None if pointers is None else self.launch(arrays, pointers, False)[0]


def remember(
    key: object,
    example: Sequence[Any],
    plan: LayerPlan,
    layer: Layer,
    wrap: Callable[[Known], Callable[..., Any]] = lambda known: known,
) -> None:
    """`layer` has been `prepared` from the `example`. Nothing is kept if that copied anything."""
    places, first = [i for i, x in enumerate(example) if x is not None], layer.first_expert or 0
    present = itemgetter(*places)
    spread = itemgetter(*(places.index(i) if i in places else -1 for i in range(len(example))))
    used = layer.x, layer.ids, layer.weights, layer.w_in, layer.w_out, layer.bias_in, layer.bias_out
    call, x = operands.begin_with(layer.x, "x")
    library, index, device, dtype = call.library, call.device, call.gpu(), x.dtype
    if not all(_is_as_used(example[i], used[i], library, has_tokens=i < 3) for i in places):
        return
    match = library.matcher(present(example), present([0, 0, 0, None, None, None, None]))
    if match is None or device is None:
        return

    inner_axes, precision = tuple(example[0].shape[1:]), layer.spec_in.precision
    tokens_each, hidden = prod(inner_axes[:-1]), x.shape[1]
    longest = MAX_EXTENT // (tokens_each * layer.ids.shape[1])
    context, empty, current_stream = driver.context(index), library.empty, library.current_stream

    def find(arrays: Sequence[Any]) -> list[int] | None:
        pointers = match(present(arrays))
        if pointers is None or not context.is_current():
            return None
        if not 0 < arrays[0].shape[0] == arrays[1].shape[0] == arrays[2].shape[0] <= longest:
            return None
        for pointer in pointers:
            if pointer & 15:
                return None
        if dtype is FLOAT32 and library.arithmetic(dtype, precision) is not plan.arithmetic:
            return None
        pointers.append(0)
        return pointers

    def launch(arrays: Sequence[Any], pointers: list[int], keeps: bool) -> Any:
        raise_if_reported(index)
        length = arrays[0].shape[0]
        tokens = length * tokens_each
        made = [empty((tokens, hidden) if keeps else (length, *inner_axes), dtype, index)]
        if keeps:
            made += (empty(*each, index) for each in zip(*plan.kept(tokens), strict=True))
        results, addresses = zip(*made)  # noqa: B905 - slower
        stream = Stream(current_stream(index), device, library)
        try:
            plan.run(stream, tokens, first, spread(pointers), *addresses)
        finally:
            stream.finish()
        return results

    warm.add(key, wrap(Known(find, launch)))


def _is_as_used(given: Any, used: Any, library: Library, has_tokens: bool) -> bool:
    """If it `has_tokens`, its strides also have to suit any number of them."""
    if not isinstance(given, type(used)) or library_for(given) is not library:
        return False
    view = library.view(given.resolve_neg() if is_tensor(given) else given)
    is_dense = len(view.shape) > 1 and view.strides == contiguous_strides(
        view.shape, view.dtype.size
    )
    is_in_place = view.pointer == library.view(used).pointer and view.pointer % 16 == 0
    return is_in_place and (is_dense or not has_tokens)
