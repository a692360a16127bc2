"""The arguments of `gather_matmul` and `moe`. Only shapes and types are read, so tracers pass."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._arrays.library import Call
from .._arrays.namespaces import namespace_of
from .._core.activation import NAMED, Activation
from .._core.dtypes import BY_NAME, INT64, REAL_NAMES, DType, accumulator, name_of, named, promote
from .._core.problem import HOST, MAX_EXTENT, Product, View
from .._core.spec import TRANSPOSE, Spec
from .._core.tracing import is_compiling
from .._quant.formats import Quantization
from . import companions, operands, ragged


def _specify(names: str, alpha: Any, trans_b: Any, *rest: Any) -> Spec:
    """Of a product over offsets that we make ourselves, and so need not check."""
    spec = ragged.specify(None, (), alpha, False, trans_b, *rest)
    return spec._replace(names=names, clamps=True)


def _require_shape(x: Any, name: str, shape: Sequence[int], reason: str) -> None:
    if x is not None and tuple(x.shape) != tuple(shape):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must have shape {tuple(shape)}: {reason}."
        )


def _bias(bias: Any, name: str, first: Any) -> Any:
    return None if bias is None else companions.matrix(bias, name, first)


def stack_shape(b: Any, name: str, spec: Spec) -> tuple[int, int, int]:
    """(G, K, N), as it is multiplied."""
    operands.check_rank(b, name, 3)
    groups, k, n = b.shape
    operands.count_groups(groups, name)
    if spec.format:
        return groups, spec.k, spec.n
    return (groups, n, k) if spec.op_b & TRANSPOSE else (groups, k, n)


class Gathering(NamedTuple):
    a: Any
    b: Any
    bias: Any
    ids: Any
    spec: Spec


def gathering(
    matrices: Sequence[Any],
    ids: Any,
    ids_name: str,
    settings: Sequence[Any],
    quantization: Quantization | None,
) -> Gathering:
    """`settings` are alpha, trans_b, out_dtype, precision and backend. The product checks what
    this leaves."""
    spec = _specify(f"a b out bias {ids_name}", *settings, quantization)
    ragged.check_fp8(spec, "b")
    a = companions.leader(matrices[0], "a")
    b, bias = companions.matrix(matrices[1], "b", a), _bias(matrices[2], "bias", a)
    operands.check_rank(a, "a", 2)
    if name_of(a.dtype) not in BY_NAME:
        operands.check_type(named(name_of(a.dtype), a.dtype.itemsize), "a")
    stack_shape(b, "b", spec)
    ids = companions.integers(ids, ids_name, a)
    _require_shape(ids, ids_name, a.shape[:1], "each row of a has one")
    return Gathering(a, b, bias, ids, spec)


class Layer(NamedTuple):
    x: Any
    w_in: Any
    w_out: Any
    bias_in: Any
    bias_out: Any
    ids: Any
    weights: Any
    first_expert: Any  # None for 0
    activation: Activation | Callable[[Any], Any]
    spec_in: Spec
    spec_out: Spec
    dtype: str  # of the products' operands, and of the result
    sum_dtype: str

    def prepared(self) -> "Layer":
        """With tokens on one axis, and all but the experts' weights beside `x` and cast. An array
        as `first_expert` has been taken off the ids."""
        x, ns, tokens = self.x, namespace_of(self.x), 1
        for extent in x.shape[:-1]:
            tokens *= extent
        slots = tokens, self.ids.shape[-1]

        def bias(given: Any, name: str) -> Any:
            if given is None:
                return None
            return ns.cast(companions.beside(x, given, name), bias_type(given, self.dtype))

        ids, first = companions.beside(x, self.ids, "expert_ids").reshape(slots), self.first_expert
        if operands.has_shape(first):
            first = ns.cast(companions.beside(x, first, "first_expert"), ns.index_type)
            ids, first = ns.cast(ids, ns.index_type) - first, None
        return self._replace(
            x=ns.cast(x, self.dtype).reshape(tokens, x.shape[-1]),
            bias_in=bias(self.bias_in, "bias_in"),
            bias_out=bias(self.bias_out, "bias_out"),
            ids=ids,
            weights=companions.beside(x, self.weights, "expert_weights").reshape(slots),
            first_expert=first,
        )

    def activated(self, h: Any) -> Any:
        """By the caller's own function."""
        assert callable(self.activation)
        ns, name = namespace_of(h), "What activation returned"
        a = companions.matrix(self.activation(h), name, h)
        _real_type(a, name)
        shape = h.shape[0], stack_shape(self.w_out, "w_out", self.spec_out)[1]
        _require_shape(a, name, shape, "w_out has as many rows as that has columns")
        return ns.cast(companions.beside(h, a, name), self.dtype)


