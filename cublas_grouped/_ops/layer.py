"""A layer of experts, with its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import layer as arguments
from .._arguments.layer import LayerTypes, by_token, count_tokens, first_shape
from .._arguments.routed import stack_shape
from .._arrays.namespaces import namespace_of
from .._core.dtypes import name_of
from .._core.layer import (
    FACTORS,
    STACKS,
    FirstGradientArrays,
    Gradients,
    LayerArrays,
    LayerSpec,
    activation_of,
    product_specs,
)
from .._core.spec import Spec
from .._runtime import layer as plans
from .._runtime.checked import CheckedCall
from .._runtime.passes import among
from .layer_gradient import FIRST_GRADIENT, LAYER_GRADIENT, matrix_size
from .layer_gradient_specs import GradientSpecs, sums_for_products
from .layer_steps import Down, Stack, Up, side_by_side
from .low_rank import Adapter, with_factors_as
from .operation import Arrays, Framework, Result, Saved
from .planned import Composite
from .routing import Routing, in_order, route
from .step import Step

Compose = Callable[[Step, Arrays, Spec], Any]  # runs a step such that it can be differentiated

_ROUTING = "expert_ids", "expert_weights", "offsets"


def _first_step(
    compose: Compose, arrays: LayerArrays, routing: Routing, layer: LayerSpec, spec: Spec,
    types: LayerTypes,
) -> Any:  # fmt: skip
    """Returns h, which has each sorted slot's sums before the activation."""
    ns = namespace_of(arrays.x)
    bias = None if arrays.bias_in is None else ns.cast(arrays.bias_in, types.bias_in)
    x = by_token(ns.cast(arrays.x, types.operand))
    up, parts = Up(Adapter(layer.scale_in, layer.trans_b)), []
    for stack in Stack.all_of(arrays.w_in, arrays.w_up):
        b_in = stack.share_of(arrays.b_in, 1 if layer.trans_b else 2)
        own = x, stack.weights, stack.share_of(bias), arrays.a_in, b_in
        parts.append(compose(up, (*own, *routing), spec))
    return side_by_side(parts)


def _routing_of(arrays: LayerArrays, spec: LayerSpec) -> Routing:
    """Sorts the slots, unless the rows have come sorted."""
    ns = namespace_of(arrays.x)
    if arrays.expert_ids is None:
        return in_order(ns, arrays.x.shape[0], arrays.offsets)
    return route(ns, by_token(arrays.expert_ids), arrays.w_out.shape[0], spec.first_expert)


def in_steps(
    compose: Compose, arrays: LayerArrays, spec: LayerSpec, function: Callable[..., Any] | None
) -> list[Any]:
    """Returns y, and if the spec `keeps` them h and the routing.

    A `function` takes the place of the spec's activation.
    """
    ns, types = namespace_of(arrays.x), arguments.types_of(arrays, spec)
    spec_in, spec_out = arguments.typed_specs(spec, types, function is not None)
    (_, inner, _), routing = stack_shape(arrays.w_out, "w_out", spec_out), _routing_of(arrays, spec)
    arrays = with_factors_as(arrays, types.operand)

    h = _first_step(compose, arrays, routing, spec, spec_in, types)
    if function is not None:
        h = routing.with_padding_replaced(ns, ns.cast(h, types.operand))
        h = arguments.checked_activation(function, h, inner)
    bias = None if arrays.bias_out is None else ns.cast(arrays.bias_out, types.bias_out)
    weights = routing.weights_as(ns, arrays.expert_weights, types.weights)
    down = Down(
        activation_of(spec), types.operand, types.sum, Adapter(spec.scale_out, spec.trans_b)
    )
    own = h, arrays.w_out, bias, weights, arrays.a_out, arrays.b_out
    y = compose(down, (*own, *routing), spec_out).reshape(arrays.x.shape)
    return [y, down.kept(h), *routing] if spec.keeps else [y]


