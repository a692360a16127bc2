"""What a compiled JAX program stores of a call: its description.

That depends on no GPU and on no kernel, so a stored program runs on the kernels of whichever
release loads it. It is JSON, in format 1, which is set out in docs/training.md.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._arguments import options, quantized
from .._arrays.borrowed import LIBRARY
from .._arrays.library import Call, Results
from .._core.errors import BackendError
from .._core.problem import View
from .._core.spec import ListSpec, Spec, SumSpec
from .._cuda.device import probe
from .._ops import OPERATIONS
from .._ops.operation import Arrays
from .._quant.formats import Quantization
from .._quant.forms import Plain, Repacked
from .._runtime import convert

FORMAT = 1
DEQUANTIZE = "dequantize"

_OPERATIONS = {operation.name: operation for operation in OPERATIONS}
_FEW_BYTES = 16 << 20  # of a call's buffers. Uneven tiles then cost less than clearing counters.


def describe(name: str, arrays: Arrays, spec: Any) -> str:
    """Returns the description that a program stores for a call."""
    stored = {"format": FORMAT, "operation": name, "spec": spec._asdict()}
    stored["arrays"] = [x is not None for x in arrays]
    return json.dumps(stored, default=lambda z: {"real": z.real, "imag": z.imag})


class StoredCall(NamedTuple):
    """Holds the call that a description stands for."""

    run: Callable[[], object]  # on the addresses that its views have by then
    is_ragged: bool

    def has_counters(self, nbytes: int) -> bool:
        return not self.is_ragged or nbytes > _FEW_BYTES


def read(description: str, inputs: Sequence[View], results: Sequence[View]) -> StoredCall:
    """Returns the call that a description stands for.

    All that decides which memory is touched is checked when it runs, as in any call.
    """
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
        arrays += [None] * (len(operation.roles) - len(arrays))  # roles that later releases added
        _check(spec := operation.spec(**stored["spec"]))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BackendError(f"This program's description is damaged: {error!r}.") from None
    if "cublas" in operation.check(arrays, spec).backends(probe(results[0].device)):
        spec = spec._replace(backend="portable")  # cuBLAS's own calls cannot be recorded
    return StoredCall(partial(operation.run, arrays, spec, results), not operation.is_list)


def _restore(fields: dict[str, Any]) -> Any:
    if fields.keys() == {"real", "imag"}:
        return complex(**fields)
    return {name: tuple(x) if type(x) is list else x for name, x in fields.items()}


def _check(spec: Any) -> None:
    """Refuses the settings of a product that no call could have. A layer checks its own."""
    if not isinstance(spec, (Spec, ListSpec, SumSpec)):
        return
    options.check_settings(spec.precision, spec.backend, has_fp8=isinstance(spec, Spec))
    spec = spec.unsummed() if isinstance(spec, SumSpec) else spec
    for each in [spec] if isinstance(spec, Spec) else map(spec.of, range(len(spec.alphas))):
        are_known = each.encoding in range(3) and {each.op_a, each.op_b} <= {*range(4)}
        if not are_known or each.share < 1 or each.batches < 1 or each.batches % each.share:
            raise ValueError(f"no call has the settings {each}")


def dequantize(memory: View, layout: Quantization, values: View) -> None:
    """Checks the buffers of a stored dequantization, and runs it."""
    quantized.check_memory(memory, layout, "these weights")
    if values.shape != (memory.shape[0], layout.k, layout.n):
        raise ValueError(f"The result has shape {values.shape}, which is not the weights'.")
    work = partial(convert.into, layout, Repacked(memory), Plain(values))
    Call(LIBRARY, memory.device).run(Results(), lambda _, stream: work(stream))
