"""The public functions that compute."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

from .._arguments import options, ragged, rows
from .._arguments.blocks import Blocks
from .._arguments.list_options import Settings
from .._core.tracing import is_compiling
from .._frameworks import call
from .._ops import RAGGED, SCALED
from .._runtime import guard
from . import lists, lora
from .lora import LoRA
from .plan import Plan
from .quantized import Packed, unpacked
from .rows import QuantizedRows

Array = Any  # of CuPy, PyTorch, JAX, NumPy or any other DLPack producer
Transpose = bool | Literal["N", "T", "C", "H", "n", "t", "c", "h"]
Precision = Literal["highest", "tf32"] | None
RowsPrecision = Precision | Literal["fp8"]
Backend = Literal["auto", "cublas", "hopper", "portable", "cpu"]


def grouped_gemm(
    A_list: Iterable[Array] | Array,
    B_list: Iterable[Array] | Array,
    *,
    out: Iterable[Array] | Array | None = None,
    bias: Iterable[Array | None] | Array | None = None,
    alpha: complex | Sequence[complex] = 1.0,
    beta: complex | Sequence[complex] = 0.0,
    trans_a: Transpose | Sequence[Transpose] = False,
    trans_b: Transpose | Sequence[Transpose] = False,
    out_dtype: Any = None,
    precision: Precision = None,
    backend: Backend = "auto",
    sum_into: Sequence[int] | Array | None = None,
) -> list[Array] | Blocks | Array:
    """Computes `alpha * A @ B + beta * out + bias` for each pair, each with its own m, n and k.

    Args:
        A_list: Matrices of shape (m, k) or vectors, in any iterable. Or `Blocks`, or a 3-D array
            taken along its first axis, or one matrix or vector for all pairs.
        B_list: Likewise, of shape (k, n).
        out: As many arrays of the results' shapes to write into. They may overlap nothing, but the
            very same one may stand again where `beta` is 1. Its products are then added up.
        bias: As many vectors of shape (n,), or None for a pair without. Or one vector for all.
        alpha: One number, or one for each pair.
        beta: Likewise. Where it is zero `out` is not read, and anything else needs `out`.
        trans_a: Whether A is stored as (k, m), once or for each pair. BLAS's "N" and "T" stand for
            False and True, and "C" or "H" also conjugates.
        trans_b: Whether B is stored as (n, k), likewise.
        out_dtype: The operands' promoted type, or float32 from 16-bit operands.
        precision: For float32, "highest" or "tf32". None follows the array library's matmul.
        backend: "auto", or the name of the one backend that may run the call.
        sum_into: For each pair, on the host, the number of the result that its product is added
            to. `out` and `beta` then have an entry for each result. Sums are rounded once.

    Returns:
        The entries of `out`, or else new C-contiguous arrays of the first operand's library. If
        both operands are `Blocks`, so are they. Two 3-D arrays give one 3-D array, as in `matmul`.

    Raises:
        TypeError, ValueError: For a bad argument, before anything is written.
        BackendError: For a refusal, a missing CUDA library or a CUDA failure.

    Example:
        >>> A_list, B_list = [np.ones((1, 2)), np.ones((2, 3))], [np.ones((2, 2)), np.ones((3, 1))]
        >>> first, second = cg.grouped_gemm(A_list, B_list)
        >>> first.tolist(), second.tolist()
        ([[2.0, 2.0]], [[3.0], [3.0]])
    """
    settings = Settings(alpha, beta, trans_a, trans_b, out_dtype, precision, backend, sum_into)
    return lists.multiply((A_list, B_list, out, bias), settings)


def plan(
    A_list: Iterable[Array] | Array,
    B_list: Iterable[Array] | Array,
    *,
    out: Iterable[Array] | Array | None = None,
    bias: Iterable[Array | None] | Array | None = None,
    alpha: complex | Sequence[complex] = 1.0,
    beta: complex | Sequence[complex] = 0.0,
    trans_a: Transpose | Sequence[Transpose] = False,
    trans_b: Transpose | Sequence[Transpose] = False,
    out_dtype: Any = None,
    precision: Precision = None,
    backend: Backend = "auto",
    sum_into: Sequence[int] | Array | None = None,
) -> Plan:
    """Checks, allocates and uploads all that `grouped_gemm` needs, and multiplies nothing yet.

    The arguments and errors are those of `grouped_gemm`, except that JAX arrays are refused.

    Returns:
        A plan, whose `run()` multiplies what the operands hold then and returns the outputs. It
        may be given other buffers for those arguments that are `Blocks`.

    Example:
        >>> A = np.ones((1, 2))
        >>> plan = cg.plan([A], [np.ones((2, 1))])
        >>> A *= 5
        >>> plan.run()
        [array([[10.]])]
    """
    settings = Settings(alpha, beta, trans_a, trans_b, out_dtype, precision, backend, sum_into)
    return Plan((A_list, B_list, out, bias), settings)


def ragged_matmul(
    a: Array,
    b: Array,
    group_sizes: Sequence[int] | Array | None = None,
    *,
    offsets: Sequence[int] | Array | None = None,
    out: Array | None = None,
    bias: Array | None = None,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    trans_a: Transpose = False,
    trans_b: Transpose = False,
    out_dtype: Any = None,
    precision: RowsPrecision = None,
    backend: Backend = "auto",
) -> Array:
    """Computes `alpha * A @ B + beta * out + bias` for each group. The ranks pick the form.

        a          b          groups cut  result     bias
        (M, K)     (G, K, N)  M           (M, N)     (G, N)
        (M, K)     (K, N)     K           (G, M, N)  (G, N)
        (G, M, K)  (K, N)     N           (M, N)     (G, M)
        (G, M, K)  (G, K, N)  nothing     (G, M, N)  (G, N)

    Groups are consecutive and may be empty. Output that belongs to none becomes `beta * out`. Sizes
    on the host are checked at once. Bad sizes on the GPU are clamped to the ragged axis, and the
    first call after the kernel has run raises a `ValueError` for them.

    Args:
        a: The left operand, or in the first form `QuantizedRows`, which imply "fp8" and by default
            a bfloat16 result.
        b: The right operand, a `LoRA`, or `QuantizedWeights`, which take the type of `a`.
        group_sizes: G integers, in a sequence or an array on the host or the operands' GPU.
        offsets: G + 1 boundaries, like a CSR pointer, in place of `group_sizes`.
        out: An array of the result's shape to write into. It may overlap nothing.
        bias: One vector for each group.
        alpha: A number.
        beta: Likewise. If it is zero `out` is not read, and anything else needs `out`.
        trans_a: Whether to swap the last two axes of `a` first. BLAS's "N" and "T" stand for False
            and True, and "C" or "H" also conjugates.
        trans_b: Likewise for `b`.
        out_dtype: The operands' promoted type, or float32 from 16-bit operands.
        precision: For float32, "highest" or "tf32". None follows the array library's matmul.
            "fp8" rounds the rows as `quantize_rows` does, and needs the first form, with FP8
            or 4-bit weights.
        backend: "auto", or the name of the one backend that may run the call.

    Returns:
        `out`, or else a new C-contiguous array of the library of `a`, which PyTorch and JAX can
        differentiate.

    Raises:
        TypeError, ValueError: For a bad argument, before anything is written.
        BackendError: For a refusal, a missing CUDA library or a CUDA failure.

    Example:
        >>> b = np.stack([np.eye(2), 10 * np.eye(2)])
        >>> cg.ragged_matmul(np.ones((3, 2)), b, [1, 2])
        array([[ 1.,  1.],
               [10., 10.],
               [10., 10.]])
    """
    miss, sizes, layout = None, offsets if group_sizes is None else group_sizes, None
    if isinstance(b, Packed):
        b, layout = unpacked(b)
    elif isinstance(b, LoRA):
        of_base, trans_base = lora.base_of(b, "b", trans_b)
        by_base = partial(  # a closure would make each argument slower to read, in every call
            ragged_matmul, a, of_base, group_sizes, offsets=offsets, out=out, bias=bias,
            alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_base, out_dtype=out_dtype,
            precision=precision, backend=backend,
        )  # fmt: skip
        spec = ragged.specify(
            group_sizes, offsets, alpha, trans_a, trans_b, out_dtype, precision, backend, None
        )
        dense = a.dequantize() if isinstance(a, QuantizedRows) else a
        return lora.multiply(RAGGED, spec, dense, (sizes, None), b, by_base, out is not None)
    if (group_sizes is None or offsets is None) and not is_compiling():
        settings = trans_b, trans_a, offsets is None, out_dtype, precision, backend, layout
        results, miss = guard.run_if_repeated(
            (a, b, bias, sizes, None, out), (alpha, beta), settings
        )
        if results is not None:
            return results[0]
    spec = ragged.specify(
        group_sizes, offsets, alpha, trans_a, trans_b, out_dtype, precision, backend, layout
    )
    outs, beta = None if out is None else [out], options.number(beta, "beta")
    if isinstance(a, QuantizedRows):
        arrays = a.data, b, bias, sizes, a.scales.T
        return call(SCALED, arrays, rows.spec_for_scaled(spec, out is None), outs, beta)[0]
    return call(RAGGED, (a, b, bias, sizes, None), spec, outs, beta, miss)[0]
