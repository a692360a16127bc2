"""Rounding to FP8 as the manual gives it, block by block, and inputs that it leaves exact."""

import ml_dtypes
import numpy as np
from checker import F32, wide
from experts import SWIGLU, activated

E4M3 = ml_dtypes.float8_e4m3fn


@np.errstate(all="ignore")
def quantized(rows):
    rows = rows.astype(F32)
    codes, scales = np.empty(rows.shape, E4M3), np.empty((len(rows), -(-rows.shape[1] // 128)), F32)
    for block in range(scales.shape[1]):
        columns = slice(128 * block, 128 * block + 128)
        most = abs(rows[:, columns]).max(1)
        scales[:, block] = np.where(most == 0, 1, np.maximum(most / np.float32(448), 2.0**-126))
        codes[:, columns] = rows[:, columns] / scales[:, block, None]
    return codes.view(np.uint8), scales


@np.errstate(all="ignore")
def values(codes, scales):
    return codes.view(E4M3).astype(F32) * scales[:, np.arange(codes.shape[1]) // 128]


def rounded(rows):
    return values(*quantized(rows))


def exact(rng, shape, block=(1, 128)):
    """Small integers, times a power of two for each block of the last two axes."""
    *groups, rows, columns = shape
    down, across = (max(extent, 1) if step < 0 else step for extent, step in zip(shape[-2:], block))  # noqa: B905
    integers = rng.integers(-3, 4, shape)
    integers[..., ::down, ::across] = 7  # which is 448 over a power of two
    powers = 2.0 ** rng.integers(-2, 1, (*groups, rows // down + 1, columns // across + 1))
    return integers * powers[..., np.arange(rows) // down, :][..., np.arange(columns) // across]


def layer(
    x, w_in, w_out, expert_ids, expert_weights, activation=SWIGLU, bias_in=None, bias_out=None
):
    """As `experts.reference`, with the rows of both products rounded."""
    y, rows = np.zeros(x.shape), wide(rounded(x))
    for e in range(len(w_in)):
        tokens, slots = np.nonzero(expert_ids == e)
        if len(tokens):
            h = rows[tokens] @ w_in[e] + (0 if bias_in is None else wide(bias_in[e]))
            a = np.array([activated(row, activation) for row in h]).astype(x.dtype)
            results = wide(rounded(a)) @ w_out[e] + (0 if bias_out is None else wide(bias_out[e]))
            np.add.at(y, tokens, wide(expert_weights[tokens, slots, None]) * results)
    return y
