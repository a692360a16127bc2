"""A layer of experts: as one plan where that applies, and otherwise as two steps."""

from collections.abc import Callable
from typing import Any

from .._arguments.routed import Layer
from .._arrays.namespaces import namespace_of
from .._core.activation import NAMED, Activation
from .._core.spec import Spec
from .._runtime import layer as plans
from .operation import Arrays
from .routed import Down, Up
from .routing import route
from .step import Step, run_plainly

Compose = Callable[[Step, Arrays, Spec], Any]  # runs a step such that it can be differentiated
OnPlan = Callable[..., None]  # takes the last arguments of `warm_layer.remember`


def in_steps(compose: Compose, call: Layer) -> list[Any]:
    """The result, h and the routing. Here and below, `call` has been `prepared`."""
    ns, activation = namespace_of(call.x), call.activation
    routing = route(ns, call.ids, call.w_in.shape[0], call.first_expert)
    h = compose(Up(), (call.x, call.w_in, call.bias_in, *routing), call.spec_in)
    if not isinstance(activation, Activation):
        h = routing.with_padding_replaced(ns, ns.cast(h, call.dtype))
        h, activation = call.activated(h), NAMED["identity"]
    arrays = h, call.w_out, call.bias_out, call.weights, *routing
    y = compose(Down(activation, call.dtype, call.sum_dtype), arrays, call.spec_out)
    return [y, h, *routing]


def forward(call: Layer, keeps: bool, on_plan: OnPlan | None = None) -> list[Any]:
    """The result, unseen by any framework. If it `keeps` them, also h, rounded, and the routing."""
    if plans.takes(call):
        plan, results = plans.run(call, keeps)
        if on_plan:
            on_plan(plan, call)
        return results
    y, h, *routing = in_steps(run_plainly, call)
    return [y, namespace_of(h).cast(h, call.dtype), *routing] if keeps else [y]
