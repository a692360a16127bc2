"""The checks have to catch the faults that a kernel is likely to have."""

import checker
import numpy as np
import pytest
from checker import BF16, F32
from harness import sample


def right(a, b):
    return (a.astype(F32) @ b.astype(F32)).astype(BF16)


def drops_the_last_k(a, b):
    return right(a[:, :-1], b[:-1])


def sums_blocks_in_16_bits(a, b):
    return sum(right(a[:, k : k + 64], b[k : k + 64]) for k in range(0, len(b), 64))


def truncates(a, b):
    return ((a.astype(F32) @ b.astype(F32)).view(np.uint32) >> 16).astype(np.uint16).view(BF16)


def repeats_a_row(a, b):
    return right(a[[*range(len(a) - 1), -2]], b)


def leaves_a_nan(a, b):
    result = right(a, b)
    result[3, 5] = np.nan
    return result


def judge(multiply, exact):
    rng = np.random.default_rng(0)
    a, b = sample(rng, (64, 2048), BF16, exact), sample(rng, (2048, 64), BF16, exact)
    expected, magnitude = checker.reference(a, b)
    if exact:
        checker.assert_exact(multiply(a, b), expected)
    else:
        checker.assert_close(multiply(a, b), expected, magnitude)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "fault", [drops_the_last_k, sums_blocks_in_16_bits, truncates, repeats_a_row, leaves_a_nan]
)
def test_each_check_catches_each_fault(fault, exact):
    judge(right, exact)
    with pytest.raises(AssertionError, match="elements are wrong"):
        judge(fault, exact)
