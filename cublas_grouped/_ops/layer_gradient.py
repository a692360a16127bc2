"""The two halves of a layer's backward pass. Each returns only the gradients that are wanted."""

from collections.abc import Sequence
from typing import Any

from .._arguments import layer_gradient as arguments
from .._arguments.layer import by_token, sum_type, weights_type
from .._arguments.routed import stack_shape
from .._arrays.namespaces import Namespace, namespace_of
from .._core.dtypes import name_of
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
from .._runtime import layer_gradient as plans
from .._runtime.checked import CheckedCall
from .layer_steps import Down, Stack, Up, side_by_side
from .low_rank import Adapter, with_factors_as
from .operation import Arrays, Framework, Operand, Result, Saved
from .planned import Composite
from .routing import Routing, in_order


def _operand(
    ns: Namespace, shape: Any, dtype: str, gradient_dtype: str | None, is_transposed: bool = False
) -> Operand:
    """Describes an array to a step that computes in `dtype`, and gives that `gradient_dtype`."""
    if gradient_dtype == "float32" and dtype in ("float16", "bfloat16"):
        return Operand(shape, ns.dtype(dtype), is_transposed, ns.dtype("float32"))
    return Operand(shape, ns.dtype(gradient_dtype or dtype), is_transposed)


def _as_stored(gradient: Any, operand: Operand) -> Any:
    """Undoes the view that a step takes of a gradient which it has made transposed."""
    return gradient.mT if gradient is not None and operand.is_transposed else gradient


def _weights_shape(groups: int, k: int, n: int, is_transposed: bool) -> tuple[int, int, int]:
    return (groups, n, k) if is_transposed else (groups, k, n)


def matrix_size(factor: Any) -> Any:
    """Returns the elements of one group of an adapter's factor, or zero if there is none."""
    return 0 if factor is None else factor.shape[1] * factor.shape[2]


def _routing_in(arrays: GradientArrays | FirstGradientArrays, rows: Any) -> Routing:
    """Returns the routing that the forward pass has kept, or else that of its sorted `rows`."""
    if arrays.order is None:
        return in_order(namespace_of(rows), rows.shape[0], arrays.offsets)
    return Routing(arrays.order, arrays.places, arrays.offsets)


def _total(terms: Arrays) -> Any:
    """Returns the sum of one or two stacks' parts of a gradient, or None if it is not wanted."""
    return terms[0] if len(terms) == 1 or terms[0] is None else terms[0] + terms[1]


def _roles(fields: Sequence[str], required: Sequence[str]) -> tuple[str, ...]:
    return tuple(name + "?" * (name not in required) for name in fields)


