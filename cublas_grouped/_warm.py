"""Repeats a ragged call without validating it again, in a fraction of the host time.

A call repeats an earlier one if the two differ only in their addresses, their sizes and the ragged
length. This covers the usual layer and its gradients: one library, a new result, our own kernel.
Nothing here raises for a bad argument. That is a new call, and takes the general path.
"""

import struct
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ._arguments.operands import MAX_EXTENT
from ._arrays.library import Call
from ._backends.own_launch import OwnLaunch
from ._backends.structs import MOST_LISTED
from ._choice import Choice
from ._cuda import driver, lifetime
from ._cuda.stream import shared_counters
from ._dispatch import Route
from ._dtypes import FLOAT32
from ._problem import Cuts, Form, Product
from ._spec import TRANSPOSE, Spec

_MAX_KEYS, _MAX_ALIKE = 1024, 8
_SHORTEST = 2  # an axis of one element passes with a stride that a longer one would not

_Layer = Callable[[Any, Any, Any, Any], Any]  # gives the result, or None if it does not apply
_layers: dict[object, tuple[_Layer, ...]] = {}


def repeat(a: Any, b: Any, sizes: Any, bias: Any, options: object) -> tuple[Any, object]:
    """Returns the result, or else None and the key under which to `remember` this call."""
    try:
        shape = b.shape
        key = (
            a.__class__,
            sizes.__class__,
            shape if len(shape) == 3 else shape[1],
            bias is None,
            options,
        )
        layers = _layers.get(key, ())
    except (AttributeError, TypeError, IndexError, RuntimeError):
        return None, None
    for layer in layers:
        if (result := layer(a, b, sizes, bias)) is not None:
            return result, None
    return None, key


def remember(
    key: object, call: Call, product: Product, route: Route, sizes: Any, spec: Spec
) -> None:
    launch = route.launches[route.choice.at(product.length)]
    if not (isinstance(launch, OwnLaunch) and _can_repeat(call, product)):
        return
    if layer := _layer(call, product, route.choice, launch, sizes, spec):
        if len(_layers) >= _MAX_KEYS:
            _layers.clear()
        _layers[key] = layer, *_layers.get(key, ())[: _MAX_ALIKE - 1]


def _can_repeat(call: Call, product: Product) -> bool:
    sizes = product.sizes
    return (
        not (call.guests or product.is_transposed or product.nesting)
        and product.length >= _SHORTEST
        and (product.a.pointer | product.b.pointer) % 16 == 0
        and sizes is not None
        and sizes.is_aligned(sizes.dtype.size)
        and (product.has_sizes_on_gpu or product.groups < MOST_LISTED)
        and call.library.has_stream
        and _has_counters(call)  # or else a layer that is known already may have declined
    )


def _has_counters(call: Call) -> bool:
    with driver.context(call.device):
        return bool(shared_counters(call.device, call.library.current_stream(call.device)))


def _layer(
    call: Call,
    product: Product,
    choice: Choice,
    launch: OwnLaunch,
    first_sizes: Any,
    spec: Spec,
) -> _Layer | None:
    """A closure, since its variables are quicker to read than attributes. It keeps no array."""
    library, device = call.library, call.device
    assert product.sizes is not None
    is_ragged_k, on_gpu = product.form is Form.K, product.has_sizes_on_gpu
    a_axis, b_axis = int(is_ragged_k != spec.flip_a & TRANSPOSE), spec.flip_b & TRANSPOSE
    has_bias = product.bias is not None

    views = product.a, product.b, product.sizes if on_gpu else None, product.bias
    free_axes = (a_axis, b_axis) if is_ragged_k else (a_axis,)
    match = library.matcher([view.array for view in views if view], free_axes)
    if match is None:
        return None
    read_offsets = _offsets_reader(first_sizes, product.groups, spec.cuts)
    sizes_mask = product.sizes.dtype.size - 1
    bias_mask = product.bias.dtype.size - 1 if product.bias else 0
    is_float32, precision = product.operand is FLOAT32, spec.precision
    tf32, alpha, dtype, shape = product.tf32, product.alpha, product.out.dtype, product.out.shape
    shortest, longest = max(choice.short_length + 1, _SHORTEST), float(MAX_EXTENT)
    if product.length <= choice.short_length:
        shortest, longest = _SHORTEST, min(choice.short_length, longest)
    start, is_current, empty = launch.start, driver.context(device).is_current, library.empty

    def layer(a: Any, b: Any, sizes: Any, bias: Any) -> Any:
        arrays = (a, b, sizes) if on_gpu else (a, b)
        pointers = match((*arrays, bias) if has_bias else arrays)
        if pointers is None:
            return None
        length = a.shape[a_axis]
        if not shortest <= length <= longest or (is_ragged_k and b.shape[b_axis] != length):
            return None
        a_at, b_at, bias_at = pointers[0], pointers[1], pointers[-1] if has_bias else 0
        entries = pointers[2] if on_gpu else read_offsets(sizes, length)
        if not (a_at and b_at and entries) or (has_bias and not bias_at):
            return None
        if (a_at | b_at) & 15 or bias_at & bias_mask or (on_gpu and entries & sizes_mask):  # type: ignore[operator]
            return None
        if (is_float32 and library.uses_tf32(precision) != tf32) or not is_current():
            return None
        if lifetime.graphs:
            lifetime.release_graphs()
        stream = library.current_stream(device)
        counters = shared_counters(device, stream)
        if counters is None:
            return None
        out, out_at = empty(shape if is_ragged_k else (length, shape[1]), dtype, device)
        start(length, a_at, b_at, out_at, bias_at, entries, alpha, 0.0, counters, stream, scratch)
        return out

    def scratch(nbytes: int) -> tuple[object, int]:
        return empty((nbytes // 4, 1), FLOAT32, device)

    return layer


def _offsets_reader(first: Any, groups: int, cuts: int) -> Callable[[Any, int], bytes | None]:
    """Checks and packs sizes on the host that are of the same kind as `first`."""
    pack, is_sequence = struct.Struct(f"{groups + 1}I").pack, isinstance(first, Sequence)
    dtype = getattr(first, "dtype", None)

    def read(sizes: Any, length: int) -> bytes | None:
        try:
            if len(sizes) > groups + 1:
                return None
            if is_sequence:
                offsets = list(sizes)
            elif sizes.dtype == dtype and (isinstance(sizes, np.ndarray) or sizes.is_cpu):
                offsets = sizes.tolist()
            else:
                return None
            if cuts != Cuts.OFFSETS:
                offsets = [0, *(accumulate(offsets) if cuts == Cuts.SIZES else offsets)]
            packed = pack(*offsets)
        except (AttributeError, TypeError, OverflowError, RuntimeError, struct.error):
            return None
        return packed if offsets == sorted(offsets) and offsets[-1] <= length else None

    return read
