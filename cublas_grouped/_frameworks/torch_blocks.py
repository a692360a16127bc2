"""Gradients for the buffers of `Blocks`, with no Python work for each block."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._arguments import blocks
from .._arguments.blocks import Blocks
from .._arguments.options import MatrixOp
from .._arrays.torch import is_eager
from .._core.pairs import Integers
from .._core.spec import TRANSPOSE, ListSpec, Spec, backend_for_gradients
from .._ops import rule
from .torch import FRAMEWORK, autocast, readable

Multiply = Callable[[list[Any], tuple[Any, ...]], Blocks]  # takes a list's arrays and settings


def takes(a: Blocks, b: Blocks, spec: ListSpec) -> bool:
    """Otherwise the blocks go one by one: to torch.func, to a tracer, or each with its options."""
    is_uniform = all(len(set(each)) == 1 for each in spec[:3])
    return is_uniform and isinstance(b.buffer, torch.Tensor) and is_eager((a.buffer, b.buffer))


def product(multiply: Multiply, a: Blocks, b: Blocks, spec: ListSpec) -> Blocks:
    made: list[Blocks] = []
    buffers = (autocast(x.buffer, spec.out_dtype) for x in (a, b))
    buffer = _Product.apply(multiply, a, b, spec.of(0), made, *buffers)
    return blocks.like(made[0], buffer)


def _run(multiply: Multiply, a: Blocks, b: Blocks, spec: Spec) -> Blocks:
    ops = MatrixOp(spec.op_a), MatrixOp(spec.op_b)
    settings = spec.alpha, 0.0, *ops, spec.out_dtype, spec.precision, spec.backend
    with torch.autocast(a.buffer.device.type, enabled=False):
        return multiply([a, b, None, None], settings)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, multiply: Any, a: Any, b: Any, spec: Any, made: Any, *buffers: Any
    ) -> Any:
        made.append(
            y := _run(multiply, blocks.like(a, buffers[0]), blocks.like(b, buffers[1]), spec)
        )
        ctx.save_for_backward(*buffers)
        ctx.call = multiply, spec, *(blocks.like(x, None) for x in (a, b, y))
        return y.buffer

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        multiply, spec, *layouts, y = ctx.call
        operands, gradients = list(map(blocks.like, layouts, ctx.saved_tensors)), [None, None]
        dy = blocks.like(y, rule.narrowed(FRAMEWORK, readable(dy).contiguous(), *operands))
        ops, backend = (spec.op_a, spec.op_b), backend_for_gradients(spec.backend)
        for side, own in enumerate(operands):
            if ctx.needs_input_grad[5 + side]:
                stored = ops[side] ^ TRANSPOSE * own.transposed
                a, b, op_a, op_b, alpha = rule.gradient(
                    FRAMEWORK, side, dy, operands[1 - side], stored, ops[1 - side], spec.alpha
                )
                each = spec._replace(
                    op_a=op_a, op_b=op_b, alpha=alpha, out_dtype=None, backend=backend
                )
                gradients[side] = _added_up(_run(multiply, a, b, each), own)
        return None, None, None, None, None, *gradients


def _added_up(parts: Blocks, own: Blocks) -> Any:
    """Blocks may repeat and overlap, so each element is added to its place, in a fixed order."""
    buffer, values, places = own.buffer, parts.buffer, _places(parts, own)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    zeros = values.new_zeros(buffer.shape)
    if zeros.is_cuda:  # each is deterministic on one kind of device alone
        return FRAMEWORK.cast(zeros.index_put((places,), values, accumulate=True), buffer.dtype)
    return FRAMEWORK.cast(zeros.index_add(0, places, values), buffer.dtype)


def _places(parts: Blocks, own: Blocks) -> Any:
    """Returns where each element of `parts` lies in the buffer of `own`.

    The parts have no gaps, and are the blocks of `own` as those are stored.
    """
    device, count, (heights, widths) = own.buffer.device, len(parts.buffer), parts.shapes.T

    def for_each_element(*columns: Integers) -> Any:
        table = torch.from_numpy(np.stack([heights * widths, *columns])).to(device)
        return table[1:].repeat_interleave(table[0], dim=1, output_size=count)

    places = torch.arange(count, device=device)
    if own.ld is not None:
        starts, lengths, gaps = for_each_element(parts.offsets, widths, own.ld - widths)
        places += (places - starts) // lengths * gaps
    places += for_each_element(own.offsets - parts.offsets)[0]
    return places
