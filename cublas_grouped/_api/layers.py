"""The public layers of experts."""

from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import layer as arguments
from .._arguments.layer import LayerOptions
from .._arrays.namespaces import namespace_of
from .._core.activation import Activation
from .._core.layer import LayerArrays
from .._core.problem import Encoding
from .._core.spec import NAMES, Spec
from .._core.tracing import is_compiling, is_tensor, replaced
from .._frameworks import call, run_layer
from .._ops import OFFSETS
from .._runtime import guard
from .._runtime.guard import Miss
from .compiling import breaks_the_graph, uncompiled
from .products import Array, Backend, RowsPrecision, Transpose
from .stacks import parts_of, parts_of_pair

_SEQUENCES = tuple, list


def moe(
    x: Array,
    w_in: Array | tuple[Array, Array],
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
    accumulate_into: Sequence[Array | None] | None = None,
) -> Array:
    """Computes a mixture-of-experts layer. With `e = expert_ids[t, j] - first_expert`, token t gets

        the sum over j of
        expert_weights[t, j] * (activation(x[t] @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e])

    A slot whose `e` is outside [0, G) adds nothing, whatever its weight.

    Args:
        x: Tokens of shape (..., H).
        w_in: (G, H, 2I) if the activation is gated, and otherwise (G, H, I). It may be
            quantized, and may be a `LoRA`. It may also be a tuple of two such stacks of (G, H, I),
            the gate and its up, which are not copied.
        w_out: (G, I, H), which may be quantized or a `LoRA` too.
        expert_ids: Integers of shape (..., top_k), on the host or the operands' GPU.
        expert_weights: Of that shape and any real floating type.
        activation: An `Activation`, the name of one, or a function that takes rows of `h` and gives
            rows of I. "swiglu", "geglu" and "reglu" are gated, and a function's own name is not.
        bias_in: (G, 2I) or (G, I), in the operands' type or float32.
        bias_out: (G, H), likewise.
        trans_b: Whether dense weights have their last two axes swapped, as in `nn.Linear`.
        first_expert: The id of `w_in[0]`, where each rank holds some of the experts.
        precision: For float32, "highest" or "tf32". None follows the array library's matmul.
            "fp8" rounds the rows as `quantize_rows` does, and needs FP8 or 4-bit weights.
        backend: "auto", or the name of the one backend that may run the products.
        accumulate_into: In PyTorch, a float32 tensor for each stack of weights, in their order and
            with their shapes. The backward pass adds the unrounded gradients to those, and gives
            autograd none for these weights. An entry of None leaves its stack to autograd.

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
    arrays, settings = taken_apart(
        x, w_in, w_out, expert_ids, expert_weights, activation, bias_in, bias_out, trans_b,
        first_expert, precision, backend,
    )  # fmt: skip
    miss = None
    if is_compiling():
        if _is_left_out_of_graph(arrays, activation, accumulate_into):
            return uncompiled(_checked_moe, arrays, settings, accumulate_into, None)
    elif accumulate_into is None and type(first_expert) is int and type(trans_b) in (bool, str):
        results, miss = guard.run_if_repeated((*arrays, None), (), settings)  # 0.0 is a key like 0
        if results is not None:
            return results[0]
    return _checked_moe(arrays, settings, accumulate_into, miss)


def experts(
    rows: Array,
    w_in: Array | tuple[Array, Array],
    w_out: Array,
    group_sizes: Sequence[int] | Array | None = None,
    *,
    offsets: Sequence[int] | Array | None = None,
    activation: str | Activation | Callable[[Array], Array] = "swiglu",
    bias_in: Array | None = None,
    bias_out: Array | None = None,
    trans_b: Transpose = False,
    accumulate_into: Sequence[Array | None] | None = None,
    precision: RowsPrecision = None,
    backend: Backend = "auto",
) -> Array:
    """Computes the layer for rows that are sorted by expert already, as an all-to-all brings them.

    A row of group e becomes `activation(row @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e]`, and
    a row in no group becomes zeros. All arguments but these three are as in `moe`.

    Args:
        rows: Of shape (M, H).
        group_sizes: The G experts' numbers of rows, on the host or the operands' GPU.
        offsets: In their place, the G + 1 boundaries, as `ragged_matmul` takes them.

    Returns:
        A new array of shape (M, H), as `moe` would give it.

    Raises:
        TypeError, ValueError: For a bad argument.
        BackendError: For a refusal, a missing CUDA library or a CUDA failure.

    Example:
        >>> gate = up = np.stack([np.eye(2), np.eye(2)])
        >>> w_out = np.stack([np.eye(2), 10 * np.eye(2)])
        >>> cg.experts(np.full((3, 2), 2.0), (gate, up), w_out, [1, 1], activation="reglu")
        array([[ 4.,  4.],
               [40., 40.],
               [ 0.,  0.]])
    """
    sizes, encoding = one_of(group_sizes, offsets)
    arrays, settings = taken_apart(
        rows, w_in, w_out, None, None, activation, bias_in, bias_out, trans_b, 0, precision, backend
    )
    miss = None
    if is_compiling():
        if _is_left_out_of_graph(arrays, activation, accumulate_into):
            return uncompiled(_checked_experts, arrays, settings, sizes, encoding, accumulate_into)
    elif accumulate_into is None and type(trans_b) in (bool, str):
        given = LayerArrays(*arrays)
        if (starts := _offsets_if_repeated(given, sizes, encoding)) is not None:
            arrays = given._replace(offsets=starts)
            results, miss = guard.run_if_repeated((*arrays, None), (), settings)
            if results is not None:
                return results[0]
    return _checked_experts(arrays, settings, sizes, encoding, accumulate_into, miss)


def _offsets_if_repeated(arrays: LayerArrays, sizes: Any, encoding: int) -> Any:
    """Returns the groups' offsets if the guard knows such rows and sizes, and otherwise None."""
    if not getattr(arrays.w_out, "shape", None):
        return None
    rows = arrays.x.detach() if is_tensor(arrays.x) else arrays.x
    settings = OFFSETS.guarded_settings(offsets_spec(encoding, arrays), 0.0)
    results, _ = guard.run_if_repeated((rows, sizes, None), *settings)
    return results and results[0]


