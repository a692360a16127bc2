"""Products of rows that pick their matrix, and the layer of experts that is made of two.

Each step is a ragged product between passes of the array library. It states its own gradient. That
of a framework would add with atomics, and would keep a row of the input's width for each slot.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._arguments.routed import Layer
from .._arrays.namespaces import namespace_of
from .._core.activation import NAMED, Activation
from .._core.dtypes import BY_NAME, accumulator, name_of
from .._core.spec import Spec
from .activation import activate
from .operation import Arrays, Operand
from .ragged import RAGGED
from .routing import Routing, route
from .rule import ADDEND, LEFT, RIGHT, backend_for_gradients
from .step import Apply, Saved, Step

Compose = Callable[[Step, Arrays, Spec], Any]  # runs a step such that it can be differentiated
_WEIGHTS = 3  # of the slots, among the arrays of `Down`


def layer(compose: Compose, call: Layer) -> Any:
    """`call` has been `prepared`."""
    ns, activation = namespace_of(call.x), call.activation
    routing = route(ns, call.ids, call.w_in.shape[0], call.first_expert)
    h = compose(Up(), (call.x, call.w_in, call.bias_in, *routing), call.spec_in)
    if not isinstance(activation, Activation):
        h, activation = call.activated(h), NAMED["identity"]
    arrays = h, call.w_out, call.bias_out, call.weights, *routing
    return compose(Down(activation, call.dtype, call.sum_dtype), arrays, call.spec_out)


class Up:
    """From each token's row to its slots' products, sorted. Its arrays are a, b and the bias."""

    def run(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any:
        (a, b, bias), routing = arrays[:3], Routing(*arrays[3:])
        rows = routing.spread(namespace_of(a), a)
        return apply(RAGGED, (rows, b, bias, routing.offsets, None), spec)[0]

    def kept(self, a: Any) -> Any:
        return a

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        a, routing, cast = saved.arrays[LEFT], Routing(*saved.arrays[3:]), saved.framework.cast
        ns = namespace_of(a)
        da, db = _spread_gradients(cast(dy, a.dtype), saved)  # float32 would slow them down
        if da is not None:
            total = routing.unsorted(ns, da).sum(1, dtype=getattr(ns.xp, _accumulator(a)))
            da = cast(total, a.dtype)
        return [da, db, _sums(dy, routing, saved) if saved.wanted[ADDEND] else None]


class Gather(Up):
    """`gather_matmul`: each row has one slot, and the results are in the rows' order."""

    def run(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any:
        y = super().run(apply, arrays, spec)
        return Routing(*arrays[3:]).restored(namespace_of(y), y)

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        ns, routing = namespace_of(dy), Routing(*saved.arrays[3:])
        dy = routing.spread(ns, dy)
        da, db = _spread_gradients(dy, saved)
        dbias = _sums(dy, routing, saved) if saved.wanted[ADDEND] else None
        return [da if da is None else routing.restored(ns, da), db, dbias]


class Down(NamedTuple):
    """From the sorted `h` to each token's sum. Its arrays are h, b, the bias and the weights."""

    activation: Activation
    dtype: str  # of the product's operands, and of the result
    sum_dtype: str

    def run(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any:
        (h, b, bias, weights), routing = arrays[:4], Routing(*arrays[4:])
        ns = namespace_of(h)
        rows = ns.cast(activate(ns, self.activation, h)[0], self.dtype)
        (slots,) = apply(RAGGED, (rows, b, bias, routing.offsets, None), spec)
        weights = routing.masked(ns, ns.cast(weights, self.sum_dtype))
        total = ns.multiply(routing.unsorted(ns, slots), weights[:, :, None]).sum(1)
        return ns.cast(total, self.dtype)

    def kept(self, h: Any) -> Any:
        return namespace_of(h).cast(h, self.dtype)

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        """A slot adds `weight * (a @ b + bias)`. With `t = dy @ b.T`, the weight's gradient is
        `t · a + dy · bias`, so the slots' products are not needed again."""
        framework, arrays, operands, wanted, spec = saved
        (h, b, bias, weights), routing = arrays[:4], Routing(*arrays[4:])
        ns, wide = namespace_of(h), self.sum_dtype
        dy = routing.spread(ns, dy)
        column = routing.sorted(ns, routing.masked(ns, ns.cast(weights, wide)))
        a, gradient_of_h = activate(ns, self.activation, ns.cast(h, wide))

        weighted = ns.cast(a * column, self.dtype) if wanted[RIGHT] else None
        values = weighted, b, None, routing.offsets, None
        described = Operand(a.shape, h.dtype), *operands[1:]
        needed = wanted[LEFT] or wanted[_WEIGHTS], wanted[RIGHT], False
        t, db = RAGGED.gradients(framework, [dy], values, described, needed, spec)[:2]
        dh = dbias = dweights = None
        if wanted[LEFT]:
            dh = framework.cast(gradient_of_h(ns.multiply(t, column)), operands[LEFT].dtype)
        if wanted[ADDEND]:
            dbias = _sums(ns.multiply(dy, column), routing, saved)
        if wanted[_WEIGHTS]:
            dots = ns.multiply(t, a).sum(1)[:, None]
            if bias is not None:
                dots = dots + ns.cast(_dots(dy, bias, routing, saved), wide)
            dweights = routing.masked(ns, routing.unsorted(ns, dots)[:, :, 0])
            dweights = framework.cast(dweights, weights.dtype)
        return [dh, db, dbias, dweights]


def _accumulator(x: Any) -> str:
    return accumulator(BY_NAME[name_of(x.dtype)]).name


def _spread_gradients(dy: Any, saved: Saved) -> list[Any]:
    """Of the sorted rows, which are made again, and of the matrices."""
    framework, arrays, operands, wanted, spec = saved
    a, b, routing = arrays[LEFT], arrays[RIGHT], Routing(*arrays[3:])
    rows = None
    if wanted[RIGHT]:  # abs changes no value, but torch.compile would keep the forward pass's rows
        rows = routing._replace(order=abs(routing.order)).spread(namespace_of(a), a)
    values = rows, b, None, routing.offsets, None
    described = Operand(a.shape, a.dtype), operands[RIGHT]
    return RAGGED.gradients(framework, [dy], values, described, (*wanted[:2], False), spec)[:2]


def _sums(rows: Any, routing: Routing, saved: Saved) -> Any:
    """Of each group's sorted rows, as the bias's gradient."""
    values, bias = (None, None, None, routing.offsets, None), saved.operands[ADDEND]
    return RAGGED.bias_gradient(saved.framework, rows, values, (2, 3), bias, saved.spec)


def _dots(rows: Any, vectors: Any, routing: Routing, saved: Saved) -> Any:
    """Of each sorted row with its group's vector, as a column."""
    settings = _accumulator(rows), "highest", backend_for_gradients(saved.spec.backend)
    spec = Spec(saved.spec.names, saved.spec.encoding, 0, 0, 1.0, *settings, clamps=True)
    arrays = rows, vectors[:, :, None], None, routing.offsets, None
    return saved.framework.apply(RAGGED, arrays, spec)[0]
