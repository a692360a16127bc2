"""Judges a product element by element, against float64."""

from itertools import pairwise

import ml_dtypes
import numpy as np

F16, BF16 = np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)
F32, F64 = np.dtype("float32"), np.dtype("float64")
C64, C128 = np.dtype("complex64"), np.dtype("complex128")

# Errors of the accumulator, in its unit roundoff times the sum of the terms' magnitudes.
ACCUMULATION = 16
TF32_INPUTS = 2 * 2.0**-10  # both factors may be truncated to 10 bits


def roundoff(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def wide(array):
    array = np.asarray(array)
    return array.astype(C128 if array.dtype.kind == "c" else F64)


def reference(a, b, alpha=1.0, beta=0.0, old=None, bias=None):
    """The exact result, and the sum of its terms' magnitudes."""
    a, b = wide(a), wide(b)
    terms = [alpha * (a @ b)]
    if beta:
        terms.append(beta * wide(old))
    if bias is not None:
        terms.append(wide(bias))
    return sum(terms), abs(alpha) * (abs(a) @ abs(b)) + sum(map(abs, terms[1:]))


def ragged_reference(a, b, offsets, alpha=1.0, beta=0.0, old=None, bias=None):
    dtype = np.result_type(wide(a[:0]), wide(b[:0]))
    exact = beta * wide(old) if beta else np.zeros((len(a), b.shape[2]), dtype)
    magnitude = abs(exact)
    for group in np.flatnonzero(np.diff(offsets)):
        rows = slice(offsets[group], offsets[group + 1])
        exact[rows], magnitude[rows] = reference(
            a[rows],
            b[group],
            alpha,
            beta,
            old[rows] if beta else None,
            None if bias is None else bias[group],
        )
    return exact, magnitude


def stacked_reference(pairs, shape, alpha=1.0, beta=0.0, old=None, bias=None):
    """For the forms that give each group a matrix."""
    exact, magnitude = np.zeros(shape, C128), np.zeros(shape)
    for group, (a, b) in enumerate(pairs):
        exact[group], magnitude[group] = reference(
            a, b, alpha, beta, old[group] if beta else None, None if bias is None else bias[group]
        )
    return (exact if exact.imag.any() else exact.real), magnitude


def gradient_reference(x, dy, offsets, **options):
    """`x.T @ dy` over each group's rows."""
    pairs = [(x[start:stop].T, dy[start:stop]) for start, stop in pairwise(offsets)]
    return stacked_reference(pairs, (len(pairs), x.shape[1], dy.shape[1]), **options)


def _assert_within(got, expected, allowed):
    assert got.shape == expected.shape
    wrong = ~(abs(wide(got) - expected) <= allowed)
    if wrong.any():
        first = tuple(int(index) for index in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong, the first at {first}: "
            f"{got[first]} instead of {expected[first]}"
        )


def assert_exact(got, exact):
    """For small integers, whose sums no accumulator rounds."""
    _assert_within(got, wide(wide(exact).astype(got.dtype)), 0)


def assert_close(got, exact, magnitude, tf32=False):
    relative = (
        ACCUMULATION * roundoff(F64 if got.dtype in (F64, C128) else F32) + tf32 * TF32_INPUTS
    )
    underflow = float(ml_dtypes.finfo(got.dtype).smallest_subnormal) / 2
    _assert_within(got, exact, roundoff(got.dtype) * abs(exact) + relative * magnitude + underflow)
