"""Repeats a ragged call without validating it again, which more than halves its host time.

A call repeats an earlier one if the two differ only in their addresses and the rows of `a`. This
covers the usual layer: one library, sizes on the GPU, a new result, one launch of our own. Nothing
here raises for a bad argument. That is a call never seen before, and takes the general path.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ._arguments.operands import MAX_EXTENT
from ._arrays import library_of
from ._arrays.library import Call, Library
from ._cuda import driver
from ._cuda.stream import shared_counters
from ._dtypes import DType
from ._problem import HOST

_MAX_LAYERS = 1024


class _Layer(NamedTuple):
    library: Library
    device: int
    is_current: Callable[[], bool]
    start: Callable[..., None]
    columns: int
    dtype: DType
    alpha: float


_layers: dict[object, _Layer] = {}


def repeat(a: Any, b: Any, sizes: Any, bias: Any, options: object) -> tuple[Any, object]:
    """Returns the result, or else None and the key under which to `remember` this call."""
    try:
        signature: Any = library_of(a.__class__).signature  # type: ignore[union-attr]
        a_at, (rows, k), a_rest = signature(a)
        b_at, b_shape, b_rest = signature(b)
        sizes_at, sizes_shape, sizes_rest = signature(sizes)
        bias_at, *bias_rest = (0,) if bias is None else signature(bias)
        key = (
            options, k, a_rest, b_shape, b_rest, sizes_shape, sizes_rest, *bias_rest,
            (a_at | b_at) & 15, sizes_at & 7, bias_at & 3,
        )  # fmt: skip
        layer = _layers.get(key)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None, None
    if layer is None:
        return None, key
    library, device, is_current, start, columns, dtype, alpha = layer
    has_memory = a_at and b_at and sizes_at and (bias_at or bias is None)
    if not (0 < rows <= MAX_EXTENT and has_memory and is_current()):
        return None, None
    stream = library.current_stream(device)
    counters = shared_counters(device, stream)
    if counters is None:
        return None, None
    out, out_at = library.empty((rows, columns), dtype, device)
    start(rows, a_at, b_at, out_at, bias_at, sizes_at, alpha, 0.0, counters, stream)
    return out, None


def remember(key: object, call: Call, launch: object) -> None:
    """A launch opts in by having `start`, and must not depend on a library's TF32 setting."""
    (product,) = call.products
    start, out = getattr(launch, "start", None), product.out
    if not start or call.guests or not product.sizes or product.sizes.device == HOST:
        return
    if product.a.shape[0] < 2:  # one row passes with a stride that more would not
        return
    if len(_layers) >= _MAX_LAYERS:
        _layers.clear()
    is_current = driver.context(call.device).is_current
    _layers[key] = _Layer(
        call.library, call.device, is_current, start, out.shape[1], out.dtype, product.alpha
    )
