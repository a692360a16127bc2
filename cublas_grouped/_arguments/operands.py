"""Reads the arrays of a call, and checks each by itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._arrays import dlpack, library_for
from .._arrays.library import Call, Library, UnusableArray
from .._core.dtypes import COMPLEX, TYPE_NAMES, TYPES, DType
from .._core.problem import HOST, MAX_EXTENT, MAX_GROUPS, View
from .._core.spec import CONJUGATE, TRANSPOSE
from .._core.tracing import is_compiling, is_tensor


def place(device: int) -> str:
    """Returns how an error names a device."""
    return "the host" if device == HOST else f"GPU {device}"


def inspect(array: Any, name: str) -> tuple[Library, View]:
    """Returns an array's library and its view. Errors call it `name`."""
    library = library_for(array)
    if library is None:
        if type(array).__name__ == "QuantizedWeights":
            raise TypeError(
                f"{name} is quantized, as only the weights of ragged_matmul, gather_matmul and moe "
                "may be. Pass its dequantize()."
            )
        if type(array).__name__ == "LoRA":
            raise TypeError(
                f"{name} is a LoRA, as only the weights of ragged_matmul, gather_matmul and moe "
                "may be."
            )
        if type(array).__name__ == "QuantizedRows":
            raise TypeError(
                f"{name} is quantized rows, as only the a of ragged_matmul may be. Pass its "
                "dequantize()."
            )
        raise TypeError(
            f"{name} is of type {type(array).__name__}, but must be a CuPy, PyTorch, JAX or NumPy "
            "array, or support DLPack or __cuda_array_interface__."
        )
    try:
        return library, library.view(array)
    except UnusableArray as reason:
        raise TypeError(f"{name} {reason}") from None


def is_traced(array: Any) -> bool:
    """Returns whether a framework has the array without memory that we could read."""
    library = library_for(array)
    return bool(library and library.is_tracing((), [array]))


def has_shape(value: Any) -> bool:
    """Returns whether a value tells its shape without being exported."""
    return is_tensor(value) or isinstance(getattr(value, "shape", None), tuple)


def shape(array: Any, name: str) -> tuple[int, ...]:
    """Returns the shape of an array of any library."""
    return tuple(array.shape) if has_shape(array) else inspect(array, name)[1].shape


def rank(value: Any) -> int | None:
    """Returns how many axes a value has, or None if it is no array."""
    if type(value).__name__ == "ndarray" or is_tensor(value):  # a list asks for each of its arrays
        return value.ndim  # type: ignore[no-any-return]
    return len(shape(value, "An array")) if has_shape(value) or library_for(value) else None


def check_rank(array: Any, name: str, axes: int) -> None:
    if len(found := shape(array, name)) != axes:
        raise ValueError(f"{name} has shape {found}, but must have {axes} axes.")


def native(array: Any, name: str, may_be_written: bool = False) -> Any:
    """Returns the array in a library that we know.

    One of an unknown library becomes CuPy's or NumPy's, without a copy.
    """
    if is_tensor(array):
        return array
    if (library := library_for(array)) and not isinstance(library, dlpack.DLPack):
        return array
    library, view = inspect(array, name)
    is_writable = not may_be_written or library.is_writable(view)
    if view.device == HOST:
        (values := view.numpy()).flags.writeable = is_writable
        return values
    if not is_writable:
        raise ValueError(
            f"{name} is a read-only GPU array of an unknown library. Pass a CuPy copy."
        )
    import cupy

    return cupy.from_dlpack(array) if library is dlpack.LIBRARY else cupy.asarray(array)


def begin(library: Library, device: int) -> Call:
    """Starts a call whose first operand is of `library`."""
    return Call(
        dlpack.results_library(device) if isinstance(library, dlpack.DLPack) else library, device
    )


def begin_with(array: Any, name: str) -> tuple[Call, View]:
    """Starts a call with its first operand, and returns that one's view too."""
    library, view = inspect(array, name)
    call = begin(library, view.device)
    admit(call, library, view, name)
    return call, view


def check_device(device: int, name: str, first: int) -> None:
    if device != first:
        raise ValueError(
            f"{name} is on {place(device)} but the first operand is on {place(first)}. "
            "Move them to one device."
        )


def admit(call: Call, library: Library, view: View, name: str, is_output: bool = False) -> None:
    """Adds an array to a call, if it is on the call's device and, as an output, can be written."""
    check_device(view.device, name, call.device)
    if is_output and not library.is_writable(view):
        copy = ", or its producer hands over a copy" if library is dlpack.LIBRARY else ""
        raise ValueError(
            f"{name} is a read-only {library.name} array{copy}. Pass a writable one, or leave out "
            "unset."
        )
    if library is not call.library and view.device != HOST:
        call.foreign.append((library, view))
    (call.outputs if is_output else call.inputs).append((library, (view.array,)))


def read(call: Call, array: Any, name: str, is_output: bool = False) -> View:
    """Adds an array to a call, and returns its view."""
    library, view = inspect(array, name)
    admit(call, library, view, name, is_output)
    return view


def count_groups(count: int, name: str) -> int:
    """Returns a number of groups, and raises if it is past the limit."""
    if count > MAX_GROUPS:
        raise ValueError(f"{name} has {count} groups, but the limit is 2^20. Split the call.")
    return count


def check_extents(shape: Sequence[Any], name: str) -> None:
    """Refuses an axis that is too long. Call it before a broadcast view can be copied.

    Extents that a tracer has made symbols pass.
    """
    if not is_compiling() and any(type(n) is int and n > MAX_EXTENT for n in shape):
        raise ValueError(f"{name} has shape {tuple(shape)}, but each axis must be below 2^31.")


def check_type(dtype: DType, name: str) -> None:
    """Raises unless the type can be multiplied."""
    if dtype not in TYPES:
        remedy = "float64" if dtype.size >= 4 else "float32"
        if "complex" in dtype.name:
            remedy = "complex128" if dtype.size >= 16 else "complex64"
        raise TypeError(f"{name} has type {dtype}, but must be {TYPE_NAMES}. Cast it to {remedy}.")


def check_type_among(dtype: str, name: str, allowed: tuple[str, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} has type {dtype}, but must be one of {allowed}.")


def matrices(view: View, name: str, op: int) -> View:
    """Checks an operand whose last two axes are matrices, and gives it as it is multiplied."""
    check_type(view.dtype, name)
    if view.shape[-2] | view.shape[-1] > MAX_EXTENT:
        check_extents(view.shape, name)
    if op & TRANSPOSE:
        view = view.transposed()
    if op & CONJUGATE and view.dtype in COMPLEX:
        view = replace(view, conjugated=not view.conjugated)
    return view.normalized()
