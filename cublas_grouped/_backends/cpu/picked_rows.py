"""Products on the host whose rows pick their matrix."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..._arrays import numpy
from ..._core.problem import HOST, Form, Product, View
from ..common import Launch
from . import ragged


def prepare(product: Product, ids: View) -> Launch:
    """Returns a launch that takes the address of the ids in place of sizes."""

    def launch(length: int, a: int, b: int, out: int, bias: int, at: int, *rest: Any) -> None:
        keys = replace(ids.at(at, HOST), shape=(length,)).numpy().astype(np.int64)
        order = np.argsort(keys, kind="stable")
        offsets = np.searchsorted(keys[order], np.arange(product.groups + 1)).astype(np.int32)
        *scalars, _ = rest
        given = product.bind(length, a, b, out, bias, offsets.tobytes(), *scalars)

        axes = given.ragged_axes.items()
        copies: Any = {role: _in_order(getattr(given, role), axis, order) for role, axis in axes}
        in_order = replace(given, **copies)
        ragged.prepare(in_order)(*in_order.arguments(), None)
        if given.form is Form.ROWS:
            given.out.numpy()[order] = in_order.out.numpy()

    return launch


def _in_order(view: View, axis: int, order: Any) -> View:
    """Returns a copy of the matrix with its `axis` in that order."""
    copy = numpy.LIBRARY.view(view.numpy().take(order, axis))
    return replace(copy, conjugated=view.conjugated)
