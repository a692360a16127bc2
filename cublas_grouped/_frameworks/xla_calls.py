"""What a compiled JAX program stores of a call: a description, and the size of its scratch memory.

Neither depends on a GPU or on a kernel, so a stored program runs on the kernels of whichever
release loads it. The description is JSON, in format 1, which is set out in docs/training.md.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax.export import is_symbolic_dim

from .._arguments import options, quantized
from .._arrays.borrowed import LIBRARY
from .._arrays.library import Call, Results
from .._core.dtypes import BY_NAME, accumulator, name_of
from .._core.errors import BackendError
from .._core.problem import View
from .._core.spec import TRANSPOSE, Spec, SumSpec
from .._cuda.device import probe
from .._ops import OPERATIONS
from .._ops.operation import Arrays, Operation
from .._ops.ragged import Ragged
from .._quant.formats import Quantization
from .._quant.forms import Plain, Repacked
from .._runtime import convert

FORMAT = 1
DEQUANTIZE = "dequantize"

_OPERATIONS = {operation.name: operation for operation in OPERATIONS}
_FEW_BYTES = 16 << 20  # of a call's buffers. Uneven tiles then cost less than clearing counters.

# Later releases have to make do with the scratch memory that these give.
_LEAST_BYTES, _PAIR_BYTES = 1024, 512  # for counters and gaps, and for a list's table
_LEAST_SPLIT, _MOST_SPLIT_BYTES, _MOST_PARTIAL_BYTES = 128, 96 << 20, 256 << 20
_DEQUANTIZED_BYTES = 64 << 20


def describe(name: str, arrays: Arrays, spec: Any) -> str:
    stored = {"format": FORMAT, "operation": name, "spec": spec._asdict()}
    stored["arrays"] = [x is not None for x in arrays]
    return json.dumps(stored, default=lambda z: {"real": z.real, "imag": z.imag})


class StoredCall(NamedTuple):
    run: Callable[[], object]  # on the addresses that its views have by then
    is_ragged: bool

    def has_counters(self, nbytes: int) -> bool:
        return not self.is_ragged or nbytes > _FEW_BYTES


def read(description: str, inputs: Sequence[View], results: Sequence[View]) -> StoredCall:
    """All that decides which memory is touched is checked when it runs, as in any call."""
    try:
        stored = json.loads(description, object_hook=_restore)
        if (format := stored["format"]) != FORMAT:
            raise BackendError(
                f"This program is in format {format!r}, and this release reads format {FORMAT}. "
                "Upgrade cublas_grouped."
            )
        if stored["arrays"].count(True) != len(inputs):
            raise ValueError(f"it does not name {len(inputs)} arrays")
        if stored["operation"] == DEQUANTIZE:
            (memory,), (values,), layout = inputs, results, Quantization(**stored["spec"])
            return StoredCall(partial(dequantize, memory, layout, values), False)
        operation, remaining = _OPERATIONS[stored["operation"]], iter(inputs)
        arrays = [next(remaining) if is_given else None for is_given in stored["arrays"]]
        _check(spec := operation.spec(**stored["spec"]))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BackendError(f"This program's description is damaged: {error!r}.") from None
    if "cublas" in operation.check(arrays, spec)[0](probe(results[0].device)):
        spec = spec._replace(backend="portable")  # cuBLAS's own calls cannot be recorded
    return StoredCall(partial(operation.run, arrays, spec, results), not operation.is_list)


def _restore(fields: dict[str, Any]) -> Any:
    if fields.keys() == {"real", "imag"}:
        return complex(**fields)
    return {name: tuple(x) if type(x) is list else x for name, x in fields.items()}


def _check(spec: Any) -> None:
    options.check_settings(spec.precision, spec.backend, has_fp8=isinstance(spec, Spec))
    spec = spec.unsummed() if isinstance(spec, SumSpec) else spec
    for each in [spec] if isinstance(spec, Spec) else map(spec.of, range(len(spec.alphas))):
        are_known = each.encoding in range(3) and {each.op_a, each.op_b} <= {*range(4)}
        if not are_known or each.share < 1 or each.batches < 1 or each.batches % each.share:
            raise ValueError(f"no call has the settings {each}")


def dequantize(memory: View, layout: Quantization, values: View) -> None:
    quantized.check_memory(memory, layout, "these weights")
    if values.shape != (memory.shape[0], layout.k, layout.n):
        raise ValueError(f"The result has shape {values.shape}, which is not the weights'.")
    work = partial(convert.into, layout, Repacked(memory), Plain(values))
    Call(LIBRARY, memory.device).run(Results(), lambda _, stream: work(stream))


def by_pair(results: Arrays, spec: Any) -> Arrays:
    """Returns the result that each product goes to."""
    return [results[j] for j in spec.sum_into] if isinstance(spec, SumSpec) else results


def scratch_bytes(operation: Operation, arrays: Arrays, spec: Any, results: Arrays) -> Any:
    """Enough on any GPU, for operands that need no cast. Extents may be symbols."""
    if operation.is_list:
        return _LEAST_BYTES + _list_bytes(arrays, spec, results)
    if not isinstance(operation, Ragged):
        return _LEAST_BYTES
    a, b, *_ = arrays
    if a.ndim == b.ndim == 2:
        k = a.shape[0 if spec.op_a & TRANSPOSE else 1]
        return _LEAST_BYTES + _splits_bytes(results[0], k, _MOST_SPLIT_BYTES)
    if not spec.format:
        return _LEAST_BYTES
    size = (a if operation.is_promoted else results[0]).dtype.itemsize
    group = spec.k * (spec.n * size + 16) + 16
    nbytes = _LEAST_BYTES + min(b.shape[0] * group, max(group, _DEQUANTIZED_BYTES))
    k = a.shape[-2 if spec.op_a & TRANSPOSE else -1]
    if spec.op_a or k % 8 or spec.precision == "fp8":  # the rows are copied
        nbytes += a.size // max(k, 1) * (k * size + 20)
    return nbytes


def _list_bytes(arrays: Arrays, spec: Any, results: Arrays) -> Any:
    """Returns the bytes for a list's tables, its partial sums, and its unrounded sums."""
    ks = (a.shape[0 if op & TRANSPOSE else 1] for a, op in zip(arrays, spec.ops_a, strict=False))
    is_summed, products = isinstance(spec, SumSpec), by_pair(results, spec)
    if is_summed:  # even a short link may have partial sums
        ks = (k if is_symbolic_dim(k) else max(k, _LEAST_SPLIT + 1) for k in ks)
    sums = sum(_splits_bytes(y, k, _MOST_PARTIAL_BYTES) for y, k in zip(products, ks, strict=True))
    nbytes = _PAIR_BYTES * len(products) + min(sums, _MOST_PARTIAL_BYTES)
    if is_summed:
        unrounded = (y.shape[0] * (y.shape[1] + 3) * 4 for y in results if y.dtype.itemsize == 2)
        nbytes += sum(unrounded) + _LEAST_BYTES * len(BY_NAME) + _PAIR_BYTES * len(products)
    return nbytes


def _splits_bytes(y: Any, k: Any, most: int) -> int:
    """Returns the bytes for the partial sums of a long k."""
    *_, rows, columns = y.shape
    if not is_symbolic_dim(k) and k <= _LEAST_SPLIT:
        return 0
    if is_symbolic_dim(rows) or is_symbolic_dim(columns):
        return most
    slot = rows * (columns + 3) * accumulator(BY_NAME[name_of(y.dtype)]).size
    if 2 * slot > most:
        return 0
    return most if is_symbolic_dim(k) else min((2 * k // _LEAST_SPLIT + 1) * slot, most)
