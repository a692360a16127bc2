"""The plans of the two halves of a layer's backward pass. See activation_gradient.cu for its terms.

The first half needs h. The second makes the gradient of w_in, which is the largest, and so is best
allocated once h is gone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._arguments.layer_gradient import AdapterGradient, FirstGradientProblem, GradientProblem
from .._arrays.library import Call
from .._backends.common import passes
from .._backends.common.passes import BiasTiles, Routed
from .._backends.common.sorting import FEW_SLOTS
from .._core.layer import (
    FACTORS,
    FirstGradientArrays,
    FirstGradientSpec,
    GradientArrays,
    Gradients,
    GradientSpec,
)
from .._core.problem import round_up
from .._core.spec import backend_for_gradients
from .._cuda.device import Device
from .._cuda.stream import NO_ADDRESSES, Stream
from .arena import Arena, Buffer
from .checked import CheckedCall, Input, Output, dense_input
from .factors import factor_inputs, factor_rounding
from .planning import Launches, LaunchPlan, Temporaries
from .sorted_product import Slots, SortedProductPlan, keys_of, with_terms

# ---- The first half


class _Scratch(NamedTuple):
    """Holds the temporaries of the first half."""

    rows: Any  # each slot's row of dy, then that of x for an adapter, and at last its part of dx
    activated: Any  # which first holds t, if that has its type
    wide_t: Any
    dh: Any  # unless it is a result
    bias_dots: Any
    p: Any  # and q, as `AdapterGradient` has them
    q: Any
    factors: Any  # of the adapters, if they have to be rounded


def _has_last_pass(problem: GradientProblem) -> bool:
    """Returns whether the slots' parts of dx have yet to be added up, or cast."""
    return bool(problem.dx) and not (problem.is_sorted and problem.results.dx is problem.dtype)


def _arena(problem: GradientProblem, has_copy_of_dy: bool = True) -> Arena[_Scratch]:
    """Lays the temporaries out. Without a copy of dy, `activated` takes that one's place."""
    size, results = problem.dtype.size, problem.results
    dots = 0
    if problem.bias_type and results.dweights:
        dots = 8 * BiasTiles.of(problem.groups, problem.hidden, problem.dtype).tiles
    has_rows = not problem.is_sorted or _has_last_pass(problem)
    row_bytes, activated_bytes = problem.hidden * size if has_rows else 0, problem.inner * size
    if not has_copy_of_dy:
        row_bytes, activated_bytes = max(row_bytes, activated_bytes), 0
    return Arena(
        _Scratch(
            rows=Buffer(row_bytes),
            activated=Buffer(activated_bytes),
            wide_t=Buffer(problem.inner * 4 if problem.lacks_range else 0),
            dh=Buffer(problem.h_columns * size if problem.reads_dh and not results.dh else 0),
            bias_dots=Buffer(dots),
            p=Buffer(problem.rank * size),
            q=Buffer(problem.rank * size),
            factors=Buffer(0, sum(problem.wide_factors) * size),
        )
    )


class _AdapterPlan:
    """Goes back through one adapter. A product gathers if it is given an order, and has tokens."""

    def __init__(
        self, of: AdapterGradient, top_k: int, backend: str, device: Device | None
    ) -> None:
        own = top_k, 0, backend_for_gradients(backend), device
        self._plans = [each and SortedProductPlan(each, *own) for each in of]
        self.plans = [plan for plan in self._plans if plan]
        pairs = zip(self._plans, of, strict=True)
        self.token_readers = [plan for plan, each in pairs if plan and each and each.role]

    def prepare(self, may_gather: bool) -> tuple[Any, Callable[..., None]]:
        """Returns the launch that makes q, and that which makes the factors' gradients after it."""
        back, sum_da, forth, sum_db = (plan and plan.prepare(may_gather) for plan in self._plans)

        def of_factors(
            sizes: Slots, order: int, rows: int, d: int, a: int, p: int, q: int, da: int, db: int
        ) -> None:
            if sum_da:
                sum_da(sizes, order, rows, q, da)
            if forth:
                forth(sizes, order, rows, a, p)
            if sum_db:
                sum_db(sizes, order, p, d, db)

        return back, of_factors


