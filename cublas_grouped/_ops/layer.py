"""A layer of experts, with its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import layer as arguments
from .._arguments.layer import LayerTypes, by_token, count_tokens
from .._arguments.routed import stack_shape
from .._arrays.namespaces import namespace_of
from .._core.dtypes import name_of
from .._core.layer import (
    FACTORS,
    FirstGradientArrays,
    FirstGradientSpec,
    GradientArrays,
    Gradients,
    GradientSpec,
    LayerArrays,
    LayerSpec,
    activation_fields,
    activation_of,
    product_specs,
)
from .._core.spec import Spec, backend_for_gradients, precision_for_gradients
from .._runtime import layer as plans
from .._runtime.checked import CheckedCall
from .._runtime.passes import among
from .layer_gradient import FIRST_GRADIENT, LAYER_GRADIENT, matrix_size
from .layer_steps import Down, Up
from .low_rank import Adapter, with_factors_as
from .operation import Arrays, Framework, Operand, Result, Saved
from .planned import Composite
from .routing import Routing, route
from .step import Step

Compose = Callable[[Step, Arrays, Spec], Any]  # runs a step such that it can be differentiated


def _first_step(
    compose: Compose, arrays: LayerArrays, routing: Routing, layer: LayerSpec, spec: Spec,
    types: LayerTypes,
) -> Any:  # fmt: skip
    """Returns h, which has each sorted slot's sums before the activation."""
    ns = namespace_of(arrays.x)
    bias = None if arrays.bias_in is None else ns.cast(arrays.bias_in, types.bias_in)
    x = by_token(ns.cast(arrays.x, types.operand))
    up = Up(Adapter(layer.scale_in, layer.trans_b))
    return compose(up, (x, arrays.w_in, bias, arrays.a_in, arrays.b_in, *routing), spec)


def in_steps(
    compose: Compose, arrays: LayerArrays, spec: LayerSpec, function: Callable[..., Any] | None
) -> list[Any]:
    """Returns the operation's results. A `function` takes the place of the spec's activation."""
    ns, types = namespace_of(arrays.x), arguments.types_of(arrays, spec)
    spec_in, spec_out = arguments.typed_specs(spec, types, function is not None)
    groups, inner, _ = stack_shape(arrays.w_out, "w_out", spec_out)
    routing = route(ns, by_token(arrays.expert_ids), groups, spec.first_expert)
    arrays = with_factors_as(arrays, types.operand)

    h = _first_step(compose, arrays, routing, spec, spec_in, types)
    if function is not None:
        h = routing.with_padding_replaced(ns, ns.cast(h, types.operand))
        h = arguments.checked_activation(function, h, inner)
    bias = None if arrays.bias_out is None else ns.cast(arrays.bias_out, types.bias_out)
    weights = by_token(ns.cast(arrays.expert_weights, types.weights))
    down = Down(
        activation_of(spec), types.operand, types.sum, Adapter(spec.scale_out, spec.trans_b)
    )
    own = h, arrays.w_out, bias, weights, arrays.a_out, arrays.b_out
    y = compose(down, (*own, *routing), spec_out).reshape(arrays.x.shape)
    return [y, down.kept(h), *routing] if spec.keeps else [y]


