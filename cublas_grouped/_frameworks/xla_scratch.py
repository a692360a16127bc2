"""Says how much scratch memory a compiled JAX program sets aside for each call.

It is enough on any GPU. Programs store it, so later releases have to make do with what this gives.
"""

from typing import Any

from jax.export import is_symbolic_dim

from .._arrays.borrowed import describe_all
from .._core.dtypes import BY_NAME, DType, accumulator, name_of
from .._core.problem import Form, Product
from .._core.spec import TRANSPOSE, SumSpec
from .._ops.operation import Arrays, Operation
from .._ops.ragged import Ragged

_LEAST_BYTES, _PAIR_BYTES = 1024, 512  # for counters and gaps, and for a list's table
_LEAST_SPLIT, _MOST_SPLIT_BYTES, _MOST_PARTIAL_BYTES = 128, 96 << 20, 256 << 20
_DEQUANTIZED_BYTES = 64 << 20


def by_pair(results: Arrays, spec: Any) -> Arrays:
    """Returns the result that each product goes to."""
    return [results[j] for j in spec.sum_into] if isinstance(spec, SumSpec) else results


def bytes_for(operation: Operation, arrays: Arrays, spec: Any, results: Arrays) -> Any:
    """Returns the bytes for a call whose operands need no cast. Extents may be symbols."""
    if operation.is_list:
        return _LEAST_BYTES + _list_bytes(arrays, spec, results)
    if operation.has_arena:
        return _LEAST_BYTES + _sequence_bytes(operation, arrays, spec)
    if not isinstance(operation, Ragged):
        return _LEAST_BYTES
    a, b, *_ = arrays
    if a.ndim == b.ndim == 2:
        k = a.shape[0 if spec.op_a & TRANSPOSE else 1]
        return _LEAST_BYTES + _splits_bytes(results[0].shape, _type_of(results[0]), k)
    if not spec.format:
        return _LEAST_BYTES
    size = (a if operation.is_promoted else results[0]).dtype.itemsize
    nbytes = _LEAST_BYTES + _dequantized_bytes(b.shape[0], spec.k, spec.n, size)
    k = a.shape[-2 if spec.op_a & TRANSPOSE else -1]
    if spec.op_a or k % 8 or spec.precision == "fp8":
        nbytes += _copied_bytes(a.size // max(k, 1), k, size)
    return nbytes


def _sequence_bytes(operation: Any, arrays: Arrays, spec: Any) -> Any:
    """Returns the bytes for an operation's arena, and for what each of its products may borrow."""
    arena, products = operation.parse(describe_all(arrays, are_related=True), spec).temporaries()
    slots = operation.count_slots(arrays)
    return arena.most_bytes(slots) + sum(_LEAST_BYTES + _product_bytes(x, slots) for x in products)


def _product_bytes(product: Product, slots: Any) -> Any:
    if product.form is Form.K:
        return _splits_bytes(product.out.shape, product.out.dtype, slots)
    if (layout := product.quantization) is None:
        return 0
    k, size = product.a.shape[1], product.operand.size
    nbytes = _dequantized_bytes(product.groups, layout.k, layout.n, size)
    return nbytes + (_copied_bytes(slots, k, size) if k % 8 or product.is_fp8 else 0)


def _type_of(x: Any) -> DType:
    return BY_NAME[name_of(x.dtype)]


def _dequantized_bytes(groups: int, k: int, n: int, size: int) -> int:
    """Returns the bytes for as many quantized matrices as a backend may dequantize at a time."""
    group = k * (n * size + 16) + 16
    return min(groups * group, max(group, _DEQUANTIZED_BYTES))


def _copied_bytes(rows: Any, k: int, size: int) -> Any:
    """Returns the bytes for a copy of the rows that is aligned, or rounded to FP8."""
    return rows * (k * size + 20)


def _list_bytes(arrays: Arrays, spec: Any, results: Arrays) -> Any:
    """Returns the bytes for a list's tables, its partial sums, and its unrounded sums."""
    ks = (a.shape[0 if op & TRANSPOSE else 1] for a, op in zip(arrays, spec.ops_a, strict=False))
    is_summed, products = isinstance(spec, SumSpec), by_pair(results, spec)
    if is_summed:  # even a short link may have partial sums
        ks = (k if is_symbolic_dim(k) else max(k, _LEAST_SPLIT + 1) for k in ks)
    pairs = zip(products, ks, strict=True)
    sums = sum(_splits_bytes(y.shape, _type_of(y), k, _MOST_PARTIAL_BYTES) for y, k in pairs)
    nbytes = _PAIR_BYTES * len(products) + min(sums, _MOST_PARTIAL_BYTES)
    if is_summed:
        unrounded = (y.shape[0] * (y.shape[1] + 3) * 4 for y in results if y.dtype.itemsize == 2)
        nbytes += sum(unrounded) + _LEAST_BYTES * len(BY_NAME) + _PAIR_BYTES * len(products)
    return nbytes


def _splits_bytes(shape: Any, dtype: DType, k: Any, most: int = _MOST_SPLIT_BYTES) -> int:
    """Returns the bytes for the partial sums of a long k."""
    *_, rows, columns = shape
    if not is_symbolic_dim(k) and k <= _LEAST_SPLIT:
        return 0
    if is_symbolic_dim(rows) or is_symbolic_dim(columns):
        return most
    slot = rows * (columns + 3) * accumulator(dtype).size
    if 2 * slot > most:
        return 0
    return most if is_symbolic_dim(k) else min((2 * k // _LEAST_SPLIT + 1) * slot, most)
