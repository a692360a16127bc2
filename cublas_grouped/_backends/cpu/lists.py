"""Lists on the host."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from ..._core import columns
from ..._core.columns import Column
from ..._core.dtypes import UINT8, accumulator
from ..._core.pairs import BIAS, CONJUGATED, KINDS, A, B, Matrices, Pairs, Values, type_of
from ..._core.problem import HOST, View
from .ragged import affine, widened

# All addresses as one array, which is never read as a whole. A view of it is the quickest way from
# an address to an array.
_LOWEST = 16
_MEMORY = View.contiguous(None, _LOWEST, (1 << 62,), UINT8, HOST).numpy()


def multiply_pairs(pairs: Pairs, values: Values, stream: None) -> None:
    """Multiplies the pairs one by one, or as one stack if that is what they are."""
    wide, count = accumulator(pairs.operand), pairs.length
    is_stack = pairs.heads is None and _are_stacks(pairs, values)

    def read(role: int) -> Iterable[Any]:
        matrices: Matrices = pairs[role]  # type: ignore[assignment]
        arrays = _arrays(matrices, values[role], count, is_stack)
        if columns.is_always(matrices.kinds, KINDS[wide]):
            return arrays
        conjugated = (kind >= CONJUGATED for kind in columns.entries(matrices.kinds, count))
        return map(widened, arrays, conjugated, repeat(wide.numpy))

    outs = _arrays(pairs.out, values.out, count, is_stack)
    is_bare = columns.is_always(values.alpha, 1) and not columns.is_ever(pairs.reads_out)
    with np.errstate(all="ignore"):
        if is_bare and not pairs.bias and columns.is_always(pairs.out.kinds, KINDS[wide]):
            list(map(np.matmul, read(A), read(B), outs))
            return
        heads = range(count) if pairs.heads is None else pairs.heads
        options = heads, pairs.out.kinds, values.alpha, values.beta
        biases = read(BIAS) if pairs.bias else repeat(None)
        sums: dict[int, Any] = {}  # of the chains so far, unrounded
        entries = (columns.entries(x, count) for x in options)
        each = zip(read(A), read(B), outs, biases, *entries, strict=False)  # a stack counts as one
        for a, b, out, bias, head, kind, alpha, beta in each:
            old = sums.get(head)
            if old is None and beta:
                old = widened(out, kind >= CONJUGATED, wide.numpy)
            has_bias = bias is not None and bias.size
            total = affine(a, b, alpha, beta, old, bias if has_bias else None)
            out[...] = total.conj() if kind >= CONJUGATED else total
            if pairs.heads is not None:
                sums[head] = total


def _are_stacks(pairs: Pairs, values: Values) -> bool:
    """Returns whether the pairs differ in nothing but addresses, which grow evenly."""
    if not all(type(addresses) in (range, int) for addresses in values[: BIAS + 1]):
        return False
    present = [matrices for matrices in pairs[: BIAS + 1] if isinstance(matrices, Matrices)]
    alike = [
        values.alpha,
        values.beta,
        *(x for matrices in present for x in (*matrices.shapes_and_strides, matrices.kinds)),
    ]
    return all(map(columns.is_shared, alike))


def _arrays(matrices: Matrices, addresses: Column, count: int, is_stack: bool) -> list[Any]:
    """Returns one role's matrices as NumPy's arrays, or a list of one stack of them."""
    first = columns.entry(addresses, 0)
    if is_stack:
        step = addresses.step if type(addresses) is range else 0
        one = matrices.view(0, HOST).at(first, HOST)
        return [replace(one.repeated(count), strides=(step, *one.strides)).numpy()]
    rows, widths, downs, acrosses, kinds = (
        columns.entries(x, count) for x in (*matrices.shapes_and_strides, matrices.kinds)
    )
    if isinstance(first, np.ndarray):  # they are here already, but as they are stored
        return [
            x if x.ndim == 2 and len(x) == m and x.strides[0] == down else _turned(x, m, n)
            for x, m, n, down in zip(addresses, rows, widths, downs, strict=True)
        ]
    each = zip(columns.entries(addresses, count), rows, widths, downs, acrosses, kinds, strict=True)
    return [
        np.ndarray((m, n), type_of(kind).numpy, _MEMORY, at - _LOWEST, (down, across))
        if m * n
        else np.empty((m, n), type_of(kind).numpy)
        for at, m, n, down, across, kind in each
    ]


def _turned(array: Any, rows: int, width: int) -> Any:
    """Returns a matrix transposed, or a vector or a number as a matrix of that shape."""
    return array.T if array.ndim == 2 else array.reshape(rows, width)
