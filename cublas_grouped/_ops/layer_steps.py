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
from .low_rank import Adapter, Factors
from .operation import Arrays, Operand, Saved
from .ragged import RAGGED
from .routing import Routing
from .rule import ADDEND, LEFT, RIGHT
from .step import Apply

_WEIGHTS = 3  # of the slots, among the arrays of `Down`
_UP_FACTORS, _DOWN_FACTORS = 3, 4  # where an adapter's start among the arrays of each step


class _Needed(NamedTuple):
    """Says which results of activation_gradient.cu the wanted gradients need."""

    activated: bool
    dh: bool
    dots: bool


def _routing_in(arrays: Arrays) -> Routing:
    """Returns the routing that a step's arrays end with."""
    return Routing(*arrays[-len(Routing._fields) :])


def _factors_in(values: Arrays, first: int) -> Factors:
    """Returns the two values from that place on, which are about an adapter's factors."""
    return Factors(values[first], values[first + 1])


def _wanted_factors(saved: Saved, first: int) -> Factors:
    """Returns the `Operand` of each factor whose gradient is wanted, and None for any other."""
    return Factors(*[saved.operands[i] if saved.wanted[i] else None for i in (first, first + 1)])


def _product(
    apply: Apply, rows: Any, arrays: Arrays, first_factor: int, adapter: Adapter, spec: Spec
) -> Any:
    """Returns a step's product of sorted rows, with its bias and its adapter's term."""
    offsets, factors = _routing_in(arrays).offsets, _factors_in(arrays, first_factor)
    (y,) = apply(RAGGED, (rows, arrays[RIGHT], arrays[ADDEND], offsets, None), spec)
    return y if factors.a is None else y + adapter.term(apply, rows, factors, offsets, spec)


def _with_adapter(gradient: Any, dy: Any, first_factor: int, adapter: Adapter, saved: Saved) -> Any:
    """Returns the gradient of a product's sorted rows, with its adapter's part added."""
    if (factors := _factors_in(saved.arrays, first_factor)).a is None:
        return gradient
    rest = _routing_in(saved.arrays).offsets, saved.spec, gradient.dtype
    return gradient + adapter.rows_gradient(saved.framework.apply, dy, factors, *rest)


def _of_factors(rows: Any, dy: Any, first_factor: int, adapter: Adapter, saved: Saved) -> Factors:
    factors, offsets = _factors_in(saved.arrays, first_factor), _routing_in(saved.arrays).offsets
    wanted = _wanted_factors(saved, first_factor)
    return adapter.gradients(saved.framework, rows, dy, factors, offsets, saved.spec, wanted)


class Stack(NamedTuple):
    """Holds one of the one or two stacks of weights that the first product has."""

    weights: Any
    half: int | None  # of h's columns, as `FirstGradientSpec` has it

    @classmethod
    def all_of(cls, w_in: Any, w_up: Any) -> list["Stack"]:
        return [cls(w_in, None)] if w_up is None else [cls(w_in, 0), cls(w_up, 1)]

    def share_of(self, x: Any, axis: int = 1) -> Any:
        """Returns this stack's part of any array whose `axis`, 1 or 2, has the columns of h."""
        if x is None or self.half is None:
            return x
        width = x.shape[axis] // 2
        own = slice(self.half * width, (self.half + 1) * width)
        return x[:, own] if axis == 1 else x[:, :, own]


def side_by_side(parts: Arrays, axis: int = 1) -> Any:
    """Undoes `Stack.share_of`."""
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return namespace_of(parts[0]).xp.concatenate(list(parts), axis)