class LayerGradient(Composite):
    """Goes from dy back to dh and dx. Its results are the `Gradients`."""

    name, spec, is_promoted = "moe_gradient", GradientSpec, False
    roles = _roles(GradientArrays._fields, required=("dy", "w_out", "w_in", "h", "offsets"))
    added_role, most_results = roles.index("dw_sum?"), len(Gradients._fields)

    def wanted(self, spec: GradientSpec) -> Gradients:
        """Returns whether each of the `Gradients` is among the results."""
        return Gradients._make([name is not None for name in spec.gradient_types("")])

    def count_slots(self, arrays: Arrays) -> Any:
        return GradientArrays(*arrays).h.shape[0]

    def results(self, arrays: Arrays, spec: GradientSpec) -> list[Result]:
        given = GradientArrays(*arrays)
        groups, inner, hidden = stack_shape(given.w_out, "w_out", product_specs(spec)[1])
        factors = given.a_in, given.b_in, given.a_out, given.b_out
        shapes = [
            given.dy.shape,
            () if given.expert_weights is None else given.expert_weights.shape,
            _weights_shape(groups, inner, hidden, spec.is_dw_transposed),
            (groups, hidden),
            given.h.shape,
            *[() if x is None else x.shape for x in factors],
        ]
        pairs = zip(shapes, spec.gradient_types(name_of(given.h.dtype)), strict=True)
        return [Result(tuple(shape), dtype) for shape, dtype in pairs if dtype]

    def flops(self, arrays: Arrays, spec: GradientSpec) -> int:
        given, wanted = GradientArrays(*arrays), self.wanted(spec)
        (slots, h_columns), hidden = given.h.shape, given.dy.shape[-1]
        inner = h_columns // (1 + spec.gated)
        needs_t = wanted.dx or wanted.dweights or wanted.dh or wanted.da_in or wanted.db_in
        needs_dw = wanted.dw_out or given.dw_sum is not None
        each = hidden * (inner * (needs_t + needs_dw) + h_columns * wanted.dx)
        for a, b, needs_rows, da, db in (
            (given.a_in, given.b_in, wanted.dx, wanted.da_in, wanted.db_in),
            (given.a_out, given.b_out, needs_t, wanted.da_out, wanted.db_out),
        ):
            each += matrix_size(a) * (needs_rows + da)
            each += matrix_size(b) * ((needs_rows or da) + db)
        each += matrix_size(given.a_out) * wanted.db_out  # its narrow rows are made again
        return 2 * slots * each  # type: ignore[no-any-return]

    def parse(
        self, arrays: Arrays, spec: GradientSpec, out: Any = None, beta: Any = 0.0
    ) -> CheckedCall:
        return plans.checked_call(*arguments.parse(arrays, spec), spec).writing_to(out)

    def in_steps(self, framework: Framework, arrays: Arrays, spec: GradientSpec) -> list[Any]:
        # These make `narrow_in` again, so that a higher derivative reaches its sources.
        given = GradientArrays(*arrays)
        given = with_factors_as(given, name_of(given.h.dtype))
        dy, w_out, w_in, bias, weights, h, *_ = given
        routing, dw_sum = _routing_in(given, h), given.dw_sum
        ns, dtype, wanted = namespace_of(dy), name_of(h.dtype), self.wanted(spec)
        (spec_in, spec_out), rows = product_specs(spec), by_token(dy)
        factors = routing.weights_as(ns, weights, weights_type(weights))
        dw_dtype = spec.dw_dtype if dw_sum is None else "float32"
        needs_up = wanted.dx or wanted.da_in or wanted.db_in

        def of_factor(x: Any, gradient_dtype: str | None) -> Operand | None:
            return None if x is None else _operand(ns, x.shape, dtype, gradient_dtype)

        # Go back through the second product and the activation.
        is_transposed = spec.is_dw_transposed != spec.trans_b
        of_w_out = _operand(ns, w_out.shape, dtype, dw_dtype, is_transposed)
        of_bias = None if bias is None else _operand(ns, bias.shape, dtype, spec.dbias_dtype)
        of_factors = (
            of_factor(given.a_out, spec.da_out_dtype),
            of_factor(given.b_out, spec.db_out_dtype),
        )
        needed = needs_up or wanted.dh, bool(dw_dtype), wanted.dbias_out, wanted.dweights
        saved = Saved(
            framework,
            (h, w_out, bias, factors, given.a_out, given.b_out, *routing),
            (Operand(h.shape, h.dtype), of_w_out, of_bias, None, *of_factors),
            (*needed, wanted.da_out, wanted.db_out),
            spec_out,
        )
        adapter = Adapter(spec.scale_out, spec.trans_b)
        down = Down(activation_of(spec), dtype, sum_type(dtype, name_of(factors.dtype)), adapter)
        dh, dw_out, dbias, dweights, da_out, db_out = down.gradients(rows, saved)
        dw_out = _as_stored(dw_out, of_w_out)
        if dw_sum is not None:
            dw_sum += dw_out

        # Go back through the first product. dy stands for x where its values are not read.
        def through(stack: Stack) -> list[Any]:
            x = rows if given.x is None else by_token(ns.cast(given.x, dtype))
            b_in = stack.share_of(given.b_in, columns_of_b)
            of_x, of_w_in = (
                _operand(ns, x.shape, dtype, spec.dx_dtype),
                Operand(w_in.shape, h.dtype),
            )
            of_factors = of_factor(given.a_in, spec.da_in_dtype), of_factor(b_in, spec.db_in_dtype)
            saved = Saved(
                framework,
                (x, stack.weights, None, given.a_in, b_in, *routing),
                (of_x, of_w_in, None, *of_factors),
                (wanted.dx, False, False, wanted.da_in, wanted.db_in),
                spec_in,
            )
            return Up(Adapter(spec.scale_in, spec.trans_b)).gradients(stack.share_of(dh), saved)

        dx = da_in = db_in = None
        if needs_up:
            columns_of_b = 1 if spec.trans_b else 2
            by_stack = [through(stack) for stack in Stack.all_of(w_in, given.w_up)]
            dxs, _, _, das, dbs = zip(*by_stack, strict=True)
            dx, da_in, db_in = _total(dxs), _total(das), side_by_side(dbs, columns_of_b)
        dx = None if dx is None else dx.reshape(dy.shape)
        dweights = None if dweights is None else dweights.reshape(weights.shape)
        results = dx, dweights, dw_out, dbias, dh, da_in, db_in, da_out, db_out
        return [y for y, is_wanted in zip(results, wanted, strict=True) if is_wanted]


