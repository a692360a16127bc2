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
    adapter_spec,
    product_specs,
    sorted_spec,
)
from .._core.problem import View
from .._core.spec import TRANSPOSE, Spec
from . import operands, options, routed
from .layer import (
    as_multiplied,
    check_adapters,
    check_offsets,
    first_shape,
    first_stacks,
    read_all,
    real_type,
    weights_type,
)
from .routed import SortedProduct

_REASON = "the forward pass has made it so"


class AdapterGradient(NamedTuple):
    """Holds the products that go back through `scale * rows @ a @ b`, or None for those not needed.

    `d` is the gradient of that term.
    """

    back: SortedProduct | None  # q = scale * d @ b.T
    da: SortedProduct | None  # rows.T @ q
    forth: SortedProduct | None  # p = scale * rows @ a, unless the forward pass has kept it
    db: SortedProduct | None  # p.T @ d


NO_ADAPTER = AdapterGradient(None, None, None, None)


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
    is_sorted: bool  # the rows came so, and have no weights
    results: Gradients  # the type of each that is wanted
    t: SortedProduct | None  # dy @ w_out.T
    dw: SortedProduct | None
    dx: SortedProduct | None
    adapter_in: AdapterGradient
    adapter_out: AdapterGradient
    rank: int  # the larger of theirs
    wide_factors: tuple[int, ...]  # as in the `LayerProblem`

    @property
    def products(self) -> list[SortedProduct]:
        every = self.t, self.dw, self.dx, *self.adapter_in, *self.adapter_out
        return [each for each in every if each]

    @property
    def reads_dh(self) -> bool:
        return bool(self.results.dx or self.results.da_in or self.results.db_in)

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
    is_sorted: bool
    dw: SortedProduct | None
    dh_start: int  # in bytes, of the columns that `dw` reads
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
    check_offsets(views.offsets, groups)
    if (views.order is None) != (views.places is None) or (views.order is None and top_k != 1):
        raise TypeError("Only rows that came sorted may lack their order and places.")
    for name, shape in ("order", (count * top_k,)), ("places", (count, top_k)):
        if view := getattr(views, name):
            routed.require_shape(view, name, shape, _REASON)
            operands.check_type_among(view.dtype.name, name, ("int32",))
    return count * top_k


def _outer_sums(
    call: Call, groups: int, rows: tuple[View, View], of_tokens: int | None, is_transposed: bool,
    spec: Spec, dtype: DType | None, added_to: View | None = None,
) -> SortedProduct | None:  # fmt: skip
    """Returns the sum over each group of the outer products of two kinds of sorted `rows`.

    `of_tokens` is the place among those of any that are tokens' rows. It is None if it has no
    `dtype`, and is not `added_to` anything.
    """
    if added_to and dtype:
        raise ValueError("A gradient is either a result, or is added to dw_sum.")
    if (dtype := FLOAT32 if added_to else dtype) is None:
        return None
    own = sorted_spec("a b out bias offsets", spec.precision, spec.backend)
    own = own._replace(op_a=TRANSPOSE, out_dtype=dtype.name)
    a, b = rows[::-1] if is_transposed else rows
    role = None if of_tokens is None else "ab"[of_tokens ^ is_transposed]
    product = routed.sorted_product(call, groups, own, a, b, None, added_to, float(bool(added_to)))
    return SortedProduct(product, role, is_transposed)


class _Projection(NamedTuple):
    """Describes one of the layer's two products to its backward pass."""

    spec: Spec
    stacks: list[View]  # of its weights
    rows: View  # that it has multiplied
    d: View  # the gradient of its result
    has_tokens_as_rows: bool  # and otherwise as `d`
    a: View | None
    b: View | None
    scale: float


def _back_through(
    call: Call, of: _Projection, is_transposed: bool, result: DType | None,
    of_factors: tuple[DType | None, DType | None],
) -> tuple[SortedProduct | None, AdapterGradient]:  # fmt: skip
    """Returns the products for the gradient of a projection's rows, and of its adapter's factors.

    The types are those of the gradients, with None for one that is not needed.
    """
    groups, (da, db) = of.stacks[0].shape[0], of_factors
    role_of_d = None if of.has_tokens_as_rows else "a"
    own = of.spec._replace(op_b=of.spec.op_b ^ TRANSPOSE, out_dtype=result.name if result else None)
    if len(of.stacks) == 1:
        main = SortedProduct(
            routed.sorted_product(call, groups, own, of.d, of.stacks[0]), role_of_d
        )
    else:
        half = routed.half_of_columns(of.d, 0)
        of_each = [routed.sorted_product(call, groups, own, half, each) for each in of.stacks]
        main = routed.on_two_stacks(of_each, of.d, of_each[0].out)
    if of.a is None or of.b is None:
        return main if result else None, NO_ADAPTER

    factors, own = (of.b, of.a), adapter_spec(of.spec, is_transposed)
    back, term = routed.adapter_products(
        call, main.product, of.spec, factors, not is_transposed, of.scale
    )
    forth = routed.sorted_product(call, groups, own._replace(alpha=of.scale), of.rows, of.a)
    narrow = routed.temporary(call, back.out.shape, of.d.dtype)
    places = (0, None) if of.has_tokens_as_rows else (None, 1)
    return main._replace(term=term) if result else None, AdapterGradient(
        SortedProduct(back, role_of_d) if result or da else None,
        _outer_sums(call, groups, (of.rows, narrow), places[0], is_transposed, own, da),
        # The second adapter's p has to carry the slots' weights, which the forward pass's lacks.
        SortedProduct(forth) if db and not of.has_tokens_as_rows else None,
        _outer_sums(call, groups, (narrow, of.d), places[1], is_transposed, own, db),
    )


