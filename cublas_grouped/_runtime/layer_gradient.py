"""The plans of the two halves of a layer's backward pass. See activation_gradient.cu for its terms.

The first half needs h. The second makes the gradient of w_in, which is the largest, and so is best
allocated once h is gone.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._arguments.layer_gradient import FirstGradientProblem, GradientProblem, TokenProduct
from .._arrays.library import Call
from .._backends import routed
from .._backends.common import passes
from .._backends.common.passes import BiasTiles, Routed
from .._backends.common.sorting import FEW_SLOTS
from .._core.layer import (
    FirstGradientArrays,
    FirstGradientSpec,
    GradientArrays,
    Gradients,
    GradientSpec,
)
from .._core.problem import Product
from .._cuda.device import Device
from .._cuda.stream import Stream
from . import ragged
from .arena import Arena, Buffer
from .checked import CheckedCall, Input, Output, dense_input
from .planning import Launches, LaunchPlan, Temporaries


class _TokenProductPlan:
    """Multiplies each slot's row of some tokens, which are gathered or have been copied."""

    def __init__(
        self, of: TokenProduct, top_k: int, h_columns: int, backend: str, device: Device | None
    ) -> None:
        self.on_copies = ragged.RaggedPlan(of.product, backend, device)
        self._gathering = replace(of.product, gathered=of.role, top_k=top_k)
        self.gathering_backend = device and routed.gathering_backend(
            self._gathering, h_columns, device, backend
        )

    def prepare(self, device: Device, may_gather: bool) -> Any:
        """Returns its launch. With an `order` that takes the tokens, and else their sorted rows."""
        on_copies, are_left = self.on_copies.shared_launches(), self._gathering.gathered == "a"
        if may_gather and self.gathering_backend:
            on_tokens = routed.prepare_fused(self.gathering_backend, self._gathering, device)

        def launch(
            stream: Stream, slots: int, offsets: int, order: int, rows: int, other: int, y: int
        ) -> None:
            a, b = (rows, other) if are_left else (other, rows)
            arguments: Any = slots, a, b, y, 0, offsets, 0, 1.0, 0.0, stream
            if order:
                on_tokens.fused(order, 0, *arguments)
            else:
                on_copies.for_length(slots)(*arguments)

        return launch


def _keys(products: Sequence[Product | None], backend: str) -> tuple[object, ...]:
    return tuple(product and ragged.key_of(product, backend) for product in products)


# ---- The first half


class _Scratch(NamedTuple):
    """Holds the temporaries of the first half."""

    rows: Any  # each slot's row of dy, and later its part of dx
    activated: Any  # which first holds t, if that has its type
    wide_t: Any
    dh: Any  # unless it is a result
    bias_dots: Any


def _arena(problem: GradientProblem) -> Arena[_Scratch]:
    size, results = problem.dtype.size, problem.results
    dots = 0
    if problem.bias_type and results.dweights:
        dots = 8 * BiasTiles.of(problem.groups, problem.hidden, problem.dtype).tiles
    return Arena(
        _Scratch(
            rows=Buffer(problem.hidden * size),
            activated=Buffer(problem.inner * size),
            wide_t=Buffer(problem.inner * 4 if problem.lacks_range else 0),
            dh=Buffer(problem.h_columns * size if results.dx and not results.dh else 0),
            bias_dots=Buffer(dots),
        )
    )


