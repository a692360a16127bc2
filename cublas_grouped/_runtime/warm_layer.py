"""Finds a layer's plan from the caller's own arrays, as `warm` does that of a ragged product.

A call repeats an earlier one if the two differ only in their addresses and in the first axis of the
tokens.
"""

from collections.abc import Sequence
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


def remember(key: object, example: Sequence[Any], plan: LayerPlan, layer: Layer) -> None:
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
    tokens_each = prod(inner_axes[:-1])
    longest = MAX_EXTENT // (tokens_each * layer.ids.shape[1])
    context, empty, current_stream = driver.context(index), library.empty, library.current_stream

    def shortcut(arrays: tuple[Any, ...]) -> Any:
        pointers = match(present(arrays))
        if pointers is None or not context.is_current():
            return None
        length = arrays[0].shape[0]
        if not 0 < length == arrays[1].shape[0] == arrays[2].shape[0] <= longest:
            return None
        for pointer in pointers:
            if pointer & 15:
                return None
        if dtype is FLOAT32 and library.arithmetic(dtype, precision) is not plan.arithmetic:
            return None
        pointers.append(0)
        result, y = empty((length, *inner_axes), dtype, index)
        stream = Stream(current_stream(index), device, library)
        try:
            plan.run(stream, length * tokens_each, first, spread(pointers), y)
        finally:
            stream.finish()
        return result

    warm.add(key, shortcut)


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
