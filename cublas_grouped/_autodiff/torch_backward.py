"""What PyTorch saves of a product, and its backward pass. Functions and operators share them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._spec import TRANSPOSE, ListSpec, Spec
from . import rule
from .rule import ADDEND, LEFT, RIGHT, Operand


class _PyTorch:
    conjugates = True
    bfloat16 = torch.bfloat16

    def cast(self, x: Any, dtype: Any) -> Any:
        return x if x.dtype == dtype else (x if dtype.is_complex else x.real).to(dtype)

    def ones(self, shape: tuple[int, int], like: Any) -> Any:
        return like.new_ones(shape)

    def max(self, first: int, second: int) -> Any:
        return torch.sym_max(first, second)


_FRAMEWORK = _PyTorch()


def _is_transposed(x: Any) -> bool:
    """A gradient is made in its operand's layout, or autograd would copy it to that."""
    return bool(x.stride(-1) != 1 and x.stride(-2) == 1)


def _describe(x: Any, is_transposed: bool) -> Operand:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2]) if is_transposed else tuple(x.shape)
    return Operand(None, shape, x.dtype)


def _restore(operand: Operand, value: Any, is_transposed: bool) -> Operand:
    return operand._replace(value=value.mT if is_transposed and value is not None else value)


def _readable(dy: Any) -> Any:
    """The gradient of a sum is broadcast, which no kernel reads at full speed."""
    return dy.contiguous() if 0 in dy.stride()[-2:] else dy.resolve_neg()


def save_ragged(ctx: Any, a: Any, b: Any, bias: Any, sizes: Any, first: Any, spec: Spec) -> None:
    integers = [x if isinstance(x, torch.Tensor) else None for x in (sizes, first)]
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, *integers)
    ctx.integers = [None if isinstance(x, torch.Tensor) else _snapshot(x) for x in (sizes, first)]
    ctx.transposed = flip_a, flip_b = _is_transposed(a), _is_transposed(b)
    ctx.operands = _describe(a, flip_a), _describe(b, flip_b)
    ctx.bias = None if bias is None else _describe(bias, False)
    ctx.spec = spec._replace(
        flip_a=spec.flip_a ^ TRANSPOSE * flip_a, flip_b=spec.flip_b ^ TRANSPOSE * flip_b
    )


def _snapshot(integers: Any) -> Any:
    """Autograd would not notice if those of another library were changed."""
    if isinstance(integers, Sequence):
        return tuple(map(int, integers))
    return integers.copy() if hasattr(integers, "copy") else integers


def ragged_backward(ctx: Any, dy: Any, product: Callable[..., Any]) -> tuple[Any, ...]:
    """Of a, b and the bias."""
    a, b, *saved = ctx.saved_tensors
    sizes, first = (
        x if x is not None else kept for x, kept in zip(saved, ctx.integers, strict=True)
    )
    operands = list(map(_restore, ctx.operands, (a, b), ctx.transposed))

    def multiply(a: Any, b: Any, spec: Spec) -> Any:
        return product(a, b, None, sizes, first, spec)

    dy, gradients = _readable(dy), [None] * 3
    ranks = len(operands[LEFT].shape), len(operands[RIGHT].shape)
    if ctx.bias is not None and ctx.needs_input_grad[ADDEND]:
        gradients[ADDEND] = rule.bias_gradient(_FRAMEWORK, multiply, dy, ranks, ctx.bias, ctx.spec)
    dy = rule.narrowed(_FRAMEWORK, dy, operands)
    # The weights' comes first, so that its scratch memory is free again for the rows'.
    for side in (RIGHT, LEFT) if ranks[RIGHT] == 3 else (LEFT, RIGHT):
        if ctx.needs_input_grad[side]:
            gradient = rule.operand_gradient(_FRAMEWORK, multiply, side, dy, operands, ctx.spec)
            gradients[side] = gradient.mT if ctx.transposed[side] else gradient
    return tuple(gradients)


def save_list(
    ctx: Any,
    lefts: Sequence[Any],
    rights: Sequence[Any],
    biases: Sequence[Any],
    results: Sequence[Any],
    spec: ListSpec,
) -> None:
    pairs = list(zip(lefts, rights, strict=True))
    ctx.save_for_backward(
        *(
            pair[side] if pair[1 - side].requires_grad else None
            for pair in pairs
            for side in (LEFT, RIGHT)
        )
    )
    ctx.needs = [
        [x is not None and x.requires_grad for x in arrays]
        for arrays in zip(lefts, rights, biases, strict=True)
    ]
    ctx.transposed = [tuple(map(_is_transposed, pair)) for pair in pairs]
    ctx.pairs = [list(map(_describe, *each)) for each in zip(pairs, ctx.transposed, strict=True)]
    ctx.bias_types = [None if bias is None else bias.dtype for bias in biases]
    flips_a, flips_b = (
        tuple(
            flip ^ TRANSPOSE * pair[side] for flip, pair in zip(flips, ctx.transposed, strict=True)
        )
        for side, flips in enumerate((spec.flips_a, spec.flips_b))
    )
    ctx.spec = spec._replace(flips_a=flips_a, flips_b=flips_b)
    ctx.mark_non_differentiable(
        *(y for y, needs in zip(results, ctx.needs, strict=True) if not any(needs))
    )
    ctx.set_materialize_grads(False)  # an unused result gives no gradient, as it would in a loop


def list_backward(ctx: Any, dys: Sequence[Any], products: Callable[..., Any]) -> list[list[Any]]:
    """Of the left operands, the right ones and the biases."""
    saved, count = ctx.saved_tensors, len(dys)
    dys = [None if dy is None else _readable(dy) for dy in dys]
    pairs = [
        list(map(_restore, ctx.pairs[i], saved[2 * i : 2 * i + 2], ctx.transposed[i]))
        for i in range(count)
    ]
    wanted = [
        (i, side)
        for i in range(count)
        for side in (LEFT, RIGHT)
        if ctx.needs[i][side] and dys[i] is not None
    ]

    def multiply(lefts: list[Any], rights: list[Any], spec: ListSpec) -> Any:
        return products(lefts, rights, [None] * len(lefts), spec)

    summed = {
        i: ctx.bias_types[i] for i in range(count) if ctx.needs[i][ADDEND] and dys[i] is not None
    }
    gradients = rule.list_gradients(_FRAMEWORK, multiply, wanted, summed, dys, pairs, ctx.spec)
    for i, side in wanted:
        if ctx.transposed[i][side]:
            gradients[side][i] = gradients[side][i].mT
    return gradients
