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

from .._arrays.borrowed import LIBRARY, describe, describe_all
from .._core.dtypes import BY_NAME, name_of, promote
from .._core.errors import BackendError
from .._core.problem import HOST, View
from .._cuda import driver
from .._cuda.device import probe
from .._cuda.stream import LEGACY_STREAM, Stream
from .._ops.operation import Arrays, Operation
from .._ops.planned import Composite
from .._quant.formats import Quantization
from . import callback_reason, xla_calls, xla_handler, xla_scratch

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


def can_launch(operation: Composite, arrays: Arrays, on_host: bool) -> bool:
    """Returns whether a program can run the operation's own launches, and not its steps.

    Its arena can be sized for a number of tokens that is a symbol, but for no other.
    """
    if on_host or operation.is_empty(arrays):
        return False
    return not any(map(jax.export.is_symbolic_dim, operation.fixed_extents(arrays)))


def call(operation: Operation, arrays: Arrays, spec: Any, on_host: bool, is_exported: bool) -> Any:
    """Adds an operation to the program that is being lowered.

    Where the GPU is known a backend is chosen now too, since XLA would wrap an error in its own.
    """
    results = [jax.ShapeDtypeStruct(shape, name) for shape, name in operation.results(arrays, spec)]
    select = operation.check(describe_all(arrays, operation.has_arena), spec).backends
    if on_host:
        select(None)
    else:
        gpus = [] if is_exported else [x for x in _local_devices() if x.platform == "gpu"]
        names = select(probe(gpus[0].local_hardware_id)) if gpus else {spec.backend}
        reason = callback_reason(names)
        if is_exported and "cublas" in names:
            raise BackendError(f"This call cannot be exported, as {reason}. Name another backend.")
        if is_exported or reason is None:
            arrays = _without_casts(operation, arrays, spec, results)
            scratch = xla_scratch.bytes_for(operation, arrays, spec, results)
            return _by_handler(operation.name, arrays, spec, results, scratch)
    if isinstance(operation, Composite):  # whose passes take no other types
        arrays = _without_casts(operation, arrays, spec, results)
    return _by_callback(operation, arrays, spec, results)


def _local_devices() -> list[Any]:
    return [x for backend in backends().values() for x in backend.local_devices()]


def _without_casts(operation: Operation, arrays: Arrays, spec: Any, results: Arrays) -> Arrays:
    """Has XLA cast the arrays, which needs no scratch of ours and may fuse with earlier work."""
    if not isinstance(operation, Composite):
        is_product = operation.is_promoted
        return _promoted(arrays, spec, xla_scratch.by_pair(results, spec)) if is_product else arrays
    checked = operation.parse(describe_all(arrays, are_related=True), spec)
    assert checked.arithmetic is not None
    operand = checked.arithmetic.operand.name

    def cast(x: Any, role: str, read: Any) -> Any:
        if read and role.startswith("w_") and x.dtype != np.uint8:
            return x.astype(operand)
        return x.astype(read.copy_as) if read and read.copy_as else x

    return list(map(cast, arrays, operation.roles, checked.inputs))


def _promoted(arrays: Arrays, spec: Any, results: Arrays) -> Arrays:
    """Returns the operands of each product in the type that they promote to."""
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


def _by_callback(operation: Operation, arrays: Arrays, spec: Any, results: Arrays) -> Any:
    """Adds a call to the program that has Python make the launches each time that it runs."""
    count, views = len(arrays), describe_all((*arrays, *results))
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
    """Adds the dequantization of weights to the program that is being lowered."""
    results = [jax.ShapeDtypeStruct((memory.shape[0], layout.k, layout.n), dtype)]
    if not on_host and (is_exported or callback_reason(()) is None):
        return _by_handler(xla_calls.DEQUANTIZE, [memory], layout, results, 0)

    views = describe(memory), describe(results[0])

    def callback(context: Any, outs: Any, memory: Any) -> None:
        device = _enter(context, outs[0])
        source, target = map(partial(_place, device=device), views, (memory, *outs))
        xla_calls.dequantize(source, layout, target)

    return buffer_callback(callback, results)(memory)
