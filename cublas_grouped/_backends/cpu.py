"""NumPy, for arrays on the host."""

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any

import numpy as np

from .._dtypes import accumulator
from .._pairs import Pairs, Values
from .._problem import HOST, Product, View


def run(product: Product, stream: None) -> None:
    offsets = product.host_offsets()
    groups = (product.group(group, *span) for group, span in enumerate(pairwise(offsets)))
    _multiply_each(chain(groups, product.outside_groups(offsets[0], offsets[-1])))


def run_list(pairs: Pairs, values: Values, stream: None) -> None:
    _multiply_each(pairs.products(values, HOST))


def _multiply_each(products: Iterable[Product]) -> None:
    with np.errstate(all="ignore"):  # NaN and overflow are results here, as they are on a GPU
        for product in products:
            if 0 not in product.out.shape:
                _multiply(product)


def _multiply(product: Product) -> None:
    wide = accumulator(product.operand).numpy

    def read(view: View) -> Any:
        array = view.numpy().astype(wide, copy=False)
        return array.conj() if view.conjugated else array

    total = read(product.a) @ read(product.b)
    if product.a.shape[1]:
        total *= wide.type(product.alpha)
    if product.beta:
        total += wide.type(product.beta) * read(product.out)
    if product.bias:
        total += read(product.bias)
    product.out.numpy()[...] = total.conj() if product.out.conjugated else total
