"""Describes a layer of experts, and its backward pass, in plain values that frameworks can trace.

PyTorch's operators take the fields of each spec as their arguments, and JAX programs store them. So
a field keeps its name and its meaning for good.
"""

from typing import Any, NamedTuple

from .activation import Activation
from .problem import Encoding
from .spec import TRANSPOSE, Spec, backend_for_gradients, precision_for_gradients


class LayerArrays(NamedTuple):
    """Holds the arrays of `moe` or of `experts`, or something about each of them."""

    x: Any
    w_in: Any
    w_out: Any
    bias_in: Any
    bias_out: Any

    # The factors of each projection's adapter, if it has one.
    a_in: Any
    b_in: Any
    a_out: Any
    b_out: Any

    # Rows that are sorted already have none of these two, and have `offsets` instead.
    expert_ids: Any
    expert_weights: Any

    w_up: Any = None  # if the gate and up lie apart, and `w_in` has only the gate
    offsets: Any = None


class GradientArrays(NamedTuple):
    """Holds the arrays that the first half of the backward pass reads.

    Rows that came sorted have no `expert_weights`, `order` or `places`.
    """

    dy: Any
    w_out: Any
    w_in: Any
    bias_out: Any
    expert_weights: Any
    h: Any
    order: Any
    places: Any
    offsets: Any

    # Only for adapters. The gradients of the first one's factors need x, and its narrow rows.
    a_in: Any
    b_in: Any
    a_out: Any
    b_out: Any
    x: Any
    narrow_in: Any  # scale * x @ a_in, for each sorted slot

    w_up: Any = None
    dw_sum: Any = (
        None  # float32, to which the gradient of w_out is added in place of being a result
    )


FACTORS = "a_in", "b_in", "a_out", "b_out"
STACKS = "w_in", "w_up", "w_out"  # of weights, in the order that a caller gives them


class Gradients(NamedTuple):
    """Holds the results of the first half of the backward pass, with None for those not wanted."""

    dx: Any
    dweights: Any  # of the slots' weights
    dw_out: Any
    dbias_out: Any
    dh: Any
    da_in: Any
    db_in: Any
    da_out: Any
    db_out: Any


class FirstGradientArrays(NamedTuple):
    """Holds the arrays from which the second half makes the gradients of `w_in` and `bias_in`."""

    x: Any
    dh: Any
    order: Any
    places: Any
    offsets: Any
    dw_sum: Any = None  # as in the `GradientArrays`


class LayerSpec(NamedTuple):
    """Holds all of a call of `moe` but its arrays."""

    first_expert: int

    # The fields of its `Activation`.
    function: str
    gated: bool
    interleaved: bool
    alpha: float
    limit: float | None
    limit_after: bool
    shift: float

    trans_b: bool
    precision: str | None
    backend: str

    # With a format, the array of those weights is their quantized memory.
    format_in: str | None
    format_out: str | None
    extents: tuple[int, ...]  # k and n of quantized `w_in`, and then of `w_out`, or zeros

    # Of the adapters, whose factors are always stored as `trans_b` says.
    scale_in: float = 1.0
    scale_out: float = 1.0

    keeps: bool = False  # what the backward pass needs is among the results too


class GradientSpec(NamedTuple):
    """Holds all of the first half of the backward pass but its arrays."""

    # As in the `LayerSpec`.
    function: str
    gated: bool
    interleaved: bool
    alpha: float
    limit: float | None
    limit_after: bool
    shift: float
    trans_b: bool
    precision: str | None
    backend: str
    format_in: str | None
    format_out: str | None
    extents: tuple[int, ...]

    # The type of each of the `Gradients`, or None if it is not wanted.
    dx_dtype: str | None
    dweights_dtype: str | None
    dw_dtype: str | None
    dbias_dtype: str | None
    wants_dh: bool  # which has the type of h
    is_dw_transposed: bool  # it is (G, H, I), and not (G, I, H)

    # For adapters. A factor's gradient has that one's shape.
    scale_in: float = 1.0
    scale_out: float = 1.0
    da_in_dtype: str | None = None
    db_in_dtype: str | None = None
    da_out_dtype: str | None = None
    db_out_dtype: str | None = None

    def gradient_types(self, of_h: str) -> Gradients:
        """Returns the type of each gradient, or None if it is not wanted."""
        own = self.dx_dtype, self.dweights_dtype, self.dw_dtype, self.dbias_dtype
        of_factors = self.da_in_dtype, self.db_in_dtype, self.da_out_dtype, self.db_out_dtype
        return Gradients(*own, of_h if self.wants_dh else None, *of_factors)


class FirstGradientSpec(NamedTuple):
    """Holds all of the second half of the backward pass but its arrays."""

    precision: str | None
    backend: str
    dw_dtype: str | None  # None if it is not wanted
    dbias_dtype: str | None
    is_dw_transposed: bool  # it is (G, 2I, H), and not (G, H, 2I)
    half: int | None = None  # of dh's columns: 0 if the weights are only the gate, or 1 if only up


AnyLayerSpec = LayerSpec | GradientSpec


def activation_fields(source: Activation | AnyLayerSpec) -> tuple[Any, ...]:
    """Returns the fields of an activation, in the order that its class and both specs have them."""
    shape = source.function, source.gated, source.interleaved
    return *shape, source.alpha, source.limit, source.limit_after, source.shift


def activation_of(spec: AnyLayerSpec) -> Activation:
    """Returns the layer's activation, and so checks its fields."""
    return Activation(*activation_fields(spec))


def product_specs(spec: AnyLayerSpec) -> tuple[Spec, Spec]:
    """Returns the specs of the layer's first and second product, over the offsets of its sort."""
    k_in, n_in, k_out, n_out = spec.extents

    def product(names: str, format: str | None, k: int, n: int) -> Spec:
        op_b = TRANSPOSE if spec.trans_b and not format else 0
        own = sorted_spec(names, spec.precision, spec.backend)
        return own._replace(op_b=op_b, format=format, k=k, n=n)

    return (
        product("x w_in out bias_in expert_ids", spec.format_in, k_in, n_in),
        product("h w_out out bias_out expert_ids", spec.format_out, k_out, n_out),
    )


def adapter_spec(of_base: Spec, is_transposed: bool) -> Spec:
    """Returns the spec of a product with an adapter's factor, which may be stored transposed.

    Like a gradient, it is never in FP8 and may have widths that `hopper` does not take.
    """
    settings = precision_for_gradients(of_base.precision), backend_for_gradients(of_base.backend)
    return sorted_spec(of_base.names, *settings)._replace(op_b=TRANSPOSE if is_transposed else 0)


def sorted_spec(names: str, precision: str | None, backend: str) -> Spec:
    """Returns the spec of a product over offsets that our sort has made, and so need no check."""
    return Spec(names, Encoding.OFFSETS, precision=precision, backend=backend, clamps=True)
