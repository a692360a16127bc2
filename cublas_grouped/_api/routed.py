"""The public product whose rows pick their matrix."""

from collections.abc import Sequence
from typing import Any

from .._arguments import companions, options
from .._arguments import gather as gather_arguments
from .._arguments.gather import GatherArrays, GatherOptions
from .._arrays.namespaces import namespace_of
from .._core.spec import precision_for_gradients
from .._core.tracing import is_compiling
from .._frameworks import call
from .._ops import GATHER
from .._runtime import guard
from . import lora
from .compiling import breaks_the_graph, uncompiled
from .lora import LoRA
from .products import Array, Backend, RowsPrecision, Transpose
from .quantized import unpacked

_DEFAULTS = GatherOptions()


def gather_matmul(
    a: Array,
    b: Array,
    ids: Sequence[int] | Array,
    *,
    bias: Array | None = None,
    out: Array | None = None,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    trans_b: Transpose = False,
    out_dtype: Any = None,
    precision: RowsPrecision = None,
    backend: Backend = "auto",
) -> Array:
    """Multiplies each row by the matrix that its id picks.

    Row i of the result is `alpha * a[i] @ b[ids[i]] + beta * out[i] + bias[ids[i]]`.

    Args:
        a: Rows of shape (M, K).
        b: Matrices of shape (G, K, N), `QuantizedWeights` or a `LoRA`.
        ids: M integers in any order, on the host or the operands' GPU. A row whose id is outside
            [0, G) has no matrix and no bias, and becomes `beta * out`.
        bias: Of shape (G, N).
        out: An array of shape (M, N) to write into. It may overlap nothing.
        alpha: A number.
        beta: Likewise. If it is zero `out` is not read, and anything else needs `out`.
        trans_b: Whether `b` is stored as (G, N, K). It is spelled as in `ragged_matmul`.
        out_dtype: The operands' promoted type, or float32 from 16-bit operands.
        precision: For float32, "highest" or "tf32". None follows the array library's matmul.
            "fp8" rounds the rows as `quantize_rows` does, and needs FP8 or 4-bit weights.
        backend: "auto", or the name of the one backend that may run the product.

    Returns:
        `out`, or else a new C-contiguous array of the library of `a`, which PyTorch and JAX can
        differentiate.

    Raises:
        TypeError, ValueError: For a bad argument, before anything is written.
        BackendError: For a refusal, a missing CUDA library or a CUDA failure.

    Example:
        >>> b = np.stack([np.eye(2), 10 * np.eye(2)])
        >>> cg.gather_matmul(np.ones((3, 2)), b, [1, 0, -1])
        array([[10., 10.],
               [ 1.,  1.],
               [ 0.,  0.]])
    """
    return gather(
        a, b, bias, ids, "ids", out, alpha, beta, (trans_b, out_dtype, precision, backend)
    )


def gather(
    a: Any, b: Any, bias: Any, ids: Any, ids_name: str, out: Any = None, alpha: Any = 1.0,
    beta: Any = 0.0, settings: Sequence[Any] = _DEFAULTS,
) -> Any:  # fmt: skip
    """Does as `gather_matmul`, whose other options are the `settings`. Errors use `ids_name`."""
    if isinstance(b, LoRA):
        return _gather_adapted(a, b, bias, ids, ids_name, out, alpha, beta, settings)
    (memory, layout), miss = unpacked(b), None
    if not is_compiling():
        watched = a, memory, bias, ids, out
        results, miss = guard.run_if_repeated(watched, (alpha, beta), (*settings, layout, ids_name))
        if results is not None:
            return results[0]
    elif breaks_the_graph(a, memory, ids, bias, out):
        return uncompiled(gather, a, b, bias, ids, ids_name, out, alpha, beta, settings)

    given, beta = GatherArrays(a, memory, bias, ids), options.number(beta, "beta")
    arrays, spec = gather_arguments.normalized(
        given, ids_name, alpha, GatherOptions(*settings), layout
    )
    with namespace_of(arrays.a).working_on(arrays.a):
        arrays = arrays._replace(ids=companions.beside(arrays.a, arrays.ids, ids_name))
        return call(GATHER, arrays, spec, None if out is None else [out], beta, miss)[0]


def _gather_adapted(
    a: Any, b: LoRA, bias: Any, ids: Any, ids_name: str, out: Any, alpha: Any, beta: Any,
    settings: Sequence[Any],
) -> Any:  # fmt: skip
    """Does as `gather` for weights with an adapter."""
    if is_compiling() and breaks_the_graph(a, ids, bias, out):
        return uncompiled(gather, a, b, bias, ids, ids_name, out, alpha, beta, settings)
    chosen = GatherOptions(*settings)
    base, trans_b = lora.base_of(b, "b", chosen.trans_b)
    of_base = tuple(chosen._replace(trans_b=trans_b))
    dense = chosen._replace(precision=precision_for_gradients(chosen.precision))
    arrays, spec = gather_arguments.normalized(
        GatherArrays(a, b.a, None, ids), ids_name, alpha, dense, None
    )
    with namespace_of(arrays.a).working_on(arrays.a):
        ids = companions.beside(arrays.a, arrays.ids, ids_name)

        def by_base() -> Any:
            return gather(a, base, bias, ids, ids_name, out, alpha, beta, of_base)

        return lora.multiply(GATHER, spec, arrays.a, (ids,), b, by_base, out is not None)
