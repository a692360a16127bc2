"""Random inputs for each kind of call, and a plain loop that gives the same result."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._api import layers, products, quantized
from .._core.dtypes import COMPLEX, DType


class Work(NamedTuple):
    """Holds the calls to time, and a plain loop that gives their result."""

    title: str
    operations: int
    calls: dict[str, Callable[..., Any]]  # by what follows a backend's name in the table
    loop: Callable[[], Any]


def dealt(rows: int, groups: int) -> list[int]:
    """Returns the sizes of groups among which the rows are dealt at random."""
    return list(map(int, np.random.default_rng(0).multinomial(rows, [1 / groups] * groups)))


def _random(xp: Any, dtype: DType, *shape: int) -> Any:
    values = xp.random.standard_normal(shape)
    return (values + 1j * values[::-1] if dtype in COMPLEX else values).astype(dtype.numpy)


def ragged(
    xp: Any,
    dtype: DType,
    sizes: Sequence[int],
    k: int,
    n: int,
    form: str = "nn",
    format: Any = None,
    rounds_weights: bool = False,
) -> Work:
    """Returns a ragged product to time.

    If it `rounds_weights` to the format, the format's own error does not count.
    """
    groups, rows, make = len(sizes), sum(sizes), partial(_random, xp, dtype)
    spans = [slice(*span) for span in pairwise(np.cumsum([0, *sizes]).tolist())]
    a, others = make(rows, k), {}
    if form == "wgrad":
        if format:
            raise ValueError("--quantize is given, but --form wgrad has no weights.")
        a, b = a.T, make(rows, n)
        pairs = [(a[:, span], b[span]) for span in spans]
    else:
        b = xp.stack([make(*((n, k) if form == "nt" else (k, n))) for _ in sizes])
        b = b.swapaxes(1, 2) if form == "nt" else b
        if format:
            others[f", {format}"] = weights = quantized.quantize(b, format)
            b = weights.dequantize() if rounds_weights else b
        pairs = [(a[span], matrix) for span, matrix in zip(spans, b, strict=True) if a[span].size]
    calls: dict[str, Callable[..., Any]] = {
        suffix: partial(products.ragged_matmul, a, each, xp.asarray(sizes))
        for suffix, each in {"": b, **others}.items()
    }
    title = f"{groups} groups, {rows} rows, k = {k}, n = {n}, form {form}"
    return Work(title, 2 * rows * k * n, calls, lambda: [x @ y for x, y in pairs])


def listed(xp: Any, dtype: DType, shapes: Sequence[Sequence[int]]) -> Work:
    """Returns a list to time, with these (m, n, k)."""
    lefts = [_random(xp, dtype, m, k) for m, _, k in shapes]
    rights = [_random(xp, dtype, k, n) for _, n, k in shapes]
    return Work(
        f"{len(shapes)} pairs",
        sum(2 * m * n * k for m, n, k in shapes),
        {"": partial(products.grouped_gemm, lefts, rights)},
        lambda: [x @ y for x, y in zip(lefts, rights, strict=True)],
    )


def layer(xp: Any, dtype: DType, tokens: int, groups: int, hidden: int, inner: int) -> Work:
    """Returns a layer to time, in which each token has two experts.

    The loop is spared the routing.
    """

    def make(scale: int, *shape: int) -> Any:
        return (xp.random.standard_normal(shape) * scale**-0.5).astype(dtype.numpy)

    x, shares = make(1, tokens, hidden), xp.random.uniform(size=(tokens, 2)).astype("float32")
    w_in, w_out = make(hidden, groups, hidden, 2 * inner), make(inner, groups, inner, hidden)
    ids = np.random.default_rng(0).random((tokens, groups)).argsort()[:, :2].copy()
    slots = {e: tuple(map(xp.asarray, np.nonzero(ids == e))) for e in np.unique(ids).tolist()}

    def loop() -> Any:
        y = xp.zeros(x.shape, "float32")
        for e, (token, slot) in slots.items():
            gate, up = xp.split((x[token] @ w_in[e]).astype("float32"), 2, axis=1)
            rows = (gate / (1 + xp.exp(-gate)) * up).astype(x.dtype) @ w_out[e]
            y[token] += shares[token, slot][:, None] * rows.astype("float32")
        return y

    title = f"a layer of {groups} experts, {tokens} tokens, {hidden} wide and {inner} inside"
    call = partial(layers.moe, x, w_in, w_out, xp.asarray(ids), shares)
    return Work(title, 12 * tokens * hidden * inner, {"": call}, loop)