class Layer(Composite):
    """Computes a layer.

    If its spec `keeps` them, its results after the first are h, rounded, the routing, and the
    narrow rows of any adapter on `w_in`.
    """

    name, spec, has_gradient = "moe", LayerSpec, True
    roles = tuple(
        name + "?" * name.startswith(("bias", "a_", "b_")) for name in LayerArrays._fields
    )

    def count_cast(self, arrays: Arrays) -> int:
        return self.roles.index("expert_ids")

    def count_slots(self, arrays: Arrays) -> Any:
        ids = LayerArrays(*arrays).expert_ids
        return count_tokens(ids) * ids.shape[-1]

    def results(self, arrays: Arrays, spec: LayerSpec) -> list[Result]:
        given = LayerArrays(*arrays)
        dtype, slots = arguments.operand_type(given, spec), self.count_slots(arrays)
        y = Result(tuple(given.x.shape), dtype)
        if not spec.keeps:
            return [y]
        groups, _, h_columns = stack_shape(given.w_in, "w_in", product_specs(spec)[0])
        routing = (slots,), (count_tokens(given.x), given.expert_ids.shape[-1]), (groups + 1,)
        kept = [Result((slots, h_columns), dtype), *[Result(each, "int32") for each in routing]]
        if given.a_in is not None:
            kept.append(Result((slots, given.a_in.shape[1 if spec.trans_b else 2]), dtype))
        return [y, *kept]

    def flops(self, arrays: Arrays, spec: LayerSpec) -> int:
        given = LayerArrays(*arrays)
        _, inner, hidden = stack_shape(given.w_out, "w_out", product_specs(spec)[1])
        of_factors = sum(matrix_size(getattr(given, name)) for name in FACTORS)
        return 2 * self.count_slots(arrays) * (hidden * inner * (2 + spec.gated) + of_factors)  # type: ignore[no-any-return]

    def parse(
        self, arrays: Arrays, spec: LayerSpec, out: Any = None, beta: Any = 0.0
    ) -> CheckedCall:
        return plans.checked_call(*arguments.parse(arrays, spec), spec).writing_to(out)

    def in_steps(self, framework: Framework, arrays: Arrays, spec: LayerSpec) -> list[Any]:
        given = LayerArrays(*arrays)
        results = in_steps(framework.compose, given, spec, None)
        if not spec.keeps or given.a_in is None:
            return results
        y, _, *routing = results
        ns, dtype, sort = namespace_of(y), name_of(y.dtype), Routing(*routing)
        rows, a = sort.spread(ns, by_token(ns.cast(given.x, dtype))), ns.cast(given.a_in, dtype)
        adapter, (spec_in, _) = Adapter(spec.scale_in, spec.trans_b), product_specs(spec)
        return [*results, adapter.narrow(framework.apply, rows, a, sort.offsets, spec_in)]

    def keeping(self, spec: LayerSpec) -> LayerSpec:
        return spec._replace(keeps=True)

    def dependencies(
        self, wanted: Sequence[bool], spec: LayerSpec
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        needed = LayerArrays(*[True] * len(wanted))._replace(expert_ids=not spec.keeps)
        return needed, [True]

    def gradients(self, dys: Arrays, saved: Saved) -> list[Any]:
        framework, spec = saved.framework, saved.spec
        arrays, operands = LayerArrays(*saved.arrays), LayerArrays(*saved.operands)
        wanted, types = LayerArrays(*saved.wanted), arguments.types_of(operands, spec)
        second_spec, first_spec = _gradient_specs(spec, operands, wanted, types)

        # Only a stored program, which may have been made without gradients, has kept nothing.
        h, *kept = saved.kept or framework.apply(self, arrays, self.keeping(spec))[1:]
        narrow_in = None if arrays.a_in is None else kept.pop()
        routing = Routing(*kept)
        if saved.needs_history:  # a gradient of the gradient has to reach the sources of h
            spec_in, _ = arguments.typed_specs(spec, types, has_function=False)
            rounded = with_factors_as(arrays, types.operand)
            h = _first_step(framework.compose, rounded, routing, spec, spec_in, types)
            h = namespace_of(h).cast(h, types.operand)
        read = dys[0], arrays.w_out, arrays.w_in, arrays.bias_out, arrays.expert_weights
        of_adapters = arrays.a_in, arrays.b_in, arrays.a_out, arrays.b_out
        x = arrays.x if wanted.a_in or wanted.b_in else None
        given = GradientArrays._make([*read, h, *routing, *of_adapters, x, narrow_in])
        made = framework.apply(LAYER_GRADIENT, given, second_spec)
        second = Gradients(*among(made, LAYER_GRADIENT.wanted(second_spec), None))
        del h, given  # the gradient of w_in can then take the memory of h
        if saved.release:
            saved.release()

        dw_in = dbias_in = None
        if second.dh is not None:
            first = FirstGradientArrays(arrays.x, second.dh, *routing)
            made = framework.apply(FIRST_GRADIENT, first, first_spec)
            dw_in, dbias_in = among(made, (wanted.w_in, wanted.bias_in), None)
        gradients = LayerArrays(
            x=second.dx,
            w_in=dw_in,
            w_out=second.dw_out,
            bias_in=dbias_in,
            bias_out=second.dbias_out,
            a_in=second.da_in,
            b_in=second.db_in,
            a_out=second.da_out,
            b_out=second.db_out,
            expert_ids=None,
            expert_weights=second.dweights,
        )
        for name in "w_in", "w_out":
            if getattr(wanted, name) and getattr(operands, name).is_transposed:
                gradients = gradients._replace(**{name: getattr(gradients, name).mT})
        return [
            None if y is None else framework.cast(y, operand.gradient_dtype)
            for y, operand in zip(gradients, operands, strict=True)
        ]

    def batched(self, framework: Framework, arrays: Arrays, spec: LayerSpec) -> list[Any] | None:
        """Returns the result of one layer with the tokens of all, if they share their experts."""
        given = LayerArrays(*arrays)
        _, *experts, _, _ = given  # all but the tokens, their ids and their weights
        if spec.keeps or any(x and x.is_mapped for x in experts):
            return None
        x, ids, weights = (
            by_token(each.broadcast()) for each in (given.x, given.expert_ids, given.expert_weights)
        )
        (y,) = framework.apply(self, (x, *(x and x.value for x in experts), ids, weights), spec)
        return [y.reshape(given.x.size, *given.x.shape)]


def _gradient_specs(
    spec: LayerSpec, operands: LayerArrays, wanted: LayerArrays, types: LayerTypes
) -> tuple[GradientSpec, FirstGradientSpec]:
    """Returns the specs of the two halves of the backward pass."""

    def of_product(operand: Operand, is_wanted: bool) -> str | None:
        """Returns the type in which a product leaves the gradient. It may be cast afterwards."""
        if not is_wanted:
            return None
        return types.operand if operand.wide_dtype is None else "float32"

    def as_given(operand: Operand, is_wanted: bool) -> str | None:
        """Returns the type of a gradient that is made in that of the caller's own array."""
        return name_of(operand.gradient_dtype) if is_wanted else None

    def is_transposed(operand: Operand) -> bool:
        return not spec.trans_b if operand.is_transposed else spec.trans_b

    precision, backend = (
        precision_for_gradients(spec.precision),
        backend_for_gradients(spec.backend),
    )
    second = GradientSpec(
        *activation_fields(spec),
        trans_b=spec.trans_b,
        precision=precision,
        backend=backend,
        format_in=spec.format_in,
        format_out=spec.format_out,
        extents=spec.extents,
        dx_dtype=of_product(operands.x, wanted.x),
        dweights_dtype=types.weights if wanted.expert_weights else None,
        dw_dtype=of_product(operands.w_out, wanted.w_out),
        dbias_dtype=as_given(operands.bias_out, wanted.bias_out),
        wants_dh=wanted.w_in or wanted.bias_in,
        is_dw_transposed=is_transposed(operands.w_out),
        scale_in=spec.scale_in,
        scale_out=spec.scale_out,
        da_in_dtype=as_given(operands.a_in, wanted.a_in),
        db_in_dtype=as_given(operands.b_in, wanted.b_in),
        da_out_dtype=as_given(operands.a_out, wanted.a_out),
        db_out_dtype=as_given(operands.b_out, wanted.b_out),
    )  # type: ignore[misc]
    first = FirstGradientSpec(
        precision,
        backend,
        of_product(operands.w_in, wanted.w_in),
        as_given(operands.bias_in, wanted.bias_in),
        is_transposed(operands.w_in),
    )
    return second, first


LAYER = Layer()
