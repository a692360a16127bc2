"""The plan of a layer's forward pass: its sort, its two products, its activation and its sum."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._arguments.layer import LayerProblem
from .._arrays.library import Call
from .._backends import routed
from .._backends.common import passes, rows
from .._backends.common.passes import Routed
from .._backends.common.ragged_launch import Weights
from .._backends.common.sorting import FEW_SLOTS, Sort
from .._core.dtypes import INT32, UINT8
from .._core.layer import LayerArrays, LayerSpec
from .._core.problem import View
from .._core.spec import backend_for_gradients
from .._cuda.device import Device
from .._cuda.stream import Stream
from .arena import INDICES, SORT_WORKSPACE, Arena, Buffer, offsets_of
from .checked import CheckedCall, Input, Output, dense_input
from .factors import factor_inputs, factor_rounding
from .planning import Description, Launches, LaunchPlan, Temporaries
from .sorted_product import Slots, SortedProductPlan, keys_of, with_terms


class _Scratch(NamedTuple):
    """Holds the temporaries of one forward pass."""

    rows: Any  # each slot's row of x, which the slot's result then replaces
    activated: Any
    sums: Any  # of the first product, if the activation is a pass of its own
    narrow: Any  # an adapter's rows
    factors: Any  # of the adapters, if they have to be rounded
    order: Any
    places: Any
    offsets: Any
    workspace: Any


def _has_last_pass(layer: LayerProblem) -> bool:
    """Returns whether the slots' results have yet to be added up, or rounded."""
    return layer.ids_type is not None or layer.down.out.dtype is not layer.up.operand


def _arena(layer: LayerProblem, stores_sums: bool) -> Arena[_Scratch]:
    up, down = layer.up, layer.down
    row_bytes, activated_bytes = layer.hidden * down.out.dtype.size, layer.inner * up.operand.size
    if not _has_last_pass(layer):
        row_bytes = 0
    if up.is_fp8:  # whose scales and gaps may outweigh a few columns
        rounded_bytes = layer.hidden * up.operand.size
        row_bytes = max(row_bytes, rounded_bytes, rows.scratch_bytes(1, layer.hidden))
        activated_bytes = max(activated_bytes, rows.scratch_bytes(1, layer.inner))
    sums = Buffer(layer.h_columns * up.out.dtype.size if stores_sums else 0)
    routing = INDICES, INDICES, offsets_of(up.groups), SORT_WORKSPACE
    if layer.ids_type is None:
        routing = Buffer(), Buffer(), Buffer(), Buffer()
    rank = max((x.low_rank.shape[1] for x in (up, down) if x.low_rank), default=0)
    narrow = Buffer(rank * up.operand.size)
    factors = Buffer(0, sum(layer.wide_factors) * up.operand.size)
    by_slot = Buffer(row_bytes), Buffer(activated_bytes), sums, narrow
    return Arena(_Scratch(*by_slot, factors, *routing))


