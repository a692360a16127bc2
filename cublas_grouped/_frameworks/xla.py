"""Runs operations inside XLA computations, by a callback on XLA's own buffers and stream."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .._arguments import quantized
from .._arrays.borrowed import LIBRARY, describe
from .._arrays.library import Call, Results
from .._core.dtypes import DType
from .._core.problem import HOST, View
from .._cuda import driver
from .._cuda.device import probe
from .._cuda.stream import LEGACY_STREAM, Stream
from .._ops.operation import Arrays, Operation
from .._quant.formats import Quantization
from .._quant.forms import Plain, Repacked
from .._runtime import convert

_DLPACK_HOST = 1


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


def call(operation: Operation, arrays: Arrays, spec: Any, on_host: bool) -> Any:
    """A backend is chosen now too, since XLA would wrap a callback's error in its own."""
    results = [jax.ShapeDtypeStruct(shape, name) for shape, name in operation.results(arrays, spec)]
    views, count = [x if x is None else describe(x) for x in (*arrays, *results)], len(arrays)
    select, _, _ = operation.check(views[:count], spec)
    select(None if on_host else probe(jax.local_devices(backend="gpu")[0].local_hardware_id))
    bound: dict[int, Any] = {}  # by stream, each of which outlives the program

    def callback(context: Any, outs: Any, *inputs: Any) -> None:
        if bound and (known := bound.get(context.stream)):
            pointers, (launch, device, current) = list(map(_gpu_pointer, (*inputs, *outs))), known
            if math.gcd(*pointers) % 16 == 0:
                stream = Stream(context.stream or LEGACY_STREAM, device, LIBRARY)
                with current:
                    try:
                        return launch(stream, *pointers)  # type: ignore[no-any-return]
                    finally:
                        stream.finish()
        index = _enter(context, outs[0])
        placed = list(map(partial(_place, device=index), views, (*inputs, *outs)))
        operation.run(placed[:count], spec, placed[count:])
        is_aligned = index != HOST and all(view.pointer % 16 == 0 for view in placed if view)
        if is_aligned and (launch := operation.bind(placed[:count], spec, placed[count:])):
            bound[context.stream] = launch, probe(index), driver.context(index)

    return buffer_callback(callback, results)(*arrays)


def dequantize(memory: Any, layout: Quantization, dtype: DType) -> Any:
    quantized.check_memory(stored := describe(memory), layout, "these weights")
    result = jax.ShapeDtypeStruct((len(memory), layout.k, layout.n), dtype.numpy)

    def callback(context: Any, out: Any, memory: Any) -> None:
        device = _enter(context, out)
        source = Repacked(_place(stored, memory, device))
        target = Plain(_place(describe(result), out, device))
        work = partial(convert.into, layout, source, target)
        Call(LIBRARY, device).run(Results(), lambda _, stream: work(stream))

    return buffer_callback(callback, result, vmap_method="sequential")(memory)