class GradientPlan(LaunchPlan):
    """Goes from dy back to dh and dx.

    On the way it makes the gradients of the second product's arrays, and of both adapters.
    """

    def __init__(self, problem: GradientProblem, backend: str, device: Device | None) -> None:
        self._problem, self._device = problem, device
        settings = problem.top_k, problem.h_columns, backend, device
        self._t = problem.t and SortedProductPlan(problem.t, *settings)
        self._dw = problem.dw and SortedProductPlan(problem.dw, *settings)
        self._dx = problem.dx and SortedProductPlan(problem.dx, *settings)
        self._in = _AdapterPlan(problem.adapter_in, problem.top_k, backend, device)
        self._out = _AdapterPlan(problem.adapter_out, problem.top_k, backend, device)

        # One copy of dy serves all of its products, so they gather only if all can. So with x.
        readers = [self._t, None if problem.lacks_range else self._dw, *self._out.token_readers]
        self._may_gather = all(each.gathering_backend for each in readers if each)
        self._may_gather_x = all(each.gathering_backend for each in self._in.token_readers)
        if problem.is_sorted:
            self._may_gather = self._may_gather_x = False

    def backends(self, length: int) -> set[str]:
        plans = self._t, self._dw, self._dx, *self._in.plans, *self._out.plans
        return {name for plan in plans if plan for name in plan.backends(length)}

    def prepare(self) -> Launches:
        problem, device, may_gather = self._problem, self._device, self._may_gather
        assert device is not None
        dtype, weight, results = problem.dtype, problem.weights_type, problem.results
        groups, hidden, top_k = problem.groups, problem.hidden, problem.top_k
        arenas = {copies_dy: _arena(problem, copies_dy) for copies_dy in (False, True)}
        row_bytes, activated_bytes = hidden * dtype.size, problem.inner * dtype.size
        lacks_range, may_gather_x = problem.lacks_range, self._may_gather_x
        is_routed, slots_weight = not problem.is_sorted, None if problem.is_sorted else weight

        # Build the kernels for the gradients that are wanted.
        spread = passes.Spread(device, row_bytes) if is_routed else None
        round_factors = factor_rounding(device, dtype, problem.wide_factors)
        multiply_t = self._t and self._t.prepare(may_gather)
        multiply_dw = self._dw and self._dw.prepare(may_gather and not lacks_range)
        back_in, of_factors_in = self._in.prepare(may_gather_x)
        back_out, of_factors_out = self._out.prepare(may_gather)
        reads_activated = bool(problem.dw or results.da_out or results.db_out)
        reads_dy = multiply_t or (reads_activated and not lacks_range)
        spread_weighted = add_up = None
        if reads_activated and lacks_range and is_routed:
            spread_weighted = passes.SpreadWeighted(device, dtype, weight, hidden)
        of_bias, bias_tiles = None, 0
        if problem.bias_type and (results.dbias_out or results.dweights):
            shape = results.dbias_out or dtype, groups, hidden
            of_bias = passes.BiasGradient(device, dtype, *shape, slots_weight, problem.bias_type)
            bias_tiles = of_bias.cut.tiles if results.dweights else 0
        through_activation = passes.ActivationGradient(
            device,
            problem.activation,
            dtype,
            weight,
            results.dweights or weight,
            groups,
            problem.inner,
        )
        if self._dx:
            multiply_dx = self._dx.prepare()
        if _has_last_pass(problem):
            add_up = passes.SumSlots(device, dtype, dtype, results.dx, groups, hidden, top_k)

        def launch(
            slots: int, dy: int, w_out: int, w_in: int, bias_out: int, weights: int, h: int,
            order: int, places: int, offsets: int,
            a_in: int, b_in: int, a_out: int, b_out: int, x: int, narrow_in: int,
            w_up: int, dw_sum: int,
            dx: int, dweights: int, dw_out: int, dbias_out: int, dh: int,
            da_in: int, db_in: int, da_out: int, db_out: int, stream: Stream,
        ) -> None:  # fmt: skip
            gathers = may_gather and slots > FEW_SLOTS
            copies_dy = lacks_range or not gathers
            _memory, scratch = arenas[copies_dy].borrow(stream, slots)
            activated = scratch.activated if copies_dy else scratch.rows
            routing, sizes = Routed(order, places, offsets), Slots(stream, slots, offsets)
            dh = dh or (scratch.dh if dx or da_in or db_in else 0)
            if round_factors:
                factors = a_in, b_in, a_out, b_out
                a_in, b_in, a_out, b_out = round_factors.launch(stream, factors, scratch.factors)

            # Give each slot its token's row of dy, unless the products fetch that themselves.
            gather_by, slots_dy = order, dy
            if spread and not gathers:
                gather_by, slots_dy = 0, scratch.rows
                if reads_dy:
                    spread.launch(stream, dy, places, slots, top_k, slots_dy)

            # Go back through the second product and its bias, and then through the activation.
            t, dots = 0, scratch.bias_dots if bias_tiles else 0
            if of_bias:
                of_bias.launch(
                    stream, slots, dy, routing, dbias_out, top_k, weights, bias_out, dots
                )
            if multiply_t:
                t = scratch.wide_t if lacks_range else activated
                if back_out:
                    back_out(sizes, gather_by, slots_dy, b_out, scratch.q)
                multiply_t(sizes, gather_by, slots_dy, w_out, t, 0, back_out and (scratch.q, a_out))
            if multiply_t or reads_activated:
                outputs = activated if reads_activated else 0, dh, dweights
                inputs = h, t, weights, routing
                through_activation.launch(stream, slots, *inputs, *outputs, dots, bias_tiles)

            # Make the gradients of w_out and of its adapter.
            if reads_activated:
                if not copies_dy:
                    end = activated + round_up(slots * activated_bytes, 128)
                    stream.idle = range(end, scratch.rows + slots * row_bytes)
                if spread_weighted:
                    gather_by, slots_dy = 0, scratch.rows
                    spread_weighted.launch(stream, dy, weights, places, slots, top_k, slots_dy)
                if multiply_dw:
                    multiply_dw(sizes, gather_by, activated, slots_dy, dw_out or dw_sum)
                if da_out and (lacks_range or not multiply_t):  # or q is there already
                    back_out(sizes, gather_by, slots_dy, b_out, scratch.q)
                operands = gather_by, activated, slots_dy, a_out
                of_factors_out(sizes, *operands, scratch.p, scratch.q, da_out, db_out)
                stream.idle = NO_ADDRESSES

            # Make the gradients of the first adapter, and of x.
            if back_in:
                back_in(sizes, 0, dh, b_in, scratch.q)
            if da_in or db_in:
                gather_by, slots_x = order, x
                if spread and da_in and not (may_gather_x and slots > FEW_SLOTS):
                    gather_by, slots_x = 0, scratch.rows
                    spread.launch(stream, x, places, slots, top_k, slots_x)
                operands = gather_by, slots_x, dh, a_in
                of_factors_in(sizes, *operands, narrow_in, scratch.q, da_in, db_in)
            if dx:
                stacks, parts = (w_in, w_up) if w_up else w_in, scratch.rows if add_up else dx
                multiply_dx(sizes, 0, dh, stacks, parts, 0, back_in and (scratch.q, a_in))
            if add_up:
                add_up.launch(stream, scratch.rows, 0, routing, slots // top_k, dx)

        return Launches.always(launch)


def _routing_inputs(views: GradientArrays | FirstGradientArrays) -> list[Input | None]:
    sort = [view and dense_input(view) for view in (views.order, views.places)]
    return [*sort, dense_input(views.offsets, free_axis=None)]


def checked_call(
    call: Call, problem: GradientProblem, views: GradientArrays, spec: GradientSpec
) -> CheckedCall:
    """Describes the first half. Its length is its number of slots."""
    bias = dense_input(views.bias_out, problem.bias_type.name, None) if problem.bias_type else None
    factors, weights = [getattr(views, name) for name in FACTORS], views.expert_weights
    inputs = [
        dense_input(views.dy),
        Input(views.w_out.pointer),
        Input(views.w_in.pointer),
        bias,
        weights and dense_input(weights, problem.weights_type.name),
        dense_input(views.h),
        *_routing_inputs(views),
        *factor_inputs(views, problem.wide_factors).values(),
        views.x and dense_input(views.x, problem.dtype.name),
        views.narrow_in and dense_input(views.narrow_in),
        views.w_up and Input(views.w_up.pointer),
        views.dw_sum and Input(views.dw_sum.pointer),
    ]
    shapes = Gradients(
        dx=views.dy.shape,
        dweights=weights and weights.shape,
        dw_out=problem.dw and problem.dw.product.out.shape,
        dbias_out=(problem.groups, problem.hidden),
        dh=views.h.shape,
        **{f"d{name}": x and x.shape for name, x in zip(FACTORS, factors, strict=True)},
    )
    are_ragged = [name in ("dx", "dweights", "dh") for name in Gradients._fields]
    outputs = [
        dtype and Output(shape, dtype, is_ragged)
        for shape, dtype, is_ragged in zip(shapes, problem.results, are_ragged, strict=True)
    ]
    shape = problem.groups, problem.hidden, problem.inner, problem.top_k, problem.is_sorted
    types = problem.dtype, problem.weights_type, problem.bias_type, problem.wide_factors
    return CheckedCall(
        call,
        (GradientPlan, call.device, spec, shape, types, keys_of(problem.products, spec.backend)),
        partial(GradientPlan, problem, spec.backend),
        views.h.shape[0],
        inputs,
        outputs,
        arithmetic=call.library.arithmetic(problem.dtype, spec.precision),
        precision=spec.precision,
        shortest=1,
        temporaries=lambda: Temporaries(_arena(problem), with_terms(problem.products)),
    )


# ---- The second half


class _FirstScratch(NamedTuple):
    """Holds the temporary of the second half."""

    rows: Any  # each slot's row of x


def _first_arena(problem: FirstGradientProblem) -> Arena[_FirstScratch]:
    has_rows = problem.dw and not problem.is_sorted
    return Arena(_FirstScratch(Buffer(problem.hidden * problem.dtype.size if has_rows else 0)))


class FirstGradientPlan(LaunchPlan):
    """Makes the gradients of the first product's weights and bias from dh."""

    def __init__(self, problem: FirstGradientProblem, backend: str, device: Device | None) -> None:
        self._problem, self._device = problem, device
        settings = problem.top_k, problem.h_columns, backend, device
        self._dw = problem.dw and SortedProductPlan(problem.dw, *settings)

    def backends(self, length: int) -> set[str]:
        return self._dw.backends(length) if self._dw else set()

    def prepare(self) -> Launches:
        problem, device = self._problem, self._device
        assert device is not None
        dtype, top_k, arena = problem.dtype, problem.top_k, _first_arena(problem)
        is_sorted, dh_start = problem.is_sorted, problem.dh_start
        if self._dw:
            may_gather = bool(self._dw.gathering_backend) and not is_sorted
            spread = passes.Spread(device, problem.hidden * dtype.size)
            multiply = self._dw.prepare(may_gather)
        if problem.dbias_type:
            shape = problem.dbias_type, problem.groups, problem.h_columns
            of_bias = passes.BiasGradient(device, dtype, *shape)

        def launch(
            slots: int, x: int, dh: int, order: int, places: int, offsets: int, dw_sum: int,
            dw_in: int, dbias_in: int, stream: Stream,
        ) -> None:  # fmt: skip
            if dbias_in:
                of_bias.launch(stream, slots, dh, Routed(order, places, offsets), dbias_in)
            if not (dw_in := dw_in or dw_sum):
                return
            sizes, dh = Slots(stream, slots, offsets), dh + dh_start
            if is_sorted or (may_gather and slots > FEW_SLOTS):
                return multiply(sizes, order, x, dh, dw_in)
            _memory, scratch = arena.borrow(stream, slots)
            spread.launch(stream, x, places, slots, top_k, scratch.rows)
            multiply(sizes, 0, scratch.rows, dh, dw_in)

        return Launches.always(launch)


def checked_first_call(
    call: Call, problem: FirstGradientProblem, views: FirstGradientArrays, spec: FirstGradientSpec
) -> CheckedCall:
    """Describes the second half. Its length is its number of slots."""
    product, dtype = problem.dw and problem.dw.product, problem.dtype
    bias_shape = problem.groups, problem.h_columns
    rows = dense_input(views.x, dtype.name), dense_input(views.dh)
    outputs = [
        Output(product.out.shape, product.out.dtype) if product and spec.dw_dtype else None,
        Output(bias_shape, problem.dbias_type) if problem.dbias_type else None,
    ]
    shape = problem.groups, problem.hidden, problem.h_columns, problem.top_k, problem.is_sorted
    return CheckedCall(
        call,
        (
            FirstGradientPlan,
            call.device,
            spec,
            shape,
            dtype,
            keys_of([problem.dw] if problem.dw else [], spec.backend),
        ),
        partial(FirstGradientPlan, problem, spec.backend),
        views.dh.shape[0],
        [*rows, *_routing_inputs(views), views.dw_sum and Input(views.dw_sum.pointer)],
        outputs,
        arithmetic=call.library.arithmetic(dtype, spec.precision),
        precision=spec.precision,
        shortest=1,
        temporaries=lambda: Temporaries(_first_arena(problem), [product] if product else []),
    )