def parse(
    arrays: Sequence[Any], spec: GradientSpec
) -> tuple[Call, GradientProblem, GradientArrays]:
    """Checks the first half, and returns it with the views of its arrays."""
    options.check_settings(spec.precision, spec.backend)
    call, found = read_all(arrays, GradientArrays._fields)
    views, (spec_in, spec_out) = GradientArrays(*found), product_specs(spec)
    dy, weights, dtype = views.dy, views.expert_weights, BY_NAME[real_type(views.dy, "dy")]
    groups, inner, hidden = routed.stack_shape(views.w_out, "w_out", spec_out)
    h_columns, top_k = inner * (1 + spec.gated), weights.shape[-1] if weights else 1
    slots = _check_routing(views, dy, groups, top_k)
    if (weights is None) != (views.order is None):
        raise TypeError("Only rows that came sorted may lack expert_weights, and those must.")
    tokens = weights.shape[:-1] if weights else (slots,)
    routed.require_shape(dy, "dy", (*tokens, hidden), _REASON)
    routed.require_shape(views.h, "h", (slots, h_columns), _REASON)
    routed.require_shape(views.bias_out, "bias_out", (groups, hidden), _REASON)
    operands.check_type_among(views.h.dtype.name, "h", (dtype.name,))
    if first_shape(views, spec) != (groups, hidden, h_columns):
        raise ValueError(f"w_in has shape {views.w_in.shape}, which does not fit w_out.")
    check_adapters(views, spec)
    read, wide_factors = as_multiplied(call, views, dtype.name)
    routed.require_shape(views.x, "x", dy.shape, _REASON)
    results = Gradients._make(map(_result_type, spec.gradient_types(dtype.name)))
    _check_sources(views, results)

    def rows(columns: int) -> View:
        return routed.sorted_rows(call, slots, columns, dtype)

    adapter_in, adapter_out = (read.a_in, read.b_in), (read.a_out, read.b_out)
    first = _Projection(
        spec_in,
        first_stacks(views),
        rows(hidden),
        rows(h_columns),
        True,
        *adapter_in,
        spec.scale_in,
    )
    second = _Projection(
        spec_out, [views.w_out], rows(inner), rows(hidden), False, *adapter_out, spec.scale_out
    )
    type_of_t = None
    if results.dx or results.dweights or results.dh or results.da_in or results.db_in:
        type_of_t = FLOAT32 if dtype is FLOAT16 else dtype
    t, of_out = _back_through(
        call, second, spec.trans_b, type_of_t, (results.da_out, results.db_out)
    )
    dx, of_in = _back_through(
        call, first, spec.trans_b, results.dx and dtype, (results.da_in, results.db_in)
    )
    ranks = [a.shape[1 if spec.trans_b else 2] for a in (views.a_in, views.a_out) if a]
    if views.a_in and views.narrow_in:
        routed.require_shape(views.narrow_in, "narrow_in", (slots, ranks[0]), _REASON)
        operands.check_type_among(views.narrow_in.dtype.name, "narrow_in", (dtype.name,))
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
        weights is None,
        results,
        t,
        _outer_sums(
            call,
            groups,
            (second.rows, second.d),
            1,
            spec.is_dw_transposed,
            spec_out,
            results.dw_out,
            views.dw_sum,
        ),
        dx,
        of_in,
        of_out,
        max(ranks, default=0),
        wide_factors,
    )
    return call, problem, views


def _check_sources(views: GradientArrays, results: Gradients) -> None:
    """Raises for a gradient that is asked for without the array that it is made from."""
    needs = {
        "expert_weights": results.dweights,
        "bias_out": results.dbias_out,
        "a_in": results.da_in or results.db_in,
        "x": results.da_in or results.db_in,
        "narrow_in": results.db_in,
        "a_out": results.da_out or results.db_out,
    }
    for name, is_needed in needs.items():
        if is_needed and getattr(views, name) is None:
            raise ValueError(f"A gradient that needs {name} is asked for, but there is no {name}.")


def parse_first(
    arrays: Sequence[Any], spec: FirstGradientSpec
) -> tuple[Call, FirstGradientProblem, FirstGradientArrays]:
    """Checks the second half, and returns it with the views of its arrays."""
    options.check_settings(spec.precision, spec.backend)
    call, found = read_all(arrays, FirstGradientArrays._fields)
    views = FirstGradientArrays(*found)
    for name, rank in ("dh", 2), ("places", 2), ("offsets", 1):
        if view := getattr(views, name):
            operands.check_rank(view, name, rank)
    real_type(views.x, "x")
    groups, top_k = views.offsets.shape[0] - 1, views.places.shape[1] if views.places else 1
    slots, dtype = _check_routing(views, views.x, groups, top_k), BY_NAME[real_type(views.dh, "dh")]
    hidden, h_columns = views.x.shape[-1], views.dh.shape[1]
    routed.require_shape(views.dh, "dh", (slots, h_columns), _REASON)

    x, dh = (routed.sorted_rows(call, slots, columns, dtype) for columns in (hidden, h_columns))
    if spec.half is not None:
        if spec.half not in (0, 1):
            raise ValueError(f"half is {spec.half}, but must be 0 or 1.")
        dh = routed.half_of_columns(dh, spec.half)
    own, dw_type = sorted_spec("", spec.precision, spec.backend), _result_type(spec.dw_dtype)
    dw = _outer_sums(call, groups, (x, dh), 0, spec.is_dw_transposed, own, dw_type, views.dw_sum)
    shape = groups, hidden, h_columns, top_k, views.order is None
    problem = FirstGradientProblem(dtype, *shape, dw, dh.pointer, _result_type(spec.dbias_dtype))
    return call, problem, views