class LayerPlan(LaunchPlan):
    """Decides what the first product fuses, which may depend on the number of slots."""

    def __init__(self, layer: LayerProblem, backend: str, device: Device | None) -> None:
        self._layer, self._device = layer, device
        settings = layer.top_k, 0, backend, device
        self._up = SortedProductPlan(layer.first, *settings, ("x", "w_in"))
        self._down = SortedProductPlan(layer.second, *settings, ("h", "w_out"))
        settings = layer.top_k, 0, backend_for_gradients(backend), device
        self._narrow_in = layer.narrow_in and SortedProductPlan(layer.narrow_in, *settings)
        self._narrow_out = layer.narrow_out and SortedProductPlan(layer.narrow_out, *settings)
        self._fusion = routed.Fusion()
        if device and layer.activation and layer.has_work:
            self._fusion = routed.for_layer(layer.up, layer.down, layer.activation, device, backend)
        has_plain_reader = self._narrow_in and not self._narrow_in.gathering_backend
        if layer.ids_type is None or has_plain_reader:
            self._fusion = self._fusion._replace(gathers=False)

    def _activates(self, slots: int) -> bool:
        """Returns whether the first product applies the activation."""
        return slots <= self._fusion.most_slots

    def _gathers(self, slots: int) -> bool:
        """Returns whether it also reads the tokens themselves.

        A few are copied as they are sorted.
        """
        return self._fusion.gathers and FEW_SLOTS < slots <= self._fusion.most_slots

    def backends(self, length: int) -> set[str]:
        first = {self._fusion.backend} if self._activates(length) else self._up.backends(length)
        others = filter(None, [self._down, self._narrow_in, self._narrow_out])
        return first.union(*(plan.backends(length) for plan in others))

    def describe(self, length: int) -> Description:
        up, down = self._up.describe(length), self._down.describe(length)
        before = [] if self._gathers(length) else ["x is copied for each slot, sorted by expert"]
        how = "a pass of its own" if self._layer.activation else "a function, and so unfused"
        between = [f"h is stored for the activation, which is {how}"]
        if self._activates(length):
            up, between = replace(up, backend=self._fusion.backend), []
        if fp8_rows := self._fusion.fp8_rows:
            up = replace(up, copies=[])
            before = [f"x is {fp8_rows.value} to e4m3 for each slot, sorted by expert"]
        if fp8_rows is routed.Fp8Rows.QUANTIZED:
            down = replace(down, copies=[])

        after = ["each slot's result is stored for the weighted sum"]
        if self._layer.ids_type is None:
            before = [f"rows is {fp8_rows.value} to e4m3"] if fp8_rows else []
            after = ["the result is stored before it is rounded"] * _has_last_pass(self._layer)
        calls = [f"w_in: {call}" for call in up.cublas_calls]
        calls += [f"w_out: {call}" for call in down.cublas_calls]
        return Description(
            up.backend,
            down.refused | up.refused,
            [*before, *up.copies, *between, *down.copies, *after],
            up.reads_back or down.reads_back,
            [f"{down.backend}, for w_out"] * (down.backend != up.backend),
            calls,
            frozenset(self.backends(length)),
        )

    def prepare(self) -> Launches:
        layer, device, fusion = self._layer, self._device, self._fusion
        assert device and layer.activation
        top_k, first_expert, hidden, inner = (
            layer.top_k,
            layer.first_expert,
            layer.hidden,
            layer.inner,
        )
        groups, dtype, slot_type = layer.up.groups, layer.up.operand, layer.down.out.dtype
        arenas = {activates: _arena(layer, not activates) for activates in (False, True)}
        activates_at, gathers_at = self._activates, self._gathers

        # Build the kernels that any number of slots may need.
        sort = layer.ids_type and Sort(device, layer.ids_type, groups, hidden * dtype.size)
        quantizes, to_fp8 = fusion.fp8_rows is routed.Fp8Rows.QUANTIZED, None
        if fusion.fp8_rows:
            to_fp8 = rows.Converter(device, dtype, UINT8 if quantizes else dtype)
        activating = replace(layer.up, activation=layer.activation, top_k=top_k, is_fp8=quantizes)
        if fusion.most_slots >= 0:
            up_on_rows = routed.prepare_fused(fusion.backend, activating, device)
        if fusion.gathers:
            gathering = replace(activating, gathered="a")
            up_on_tokens = routed.prepare_fused(fusion.backend, gathering, device)
        if fusion.most_slots < math.inf:
            up_alone = self._up.prepare()
            activate = passes.Activate(device, layer.activation, dtype, inner)
        if quantizes:
            scaled_down = routed.prepare_fused(fusion.backend, layer.down, device)
        else:
            down = self._down.prepare()
        round_factors = factor_rounding(device, dtype, layer.wide_factors)
        narrow_in = self._narrow_in and self._narrow_in.prepare(fusion.gathers)
        narrow_out = self._narrow_out and self._narrow_out.prepare()
        add_up = None
        if _has_last_pass(layer):
            types = slot_type, layer.weights_type, dtype
            add_up = passes.SumSlots(device, *types, groups, hidden, top_k)

        def rows_at(pointer: int, count: int) -> View:
            return View.contiguous(True, pointer, (count, hidden), dtype, device.index)

        def launch(
            slots: int, x: int, w_in: Weights, w_out: int, bias_in: int, bias_out: int,
            a_in: int, b_in: int, a_out: int, b_out: int, ids: int, weights: int,
            w_up: int, given_offsets: int,
            y: int, h: int, order: int, places: int, offsets: int, kept_narrow: int, stream: Stream,
        ) -> None:  # fmt: skip
            tokens, activates, gathers = slots // top_k, activates_at(slots), gathers_at(slots)
            _memory, scratch = arenas[activates].borrow(stream, slots)
            if not sort:
                offsets = given_offsets
            elif not h:  # nothing is kept for a backward pass
                order, places, offsets = scratch.order, scratch.places, scratch.offsets
            routing, rest = Routed(order, places, offsets), (offsets, 0, 1.0, 0.0, stream)
            sizes = Slots(stream, slots, offsets)
            if w_up:
                w_in = w_in, w_up  # type: ignore[assignment]
            if round_factors:
                factors = a_in, b_in, a_out, b_out
                a_in, b_in, a_out, b_out = round_factors.launch(stream, factors, scratch.factors)

            # Sort the slots, and give each its token's row unless the product fetches that itself.
            sorted_x, activated = scratch.rows if sort or to_fp8 else x, scratch.activated
            if sort:
                copies = 0 if gathers or to_fp8 else sorted_x
                sort.launch(
                    stream, ids, first_expert, slots, routing, scratch.workspace, x, top_k, copies
                )
            if quantizes:
                sorted_x = rows.scaled_at(sorted_x, slots, hidden, device.index)
                activated = rows.scaled_at(activated, slots, inner, device.index)
            if to_fp8:
                target: Any = sorted_x if quantizes else rows_at(sorted_x, slots)
                to_fp8.launch(stream, rows_at(x, tokens), target, places, top_k)

            # Multiply by w_in, and activate.
            gather_by, left, term = order if gathers else 0, x if gathers else sorted_x, None
            if narrow_in:
                narrow = kept_narrow or scratch.narrow
                narrow_in(sizes, gather_by, left, a_in, narrow)
                term = narrow, b_in
            if activates:
                up = up_on_tokens if gathers else up_on_rows
                up.fused(gather_by, h, term, slots, left, w_in, activated, bias_in, *rest)
            else:
                up_alone(sizes, 0, left, w_in, scratch.sums, bias_in, term)
                activate.launch(stream, scratch.sums, slots, activated, h)

            # Multiply by w_out, and add up each token's slots.
            if narrow_out:
                narrow_out(sizes, 0, activated, a_out, scratch.narrow)
            results = scratch.rows if add_up else y
            if quantizes:
                scaled_down.launch(slots, activated, w_out, results, bias_out, *rest)
            else:
                term = (scratch.narrow, b_out) if narrow_out else None
                down(sizes, 0, activated, w_out, results, bias_out, term)
            if add_up:
                add_up.launch(stream, results, weights, routing, tokens, y)

        return Launches.always(launch)


