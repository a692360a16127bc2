"""The plan of a layer's backward pass, as `Down` and `Up` in _ops/routed.py state it.

It takes 16-bit layers without biases. The terms are explained in activation_gradient.cu.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._arguments import operands
from .._arguments.routed import Layer, sorted_product, stack_shape, temporary
from .._arrays.library import Call, Work
from .._arrays.namespaces import namespace_of
from .._backends import select
from .._backends.common import passes
from .._backends.common.passes import Routed
from .._backends.hopper import fused
from .._core.activation import Activation
from .._core.dtypes import FLOAT16, FLOAT32, DType, name_of
from .._core.problem import Form, View
from .._core.spec import TRANSPOSE, Spec, backend_for_gradients, precision_for_gradients
from .._cuda import driver
from .._cuda.device import probe
from .._cuda.stream import Stream
from . import cache, ragged
from .layer import ANY_SLOTS
from .passes import among, can_compute, can_move, read


def _is_by_columns(w: View) -> bool:
    """Its gradient is then too, or autograd would copy that."""
    return len(w.shape) == 3 and w.strides[1] == w.dtype.size != w.strides[2]


class _Product:
    """Of sorted rows and another array. With a `top_k`, it may gather them from the tokens."""

    def __init__(
        self,
        call: Call,
        rows: View,
        other: View,
        spec: Spec,
        groups: int,
        top_k: int,
        side: int = 0,
    ) -> None:
        """The rows are the operand on that `side`."""
        self._step, device = -1 if side else 1, probe(call.device)
        a, b = (rows, other)[:: self._step]
        product = sorted_product(call, a, b, None, spec, groups=groups)
        self._plan = ragged.plan_for(call, product, spec.backend)
        product = replace(product, gathered="ab"[side], top_k=top_k)
        gathers = top_k and select.gathers(product, device, spec.backend)
        self.gathering = fused.prepare(product, device) if gathers else None

    def run(
        self, stream: Stream, slots: int, offsets: int, order: int, rows: int, other: int, y: int
    ) -> None:
        """With an `order`, the `rows` are the tokens."""
        arguments: Any = slots, *(rows, other)[:: self._step], y, 0, offsets, 0, 1.0, 0.0, stream
        if self.gathering and order:
            self.gathering.fused(order, 0, *arguments)
        else:
            self._plan.launch_for(slots)(*arguments)


class _Plan:
    def __init__(
        self, call: Call, layer: Layer, views: Sequence[View], wanted: Sequence[bool]
    ) -> None:
        (x, weights, w_in, w_out), activation = views, layer.activation
        assert isinstance(activation, Activation)
        groups, hidden, columns = stack_shape(w_in, "", layer.spec_in)
        inner, dtype, device = columns // (1 + activation.gated), x.dtype, probe(call.device)
        self._groups, self._top_k = groups, weights.shape[1]
        lacks_range = dtype is FLOAT16
        self._row_bytes, self._a_bytes = hidden * dtype.size, inner * dtype.size
        self._t_bytes = inner * FLOAT32.size if lacks_range else 0  # otherwise `a` replaces it
        rows, a, dh = (temporary(call, (ANY_SLOTS, n), dtype) for n in (hidden, inner, columns))
        top_k = self._top_k if fused.pays_to_gather(Form.K, columns) else 0

        def changed(spec: Spec, result: DType = dtype, **fields: Any) -> Spec:
            return spec._replace(
                out_dtype=result.name,
                precision=precision_for_gradients(spec.precision),
                backend=backend_for_gradients(spec.backend),
                **fields,
            )

        def of_rows(dy: View, w: View, spec: Spec, top_k: int, result: DType) -> _Product:
            spec = changed(spec, result, op_b=spec.op_b ^ TRANSPOSE)
            return _Product(call, dy, w, spec, groups, top_k)

        def of_weights(other: View, w: View, spec: Spec, top_k: int, side: int) -> _Product:
            side ^= spec.op_b & TRANSPOSE ^ _is_by_columns(w)
            spec = changed(spec, op_a=TRANSPOSE, op_b=0)
            return _Product(call, rows, other, spec, groups, top_k, side)

        self._t = self._dx = self._dw_in = self._dw_out = self._weigh_dy = None
        if any(wanted[:3]):
            self._t = of_rows(rows, w_out, layer.spec_out, top_k, FLOAT32 if lacks_range else dtype)
        if wanted[0]:
            self._dx = of_rows(dh, w_in, layer.spec_in, 0, dtype)
        if wanted[2]:
            self._dw_in = of_weights(dh, w_in, layer.spec_in, top_k, 0)
        if wanted[3]:
            self._dw_out = of_weights(a, w_out, layer.spec_out, 0 if lacks_range else top_k, 1)
        if wanted[3] and lacks_range:
            self._weigh_dy = passes.SpreadWeighted(device, dtype, weights.dtype, hidden)
        of_tokens = self._t, self._dw_in, None if lacks_range else self._dw_out
        self._gathers = all(product.gathering for product in of_tokens if product)
        self._spread = passes.Spread(device, hidden * dtype.size)
        self._middle = passes.ActivationGradient(
            device, activation, dtype, weights.dtype, weights.dtype, inner
        )
        self._sum = passes.Sum(device, dtype, dtype, dtype, groups, hidden)

    def up_to_dx(
        self, inputs: Sequence[int], tokens: int, results: list[int], stream: Stream
    ) -> None:
        (dy, h, *routing, _, weights, w_in, w_out), (dx, dweights, dw_out, dh) = inputs, results
        slots, routed = tokens * self._top_k, Routed(*routing)
        padded = slots + 7 & -8  # so that each part starts on a 16-byte boundary
        nbytes = padded * (self._row_bytes + self._a_bytes + self._t_bytes)
        _memory, rows = stream.owner.intermediate(nbytes, stream)
        a, sizes = rows + padded * self._row_bytes, (stream, slots, routed.offsets)
        t = a + padded * self._a_bytes if self._t_bytes else a

        if not (order := self._order(routed, slots)):
            self._spread.run(stream, dy, routed.places, slots, self._top_k, rows)
        slots_dy = dy if order else rows
        if self._t:
            self._t.run(*sizes, order, slots_dy, w_out, t)
        middle = [h, t if self._t else 0, weights, routed.order, routed.offsets]
        self._middle.run(stream, middle, self._groups, slots, [dw_out and a, dh, dweights])
        if self._weigh_dy:
            self._weigh_dy.run(stream, dy, weights, routed.places, slots, self._top_k, rows)
            order, slots_dy = 0, rows
        if self._dw_out:
            self._dw_out.run(*sizes, order, slots_dy, a, dw_out)
        if self._dx:
            self._dx.run(*sizes, 0, dh, w_in, rows)
            self._sum.run(stream, rows, 0, routed, tokens, self._top_k, dx)

    def dw_in(self, inputs: Sequence[int], tokens: int, results: list[int], stream: Stream) -> None:
        assert self._dw_in
        dh, *routing, x = inputs
        slots, routed = tokens * self._top_k, Routed(*routing)
        if not (order := self._order(routed, slots)):
            _memory, rows = stream.owner.intermediate(slots * self._row_bytes, stream)
            self._spread.run(stream, x, routed.places, slots, self._top_k, rows)
            x = rows
        self._dw_in.run(stream, slots, routed.offsets, order, x, dh, *results)

    def _order(self, routed: Routed, slots: int) -> int:
        """Null unless the products gather."""
        return routed.order if self._gathers and slots > passes.FEW_SLOTS else 0


def takes(layer: Layer, dy: Any, kept: Sequence[Any]) -> bool:
    ns, specs = namespace_of(dy), ((layer.w_in, layer.spec_in), (layer.w_out, layer.spec_out))
    return (
        layer.bias_in is layer.bias_out is None
        and dy.dtype.itemsize == 2
        and all(spec.format or name_of(w.dtype) == layer.dtype for w, spec in specs)
        and can_compute(ns, dy, layer.x, layer.weights)
        and can_move(ns, layer.w_in, layer.w_out, *kept)
    )


def run(layer: Layer, dy: Any, kept: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, ...]:
    """`kept` are h and the routing. `wanted` is about x, the slots' weights, w_in and w_out.

    Returns:
        The gradients of x, the weights and w_out, and a function that gives that of w_in. That is
        the largest, and so is best allocated once h is gone. Each that is not wanted is None.
    """
    call, views = read(dy, *kept, layer.x, layer.weights)
    views += (operands.read(call, w, "An array") for w in (layer.w_in, layer.w_out))
    x, weights, *matrices = differentiable = views[-4:]
    layouts = ((w.shape, w.strides, w.pointer & 15) for w in matrices)
    key = layer[7:], call.device, weights.dtype, weights.shape[1], tuple(wanted), *layouts
    if (plan := cache.find(key)) is None:
        with driver.context(call.device):
            cache.add(key, plan := _Plan(call, layer, differentiable, wanted))

    likes = x, weights, matrices[1], views[1]
    needed = wanted[0], wanted[1], wanted[3], wanted[0] or wanted[2]
    dx, dweights, dw_out, dh = _made(
        call,
        [like if is_so else None for like, is_so in zip(likes, needed, strict=True)],
        partial(plan.up_to_dx, [view.pointer for view in views], x.shape[0]),
    )
    arrays = dh, *(view.array for view in views[2:6])
    return dx, dweights, dw_out, partial(_last, plan, matrices[0], arrays) if wanted[2] else None


def _last(plan: _Plan, w_in: View, arrays: Sequence[Any]) -> Any:
    call, views = read(*arrays)
    work = partial(plan.dw_in, [view.pointer for view in views], views[-1].shape[0])
    return _made(call, [w_in], work)[0]


def _made(call: Call, likes: Sequence[View | None], work: Work) -> list[Any]:
    """New arrays with the layouts of those that are given."""
    stored = [x.transposed() if _is_by_columns(x) else x for x in likes if x]
    results = call.library.results(
        [x.shape for x in stored], [x.dtype for x in stored], call.device
    )
    arrays = call.run(results, lambda pointers, stream: work(among(pointers, likes, 0), stream))
    pairs = zip(among(arrays, likes, None), likes, strict=True)
    return [y.mT if like and _is_by_columns(like) else y for y, like in pairs]
