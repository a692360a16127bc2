"""Arrays of any other library, read through DLPack."""

import ctypes
import sys
from contextlib import nullcontext
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from importlib import import_module
from typing import Any, NamedTuple

from .._core.dtypes import DType, named
from .._core.errors import BackendError
from .._core.problem import HOST, View, contiguous_strides
from .._cuda import driver
from .._cuda.stream import LEGACY_STREAM, Stream
from .library import Library, UnusableArray

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # plain and pinned; plain and managed
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    """Mirrors DLPack's `DLTensor`."""

    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """Mirrors DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (("header", c_uint64 * 3), ("flags", c_uint64), ("tensor", _Tensor))


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    """Keeps an exported array alive.

    The capsule is never marked as consumed, so dropping it releases the export.
    """

    producer: Any
    capsule: object
    writable: bool


def results_library(device: int) -> Library:
    """Returns the library that leads a call and owns its results in an unknown producer's place."""
    try:
        module = import_module(".numpy" if device == HOST else ".cupy", __package__)
    except ImportError as error:
        raise BackendError(
            "Results for a GPU array of an unknown library are CuPy arrays, but CuPy could not be "
            "imported. Install cublas_grouped with its cuda13 or cuda12 extra."
        ) from error
    return module.LIBRARY  # type: ignore[no-any-return]


class DLPack(Library):
    """Adapts the arrays of any library that exports them through DLPack."""

    name = "DLPack"

    def view(self, array: Any) -> View:
        kind, device = array.__dlpack_device__()
        if kind not in _HOST_DEVICES + _CUDA_DEVICES:
            raise UnusableArray(f"is on DLPack device type {kind}. Move it to CUDA or the CPU.")
        device = HOST if kind in _HOST_DEVICES else device
        options = {} if device == HOST else {"stream": self.current_stream(device)}
        with nullcontext() if device == HOST else driver.context(device):
            try:
                capsule = array.__dlpack__(max_version=(1, 0), **options)
            except TypeError:  # the protocol's way to say that a producer is older than 1.0
                capsule = array.__dlpack__(**options)

        name = _capsule_name(capsule)
        if name == b"dltensor_versioned":
            managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
            tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPIED)
        else:
            tensor, writable = _Tensor.from_address(_capsule_pointer(capsule, name)), True

        kind_name = _TYPE_NAMES.get(tensor.code, f"DLPack type {tensor.code}/")
        lanes = "" if tensor.lanes == 1 else f"x{tensor.lanes}"
        dtype = named(f"{kind_name}{tensor.bits}{lanes}", tensor.bits * tensor.lanes // 8)
        shape = tuple(tensor.shape[: tensor.ndim])
        if tensor.strides:
            strides = tuple(step * dtype.size for step in tensor.strides[: tensor.ndim])
        else:
            strides = contiguous_strides(shape, dtype.size)
        export = Export(array, capsule, writable)
        return View(export, tensor.data + tensor.byte_offset, shape, strides, dtype, device)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Any, int]:
        return results_library(device).empty(shape, dtype, device)

    def current_stream(self, device: int) -> int:
        """Returns the stream that producers are asked to make their arrays ready on."""
        if "cupy" in sys.modules:
            return results_library(device).current_stream(device)
        return LEGACY_STREAM

    def is_writable(self, view: View) -> bool:
        """Returns whether a write would reach the producer's array.

        A producer need not say that it has made a copy, but then each export has its own address.
        """
        if not view.array.writable:
            return False
        return 0 in view.shape or self.view(view.array.producer).pointer == view.pointer

    def original(self, array: Any) -> Any:
        return array.producer

    def lend(self, view: View, stream: Stream) -> None:
        stream.hold(view.array)


LIBRARY = DLPack()