class Up(NamedTuple):
    """Goes from each token's row to its slots' products, sorted.

    Its arrays are a, b, the bias and an adapter's two factors.
    """

    adapter: Adapter = Adapter()

    def forward(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any:
        rows = _routing_in(arrays).spread(namespace_of(arrays[LEFT]), arrays[LEFT])
        return _product(apply, rows, arrays, _UP_FACTORS, self.adapter, spec)

    def kept(self, a: Any) -> Any:
        return a

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        a, routing, wanted = saved.arrays[LEFT], _routing_in(saved.arrays), saved.wanted
        ns, narrow_dy = namespace_of(a), saved.framework.cast(dy, a.dtype)  # float32 is slower
        da, db, of_factors = None, None, Factors(None, None)
        if wanted[RIGHT] or any(_factors_in(wanted, _UP_FACTORS)):
            if is_compiling():  # abs changes no value, but the forward pass's rows would be kept
                routing = routing._replace(order=abs(routing.order))
            rows = routing.spread(ns, a)  # The sorted rows are made again, and freed at once.
            db = _gradient(RIGHT, narrow_dy, rows, routing, saved) if wanted[RIGHT] else None
            of_factors = _of_factors(rows, narrow_dy, _UP_FACTORS, self.adapter, saved)
            del rows
        if wanted[LEFT]:
            slots = _gradient(LEFT, narrow_dy, a, routing, saved)
            slots = _with_adapter(slots, narrow_dy, _UP_FACTORS, self.adapter, saved)
            dtype = name_of(saved.operands[LEFT].gradient_dtype)
            da = routing.summed(ns, slots, None, _accumulator(a), dtype)
        return [da, db, _sums(dy, routing, saved) if wanted[ADDEND] else None, *of_factors]


class Down(NamedTuple):
    """Goes from the sorted `h` to each token's sum.

    Its arrays are h, b, the bias, the slots' weights and an adapter's two factors.
    """

    activation: Activation
    dtype: str  # of the product's operands, and of the result
    sum_dtype: str
    adapter: Adapter = Adapter()

    def forward(self, apply: Apply, arrays: Arrays, spec: Spec) -> Any:
        h, weights, routing = arrays[LEFT], arrays[_WEIGHTS], _routing_in(arrays)
        ns = namespace_of(h)
        rows = ns.cast(activate(ns, self.activation, h)[0], self.dtype)
        slots = _product(apply, rows, arrays, _DOWN_FACTORS, self.adapter, spec)
        return routing.summed(ns, slots, weights, self.sum_dtype, self.dtype)

    def kept(self, h: Any) -> Any:
        return namespace_of(h).cast(h, self.dtype)

    def gradients(self, dy: Any, saved: Saved) -> list[Any]:
        """Returns the gradients of h, b, the bias, the slots' weights and the factors.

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
        t = None
        if wanted[LEFT] or wanted[_WEIGHTS]:
            t = self._unweighted(dy, h, routing, saved)
            t = _with_adapter(t, dy, _DOWN_FACTORS, self.adapter, saved)
        reads_activated = wanted[RIGHT] or any(_factors_in(wanted, _DOWN_FACTORS))
        needed = _Needed(reads_activated, wanted[LEFT], wanted[_WEIGHTS])
        activated, dh, dots = self._through_activation(ns, h, t, weights, routing, needed)
        del t
        db = dbias = weighted_dy = None
        of_factors = Factors(None, None)
        if wanted[ADDEND] or (reads_activated and self._lacks_range()):
            weighted_dy = ns.multiply(dy, self._column(ns, weights, routing))
        if reads_activated:
            factor = ns.cast(weighted_dy, self.dtype) if self._lacks_range() else dy
            db = _gradient(RIGHT, factor, activated, routing, saved) if wanted[RIGHT] else None
            of_factors = _of_factors(activated, factor, _DOWN_FACTORS, self.adapter, saved)
        if wanted[LEFT]:
            dh = framework.cast(dh, operands[LEFT].dtype)
        if wanted[ADDEND]:
            dbias = _sums(weighted_dy, routing, saved)
        if wanted[_WEIGHTS] and bias is not None:  # a slot in no group has no bias either
            of_bias = ns.cast(_dots(dy, bias, routing, saved), wide)
            dots = dots + routing.unsorted(ns, of_bias)[:, :, 0]
        dweights = framework.cast(dots, weights.dtype) if wanted[_WEIGHTS] else None
        return [dh, db, dbias, dweights, *of_factors]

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