def check_slots(x: Any, ids: Any) -> None:
    """Refuses too many tokens or slots, before autocast or a reshape can copy a broadcast view."""
    if is_compiling() or not (operands.has_shape(x) and operands.has_shape(ids)):
        return
    for count, what in (prod(x.shape[:-1]), "tokens"), (prod(ids.shape), "slots"):
        if type(count) is int and count > MAX_EXTENT:
            raise ValueError(
                f"x has shape {tuple(x.shape)} and expert_ids has shape {tuple(ids.shape)}, which "
                f"makes {count} {what}, but there must be fewer than 2^31. Split the call."
            )


def layer(
    matrices: Sequence[Any],
    quantizations: Sequence[Quantization | None],
    ids: Any,
    weights: Any,
    activation: Any,
    trans_b: Any,
    first_expert: Any,
    precision: Any,
    backend: Any,
) -> Layer:
    """`matrices` are x, w_in, w_out, bias_in and bias_out."""
    x = companions.leader(matrices[0], "x")
    w_in, w_out = (
        companions.matrix(matrices[1], "w_in", x),
        companions.matrix(matrices[2], "w_out", x),
    )
    bias_in, bias_out = _bias(matrices[3], "bias_in", x), _bias(matrices[4], "bias_out", x)
    ids = companions.integers(ids, "expert_ids", x)
    weights = companions.matrix(weights, "expert_weights", x)
    activation = _activation(activation)
    dense = _specify("", 1.0, trans_b, None, precision, backend, None)
    spec_in, spec_out = (
        dense if each is None else dense._replace(op_b=0, format=each.name, k=each.k, n=each.n)
        for each in quantizations
    )
    ragged.check_fp8(spec_in, "w_in")
    ragged.check_fp8(spec_out, "w_out")

    types = [_real_type(x, "x")]
    types += [] if spec_in.format else [_real_type(w_in, "w_in")]
    types += [] if spec_out.format else [_real_type(w_out, "w_out")]
    dtype = _result_type(types, bias_in, bias_out, weights)
    wide = accumulator(dtype)

    # The activation reads the first product's sums unrounded.
    is_wide = isinstance(activation, Activation) or bias_type(bias_in, dtype.name) != dtype.name
    spec_in = spec_in._replace(
        names="x w_in out bias_in expert_ids", out_dtype=wide.name if is_wide else None
    )
    spec_out = spec_out._replace(
        names="h w_out out bias_out expert_ids", out_dtype=bias_type(bias_out, dtype.name)
    )
    call = Layer(
        x, w_in, w_out, bias_in, bias_out, ids, weights, companions.first_id(first_expert, x),
        activation, spec_in, spec_out, dtype.name,
        "float64" if weights.dtype.itemsize == 8 else wide.name,
    )  # fmt: skip
    _check_shapes(call)
    return call


def temporary(call: Call, shape: Sequence[int], dtype: DType) -> View:
    return View.contiguous(True, 0, tuple(shape), dtype, call.device)


def sorted_product(
    call: Call,
    a: Any,
    b: Any,
    bias: Any,
    spec: Spec,
    out: Any = None,
    beta: Any = 0.0,
    groups: int = 0,
) -> Product:
    """Of rows that are yet to be sorted. It needs the `groups` only if `b` does not have them."""
    groups = groups or operands.read(call, b, spec.names.split()[1]).shape[0]
    offsets: Any = np.zeros(groups + 1, np.int64)
    if call.device != HOST:
        offsets = temporary(call, offsets.shape, INT64)
    _, product = ragged.parse((a, b, bias, offsets, None), spec, out, beta)
    product.arithmetic = call.library.arithmetic(product.operand, spec.precision)
    return product