def one_of(group_sizes: Any, offsets: Any) -> tuple[Any, int]:
    """Returns whichever of the two is given, and its `Encoding`."""
    if (group_sizes is None) == (offsets is None):
        given = "neither was" if offsets is None else "both were"
        raise TypeError(f"Give exactly one of group_sizes and offsets, but {given} given.")
    return (group_sizes, Encoding.SIZES) if offsets is None else (offsets, Encoding.OFFSETS)


def offsets_spec(encoding: int, arrays: LayerArrays) -> Spec:
    """Returns the spec of the operation that gives a layer's sorted rows their offsets."""
    return Spec(NAMES[encoding], encoding, held=arrays.w_out.shape[0])


def taken_apart(
    x: Any, w_in: Any, w_out: Any, expert_ids: Any, expert_weights: Any, activation: Any,
    bias_in: Any, bias_out: Any, trans_b: Any, first_expert: Any, precision: Any, backend: Any,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:  # fmt: skip
    """Returns a call's `LayerArrays` and `LayerOptions` as plain tuples, which are quicker made."""
    if isinstance(w_in, _SEQUENCES):
        w_in, layout_in, a_in, b_in, scale_in, w_up = parts_of_pair(w_in, trans_b)
    else:
        (w_in, layout_in, a_in, b_in, scale_in), w_up = parts_of(w_in, trans_b), None
    w_out, layout_out, a_out, b_out, scale_out = parts_of(w_out, trans_b)
    arrays = (
        x, w_in, w_out, bias_in, bias_out, a_in, b_in, a_out, b_out, expert_ids, expert_weights,
        w_up, None,
    )  # fmt: skip
    settings = (
        trans_b, activation, first_expert, precision, backend,
        layout_in, layout_out, scale_in, scale_out,
    )  # fmt: skip
    return arrays, settings


def _is_left_out_of_graph(arrays: Sequence[Any], activation: Any, accumulate_into: Any) -> bool:
    """Returns whether torch.compile has to leave a layer out.

    It can follow a backward pass that adds in place only within the layer's one operator.
    """
    if breaks_the_graph(*arrays):
        return True
    if accumulate_into is None:
        return False
    has_history = any([x is not None and x.requires_grad for x in arrays])
    return not (isinstance(activation, (str, Activation)) and has_history)


def _checked_moe(
    arrays: Sequence[Any], settings: Sequence[Any], accumulate_into: Any, miss: Miss | None
) -> Any:
    """Runs a layer that the guard has not recognised."""
    layer = arguments.normalized(LayerArrays(*arrays), LayerOptions(*settings))
    x = layer.arrays.x
    with namespace_of(x).working_on(x):
        y = run_layer(layer.beside_tokens(), layer.spec, layer.function, accumulate_into, miss)
        return y if y.ndim == x.ndim else y.reshape(x.shape)


def _checked_experts(
    arrays: Sequence[Any], settings: Sequence[Any], sizes: Any, encoding: int, accumulate_into: Any,
    miss: Miss | None = None,
) -> Any:  # fmt: skip
    """Checks and runs a call of `experts`, whose arrays may have their offsets already."""
    given = LayerArrays(*arrays)
    layer = arguments.normalized(given, LayerOptions(*settings), is_sorted=True)
    rows, ns = layer.arrays.x, namespace_of(layer.arrays.x)
    with ns.working_on(rows):
        if (offsets := given.offsets) is None:
            spec = offsets_spec(encoding, layer.arrays)
            (offsets,) = call(OFFSETS, (ns.detached(rows), sizes), spec)
        complete = replaced(layer.beside_tokens(), offsets=offsets)
        return run_layer(complete, layer.spec, layer.function, accumulate_into, miss)
