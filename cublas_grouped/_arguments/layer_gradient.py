"""The arguments of the two halves of a layer's backward pass, which a stored program may damage."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from .._arrays.library import Call
from .._core.activation import Activation
from .._core.dtypes import BY_NAME, FLOAT16, FLOAT32, REAL_NAMES, DType
from .._core.layer import (
    FirstGradientArrays,
    FirstGradientSpec,
    GradientArrays,
    Gradients,
    GradientSpec,
    activation_of,
    product_specs,
    sorted_spec,
)
from .._core.problem import Product, View
from .._core.spec import TRANSPOSE, Spec
from . import operands, options, routed
from .layer import read_all, real_type, weights_type

_REASON = "the forward pass has made it so"


class TokenProduct(NamedTuple):
    """Holds a product of which one operand has each slot's row of some tokens."""

    product: Product
    role: str  # of that operand: "a" or "b"


@dataclass(frozen=True)
class GradientProblem:
    """Describes the first half to its plan. A product is None if no wanted gradient needs it."""

    activation: Activation
    dtype: DType
    weights_type: DType
    bias_type: DType | None
    groups: int
    hidden: int
    inner: int
    h_columns: int
    top_k: int
    results: Gradients  # the type of each that is wanted
    t: TokenProduct | None  # dy @ w_out.T
    dw: TokenProduct | None
    dx: Product | None

    @property
    def lacks_range(self) -> bool:
        """Whether t is in float32, and dy carries the slots' weights into the gradient of w_out."""
        return self.dtype is FLOAT16


@dataclass(frozen=True)
class FirstGradientProblem:
    """Describes the second half to its plan."""

    dtype: DType
    groups: int
    hidden: int
    h_columns: int
    top_k: int
    dw: TokenProduct | None
    dbias_type: DType | None


def _result_type(name: str | None) -> DType | None:
    if name is None:
        return None
    operands.check_type_among(name, "A gradient", REAL_NAMES)
    return BY_NAME[name]


def _check_routing(
    views: GradientArrays | FirstGradientArrays, tokens: View, groups: int, top_k: int
) -> int:
    """Checks the routing of these tokens, and returns its number of slots."""
    count = prod(tokens.shape[:-1])
    shapes = {"order": (count * top_k,), "places": (count, top_k), "offsets": (groups + 1,)}
    for name, shape in shapes.items():
        routed.require_shape(view := getattr(views, name), name, shape, _REASON)
        operands.check_type_among(view.dtype.name, name, ("int32",))
    return count * top_k


def _weight_gradient(
    call: Call, groups: int, tokens: View, other: View, are_tokens_left: bool,
    spec: GradientSpec | FirstGradientSpec,
) -> TokenProduct | None:  # fmt: skip
    """Returns the sum over each group of the outer products of two kinds of sorted rows."""
    if _result_type(spec.dw_dtype) is None:
        return None
    own = sorted_spec("a b out bias offsets", spec.precision, spec.backend)
    own = own._replace(op_a=TRANSPOSE, out_dtype=spec.dw_dtype)
    a, b = (tokens, other) if are_tokens_left else (other, tokens)
    product = routed.sorted_product(call, groups, own, a, b)
    return TokenProduct(product, "a" if are_tokens_left else "b")


def parse(
    arrays: Sequence[Any], spec: GradientSpec
) -> tuple[Call, GradientProblem, GradientArrays]:
    """Checks the first half, and returns it with the views of its arrays."""
    options.check_settings(spec.precision, spec.backend)
    call, found = read_all(arrays, GradientArrays._fields)
    views, (spec_in, spec_out) = GradientArrays(*found), product_specs(spec)
    dy, weights, dtype = views.dy, views.expert_weights, BY_NAME[real_type(views.dy, "dy")]
    groups, inner, hidden = routed.stack_shape(views.w_out, "w_out", spec_out)
    h_columns, top_k = inner * (1 + spec.gated), weights.shape[-1]
    slots = _check_routing(views, dy, groups, top_k)
    routed.require_shape(dy, "dy", (*weights.shape[:-1], hidden), _REASON)
    routed.require_shape(views.h, "h", (slots, h_columns), _REASON)
    routed.require_shape(views.bias_out, "bias_out", (groups, hidden), _REASON)
    operands.check_type_among(views.h.dtype.name, "h", (dtype.name,))
    if routed.stack_shape(views.w_in, "w_in", spec_in) != (groups, hidden, h_columns):
        raise ValueError(f"w_in has shape {views.w_in.shape}, which does not fit w_out.")
    if spec.dbias_dtype and views.bias_out is None:
        raise ValueError("The gradient of bias_out is asked for, but there is no bias_out.")

    def rows(columns: int) -> View:
        return routed.sorted_rows(call, slots, columns, dtype)

    def backwards(own: Spec, gradient: View, matrices: View, result: DType) -> Product:
        own = own._replace(op_b=own.op_b ^ TRANSPOSE, out_dtype=result.name)
        return routed.sorted_product(call, groups, own, gradient, matrices)

    names = spec.dx_dtype, spec.dweights_dtype, spec.dw_dtype, spec.dbias_dtype
    results = Gradients(*map(_result_type, names), dh=dtype if spec.wants_dh else None)  # type: ignore[misc]
    t = None
    if results.dx or results.dweights or results.dh:
        type_of_t = FLOAT32 if dtype is FLOAT16 else dtype
        t = TokenProduct(backwards(spec_out, rows(hidden), views.w_out, type_of_t), "a")
    problem = GradientProblem(
        activation_of(spec),
        dtype,
        BY_NAME[weights_type(weights)],
        views.bias_out and BY_NAME[real_type(views.bias_out, "bias_out")],
        groups,
        hidden,
        inner,
        h_columns,
        top_k,
        results,
        t,
        _weight_gradient(call, groups, rows(hidden), rows(inner), spec.is_dw_transposed, spec),
        results.dx and backwards(spec_in, rows(h_columns), views.w_in, dtype),
    )
    return call, problem, views


def parse_first(
    arrays: Sequence[Any], spec: FirstGradientSpec
) -> tuple[Call, FirstGradientProblem, FirstGradientArrays]:
    """Checks the second half, and returns it with the views of its arrays."""
    options.check_settings(spec.precision, spec.backend)
    call, found = read_all(arrays, FirstGradientArrays._fields)
    views = FirstGradientArrays(*found)
    for name, rank in ("dh", 2), ("places", 2), ("offsets", 1):
        operands.check_rank(getattr(views, name), name, rank)
    real_type(views.x, "x")
    groups, top_k = views.offsets.shape[0] - 1, views.places.shape[1]
    slots, dtype = _check_routing(views, views.x, groups, top_k), BY_NAME[real_type(views.dh, "dh")]
    hidden, h_columns = views.x.shape[-1], views.dh.shape[1]
    routed.require_shape(views.dh, "dh", (slots, h_columns), _REASON)

    x, dh = (routed.sorted_rows(call, slots, columns, dtype) for columns in (hidden, h_columns))
    dw = _weight_gradient(call, groups, x, dh, not spec.is_dw_transposed, spec)
    shape = groups, hidden, h_columns, top_k
    return call, FirstGradientProblem(dtype, *shape, dw, _result_type(spec.dbias_dtype)), views
