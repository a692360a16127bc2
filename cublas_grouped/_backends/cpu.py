"""NumPy, for arrays on the host."""

from itertools import pairwise
from typing import Any

import numpy as np

from .._dtypes import FLOAT64
from .._problem import Product


def run(products: list[Product], stream: None) -> None:
    with np.errstate(all="ignore"):  # NaN and overflow are results here, as they are on a GPU
        for product in products:
            if product.form is None:
                _multiply(product)
                continue
            offsets = product.host_offsets()
            for group, (start, stop) in enumerate(pairwise(offsets)):
                _multiply(product.group(group, start, stop))
            for outside in product.outside_groups(offsets[0], offsets[-1]):
                _multiply(outside)


def _multiply(product: Product) -> None:
    if 0 in product.out.shape:
        return
    wide: Any = np.float64 if product.operand is FLOAT64 else np.float32
    out = product.out.numpy()
    total = product.a.numpy().astype(wide, copy=False) @ product.b.numpy().astype(wide, copy=False)
    if product.a.shape[1]:
        total *= wide(product.alpha)
    if product.beta:
        total += wide(product.beta) * out.astype(wide)
    if product.bias:
        total += product.bias.numpy().astype(wide)
    out[...] = total
