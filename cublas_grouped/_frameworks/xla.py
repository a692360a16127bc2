"""Runs operations inside XLA computations, on XLA's own buffers and stream.

On a GPU that is a call of our handler. What that cannot do is a callback into Python.
"""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.backend import backends

from .._arrays.borrowed import LIBRARY, describe
from .._core.dtypes import BY_NAME, name_of, promote
from .._core.errors import BackendError
from .._core.problem import HOST, View
from .._cuda import driver
from .._cuda.device import probe
from .._cuda.stream import LEGACY_STREAM, Stream
from .._ops.operation import Arrays, Operation
from .._quant.formats import Quantization
from . import callback_reason, xla_calls, xla_handler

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


def call(operation: Operation, arrays: Arrays, spec: Any, on_host: bool, is_exported: bool) -> Any:
    """A backend is chosen now too where the GPU is known, since XLA wraps an error in its own."""
    results = [jax.ShapeDtypeStruct(shape, name) for shape, name in operation.results(arrays, spec)]
    symbols: dict[Any, int] = {}
    views = [x if x is None else describe(x, symbols) for x in (*arrays, *results)]
    select, _, _ = operation.check(views[: len(arrays)], spec)
    if on_host:
        select(None)
    else:
        gpus = [] if is_exported else [x for x in _local_devices() if x.platform == "gpu"]
        names = select(probe(gpus[0].local_hardware_id)) if gpus else {spec.backend}
        reason = callback_reason(names)
        if is_exported and "cublas" in names:
            raise BackendError(f"This call cannot be exported, as {reason}. Name another backend.")
        if is_exported or reason is None:
            arrays = (
                _promoted(arrays, spec, xla_calls.by_pair(results, spec))
                if operation.is_promoted
                else arrays
            )
            scratch = xla_calls.scratch_bytes(operation, arrays, spec, results)
            return _by_handler(operation.name, arrays, spec, results, scratch)
    return _by_callback(operation, arrays, spec, results, views)


def _local_devices() -> list[Any]:
    return [x for backend in backends().values() for x in backend.local_devices()]


def _promoted(arrays: Arrays, spec: Any, results: Arrays) -> Arrays:
    """XLA's casts need no scratch memory of ours, and may fuse with what comes before."""
    arrays, count = list(arrays), len(results)
    for i, y in enumerate(results):
        a, b, bias = range(i, 3 * count, count)
        factors = [a] if getattr(spec, "format", None) else [a, b]
        types = [BY_NAME[name_of(arrays[j].dtype)] for j in factors]
        factors += [bias] * (arrays[bias] is not None and arrays[bias].dtype != y.dtype)
        for j in factors:
            arrays[j] = arrays[j].astype(promote(types[0], types[-1]).numpy)
    return arrays


def _by_handler(name: str, arrays: Arrays, spec: Any, results: Arrays, scratch: Any) -> Any:
    if callback_reason(()) is None:
        xla_handler.register()
    shapes = [*results, jax.ShapeDtypeStruct((scratch,), np.uint8)]
    function = jax.ffi.ffi_call(xla_handler.TARGET, shapes)
    present = (x for x in arrays if x is not None)
    return function(*present, description=xla_calls.describe(name, arrays, spec))[:-1]


def _by_callback(
    operation: Operation, arrays: Arrays, spec: Any, results: Arrays, views: Arrays
) -> Any:
    count = len(arrays)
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


def dequantize(
    memory: Any, layout: Quantization, dtype: Any, on_host: bool, is_exported: bool
) -> Any:
    results = [jax.ShapeDtypeStruct((memory.shape[0], layout.k, layout.n), dtype)]
    if not on_host and (is_exported or callback_reason(()) is None):
        return _by_handler(xla_calls.DEQUANTIZE, [memory], layout, results, 0)

    views = describe(memory), describe(results[0])

    def callback(context: Any, outs: Any, memory: Any) -> None:
        device = _enter(context, outs[0])
        source, target = map(partial(_place, device=device), views, (memory, *outs))
        xla_calls.dequantize(source, layout, target)

    return buffer_callback(callback, results)(memory)
