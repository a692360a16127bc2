"""Runs a call on arrays that have memory, with no thought of gradients or tracing."""

from collections.abc import Sequence
from typing import Any

from . import _dispatch, _list_dispatch, _warm
from ._arguments import lists, ragged
from ._arguments.options import Flip
from ._spec import ListSpec, Spec


def ragged_product(
    a: Any,
    b: Any,
    bias: Any,
    sizes: Any,
    first: Any,
    spec: Spec,
    out: Any = None,
    beta: Any = 0.0,
    key: object = None,
) -> Any:
    """`key` is from `_warm.repeat`, if the caller has tried that already."""
    if key is None and out is None and first is None and type(beta) is float and not beta:
        result, key = _warm.repeat(a, b, sizes, bias, spec)
        if result is not None:
            return result
    call, product = ragged.parse(a, b, bias, sizes, first, spec, out, beta)
    result, route = _dispatch.run(call, product, spec.backend)
    if key is not None:
        _warm.remember(key, call, product, route, sizes, spec)
    return result if out is None else out


def listing(
    lefts: Sequence[Any],
    rights: Sequence[Any],
    biases: Sequence[Any],
    spec: ListSpec,
    out: Any = None,
) -> lists.Listing:
    flips = (list(map(Flip, flips)) for flips in (spec.flips_a, spec.flips_b))
    bias = biases if any(bias is not None for bias in biases) else None
    return lists.parse(
        lefts,
        rights,
        out,
        bias,
        spec.alphas,
        0.0,
        next(flips),
        next(flips),
        spec.out_dtype,
        spec.precision,
    )


def list_products(
    lefts: Sequence[Any],
    rights: Sequence[Any],
    biases: Sequence[Any],
    spec: ListSpec,
    out: Any = None,
) -> list[Any]:
    """New results do not share an allocation."""
    parsed = listing(lefts, rights, biases, spec, out)
    return _list_dispatch.find(parsed, spec.backend, is_packed=False)[0].run(
        parsed.call, parsed.values
    )