class Layer(Composite):
    """Computes a layer.

    If its spec `keeps` them, its results after the first are h, rounded, the routing unless the
    rows came sorted, and the narrow rows of any adapter on `w_in`.
    """

    name, spec, has_gradient = "moe", LayerSpec, True
    roles = tuple(name + "?" * (name not in ("x", "w_in", "w_out")) for name in LayerArrays._fields)
    uncast_roles = tuple(map(LayerArrays._fields.index, _ROUTING))

    def count_slots(self, arrays: Arrays) -> Any:
        given = LayerArrays(*arrays)
        ids = given.expert_ids
        return given.x.shape[0] if ids is None else count_tokens(ids) * ids.shape[-1]

    def results(self, arrays: Arrays, spec: LayerSpec) -> list[Result]:
        given = LayerArrays(*arrays)
        dtype, slots = arguments.operand_type(given, spec), self.count_slots(arrays)
        y = Result(tuple(given.x.shape), dtype)
        if not spec.keeps:
            return [y]
        groups, _, h_columns = first_shape(given, spec)
        kept = [Result((slots, h_columns), dtype)]
        if given.expert_ids is not None:
            routing = (slots,), (count_tokens(given.x), given.expert_ids.shape[-1]), (groups + 1,)
            kept += [Result(each, "int32") for each in routing]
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
        if not spec.keeps:
            return results
        y, h, *routing = results
        results = [y, h] if given.expert_ids is None else results
        if given.a_in is None:
            return results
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
        sums = sums_for_products(saved.sums, operands, types)
        specs = GradientSpecs(spec, operands, wanted, sums, types)

        # Only a stored program, which may have been made without gradients, has kept nothing.
        h, *kept = saved.kept or framework.apply(self, arrays, self.keeping(spec))[1:]
        kept, narrow_in = (kept, None) if arrays.a_in is None else (kept[:-1], kept[-1])
        routing = Routing(*kept) if kept else Routing(None, None, arrays.offsets)
        if saved.needs_history:  # a gradient of the gradient has to reach the sources of h
            spec_in, _ = arguments.typed_specs(spec, types, has_function=False)
            rounded = with_factors_as(arrays, types.operand)
            sort = routing if kept else _routing_of(arrays, spec)
            h = _first_step(framework.compose, rounded, sort, spec, spec_in, types)
            h = namespace_of(h).cast(h, types.operand)
        read = dys[0], arrays.w_out, arrays.w_in, arrays.bias_out, arrays.expert_weights
        of_adapters = arrays.a_in, arrays.b_in, arrays.a_out, arrays.b_out
        x = arrays.x if wanted.a_in or wanted.b_in else None
        given = [*read, h, *routing, *of_adapters, x, narrow_in, arrays.w_up, sums.w_out]
        second_spec = specs.of_second_product()
        made = framework.apply(LAYER_GRADIENT, given, second_spec)
        second = Gradients(*among(made, LAYER_GRADIENT.wanted(second_spec), None))
        del h, given  # the gradient of w_in can then take the memory of h
        if saved.release:
            saved.release()

        def of_stack(name: str) -> list[Any]:
            """Returns the gradients of one stack of the first product, and of the bias."""
            own = specs.of_first_product(name, arrays.w_up is not None)
            if not (getattr(wanted, name) or own.dbias_dtype):
                return [None, None]
            first = FirstGradientArrays(arrays.x, second.dh, *routing, getattr(sums, name))
            made = framework.apply(FIRST_GRADIENT, first, own)
            return among(made, (own.dw_dtype, own.dbias_dtype), None)

        dw_in, dbias_in = of_stack("w_in")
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
            w_up=of_stack("w_up")[0] if wanted.w_up else None,
        )
        for name in STACKS:
            if (dw := getattr(gradients, name)) is not None and getattr(
                operands, name
            ).is_transposed:
                gradients = gradients._replace(**{name: dw.mT})
        return [
            None if y is None else framework.cast(y, operand.gradient_dtype)
            for y, operand in zip(gradients, operands, strict=True)
        ]

    def batched(self, framework: Framework, arrays: Arrays, spec: LayerSpec) -> list[Any] | None:
        """Returns the result of one layer with the tokens of all, if they share their experts."""
        given = LayerArrays(*arrays)
        experts = given._replace(x=None, expert_ids=None, expert_weights=None)
        if spec.keeps or given.expert_ids is None or any(x and x.is_mapped for x in experts):
            return None
        x, ids, weights = (
            by_token(each.broadcast()) for each in (given.x, given.expert_ids, given.expert_weights)
        )
        shared = LayerArrays._make(each and each.value for each in experts)
        whole = shared._replace(x=x, expert_ids=ids, expert_weights=weights)
        (y,) = framework.apply(self, whole, spec)
        return [y.reshape(given.x.size, *given.x.shape)]


LAYER = Layer()