def _temporaries(layer: LayerProblem) -> Temporaries:
    assert layer.activation is not None
    stores_sums = not routed.is_always_activated(layer.up, layer.activation)
    return Temporaries(_arena(layer, stores_sums), with_terms(layer.products))


def checked_call(
    call: Call, layer: LayerProblem, views: LayerArrays, spec: LayerSpec
) -> CheckedCall:
    """Describes a forward pass. Its length is its number of slots."""
    up, down, dtype = layer.up, layer.down, layer.up.operand
    tokens = math.prod(views.x.shape[:-1])
    slots, weights = tokens * layer.top_k, views.expert_weights

    def of_bias(given: View | None, used: View | None) -> Input | None:
        if given is None or used is None:
            return None
        copy_as = None if given.dtype is used.dtype else used.dtype.name
        return Input(given.pointer, alignment=given.dtype.size, copy_as=copy_as)

    inputs = LayerArrays(
        x=dense_input(views.x, dtype.name),
        w_in=Input(views.w_in.pointer),
        w_out=Input(views.w_out.pointer),
        bias_in=of_bias(views.bias_in, up.bias),
        bias_out=of_bias(views.bias_out, down.bias),
        **factor_inputs(views, layer.wide_factors),
        expert_ids=views.expert_ids and dense_input(views.expert_ids),
        expert_weights=weights and dense_input(weights, layer.weights_type.name),
        w_up=views.w_up and Input(views.w_up.pointer),
        offsets=views.offsets and dense_input(views.offsets, free_axis=None),
    )
    narrow = Output((slots, up.low_rank.shape[1]), dtype, is_ragged=True) if up.low_rank else None
    sort = [
        Output((slots,), INT32, is_ragged=True),
        Output((tokens, layer.top_k), INT32, is_ragged=True),
        Output((up.groups + 1,), INT32),
    ]
    h = Output((slots, layer.h_columns), dtype, is_ragged=True)
    kept = [h, *(x if layer.ids_type else None for x in sort), narrow]
    routing = layer.top_k, layer.first_expert, layer.ids_type, layer.weights_type
    products = keys_of(layer.products, spec.backend)
    return CheckedCall(
        call,
        (LayerPlan, layer.activation, routing, layer.wide_factors, products),
        partial(LayerPlan, layer, spec.backend),
        slots,
        inputs,
        [Output(views.x.shape, dtype, is_ragged=True), *(x if spec.keeps else None for x in kept)],
        arithmetic=up.arithmetic,
        precision=spec.precision,
        shortest=1,
        temporaries=partial(_temporaries, layer),
    )