class GradientPlan(LaunchPlan):
    """Goes from dy back to dh and dx, and makes the gradients of the second product's arrays."""

    def __init__(self, problem: GradientProblem, backend: str, device: Device | None) -> None:
        self._problem, self._device = problem, device
        settings = problem.top_k, problem.h_columns, backend, device
        self._t = problem.t and _TokenProductPlan(problem.t, *settings)
        self._dw = problem.dw and _TokenProductPlan(problem.dw, *settings)
        self._dx = ragged.RaggedPlan(problem.dx, backend, device) if problem.dx else None

        # One copy of dy serves both of its products, so they gather only if both can.
        readers = [self._t, None if problem.lacks_range else self._dw]
        self._may_gather = all(each.gathering_backend for each in readers if each)

    def backends(self, length: int) -> set[str]:
        plans = [*(x.on_copies for x in (self._t, self._dw) if x), *filter(None, [self._dx])]
        return {name for plan in plans for name in plan.backends(length)}

    def prepare(self) -> Launches:
        problem, device, may_gather = self._problem, self._device, self._may_gather
        assert device is not None
        dtype, weight, results = problem.dtype, problem.weights_type, problem.results
        groups, hidden, top_k, arena = (
            problem.groups,
            problem.hidden,
            problem.top_k,
            _arena(problem),
        )
        lacks_range = problem.lacks_range

        # Build the kernels for the gradients that are wanted.
        spread = passes.Spread(device, hidden * dtype.size)
        multiply_t = self._t and self._t.prepare(device, may_gather)
        multiply_dw = self._dw and self._dw.prepare(device, may_gather and not lacks_range)
        reads_dy = multiply_t or (multiply_dw and not lacks_range)
        if multiply_dw and lacks_range:
            spread_weighted = passes.SpreadWeighted(device, dtype, weight, hidden)
        of_bias, bias_tiles = None, 0
        if problem.bias_type and (results.dbias_out or results.dweights):
            shape = results.dbias_out or dtype, groups, hidden
            of_bias = passes.BiasGradient(device, dtype, *shape, weight, problem.bias_type)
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
            multiply_dx = self._dx.shared_launches()
            add_up = passes.SumSlots(device, dtype, dtype, results.dx, groups, hidden)

        def launch(
            slots: int, dy: int, w_out: int, w_in: int, bias_out: int, weights: int, h: int,
            order: int, places: int, offsets: int,
            dx: int, dweights: int, dw_out: int, dbias_out: int, dh: int, stream: Stream,
        ) -> None:  # fmt: skip
            _memory, scratch = arena.borrow(stream, slots)
            routing, sizes = Routed(order, places, offsets), (stream, slots, offsets)
            dh = dh or (dx and scratch.dh)

            # Give each slot its token's row of dy, unless the products fetch that themselves.
            gather_by, slots_dy = order, dy
            if not (may_gather and slots > FEW_SLOTS):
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
                t = scratch.wide_t if lacks_range else scratch.activated
                multiply_t(*sizes, gather_by, slots_dy, w_out, t)
            if multiply_t or multiply_dw:
                outputs = dw_out and scratch.activated, dh, dweights
                inputs = h, t, weights, routing
                through_activation.launch(stream, slots, *inputs, *outputs, dots, bias_tiles)

            # Make the gradients of w_out and of x.
            if multiply_dw:
                if lacks_range:
                    gather_by, slots_dy = 0, scratch.rows
                    spread_weighted.launch(stream, dy, weights, places, slots, top_k, slots_dy)
                multiply_dw(*sizes, gather_by, slots_dy, scratch.activated, dw_out)
            if dx:
                rest = 0, offsets, 0, 1.0, 0.0, stream
                multiply_dx.for_length(slots)(slots, dh, w_in, scratch.rows, *rest)
                add_up.launch(stream, scratch.rows, 0, routing, slots // top_k, top_k, dx)

        return Launches.always(launch)


def _routing_inputs(views: GradientArrays | FirstGradientArrays) -> list[Input]:
    fixed = dense_input(views.offsets, free_axis=None)
    return [dense_input(views.order), dense_input(views.places), fixed]


def checked_call(
    call: Call, problem: GradientProblem, views: GradientArrays, spec: GradientSpec
) -> CheckedCall:
    """Describes the first half. Its length is its number of slots."""
    bias = problem.bias_type and dense_input(views.bias_out, problem.bias_type.name, None)
    inputs = GradientArrays(
        dense_input(views.dy),
        Input(views.w_out.pointer),
        Input(views.w_in.pointer),
        bias,
        dense_input(views.expert_weights, problem.weights_type.name),
        dense_input(views.h),
        *_routing_inputs(views),
    )
    shapes = Gradients(
        dx=views.dy.shape,
        dweights=views.expert_weights.shape,
        dw_out=problem.dw and problem.dw.product.out.shape,
        dbias_out=(problem.groups, problem.hidden),
        dh=views.h.shape,
    )
    are_ragged = Gradients(dx=True, dweights=True, dw_out=False, dbias_out=False, dh=True)
    outputs = [
        dtype and Output(shape, dtype, is_ragged)
        for shape, dtype, is_ragged in zip(shapes, problem.results, are_ragged, strict=True)
    ]
    products = problem.t and problem.t.product, problem.dw and problem.dw.product, problem.dx
    shape = problem.groups, problem.hidden, problem.inner, problem.top_k
    types = problem.dtype, problem.weights_type, problem.bias_type
    return CheckedCall(
        call,
        (GradientPlan, call.device, spec, shape, types, *_keys(products, spec.backend)),
        partial(GradientPlan, problem, spec.backend),
        views.h.shape[0],
        inputs,
        outputs,
        arithmetic=call.library.arithmetic(problem.dtype, spec.precision),
        precision=spec.precision,
        shortest=1,
        temporaries=lambda: Temporaries(_arena(problem), list(filter(None, products))),
    )


# ---- The second half


class _FirstScratch(NamedTuple):
    """Holds the temporary of the second half."""

    rows: Any  # each slot's row of x


def _first_arena(problem: FirstGradientProblem) -> Arena[_FirstScratch]:
    return Arena(_FirstScratch(Buffer(problem.hidden * problem.dtype.size if problem.dw else 0)))


class FirstGradientPlan(LaunchPlan):
    """Makes the gradients of the first product's weights and bias from dh."""

    def __init__(self, problem: FirstGradientProblem, backend: str, device: Device | None) -> None:
        self._problem, self._device = problem, device
        settings = problem.top_k, problem.h_columns, backend, device
        self._dw = problem.dw and _TokenProductPlan(problem.dw, *settings)

    def backends(self, length: int) -> set[str]:
        return self._dw.on_copies.backends(length) if self._dw else set()

    def prepare(self) -> Launches:
        problem, device = self._problem, self._device
        assert device is not None
        dtype, top_k, arena = problem.dtype, problem.top_k, _first_arena(problem)
        if self._dw:
            may_gather = bool(self._dw.gathering_backend)
            spread = passes.Spread(device, problem.hidden * dtype.size)
            multiply = self._dw.prepare(device, may_gather)
        if problem.dbias_type:
            shape = problem.dbias_type, problem.groups, problem.h_columns
            of_bias = passes.BiasGradient(device, dtype, *shape)

        def launch(
            slots: int, x: int, dh: int, order: int, places: int, offsets: int,
            dw_in: int, dbias_in: int, stream: Stream,
        ) -> None:  # fmt: skip
            if dbias_in:
                of_bias.launch(stream, slots, dh, Routed(order, places, offsets), dbias_in)
            if not dw_in:
                return
            if may_gather and slots > FEW_SLOTS:
                return multiply(stream, slots, offsets, order, x, dh, dw_in)  # type: ignore[no-any-return]
            _memory, scratch = arena.borrow(stream, slots)
            spread.launch(stream, x, places, slots, top_k, scratch.rows)
            multiply(stream, slots, offsets, 0, scratch.rows, dh, dw_in)

        return Launches.always(launch)


def checked_first_call(
    call: Call, problem: FirstGradientProblem, views: FirstGradientArrays, spec: FirstGradientSpec
) -> CheckedCall:
    """Describes the second half. Its length is its number of slots."""
    product, dtype = problem.dw and problem.dw.product, problem.dtype
    bias_shape = problem.groups, problem.h_columns
    outputs = [
        Output(product.out.shape, product.out.dtype) if product else None,
        Output(bias_shape, problem.dbias_type) if problem.dbias_type else None,
    ]
    shape = problem.groups, problem.hidden, problem.h_columns, problem.top_k
    return CheckedCall(
        call,
        (FirstGradientPlan, call.device, spec, shape, dtype, *_keys([product], spec.backend)),
        partial(FirstGradientPlan, problem, spec.backend),
        views.dh.shape[0],
        [dense_input(views.x, dtype.name), dense_input(views.dh), *_routing_inputs(views)],
        outputs,
        arithmetic=call.library.arithmetic(dtype, spec.precision),
        precision=spec.precision,
        shortest=1,
        temporaries=lambda: Temporaries(_first_arena(problem), [product] if product else []),
    )