class FirstGradient(Composite):
    """Makes the gradients of one stack of `w_in`, and of `bias_in`, from dh."""

    name, spec, is_promoted = "moe_first_gradient", FirstGradientSpec, False
    roles = _roles(FirstGradientArrays._fields, required=("x", "dh", "offsets"))
    added_role, most_results = roles.index("dw_sum?"), 2

    def count_slots(self, arrays: Arrays) -> Any:
        return FirstGradientArrays(*arrays).dh.shape[0]

    def _extents(self, arrays: Arrays, spec: FirstGradientSpec) -> tuple[int, int, int]:
        """Returns the shape of the stack as it is multiplied."""
        given = FirstGradientArrays(*arrays)
        columns = given.dh.shape[1] if spec.half is None else given.dh.shape[1] // 2
        return given.offsets.shape[0] - 1, given.x.shape[-1], columns

    def results(self, arrays: Arrays, spec: FirstGradientSpec) -> list[Result]:
        groups, hidden, columns = self._extents(arrays, spec)
        dw = _weights_shape(groups, hidden, columns, spec.is_dw_transposed), spec.dw_dtype
        dbias = (groups, FirstGradientArrays(*arrays).dh.shape[1]), spec.dbias_dtype
        return [Result(shape, dtype) for shape, dtype in (dw, dbias) if dtype]

    def flops(self, arrays: Arrays, spec: FirstGradientSpec) -> int:
        _, hidden, columns = self._extents(arrays, spec)
        needs_dw = spec.dw_dtype or FirstGradientArrays(*arrays).dw_sum is not None
        return 2 * self.count_slots(arrays) * hidden * columns if needs_dw else 0

    def parse(
        self, arrays: Arrays, spec: FirstGradientSpec, out: Any = None, beta: Any = 0.0
    ) -> CheckedCall:
        return plans.checked_first_call(*arguments.parse_first(arrays, spec), spec).writing_to(out)

    def in_steps(self, framework: Framework, arrays: Arrays, spec: FirstGradientSpec) -> list[Any]:
        given = FirstGradientArrays(*arrays)
        dh, dw_sum, routing = given.dh, given.dw_sum, _routing_in(given, given.dh)
        ns, dtype, shape = namespace_of(dh), name_of(dh.dtype), self._extents(arrays, spec)
        rows = by_token(ns.cast(given.x, dtype))
        dw_dtype = spec.dw_dtype if dw_sum is None else "float32"
        of_w_in = _operand(ns, shape, dtype, dw_dtype, spec.is_dw_transposed)
        of_bias = _operand(ns, (shape[0], dh.shape[1]), dtype, spec.dbias_dtype)

        def gradients(d: Any, wants_dw: bool, wants_dbias: bool) -> list[Any]:
            saved = Saved(
                framework,
                (rows, None, None, None, None, *routing),
                (Operand(rows.shape, rows.dtype), of_w_in, of_bias, None, None),
                (False, wants_dw, wants_dbias, False, False),
                sorted_spec("x w_in out bias_in expert_ids", spec.precision, spec.backend),
            )
            return Up().gradients(d, saved)

        _, dw, *_ = gradients(Stack(None, spec.half).share_of(dh), dw_dtype is not None, False)
        _, _, dbias, *_ = gradients(dh, False, spec.dbias_dtype is not None)
        dw = _as_stored(dw, of_w_in)
        if dw_sum is not None:
            dw_sum += dw
        return [y for y, dtype in ((dw, spec.dw_dtype), (dbias, spec.dbias_dtype)) if dtype]


LAYER_GRADIENT, FIRST_GRADIENT = LayerGradient(), FirstGradient()
