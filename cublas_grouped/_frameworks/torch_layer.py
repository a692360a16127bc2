"""A whole layer as one node for autograd, and as one operator for torch.compile."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from .._arguments import routed
from .._arguments.routed import Layer
from .._arrays import torch_private as private
from .._arrays.torch import LIBRARY, is_eager
from .._core.activation import Activation
from .._ops.layer import OnPlan, forward
from .._ops.operation import Arrays
from .._ops.routed import Down, Up
from .._ops.step import Saved
from .._quant.formats import Quantization
from .._runtime import layer_gradient
from .._runtime.passes import routing_results
from .._runtime.warm_layer import Known
from . import torch_steps
from .torch import describe, framework_for, readable

_ARRAYS = 7  # that a `Layer` starts with
_OF_UP, _OF_DOWN = (0, 1, 3), (2, 4, 6)  # those that each step has
_OF_PLAN = itemgetter(0, 6, 1, 2)  # and the plan of the gradient
_SCHEMA = (
    "(Tensor x, Tensor w_in, Tensor w_out, Tensor? bias_in, Tensor? bias_out, Tensor expert_ids, "
    "Tensor expert_weights, SymInt first_expert, str function, bool gated, bool interleaved, "
    "Scalar alpha, Scalar? limit, bool limit_after, Scalar shift, bool trans_b, str? precision, "
    "str backend, str? format_in, str? format_out, SymInt[] extents, bool keeps) -> Tensor[]"
)


def takes(call: Layer) -> bool:
    """Whatever else traces or transforms it has to see the steps."""
    arrays = [x for x in call[:_ARRAYS] if x is not None]
    return (
        isinstance(call.activation, Activation)
        and all(isinstance(x, torch.Tensor) for x in arrays)
        and not private.is_under_torch_func()
        and (torch.compiler.is_dynamo_compiling() or is_eager(arrays))
    )


def run(call: Layer, on_plan: OnPlan | None) -> Any:
    arrays: Arrays = call[:_ARRAYS]
    is_compiling = torch.compiler.is_dynamo_compiling()
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arrays)):
        return (_in_graph(call, False) if is_compiling else forward(call, False))[0]
    if is_compiling:
        return _Compiled.apply(_Settings(call), *arrays)
    on_plan = on_plan and partial(on_plan, wrap=partial(_shortcut, call[_ARRAYS:]))
    return _Eager.apply(partial(forward, call, True, on_plan), call[_ARRAYS:], *arrays)


def _shortcut(rest: Any, known: Known) -> Callable[[Arrays], Any]:
    """Lets a like call go straight to autograd."""

    def shortcut(arrays: Arrays) -> Any:
        if not torch.is_grad_enabled():
            return None
        with torch.no_grad():
            pointers = known.pointers(arrays)
        if pointers is None:
            return None
        x, ids, weights, *matrices = arrays
        launch = partial(known.launch, arrays, pointers, True)
        if x.ndim > 2:
            x, weights = x.flatten(0, -2), weights.flatten(0, -2)
        y = _Eager.apply(launch, rest, x, *matrices, ids, weights)
        return y if x is arrays[0] else y.view(arrays[0].shape)

    return shortcut


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, launch: Callable[[], Arrays], rest: Any, *arrays: Any) -> Any:
        y, *kept = launch()
        ctx.rest = rest
        ctx.save_for_backward(*arrays[:5], arrays[6], *kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        dy, saved, wanted = readable(dy), ctx.saved_tensors, ctx.needs_input_grad[2:]
        call, kept = Layer._make((*saved[:5], None, saved[5], *ctx.rest)), saved[6:]
        if not layer_gradient.takes(call, dy, kept):
            return None, None, *_in_steps(_Settings(call), saved, dy, wanted)
        dx, dweights, dw_out, last = layer_gradient.run(call, dy, kept, _OF_PLAN(wanted))
        del saved, kept
        private.release_saved(ctx)
        return None, None, dx, last and last(), dw_out, None, None, None, dweights


class _Settings:
    """All of a `Layer` but its arrays, which autograd has to keep itself."""

    def __init__(self, call: Layer) -> None:
        self.rest: Any = call[_ARRAYS:]
        self.operands = [None if x is None else describe(x) for x in call[:_ARRAYS]]


class _Compiled(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *arrays: Any) -> Any:
        y, *kept = _in_graph(Layer(*arrays, *settings.rest), True)
        ctx.settings = settings
        ctx.save_for_backward(*arrays[:5], arrays[6], *kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        return None, *_in_steps(ctx.settings, ctx.saved_tensors, dy, ctx.needs_input_grad[1:])


def _in_steps(settings: _Settings, saved: Arrays, dy: Any, wanted: Sequence[bool]) -> Arrays:
    """The gradients, such that they can be traced and differentiated."""
    x, w_in, w_out, bias_in, bias_out, weights, h, *routing = saved
    call = Layer(x, w_in, w_out, bias_in, bias_out, None, weights, *settings.rest)
    described = settings.operands
    assert isinstance(call.activation, Activation)
    down = Down(call.activation, call.dtype, call.sum_dtype)
    framework, first = framework_for((dy, *saved)), (x, w_in, bias_in, *routing)
    if torch.is_grad_enabled():  # a gradient of the gradient has to reach the sources of h
        h = down.kept(torch_steps.compose(Up(), first, call.spec_in))

    arrays, needed = (h, w_out, bias_out, weights, *routing), [wanted[i] for i in _OF_UP]
    operands = describe(h), *[described[i] for i in _OF_DOWN]
    own = any(needed), *[wanted[i] for i in _OF_DOWN]
    dh, dw_out, dbias_out, dweights = down.gradients(
        dy, Saved(framework, arrays, operands, own, call.spec_out)
    )
    dx = dw_in = dbias_in = None
    if dh is not None:
        dx, dw_in, dbias_in = Up().gradients(
            dh, Saved(framework, first, [described[i] for i in _OF_UP], needed, call.spec_in)
        )
    return dx, dw_in, dw_out, dbias_in, dbias_out, None, dweights


def _in_graph(call: Layer, keeps: bool) -> Sequence[Any]:
    f, up, down = call.activation, call.spec_in, call.spec_out
    assert isinstance(f, Activation)
    return torch.ops.cublas_grouped.moe(  # type: ignore[no-any-return]
        *call[:_ARRAYS], call.first_expert or 0,
        f.function, f.gated, f.interleaved, f.alpha, f.limit, f.limit_after, f.shift,
        bool(up.op_b or down.op_b), up.precision, up.backend,
        up.format, down.format, [up.k, up.n, down.k, down.n], keeps,
    )  # fmt: skip


def _real(*inputs: Any) -> list[Any]:
    *matrices, ids, weights, first = inputs[: _ARRAYS + 1]
    *fields, trans_b, precision, backend, up, down, extents, keeps = inputs[_ARRAYS + 1 :]
    layouts = [up and Quantization(up, *extents[:2]), down and Quantization(down, *extents[2:])]
    settings = Activation(*fields), trans_b, first, precision, backend
    with LIBRARY.in_compiled_graph():
        return forward(routed.layer(matrices, layouts, ids, weights, *settings).prepared(), keeps)


def _fake(x: Any, w_in: Any, *inputs: Any) -> list[Any]:
    ids, (trans_b, _, _, format_in, _, extents, keeps) = inputs[3], inputs[-7:]
    if not keeps:
        return [x.new_empty(x.shape)]
    shapes, dtypes = routing_results(ids.shape, w_in.shape[0])
    columns = extents[1] if format_in else w_in.shape[1 if trans_b else 2]
    routing = [
        x.new_empty(shape, dtype=getattr(torch, dtype.name))
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    return [x.new_empty(x.shape), x.new_empty((shapes[0][0], columns)), *routing]


_operator = torch.library.custom_op("cublas_grouped::moe", _real, mutates_args=(), schema=_SCHEMA)
_operator.register_fake(_fake)
