"""The cuBLAS calls in use, by ctypes. Matrices here are column-major, as in cuBLAS's manual."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_double, c_float, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

from .._core.dtypes import (
    BFLOAT16,
    COMPLEX64,
    COMPLEX128,
    DOUBLES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Arithmetic,
    DType,
)
from .._core.errors import BackendError
from . import driver, install

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, COMPLEX64: 4, COMPLEX128: 5, BFLOAT16: 14}
AS_STORED, TRANSPOSED, ADJOINT = range(3)  # cublasOperation_t
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # or a split k would be summed in 16 bits
_DEFAULT_ALGORITHM = -1


class Types(NamedTuple):
    arithmetic: Arithmetic
    result: DType

    @property
    def operand(self) -> DType:
        return self.arithmetic.operand

    @property
    def compute(self) -> int:
        if self.operand in DOUBLES:
            return _COMPUTE_64F
        return _COMPUTE_32F_FAST_TF32 if self.arithmetic is Arithmetic.TF32 else _COMPUTE_32F

    @property
    def scalar(self) -> type[c_float | c_double]:
        return c_double if self.operand in DOUBLES else c_float

    def reference(self, value: complex) -> Any:
        """To one scalar. A real call reads only the first part."""
        return (self.scalar * 2)(value.real, value.imag)


class Shape(NamedTuple):
    """All that the products of one cuBLAS group have in common."""

    trans_a: int
    trans_b: int
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    alpha: complex
    beta: complex


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(install.cublas().path)
    library.cublasGetStatusName.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = _library().cublasGetStatusName(status).decode()
        raise BackendError(f"{function} failed with {name}.")


_idle_handles: defaultdict[int, list[c_void_p]] = defaultdict(list)


def workspace_bytes(compute_capability: tuple[int, int]) -> int:
    """As cuBLAS's manual recommends."""
    return (32 if compute_capability >= (9, 0) else 4) << 20


@contextmanager
def borrow_handle(
    device: int, stream: int, workspace: int = 0, nbytes: int = 0
) -> Iterator[c_void_p]:
    """A handle that no other thread is using. The device has to be current.

    Without a `workspace` it uses its own, which is safe only in a capture or on a single stream:
    the next borrower's work may run at the same time.
    """
    idle = _idle_handles[device]
    try:
        handle = idle.pop()
    except IndexError:
        handle = c_void_p()
        with driver.outside_capture():
            _call("cublasCreate_v2", byref(handle))
        _call("cublasSetMathMode", handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
    try:
        _call("cublasSetStream_v2", handle, c_void_p(stream))
        if workspace:  # after the stream, which resets it
            _call("cublasSetWorkspace_v2", handle, c_void_p(workspace), c_size_t(nbytes))
        yield handle
    finally:
        idle.append(handle)


def gemm(handle: c_void_p, types: Types, shape: Shape, a: int, b: int, c: int) -> None:
    operand, result = _DATA_TYPES[types.operand], _DATA_TYPES[types.result]
    _call(
        "cublasGemmEx", handle, shape.trans_a, shape.trans_b, shape.m, shape.n, shape.k,
        types.reference(shape.alpha),
        c_void_p(a), operand, shape.lda,
        c_void_p(b), operand, shape.ldb,
        types.reference(shape.beta),
        c_void_p(c), result, shape.ldc,
        types.compute, _DEFAULT_ALGORITHM,
    )  # fmt: skip


def is_aligned_for_grouping(shape: Shape, size: int, a: int, b: int, c: int) -> bool:
    """Whether the grouped call may be given these pointers. Otherwise it kills the CUDA context.

    It cannot see them, so it picks its kernel by the shape. The manual's rule is that pointers are
    aligned as the bytes of k are, up to 16. To be safe, the leading dimension counts likewise.
    """
    return (a | b | c) % 16 == 0 or not any(
        pointer % min(16, size * max(shape.k & -shape.k, leading & -leading))
        for pointer, leading in ((a, shape.lda), (b, shape.ldb), (c, shape.ldc))
    )


class GroupedCall:
    """Each group is a shape and a count. `table` has all A, then all B, then all C pointers."""

    def __init__(self, types: Types, groups: Sequence[tuple[Shape, int]], table: int) -> None:
        def array(kind: Any, values: Sequence[float]) -> Any:
            return (kind * len(values))(*values)

        shapes, counts = zip(*groups, strict=True)
        *integers, alphas, betas = zip(*shapes, strict=True)
        trans_a, trans_b, m, n, k, lda, ldb, ldc = (array(c_int, column) for column in integers)
        a, b, c = (c_void_p(table + 8 * sum(counts) * part) for part in range(3))
        operand, result = _DATA_TYPES[types.operand], _DATA_TYPES[types.result]
        self._arguments = (
            trans_a, trans_b, m, n, k,
            array(types.scalar, alphas), a, operand, lda, b, operand, ldb,
            array(types.scalar, betas), c, result, ldc,
            len(shapes), array(c_int, counts), types.compute,
        )  # fmt: skip

    def run(self, handle: c_void_p) -> None:
        _call("cublasGemmGroupedBatchedEx", handle, *self._arguments)
