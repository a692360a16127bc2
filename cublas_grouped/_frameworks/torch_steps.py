"""A step's own gradient, for autograd. torch.compile and torch.func trace through both passes."""

from typing import Any

import torch

from .._arrays import torch_private as private
from .._ops.operation import Arrays, Framework, Saved
from .._ops.step import Step
from .torch_autograd import added_to, describe, describe_summed, readable, refuse_history

_TRACES_STEPS = bool(torch.__version__ >= "2.11")  # earlier compilers may fail inside them


def can_compile(arrays: Arrays) -> bool:
    """Returns whether torch.compile can read a routed call on these arrays without a break."""
    return _TRACES_STEPS and all(x is None or isinstance(x, torch.Tensor) for x in arrays)


def compose(framework: Framework, step: Step, arrays: Arrays, spec: Any, sums: Arrays = ()) -> Any:
    """Runs a step as one node of autograd's graph, if any of its arrays may need a gradient.

    The gradient of an array whose entry of the `sums` is a tensor is added to that.
    """
    if not (torch.is_grad_enabled() and _may_need_gradients([x for x in arrays if x is not None])):
        return step.forward(framework.apply, arrays, spec)
    operands = [None if x is None else describe(x) for x in arrays]
    for i, total in enumerate(sums):
        if total is not None:
            operands[i] = describe_summed(arrays[i], total)
    # It is made out here and passed in, so that a gradient of the gradient can reach its source.
    kept = step.kept(arrays[0])
    kept = None if kept.dtype == arrays[0].dtype else kept
    return _Step.apply(_Call(framework, step, spec, operands, sums), kept, *arrays)


def _may_need_gradients(tensors: Arrays) -> bool:
    """Returns whether a step needs its own gradient.

    torch.func's tensors hide that, but its functionalize takes no autograd function.
    """
    if any(x.requires_grad for x in tensors):
        return True
    return bool(private.is_under_torch_func()) and (
        torch.compiler.is_dynamo_compiling() or not any(map(private.is_functional, tensors))
    )


class _Call:
    """Holds all of a step but its tensors. It is no tuple, since torch.func would look inside."""

    def __init__(
        self, framework: Framework, step: Step, spec: Any, operands: list[Any], sums: Arrays
    ) -> None:
        self.framework, self.step, self.spec, self.operands = framework, step, spec, operands
        self.sums = sums


class _Step(torch.autograd.Function):  # type: ignore[misc]
    """Gives autograd a step's own gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, kept: Any, *arrays: Any) -> Any:
        return call.step.forward(call.framework.apply, arrays, call.spec)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, kept, first, *others = inputs
        ctx.save_for_backward(first if kept is None else kept, *others)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        call, arrays, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[2:]
        refuse_history(call.sums)
        gradients = call.step.gradients(
            readable(dy), Saved(call.framework, arrays, call.operands, wanted, call.spec)
        )
        gradients = added_to(call.sums, gradients)
        return None, None, *gradients, *[None] * (len(arrays) - len(gradients))
