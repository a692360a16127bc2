"""Any operation, bound to PyTorch and to JAX. A binding is imported when it is first needed."""

import sys
from collections.abc import Callable, Collection, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import is_
from typing import Any

from .._arrays import library_of
from .._arrays.library import Library
from .._arrays.namespaces import namespace_of
from .._core.layer import LayerArrays, LayerSpec
from .._core.tracing import is_compiling, is_tensor
from .._ops import LAYER, RAGGED, layer
from .._ops.operation import Arrays, Operation
from .._ops.step import Step, Untraced
from .._runtime.guard import Miss


def call(
    operation: Operation,
    arrays: Arrays,
    spec: Any,
    out: Any = None,
    beta: Any = 0.0,
    miss: Miss | None = None,
    kept: Sequence[str] = (),
) -> Sequence[Any]:
    """Hands a call to the framework that is tracing or differentiating it, or else runs it.

    The `miss` is that of the caller's own arrays. Autocast leaves operands alone that all have one
    of the `kept` types.
    """
    if is_compiling():
        from . import torch

        return torch.call_in_graph(operation, arrays, spec, out, beta, kept)
    if miss and not all(map(is_, arrays, miss.arrays)):
        miss = None
    if out is None and not beta:
        count = len(arrays) - operation.integers
        library = _tracing_library(arrays[:count], arrays[count:])
        if library is None and operation.has_arena:
            library = _without_allocator(arrays)
        if library:
            return _binding(library.binding).call(operation, arrays, spec, kept, miss)  # type: ignore[no-any-return]
    results = operation.run(arrays, spec, out, beta, miss)
    if out is not None and is_tensor(arrays[0] if arrays else None) and is_counting_flops():
        _binding("torch_operators").count_flops(operation, arrays, spec)
    return results


def is_counting_flops() -> bool:
    """Returns whether PyTorch's `FlopCounterMode` is active, which sees only operators."""
    return "torch.utils.flop_counter" in sys.modules and _binding("torch").is_counting_flops()


def _without_allocator(arrays: Arrays) -> Library | None:
    """Returns the one library of these arrays, if only its compiled programs can lend an arena."""
    library, *others = {library_of(x.__class__) for x in arrays if x is not None}
    return None if others or library is None or library.has_allocator else library


def run_layer(
    arrays: LayerArrays, spec: LayerSpec, function: Callable[..., Any] | None, accumulate_into: Any,
    miss: Miss | None,
) -> Any:  # fmt: skip
    """Returns a layer's result. A `function` takes the place of its spec's activation."""
    if accumulate_into is not None:
        sums = checked_sums(accumulate_into, arrays, spec)
        from . import torch_accumulating

        return torch_accumulating.run(arrays, spec, function, sums)
    if function is not None:
        return _layer_with_function(arrays, spec, function)
    return call(LAYER, arrays, spec, miss=miss)[0]


def checked_sums(accumulate_into: Any, arrays: LayerArrays, spec: LayerSpec) -> LayerArrays:
    """Checks `accumulate_into`, and returns each of its entries in the place of its weights."""
    if not all([is_tensor(x) for x in (arrays.x, arrays.w_in, arrays.w_out)]):
        raise TypeError("accumulate_into needs PyTorch's tensors as the rows and the weights.")
    from . import torch_accumulating

    return torch_accumulating.checked_sums(accumulate_into, arrays, spec)


def _layer_with_function(arrays: LayerArrays, spec: LayerSpec, function: Callable[..., Any]) -> Any:
    """Runs a layer in steps, since the caller's own function stands between its products."""
    are_tensors = all(x is None or is_tensor(x) for x in arrays)
    if is_compiling() or (are_tensors and binding_for(arrays)):
        from . import torch

        arrays = LayerArrays(*torch.autocast_all(LAYER, arrays, spec, ()))
    return layer.in_steps(_compose, arrays, spec, function)[0]


def _compose(step: Step, arrays: Arrays, spec: Any) -> Any:
    """Runs a step, in the framework that is tracing or differentiating its arrays, if any."""
    if is_compiling():
        from . import torch

        return torch.FRAMEWORK.compose(step, arrays, spec)
    if (binding := binding_for(arrays)) is None:
        return Untraced(namespace_of(arrays[0])).compose(step, arrays, spec)
    require_own(binding.ARRAY, binding.OWN, RAGGED, (*arrays[:3], None, None), spec)
    return binding.FRAMEWORK.compose(step, arrays, spec)


def binding_for(matrices: Arrays, integers: Arrays = ()) -> Any:
    """Returns the module that has to take a call on these arrays, if any."""
    library = _tracing_library(matrices, integers)
    return library and _binding(library.binding)


def _tracing_library(matrices: Arrays, integers: Arrays) -> Library | None:
    for kind in {*map(type, matrices), *map(type, integers)}:
        library = library_of(kind)
        if library and library.is_tracing(matrices, integers):
            return library
    return None


@cache
def _binding(name: str) -> Any:
    return import_module(f".{name}", __name__)


def callback_reason(backends: Collection[str]) -> str | None:
    """Returns why a JAX program would have Python launch a call that these backends run."""
    if "cublas" in backends:
        return "cuBLAS runs it"
    return None if find_spec("llvmlite") else "llvmlite is missing. Install cublas_grouped[jax]"


def require_own(
    kind: Any, description: str, operation: Operation, arrays: Arrays, spec: Any
) -> None:
    """Raises unless each array that may have a gradient is of the framework's own `kind`."""
    for i, x in enumerate(arrays[: len(arrays) - operation.integers]):
        if not isinstance(x, kind) and (x is not None or not operation.may_be_absent(i, arrays)):
            raise TypeError(
                f"{operation.names(arrays, spec)[i]} is of type {type(x).__name__}, but must be "
                f"{description}: no gradient could pass through another library. Convert it."
            )
