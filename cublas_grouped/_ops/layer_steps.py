"""The two steps that a layer of experts is made of, in the array library's own functions.

Each is a ragged product between passes over its rows. It states its own gradient. That of a
framework would add with atomics, and would keep a row of the input's width for each slot.
"""

from typing import Any, NamedTuple

from .._arrays.namespaces import Namespace, namespace_of
from .._core.activation import Activation
from .._core.dtypes import BY_NAME, accumulator, name_of
from .._core.spec import TRANSPOSE, Spec, backend_for_gradients, precision_for_gradients
from .._core.tracing import is_compiling
from .._runtime import passes
from .activation import activate
from .operation import Arrays, Operand, Saved
from .ragged import RAGGED
from .routing import Routing
from .rule import ADDEND, LEFT, RIGHT
from .step import Apply

_WEIGHTS = 3  # of the slots, among the arrays of `Down`


class _Needed(NamedTuple):
    """Says which results of activation_gradient.cu the wanted gradients need."""

    activated: bool
    dh: bool
    dots: bool


def _routing_in(arrays: Arrays) -> Routing:
    """Returns the routing that a step's arrays end with."""
    return Routing(*arrays[-len(Routing._fields) :])


class Up:
    """Goes from each token's row to its slots' products, sorted.

    Its arrays are a, b and the bias.
    """

    def forward(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any:
        (a, b, bias, *_), routing = arrays, _routing_in(arrays)
        rows = routing.spread(namespace_of(a), a)
        return apply(RAGGED, (rows, b, bias, routing.offsets, None), spec)[0]

    def kept(self, a: Any) -> Any:
        return a

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        a, routing, wanted = saved.arrays[LEFT], _routing_in(saved.arrays), saved.wanted
        ns, narrow_dy = namespace_of(a), saved.framework.cast(dy, a.dtype)  # float32 is slower
        da = db = None
        if wanted[RIGHT]:  # The sorted rows are made again, and freed at once.
            if is_compiling():  # abs changes no value, but the forward pass's rows would be kept
                routing = routing._replace(order=abs(routing.order))
            db = _gradient(RIGHT, narrow_dy, routing.spread(ns, a), routing, saved)
        if wanted[LEFT]:
            slots, dtype = (
                _gradient(LEFT, narrow_dy, a, routing, saved),
                saved.operands[LEFT].gradient_dtype,
            )
            da = routing.summed(ns, slots, None, _accumulator(a), name_of(dtype))
        return [da, db, _sums(dy, routing, saved) if wanted[ADDEND] else None]


class Down(NamedTuple):
    """Goes from the sorted `h` to each token's sum.

    Its arrays are h, b, the bias and the slots' weights.
    """

    activation: Activation
    dtype: str  # of the product's operands, and of the result
    sum_dtype: str

    def forward(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any:
        (h, b, bias, weights, *_), routing = arrays, _routing_in(arrays)
        ns = namespace_of(h)
        rows = ns.cast(activate(ns, self.activation, h)[0], self.dtype)
        (slots,) = apply(RAGGED, (rows, b, bias, routing.offsets, None), spec)
        return routing.summed(ns, slots, weights, self.sum_dtype, self.dtype)

    def kept(self, h: Any) -> Any:
        return namespace_of(h).cast(h, self.dtype)

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        """Returns the gradients of h, b, the bias and the slots' weights.

        A slot adds `weight * (a @ b + bias)`. With `t = dy @ b.T`, the weight's gradient is `t · a
        + dy · bias`, so the slots' products are not needed again.
        """
        framework, arrays, operands, wanted = (
            saved.framework,
            saved.arrays,
            saved.operands,
            saved.wanted,
        )
        (h, _, bias, weights, *_), routing = arrays, _routing_in(arrays)
        ns, wide = namespace_of(h), self.sum_dtype
        dy = routing.spread(ns, dy)
        t = self._unweighted(dy, h, routing, saved) if wanted[LEFT] or wanted[_WEIGHTS] else None
        needed = _Needed(wanted[RIGHT], wanted[LEFT], wanted[_WEIGHTS])
        activated, dh, dots = self._through_activation(ns, h, t, weights, routing, needed)
        del t
        db = dbias = weighted_dy = None
        if wanted[ADDEND] or (wanted[RIGHT] and self._lacks_range()):
            weighted_dy = ns.multiply(dy, self._column(ns, weights, routing))
        if wanted[RIGHT]:
            factor = ns.cast(weighted_dy, self.dtype) if self._lacks_range() else dy
            db = _gradient(RIGHT, factor, activated, routing, saved)
        if wanted[LEFT]:
            dh = framework.cast(dh, operands[LEFT].dtype)
        if wanted[ADDEND]:
            dbias = _sums(weighted_dy, routing, saved)
        if wanted[_WEIGHTS] and bias is not None:  # a slot in no group has no bias either
            of_bias = ns.cast(_dots(dy, bias, routing, saved), wide)
            dots = dots + routing.unsorted(ns, of_bias)[:, :, 0]
        return [dh, db, dbias, framework.cast(dots, weights.dtype) if wanted[_WEIGHTS] else None]

    def _lacks_range(self) -> bool:
        """Returns whether `t` has to be in float32, and dy has to carry the slots' weights in place
        of `a`.

        _kernels/activation_gradient.cu has the reasons.
        """
        return self.dtype == "float16"

    def _unweighted(self, dy: Any, h: Any, routing: Routing, saved: Saved) -> Any:
        """Returns `t`, which is the gradient of `a` before the slots' weights."""
        if not self._lacks_range():
            return _gradient(LEFT, dy, h, routing, saved)
        spec = saved.spec._replace(
            op_b=saved.spec.op_b ^ TRANSPOSE,
            out_dtype="float32",
            precision=precision_for_gradients(saved.spec.precision),
            backend=backend_for_gradients(saved.spec.backend),
        )
        arrays = dy, saved.arrays[RIGHT], None, routing.offsets, None
        return saved.framework.apply(RAGGED, arrays, spec)[0]

    def _column(self, ns: Namespace, weights: Any, routing: Routing) -> Any:
        return routing.sorted(ns, routing.masked(ns, ns.cast(weights, self.sum_dtype)))

    def _through_activation(
        self, ns: Namespace, h: Any, t: Any, weights: Any, routing: Routing, needed: _Needed
    ) -> list[Any]:
        """Returns those that are `needed` of the three results of activation_gradient.cu."""
        if any(needed) and passes.can_compute(ns, h, weights, h if t is None else t):
            arrays = h, t, weights, routing
            return passes.activation_gradient(self.activation, *arrays, self.sum_dtype, needed)
        column = self._column(ns, weights, routing)
        a, gradient_of_h = activate(ns, self.activation, ns.cast(h, self.sum_dtype))
        dots = None
        if needed.dots:
            dots = routing.unsorted(ns, ns.multiply(t, a).sum(1)[:, None])[:, :, 0]
            dots = routing.masked(ns, dots)
        activated = None
        if needed.activated:
            activated = ns.cast(a if self._lacks_range() else a * column, self.dtype)
        return [activated, gradient_of_h(ns.multiply(t, column)) if needed.dh else None, dots]


def _accumulator(x: Any) -> str:
    return accumulator(BY_NAME[name_of(x.dtype)]).name


def _gradient(side: int, dy: Any, rows: Any, routing: Routing, saved: Saved) -> Any:
    """Returns the gradient of one operand of the sorted product.

    For the left one, `rows` only lends its type.
    """
    values = rows, saved.arrays[RIGHT], None, routing.offsets, None
    described = Operand(rows.shape, rows.dtype), saved.operands[RIGHT]
    sides = side == LEFT, side == RIGHT, False
    return RAGGED.gradients([dy], Saved(saved.framework, values, described, sides, saved.spec))[
        side
    ]


def _sums(rows: Any, routing: Routing, saved: Saved) -> Any:
    """Returns the sum of each group's sorted rows, which is the bias's gradient."""
    return RAGGED.bias_gradient(
        rows, saved._replace(arrays=(None, None, None, routing.offsets, None)), (2, 3)
    )


def _dots(rows: Any, vectors: Any, routing: Routing, saved: Saved) -> Any:
    """Returns the dot product of each sorted row with its group's vector, as a column."""
    settings = _accumulator(rows), "highest", backend_for_gradients(saved.spec.backend)
    spec = Spec(saved.spec.names, saved.spec.encoding, 0, 0, 1.0, *settings, clamps=True)
    arrays = rows, vectors[:, :, None], None, routing.offsets, None
    return saved.framework.apply(RAGGED, arrays, spec)[0]
