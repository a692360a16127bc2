"""Takes a layer's weights apart, however they are given, into the arrays that its kernels read."""

from typing import Any

from .._arguments import lora, options
from .._arrays.namespaces import namespace_of
from .._core.dtypes import BY_NAME, FLOAT32, name_of, promote
from .._quant.formats import Quantization
from .lora import LoRA, base_of
from .quantized import Packed, unpacked

# The array and the layout of the weights' base, and their adapter's two factors and its scale.
Parts = tuple[Any, Quantization | None, Any, Any, float]


def parts_of(weights: Any, trans_b: Any) -> Parts:
    """Returns the parts of one stack."""
    if isinstance(weights, LoRA):
        array, layout = unpacked(weights.base, trans_b)
        return array, layout, weights.a, weights.b, weights.scale
    if isinstance(weights, Packed):
        array, layout = unpacked(weights, trans_b)
        return array, layout, None, None, 1.0
    return weights, None, None, None, 1.0


def parts_of_pair(weights: Any, trans_b: Any) -> tuple[Any, ...]:
    """Returns the `Parts` of a `w_in` whose gate and up lie apart, and then the up's array."""
    if len(weights) != 2 or any([each is None for each in weights]):
        raise ValueError("w_in is a sequence, and so must hold two stacks: the gate and its up.")
    (gate, layout, *_), (up, layout_of_up, *_) = [parts_of(each, trans_b) for each in weights]
    if layout != layout_of_up:
        first, second = [_described(each) for each in (layout, layout_of_up)]
        raise ValueError(f"w_in[0] is {first} but w_in[1] is {second}. They must be alike.")
    return gate, layout, *_one_adapter(weights, trans_b), up


def _described(layout: Quantization | None) -> str:
    return f"{layout.k} × {layout.n} in {layout.name}" if layout else "dense"


def _one_adapter(stacks: Any, trans_b: Any) -> tuple[Any, Any, float]:
    """Returns the factors and the scale of one adapter that does what those of gate and up do.

    Its `a` has theirs side by side, and its `b` has theirs on the diagonal.
    """
    adapted = [(half, each) for half, each in enumerate(stacks) if isinstance(each, LoRA)]
    if not adapted:
        return None, None, 1.0
    is_transposed, scale = bool(options.matrix_op(trans_b, "trans_b")), adapted[0][1].scale
    rank_of_a, rank_of_b, columns_of_b = (1, 2, 1) if is_transposed else (2, 1, 2)
    has_one_scale, like = adapted[-1][1].scale == scale, adapted[0][1].a
    ns, a_parts, b_parts = namespace_of(like), [], []
    for half, each in adapted:
        base_of(each, f"w_in[{half}]", trans_b)  # which checks the shapes
        a, b = (
            lora.factor(each.a, f"w_in[{half}].a", like),
            lora.factor(each.b, f"w_in[{half}].b", like),
        )
        if not has_one_scale:  # each then goes into its b, unrounded
            wide = promote(BY_NAME[name_of(b.dtype)], FLOAT32).name
            a, b = ns.cast(a, wide), ns.cast(b, wide) * each.scale
        zeros = ns.xp.zeros_like(b)
        a_parts.append(a)
        b_parts.append(ns.xp.concatenate([zeros, b] if half else [b, zeros], columns_of_b))
    a, b = ns.xp.concatenate(a_parts, rank_of_a), ns.xp.concatenate(b_parts, rank_of_b)
    return a, b, scale if has_one_scale else 1.0
