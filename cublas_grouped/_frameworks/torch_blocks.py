"""Gradients for the buffers of `Blocks`, with no Python work for each block."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._arguments import blocks, list_options, options
from .._arguments.blocks import Blocks
from .._arguments.list_options import Settings
from .._arguments.options import MatrixOp
from .._arrays.torch import is_eager
from .._core.columns import Integers
from .._core.spec import TRANSPOSE, backend_for_gradients
from .._ops import rule
from .torch import FRAMEWORK, autocast, without_autocast
from .torch_autograd import readable

Multiply = Callable[[list[Any], Settings], Blocks]  # takes a list's arrays and settings


def are_differentiated_whole(wholes: Sequence[Any], count: int, settings: Settings) -> bool:
    """Returns whether two buffers, or two stacks, can be differentiated as wholes.

    Otherwise the matrices go one by one: to torch.func, to a tracer, or each with its transposes.
    """
    if options.is_for_each(settings.trans_a) or options.is_for_each(settings.trans_b):
        return False
    return count > 0 and all(isinstance(x, torch.Tensor) for x in wholes) and is_eager(wholes)


def product_of_stacks(multiply: Multiply, a: Any, b: Any, settings: Settings) -> Any:
    """Multiplies two 3-D tensors as `Blocks`, and returns the results as a 3-D tensor."""
    left, right = (Blocks(x.reshape(-1), np.tile(x.shape[1:], (len(x), 1))) for x in (a, b))
    y = product(multiply, left, right, settings)
    return y.buffer.view(len(y), *y.shapes[0].tolist())


def product(multiply: Multiply, a: Blocks, b: Blocks, settings: Settings) -> Blocks:
    """Multiplies two `Blocks` as one node of autograd's graph, whose inputs are their buffers."""
    made: list[Blocks] = []
    result = options.result_type(settings.out_dtype)
    buffers = (autocast(x.buffer, result.name if result else None) for x in (a, b))
    buffer = _Product.apply(multiply, a, b, settings, made, *buffers)
    return blocks.with_buffer(made[0], buffer)


def _multiply_without_autocast(
    multiply: Multiply, a: Blocks, b: Blocks, settings: Settings
) -> Blocks:
    with without_autocast(a.buffer.get_device()):
        return multiply([a, b, None, None], settings)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """Differentiates a list of blocks by two further lists."""

    @staticmethod
    def forward(
        ctx: Any, multiply: Any, a: Any, b: Any, settings: Any, made: Any, *buffers: Any
    ) -> Any:
        y = _multiply_without_autocast(
            multiply, blocks.with_buffer(a, buffers[0]), blocks.with_buffer(b, buffers[1]), settings
        )
        made.append(y)
        ctx.save_for_backward(*buffers)

        # Keep copies of the options, which the caller may change before the backward pass.
        alpha = list_options.factors(settings.alpha, "alpha", len(a))
        by_pair = y if settings.sum_into is None else y[blocks.host_integers(settings.sum_into, "")]
        backend = backend_for_gradients(settings.backend)
        kept = settings._replace(
            alpha=alpha, beta=0.0, out_dtype=None, backend=backend, sum_into=None
        )
        ctx.call = multiply, kept, *(blocks.with_buffer(x, None) for x in (a, b, by_pair))
        return y.buffer

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        multiply, settings, *layouts, y = ctx.call
        operands, gradients = (
            list(map(blocks.with_buffer, layouts, ctx.saved_tensors)),
            [None, None],
        )
        dy = blocks.with_buffer(y, rule.narrowed(FRAMEWORK, readable(dy).contiguous(), *operands))
        ops = options.matrix_op(settings.trans_a, ""), options.matrix_op(settings.trans_b, "")
        for side, own in enumerate(operands):
            if ctx.needs_input_grad[5 + side]:
                stored = ops[side] ^ TRANSPOSE * own.transposed
                a, b, op_a, op_b, alpha = rule.gradient(
                    FRAMEWORK, side, dy, operands[1 - side], stored, ops[1 - side], settings.alpha
                )
                each = settings._replace(
                    alpha=alpha, trans_a=MatrixOp(op_a), trans_b=MatrixOp(op_b)
                )
                gradients[side] = _added_up(_multiply_without_autocast(multiply, a, b, each), own)
        return None, None, None, None, None, *gradients


def _added_up(parts: Blocks, own: Blocks) -> Any:
    """Returns the gradient of the buffer of `own`, given those of its blocks.

    Blocks may repeat and overlap, so each element is added to its place, in a fixed order.
    """
    buffer, values = own.buffer, parts.buffer
    if own.ld is None and len(values) == len(buffer) and (own.offsets == parts.offsets).all():
        return FRAMEWORK.cast(values, buffer.dtype)  # each is in its place already
    places = _places(parts, own)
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