def sorted_products(call: Call, layer: Layer, slots: int) -> list[Product]:
    dtype = BY_NAME[layer.dtype]
    return [
        sorted_product(
            call, temporary(call, (slots, stack_shape(b, "", spec)[1]), dtype), b, bias, spec
        )
        for b, bias, spec in (
            (layer.w_in, layer.bias_in, layer.spec_in),
            (layer.w_out, layer.bias_out, layer.spec_out),
        )
    ]


def _result_type(types: Sequence[str], bias_in: Any, bias_out: Any, weights: Any) -> DType:
    """Of operands of these `types`. The other arrays have to go with it."""
    dtype = BY_NAME[types[0]]
    for name in types[1:]:
        dtype = promote(dtype, BY_NAME[name])
    for bias, name in (bias_in, "bias_in"), (bias_out, "bias_out"):
        if bias is not None and name_of(bias.dtype) not in (*types, dtype.name, "float32"):
            raise TypeError(
                f"{name} has type {name_of(bias.dtype)}, but must have the operands' or float32. "
                f"Cast it to {dtype.name}."
            )
    if not name_of(weights.dtype).startswith(("float", "bfloat")) or weights.dtype.itemsize > 8:
        raise TypeError(
            f"expert_weights has type {name_of(weights.dtype)}, but must have a real floating "
            "type of up to 64 bits. Cast it to float32."
        )
    return dtype


def _activation(value: Any) -> Any:
    if isinstance(value, str):
        if value not in NAMED:
            raise ValueError(f"activation is {value!r}, but the names are {tuple(NAMED)}.")
        return NAMED[value]
    if isinstance(value, type) or not (isinstance(value, Activation) or callable(value)):
        raise TypeError(
            f"activation is {value!r}, but must be a name, an Activation or a function."
        )
    return value


def _real_type(x: Any, name: str) -> str:
    operands.check_type_among(dtype := name_of(x.dtype), name, REAL_NAMES)
    return dtype


def bias_type(bias: Any, dtype: str) -> str:
    """The narrowest that a product of `dtype` takes, and that holds it."""
    is_wider = bias is not None and name_of(bias.dtype) == "float32" and dtype != "float64"
    return "float32" if is_wider else dtype


def _check_shapes(call: Layer) -> None:
    x, ids, activation = call.x, call.ids, call.activation
    if x.ndim < 1:
        raise ValueError("x has no axes, but must have shape (..., H).")
    groups, hidden, columns = stack_shape(call.w_in, "w_in", call.spec_in)
    experts, inner, width = stack_shape(call.w_out, "w_out", call.spec_out)
    if experts != groups:
        raise ValueError(f"w_out has {experts} experts but w_in has {groups}.")
    hint = " Dense weights stored as nn.Linear does need trans_b=True, and others must not have it."
    if hidden != x.shape[-1]:
        raise ValueError(f"w_in has {hidden} rows but x has {x.shape[-1]} columns.{hint}")
    if width != hidden:
        raise ValueError(f"w_out has {width} columns but x has {hidden}.{hint}")
    if isinstance(activation, Activation) and columns != inner * (2 if activation.gated else 1):
        needs = "a gated activation needs twice" if activation.gated else "this activation needs"
        raise ValueError(
            f"w_in has {columns} columns, but {needs} as many as the {inner} rows of w_out."
        )
    _require_shape(call.bias_in, "bias_in", (groups, columns), "each expert has a row")
    _require_shape(call.bias_out, "bias_out", (groups, width), "each expert has a row")
    if ids.ndim != x.ndim or tuple(ids.shape[:-1]) != tuple(x.shape[:-1]):
        raise ValueError(
            f"expert_ids has shape {tuple(ids.shape)} and x has shape {tuple(x.shape)}, but they "
            "must be (..., top_k) and (..., H)."
        )
    _require_shape(call.weights, "expert_weights", ids.shape, "each of expert_ids has one")
