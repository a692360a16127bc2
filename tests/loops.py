"""The ragged forms as plain loops in PyTorch or JAX, which that framework differentiates itself."""

from itertools import pairwise

import numpy as np

SIZES = [3, 0, 5, 2]


def shapes(form, length=12, k=6, n=4, groups=4):
    """Of a, b and the bias."""
    return {
        "rows": [(length, k), (groups, k, n), (groups, n)],
        "k": [(k, length), (length, n), (groups, n)],
        "columns": [(groups, n, k), (k, length), (groups, n)],
        "batch": [(groups, 5, k), (groups, k, n), (groups, n)],
    }[form]


def flipped(x, flip):
    return (x.conj() if flip == "H" else x).swapaxes(-1, -2) if flip else x


def ragged_loop(xp, a, b, sizes=None, bias=None, alpha=1, trans_a=False, trans_b=False):
    a, b = flipped(a, trans_a), flipped(b, trans_b)
    if a.ndim > b.ndim:
        return ragged_loop(xp, b.T, a.swapaxes(1, 2), sizes, bias, alpha).T
    if a.ndim == 3:
        return alpha * (a @ b) + (0 if bias is None else bias[:, None])
    parts = []
    for group, (start, stop) in enumerate(pairwise(np.cumsum([0, *sizes]).tolist())):
        y = a[start:stop] @ b[group] if b.ndim == 3 else a[:, start:stop] @ b[start:stop]
        parts.append(alpha * y + (0 if bias is None else bias[group]))
    if b.ndim == 2:
        return xp.stack(parts)
    return xp.concatenate([*parts, xp.zeros_like(a[sum(sizes) :] @ b[0])])
