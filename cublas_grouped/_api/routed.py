"""The public functions whose rows pick their matrix."""

from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import companions, options
from .._arguments import gather as gather_arguments
from .._arguments import layer as layer_arguments
from .._arguments.gather import GatherArrays, GatherOptions
from .._arguments.layer import LayerOptions
from .._arrays.namespaces import namespace_of
from .._core.activation import Activation
from .._core.layer import LayerArrays
from .._core.spec import precision_for_gradients
from .._core.tracing import is_compiling, never_compiled
from .._frameworks import call, layer_with_function
from .._ops import GATHER, LAYER
from .._runtime import guard
from .._runtime.guard import Miss
from . import lora
from .lora import LoRA, parts_of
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
            "fp8" rounds the rows as `quantize_rows` does, and needs FP8 weights.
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


def moe(
    x: Array,
    w_in: Array,
    w_out: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: str | Activation | Callable[[Array], Array] = "swiglu",
    bias_in: Array | None = None,
    bias_out: Array | None = None,
    trans_b: Transpose = False,
    first_expert: int | Array = 0,
    precision: RowsPrecision = None,
    backend: Backend = "auto",
) -> Array:
    """Computes a mixture-of-experts layer. With `e = expert_ids[t, j] - first_expert`, token t gets

        the sum over j of
        expert_weights[t, j] * (activation(x[t] @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e])

    A slot whose `e` is outside [0, G) adds nothing, whatever its weight.

    Args:
        x: Tokens of shape (..., H).
        w_in: (G, H, 2I) if the activation is gated, and otherwise (G, H, I). It may be
            quantized, and may be a `LoRA`.
        w_out: (G, I, H), likewise.
        expert_ids: Integers of shape (..., top_k), on the host or the operands' GPU.
        expert_weights: Of that shape and any real floating type.
        activation: An `Activation`, the name of one, or a function that takes rows of `h` and gives
            rows of I. "swiglu", "geglu" and "reglu" are gated, and a function's own name is not.
        bias_in: (G, 2I) or (G, I), in the operands' type or float32.
        bias_out: (G, H), likewise.
        trans_b: Whether dense weights have their last two axes swapped, as in `nn.Linear`.
        first_expert: The id of `w_in[0]`, where each rank holds some of the experts.
        precision: For float32, "highest" or "tf32". None follows the array library's matmul.
            "fp8" rounds the rows as `quantize_rows` does, and needs FP8 weights.
        backend: "auto", or the name of the one backend that may run the products.

    Returns:
        A new array of the shape and library of `x`, in the promoted type of `x` and the dense
        weights. PyTorch and JAX can differentiate it.

    Raises:
        TypeError, ValueError: For a bad argument.
        BackendError: For a refusal, a missing CUDA library or a CUDA failure.

    Example:
        >>> w_in = np.stack([np.eye(2), np.eye(2)])
        >>> w_out = np.stack([np.eye(2), 10 * np.eye(2)])
        >>> ids, weights = np.array([[0, 1]]), np.array([[0.5, 0.25]])
        >>> cg.moe(np.array([[2.0, -2.0]]), w_in, w_out, ids, weights, activation="relu")
        array([[6., 0.]])
    """
    w_in, layout_in, a_in, b_in, scale_in = parts_of(w_in, trans_b)
    w_out, layout_out, a_out, b_out, scale_out = parts_of(w_out, trans_b)
    arrays = x, w_in, w_out, bias_in, bias_out, a_in, b_in, a_out, b_out, expert_ids, expert_weights
    settings = (
        trans_b, activation, first_expert, precision, backend,
        layout_in, layout_out, scale_in, scale_out,
    )  # fmt: skip
    miss = None
    if is_compiling():
        if _breaks_the_graph(*arrays):
            return _uncompiled(_checked_moe, arrays, settings, None)
    elif type(first_expert) is int and type(trans_b) in (bool, str):  # for 0.0 is a key like 0
        results, miss = guard.run_if_repeated((*arrays, None), (), settings)
        if results is not None:
            return results[0]
    return _checked_moe(arrays, settings, miss)


def _checked_moe(arrays: Sequence[Any], settings: Sequence[Any], miss: Miss | None) -> Any:
    """Runs a layer that the guard has not recognised."""
    layer = layer_arguments.normalized(LayerArrays(*arrays), LayerOptions(*settings))
    x = layer.arrays.x
    with namespace_of(x).working_on(x):
        if layer.function is None:
            y = call(LAYER, layer.beside_tokens(), layer.spec, miss=miss)[0]
        else:
            y = layer_with_function(layer.beside_tokens(), layer.spec, layer.function)
        return y if y.ndim == x.ndim else y.reshape(x.shape)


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
    elif _breaks_the_graph(a, memory, ids, bias, out):
        return _uncompiled(gather, a, b, bias, ids, ids_name, out, alpha, beta, settings)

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
    if is_compiling() and _breaks_the_graph(a, ids, bias, out):
        return _uncompiled(gather, a, b, bias, ids, ids_name, out, alpha, beta, settings)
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


def _breaks_the_graph(*arrays: Any) -> bool:
    """Returns whether torch.compile, which is reading the call, has to leave it out."""
    from .._frameworks.torch_steps import can_compile

    return not can_compile(arrays)


@never_compiled
def _uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
