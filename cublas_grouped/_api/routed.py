"""The public functions whose rows pick their matrix."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from .._arguments import companions, operands, options, overlap, ragged, routed
from .._arrays.namespaces import namespace_of
from .._core.activation import Activation
from .._core.tracing import is_compiling, never_compiled
from .._frameworks import autocast, call, compose, layer
from .._ops import RAGGED
from .._ops.routed import Gather
from .._ops.routing import Routing, route
from .._runtime import gather as gather_plans
from .._runtime import warm, warm_layer
from .products import Array, Backend, RowsPrecision, Transpose
from .quantized import unpacked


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
    """Row i is `alpha * a[i] @ b[ids[i]] + beta * out[i] + bias[ids[i]]`.

    Args:
        a: Rows of shape (M, K).
        b: Matrices of shape (G, K, N), or `QuantizedWeights`.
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
    """
    return gather(
        a, b, ids, "ids", bias, out, beta, (alpha, trans_b, out_dtype, precision, backend)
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
    """A mixture-of-experts layer. With `e = expert_ids[t, j] - first_expert`, token t gets

        the sum over j of
        expert_weights[t, j] * (activation(x[t] @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e])

    A slot whose `e` is outside [0, G) adds nothing, whatever its weight.

    Args:
        x: Tokens of shape (..., H).
        w_in: (G, H, 2I) if the activation is gated, and otherwise (G, H, I). May be quantized.
        w_out: (G, I, H). May be quantized.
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
    """
    (w_in, first), (w_out, second) = unpacked(w_in), unpacked(w_out)
    on_plan = None
    if type(first_expert) is int and type(trans_b) in (bool, str) and not is_compiling():
        arrays = x, expert_ids, expert_weights, w_in, w_out, bias_in, bias_out
        settings = activation, trans_b, first_expert, precision, backend, first, second
        result, key = warm_layer.run(arrays, settings)
        if result is not None:
            return result
        on_plan = key and partial(warm_layer.remember, key, arrays)
    routed.check_slots(x, expert_ids)
    matrices = x, w_in, w_out, bias_in, bias_out
    rest = expert_ids, expert_weights, activation, trans_b, first_expert, precision, backend
    if _breaks_the_graph(*matrices, expert_ids, expert_weights):
        return _uncompiled(_moe, None, matrices, (first, second), *rest)
    return _moe(on_plan, matrices, (first, second), *rest)


def _moe(on_plan: Any, matrices: Sequence[Any], *rest: Any) -> Any:
    checked = routed.layer(autocast(matrices, None), *rest)
    with namespace_of(checked.x).working_on(checked.x):
        return layer(checked.prepared(), on_plan).reshape(checked.x.shape)


def gather(
    a: Any, b: Any, ids: Any, ids_name: str, bias: Any, out: Any, beta: Any, settings: Sequence[Any]
) -> Any:
    """`settings` are alpha, trans_b, out_dtype, precision and backend."""
    (memory, quantization), key = unpacked(b), None
    given = a, memory, bias, ids, out
    if not is_compiling():
        result, key = warm.run(given, settings[0], beta, (*settings[1:], quantization, ids_name))
        if result is not None:
            return result
    if _breaks_the_graph(a, memory, ids, bias, out):
        return _uncompiled(gather, a, b, ids, ids_name, bias, out, beta, settings)
    beta = options.number(beta, "beta")
    matrices = autocast((a, memory, bias), settings[2]) if out is None else (a, memory, bias)
    checked = routed.gathering(matrices, ids, ids_name, settings, quantization)
    if (out is None and beta) or (out is not None and not is_compiling()):
        check_output(checked, out, beta)
    a, b, bias, ids, spec = checked
    ns = namespace_of(a)
    with ns.working_on(a):
        ids = companions.beside(a, ids, ids_name)
        if not is_compiling():
            key = key if all(map(is_, given, (a, b, bias, ids))) else None
            if (result := gather_plans.run(checked._replace(ids=ids), out, beta, key)) is not None:
                return result
        routing = route(ns, ids[:, None], b.shape[0])
        if out is None:
            return compose(Gather(), (a, b, bias, *routing), spec)
        _gather_into(operands.native(out, "out", may_be_written=True), beta, checked, routing)
        return out


@never_compiled
def check_output(checked: routed.Gathering, out: Any, beta: Any) -> None:
    """The product sees only sorted copies of `a` and `out`."""
    a, b, bias, ids, spec = checked
    ragged.parse((a, b, bias, np.zeros(b.shape[0] + 1, np.int32), None), spec, out, beta)
    if out is not None:
        views = [(name, operands.inspect(x, name)[1]) for name, x in (("out", out), ("ids", ids))]
        overlap.check(views[:1], views[1:])


def _gather_into(out: Any, beta: Any, checked: routed.Gathering, routing: Routing) -> None:
    (a, b, bias, _, spec), ns = checked, namespace_of(out)
    if is_compiling() and out.shape[:1] != a.shape[:1]:
        raise ValueError(f"out has {out.shape[0]} rows but a has {a.shape[0]}.")
    rows = routing.spread(namespace_of(a), a)
    with ns.working_on(out):
        order, places = (companions.beside(out, each, "ids") for each in routing[:2])
        y = ns.rows(out, order) if beta else ns.empty_like(out)
        call(RAGGED, (rows, b, bias, routing.offsets, None), spec, [y], beta)
        out[...] = ns.rows(y, places[:, 0])


def _breaks_the_graph(*arrays: Any) -> bool:
    if not is_compiling():
        return False
    from .._frameworks.torch_steps import can_compile

    return not can_compile(arrays)


@never_compiled
def _uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
