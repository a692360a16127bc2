"""Ragged products on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..._arrays import numpy
from ..._core.dtypes import EXACT, accumulator
from ..._core.problem import Form, Nesting, Product, View
from ..._quant.forms import Plain, Repacked, memory_of
from ..common import Launch, convert_cpu, launch_of, rows


def prepare(product: Product) -> Launch:
    """Returns a launch that multiplies the groups one after another with NumPy."""
    if product.is_fp8:  # no code times its scale is rounded to 16 bits
        wide = accumulator(product.operand)
        return rows.rounding(prepare, replace(product, arithmetic=EXACT[wide]), wide)
    return launch_of(product, lambda product, _: _multiply_each(_groups(product)))


def _groups(product: Product) -> Iterator[Product]:
    """Yields each group's plain product, and those of the rows that belong to no group."""
    nesting = product.nesting or Nesting(1, 1, product.groups, (0, 1))
    offset = product.group_offset
    firsts = np.resize(offset.numpy() if offset else 0, nesting.batches).tolist()
    length = product.length // nesting.batches
    for batch, (offsets, first) in enumerate(zip(product.host_offsets(), firsts, strict=True)):
        first = min(max(first, 0), len(offsets) - 1)
        offsets = (offsets + offsets[-1:] * nesting.held)[first : first + nesting.held + 1]
        bounds = [batch * length + offset for offset in (0, *offsets, length)]
        for group, span in enumerate(pairwise(bounds[1:-1])):
            yield _group(product, nesting.matrix(batch, group), *span)
        if product.form is Form.ROWS:
            yield from (product.outside(*bounds[:2]), product.outside(*bounds[-2:]))


def _group(product: Product, index: int, start: int, stop: int) -> Product:
    part, layout = product.group(index, start, stop), product.quantization
    if layout and part.has_sums:
        values = numpy.LIBRARY.view(np.empty((1, layout.k, layout.n), product.operand.numpy))
        memory = memory_of(product.b, layout).rows(index, index + 1)
        convert_cpu.convert(layout, Repacked(memory), Plain(values))
        part.b = (values.transposed() if product.is_b_transposed else values).entry(0)
    return part


def _multiply_each(products: Iterable[Product]) -> None:
    with np.errstate(all="ignore"):  # NaN and overflow are results here, as they are on a GPU
        for product in products:
            if 0 not in product.out.shape:
                _multiply(product)


def _multiply(product: Product) -> None:
    wide = accumulator(product.operand).numpy

    def read(view: View) -> Any:
        return widened(view.numpy(), view.conjugated, wide)

    old = read(product.out) if product.beta else None
    bias = product.bias and read(product.bias)
    total = affine(read(product.a), read(product.b), product.alpha, product.beta, old, bias)
    product.out.numpy()[...] = total.conj() if product.out.conjugated else total


def widened(array: Any, is_conjugated: bool, wide: np.dtype[Any]) -> Any:
    """Returns the values that an array stands for, in the accumulator's type."""
    array = array.astype(wide, copy=False)
    return array.conj() if is_conjugated else array


def affine(a: Any, b: Any, alpha: complex, beta: complex, old: Any, bias: Any) -> Any:
    """Returns `alpha * a @ b + beta * old + bias`, of arrays that have the accumulator's type."""
    total = a @ b
    if alpha != 1 and a.shape[-1]:
        total *= total.dtype.type(alpha)
    if beta:
        total += old if beta == 1 else total.dtype.type(beta) * old
    if bias is not None:
        total += bias
    return total
