"""JAX arrays, outside transformations.

On a GPU the work runs inside an XLA computation whose only operation calls back into Python. That
lends it XLA's stream and freshly allocated outputs, and orders it like any other JAX operation.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .._core.dtypes import DType, from_numpy
from .._core.errors import BackendError
from .._core.locks import new_lock
from .._core.problem import HOST, View, contiguous_strides
from .._cuda import driver
from .._cuda.stream import LEGACY_STREAM, Stream
from . import borrowed, numpy
from .library import Call, Library, Results, UnusableArray, Work

_TF32_PRECISIONS = (
    None, "default", "high", "bfloat16", "bfloat16_3x", "tensorfloat32", "TF32_TF32_F32"
)  # fmt: skip

# The callback is one fixed function, so that XLA compiles once for each set of shapes. It finds
# its work here, and the lock admits one call at a time.
_lock = new_lock()
_pending: list[tuple[Callable[[int, list[int]], None], Future[None]]] = []


def _callback(context: Any, outputs: Any, *inputs: Any) -> None:
    work, done = _pending[0]
    try:
        pointers = [output.__cuda_array_interface__["data"][0] for output in outputs]
        work(context.stream or LEGACY_STREAM, pointers)
    except BaseException as error:  # raised again in the caller, under its own type
        done.set_exception(error)
    else:
        done.set_result(None)


@partial(jax.jit, static_argnums=0)
def _computation(outputs: tuple[tuple[tuple[int, ...], Any], ...], *inputs: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(*output) for output in outputs]
    return buffer_callback(_callback, shapes)(*inputs)


def put_beside(values: Any, first: Any) -> Any:
    """Returns host arrays on the device of `first`, and committed to it only if that is.

    JAX moves an uncommitted array to wherever it is needed, as `shard_map` expects of weights.
    """
    with jax.default_device(first.device):
        return jax.device_put(values, first.device if first.committed else None)


class Jax(Library):
    """Adapts JAX's arrays, where they have memory."""

    name = "JAX"
    binding = "jax"
    has_stream = is_mutable = has_allocator = False

    def view(self, array: Any) -> View:
        if isinstance(array, jax.core.Tracer):
            raise UnusableArray(
                "is a JAX tracer, which has no memory to explain or plan, and cannot go with out."
            )
        device, *others = array.devices()
        if others:
            raise UnusableArray(f"is sharded over {len(others) + 1} devices. Pass one shard.")
        if device.platform == "cpu":
            index = HOST
            array.block_until_ready()
        elif device.platform == "gpu" and array.sharding.memory_kind == "device":
            index = device.local_hardware_id
        else:
            raise UnusableArray(f"is on {array.sharding}. Move it to a CUDA device or the CPU.")
        dtype, order = from_numpy(array.dtype), array.format.layout.major_to_minor
        stored = contiguous_strides(tuple(array.shape[axis] for axis in order), dtype.size)
        strides = tuple(stored[order.index(axis)] for axis in range(array.ndim))
        return View(array, array.unsafe_buffer_pointer(), array.shape, strides, dtype, index)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        return numpy.LIBRARY.empty(shape, dtype, device)

    def concatenate(self, arrays: list[Any]) -> Any:
        return jax.numpy.concatenate(arrays)

    def scratch(self, nbytes: int, stream: Stream) -> tuple[object, int]:
        try:
            return borrowed.LIBRARY.scratch(nbytes, stream)
        except BackendError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            message = f"RESOURCE_EXHAUSTED: Out of memory for {nbytes} bytes of scratch."
            raise jax.errors.JaxRuntimeError(message) from error

    def is_tracing(self, matrices: Sequence[Any], integers: Sequence[Any]) -> bool:
        """Returns whether any array is a tracer, or lies on several devices and so has no one
        address.
        """
        return any(
            isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and len(x.devices()) > 1)
            for x in (*matrices, *integers)
        )

    def allows_tf32(self) -> bool:
        return jax.config.jax_default_matmul_precision in _TF32_PRECISIONS

    def lend(self, view: View, stream: Stream) -> None:
        view.array.block_until_ready()
        stream.hold(view.array)

    def allocate_and_run(self, call: Call, results: Results, work: Work) -> list[Any]:
        for dtype in set(results.dtypes):
            if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
                raise TypeError(
                    f"The result would be {dtype}, which JAX has turned off. "
                    "Set jax_enable_x64, or cast the operands to 32 bits."
                )
        with jax.ensure_compile_time_eval():  # concrete operands stay so under an enclosing jit
            if call.device != HOST:
                return self._run_on_xla_stream(call, results, work)
            first = next(arrays[0] for library, arrays in call.inputs if library is self)
            return list(put_beside(super().allocate_and_run(call, results, work), first))

    def _run_on_xla_stream(self, call: Call, results: Results, work: Work) -> list[Any]:
        """Has XLA allocate the results and call the work back on its own stream, and waits until
        that is enqueued.
        """
        foreign_streams = call.foreign_streams()

        def submit(stream: int, pointers: list[int]) -> None:
            with driver.context(call.device):
                self.submit(call, work, pointers[:-1], stream, foreign_streams)

        inputs = {id(x): x for library, arrays in call.inputs if library is self for x in arrays}
        types = [dtype.numpy for dtype in results.dtypes]
        # One more output, since XLA would drop a computation whose outputs are all empty.
        outputs = (*zip(results.shapes, types, strict=True), ((1,), np.uint8))
        done: Future[None] = Future()
        with _lock:
            _pending[:] = [(submit, done)]
            try:
                *arrays, token = _computation(outputs, *inputs.values())
                while wait([done], timeout=0.01).not_done:
                    if token.is_ready():
                        token.block_until_ready()  # raises what kept XLA from calling back
            finally:
                _pending.clear()
        done.result()
        return list(arrays)


LIBRARY = Jax()
