"""Runs products inside XLA computations, by a callback on XLA's own buffers and stream.

This is the one place that uses JAX's experimental buffer_callback under a transformation.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .. import _choice, _convert, _dispatch, _eager, _list_choice
from .._arguments import lists, quantized, ragged
from .._arrays.borrowed import LIBRARY
from .._arrays.library import Call, Packing, Results
from .._backends.own_launch import OwnLaunch
from .._cuda import driver
from .._cuda.device import Device, probe
from .._cuda.stream import LEGACY_STREAM, Stream
from .._dtypes import DType, from_numpy
from .._formats import Quantization
from .._pairs import COLUMNS, KIND, ROWS, Pairs
from .._problem import HOST, Product, View, contiguous_strides
from .._spec import ListSpec, Spec
from .._weights import Plain, Units

_DLPACK_HOST = 1
_SOME_GPU = 0  # for checking: integers that are not on the host are not read


def describe(x: Any) -> View | None:
    """XLA gives a callback row-major buffers."""
    if x is None:
        return None
    dtype = from_numpy(np.dtype(x.dtype))
    return View(True, 0, x.shape, contiguous_strides(x.shape, dtype.size), dtype, _SOME_GPU)


def check_ragged(arrays: Sequence[Any], spec: Spec) -> tuple[Product, Any]:
    """Raises as an eager call would. Returns the product, and the result's shape and type."""
    a, b, bias, sizes, first = map(describe, arrays)
    _, product = ragged.parse(a, b, bias, sizes, first, spec)
    out = product.out.transposed() if product.is_transposed else product.out
    return product, jax.ShapeDtypeStruct(out.shape, out.dtype.numpy)


def check_list(arrays: Sequence[Sequence[Any]], spec: ListSpec) -> tuple[list[Pairs], list[Any]]:
    lefts, rights, biases = (list(map(describe, some)) for some in arrays)
    by_types, outs = lists.check(_eager.listing(lefts, rights, biases, spec))
    shapes, dtypes, *_ = Packing.of(outs[ROWS], outs[COLUMNS], outs[KIND])
    return by_types, [
        jax.ShapeDtypeStruct(shape, dtype.numpy)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def _some_device(on_host: bool) -> Device | None:
    """To be asked while compiling, since XLA would wrap a callback's refusal in its own error."""
    return None if on_host else probe(jax.local_devices(backend="gpu")[0].local_hardware_id)


def _enter(context: Any, buffer: Any) -> int:
    """Returns the device."""
    kind, device = buffer.__dlpack_device__()
    if kind == _DLPACK_HOST:
        return HOST
    LIBRARY.lent.stream = context.stream or LEGACY_STREAM
    return int(device)


def _gpu_pointer(buffer: Any) -> int:
    return 0 if buffer is None else buffer.__cuda_array_interface__["data"][0]


def _place(view: View | None, buffer: Any, device: int) -> Any:
    if view is None or 0 in view.shape:
        return view and view.at(0, device)
    return view.at(
        np.asarray(buffer).ctypes.data if device == HOST else _gpu_pointer(buffer), device
    )


def ragged_product(arrays: Sequence[Any], spec: Spec, on_host: bool) -> Any:
    """The checks are made once, so that each run has only to fill in the addresses."""
    product, result = check_ragged(arrays, spec)
    _choice.choose(product, _some_device(on_host), spec.backend)
    views = product.a, product.b, product.out, product.bias, product.sizes, product.first
    repeats: dict[int, Callable[..., bool]] = {}  # by stream, each of which outlives the program

    def callback(context: Any, out: Any, a: Any, b: Any, bias: Any, sizes: Any, first: Any) -> None:
        if product.is_transposed:
            a, b = b, a
        repeat = repeats and repeats.get(context.stream)
        if repeat and repeat(a, b, out, bias, sizes):
            return
        device = _enter(context, out)
        placed = list(map(_place, views, (a, b, out, bias, sizes, first), [device] * 6))
        a, b, out, bias, sizes, first = placed
        whole = replace(product, a=a, b=b, out=out, bias=bias, sizes=sizes, first=first)
        choice, launches = _dispatch.run(Call(LIBRARY, device), whole, spec.backend)[1]
        launch = launches[choice.at(product.length)]
        is_plain = all(view.pointer and view.pointer % 16 == 0 for view in placed if view)
        if is_plain and first is None and isinstance(launch, OwnLaunch):
            stream = Stream(LIBRARY.lent.stream, probe(device), LIBRARY)
            with driver.context(device):
                repeats[context.stream] = _repeat(launch, product, stream)

    return buffer_callback(callback, result)(*arrays)


def _repeat(launch: OwnLaunch, product: Product, stream: Stream) -> Callable[..., bool]:
    """As in `_warm`. XLA captures no callback that does not ask for it, so the counters stay."""
    length, alpha, counters, handle = (
        product.length,
        product.alpha,
        stream.counters(),
        stream.handle,
    )
    is_current = driver.context(stream.device.index).is_current
    scratch = partial(LIBRARY.scratch, stream=stream)

    def repeat(*buffers: Any) -> bool:
        a, b, out, bias, sizes = map(_gpu_pointer, buffers)
        if (a | b | out | bias | sizes) % 16 or not is_current():
            return False
        launch.start(length, a, b, out, bias, sizes, alpha, 0.0, counters, handle, scratch)
        return True

    return repeat


def dequantize(memory: Any, layout: Quantization, dtype: DType) -> Any:
    stored = describe(memory)
    assert stored is not None
    quantized.check_memory(stored, layout, "these weights")
    result = jax.ShapeDtypeStruct((len(memory), layout.k, layout.n), dtype.numpy)

    def callback(context: Any, out: Any, memory: Any) -> None:
        device = _enter(context, out)
        source = Units(_place(stored, memory, device))
        target = Plain(_place(describe(result), out, device))
        work = partial(_convert.into, layout, source, target)
        Call(LIBRARY, device).run(Results(), lambda _, stream: work(stream))

    return buffer_callback(callback, result, vmap_method="sequential")(memory)


def list_products(arrays: Sequence[Sequence[Any]], spec: ListSpec, on_host: bool) -> Any:
    by_types, results = check_list(arrays, spec)
    _list_choice.choose(by_types, _some_device(on_host), spec.backend, is_plan=False)
    views = [list(map(describe, some)) for some in (*arrays, results)]

    def callback(context: Any, outs: Any, *inputs: Any) -> None:
        devices = [_enter(context, outs[0])] * len(outs)
        lefts, rights, biases, outs = (
            list(map(_place, *each, devices)) for each in zip(views, (*inputs, outs), strict=True)
        )
        _eager.list_products(lefts, rights, biases, spec, outs)

    return buffer_callback(callback, results)(*arrays)
