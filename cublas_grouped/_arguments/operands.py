"""Reads the arrays of a call, and checks each by itself."""

from dataclasses import replace
from typing import Any

from .._arrays import dlpack, library_of
from .._arrays.library import Call, Library, UnusableArray
from .._dtypes import FLOATS, DType
from .._problem import HOST, View

MAX_GROUPS = 1 << 20
MAX_EXTENT = (1 << 31) - 1


def place(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"


def inspect(array: Any, name: str) -> tuple[Library, View]:
    library = library_of(array.__class__)
    if library is None:
        raise TypeError(
            f"{name} is of type {type(array).__name__}, but must be a CuPy, PyTorch, JAX or NumPy "
            "array, or support DLPack."
        )
    try:
        return library, library.view(array)
    except UnusableArray as reason:
        raise TypeError(f"{name} {reason}") from None


def begin(array: Any, name: str) -> tuple[Call, View]:
    """Starts a call with its first operand."""
    library, view = inspect(array, name)
    if library is not dlpack.LIBRARY:
        return Call(library, view.device), view
    call = Call(dlpack.results_library(view.device), view.device)
    admit(call, library, view, name)
    return call, view


def admit(call: Call, library: Library, view: View, name: str) -> None:
    if view.device != call.device:
        raise ValueError(
            f"{name} is on {place(view.device)} but the first operand is on {place(call.device)}. "
            "Move them to one device."
        )
    if library is not call.library and view.device != HOST:
        call.guests.append((library, view))


def read(call: Call, array: Any, name: str) -> View:
    library, view = inspect(array, name)
    if library is not call.library or view.device != call.device:
        admit(call, library, view, name)
    return view


def read_output(call: Call, array: Any, name: str) -> View:
    library, view = inspect(array, name)
    admit(call, library, view, name)
    if not library.is_writable(view):
        raise ValueError(
            f"{name} is a read-only {library.name} array. Pass a writable one, or leave out unset."
        )
    call.outputs.append((library, view))
    return view


def count_groups(count: int, name: str) -> int:
    if count > MAX_GROUPS:
        raise ValueError(f"{name} has {count} groups, but the limit is 2^20. Split the call.")
    return count


def check_float(dtype: DType, name: str) -> None:
    if dtype in FLOATS:
        return
    if dtype.name.startswith("complex"):
        remedy = "Complex products are not supported yet: multiply the real and imaginary parts."
    else:
        remedy = f"Cast it to {'float64' if dtype.size >= 4 else 'float32'}."
    raise TypeError(
        f"{name} has type {dtype}, but must be float16, bfloat16, float32 or float64. {remedy}"
    )


def matrices(view: View, name: str, transpose: bool) -> View:
    """Checks an operand whose last two axes are matrices, and gives it as it is multiplied."""
    if view.dtype not in FLOATS:
        check_float(view.dtype, name)
    if view.shape[-2] | view.shape[-1] > MAX_EXTENT:
        raise ValueError(f"{name} has shape {view.shape}, but each axis must be below 2^31.")
    if transpose:
        view = view.transposed()
    return settle_strides(view) if 1 in view.shape else view


def settle_strides(view: View) -> View:
    """An axis of one element may have any stride. Gives it one that every kernel accepts."""
    *groups, rows, columns = view.shape
    *group_strides, row_stride, column_stride = view.strides
    size = view.dtype.size
    if columns == 1:
        column_stride = size if rows == 1 or row_stride != size else -(-rows * size // 16) * 16
    if rows == 1:
        row_stride = size if column_stride != size else -(-columns * size // 16) * 16
    if groups == [1]:
        group_strides = [0]
    return replace(view, strides=(*group_strides, row_stride, column_stride))
