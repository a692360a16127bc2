"""What the arguments of `gather_matmul`, `moe` and their gradients have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._arrays.library import Call
from .._core.dtypes import INT32, DType
from .._core.layer import adapter_spec
from .._core.problem import HOST, MAX_EXTENT, Product, View
from .._core.spec import TRANSPOSE, Spec
from . import companions, operands, ragged


def require_shape(x: Any, name: str, shape: Sequence[int], reason: str) -> None:
    """Raises unless the array is absent or has that shape, for which `reason` is the reason."""
    if x is not None and tuple(x.shape) != tuple(shape):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must have shape {tuple(shape)}: {reason}."
        )


def require_integers(ids: View, name: str) -> None:
    if not ids.dtype.max_integer:
        raise TypeError(f"{name} has type {ids.dtype}, but must be integers. Cast it to int32.")


def on_same_device_if_given(array: Any, name: str, first: Any) -> Any:
    """Returns `companions.on_same_device` of an array, or None if there is none."""
    return None if array is None else companions.on_same_device(array, name, first)


def stack_shape(b: Any, name: str, spec: Spec) -> tuple[int, int, int]:
    """Returns (G, K, N) of a stack of weights, as it is multiplied."""
    operands.check_rank(b, name, 3)
    groups, k, n = b.shape
    operands.count_groups(groups, name)
    if spec.format:
        return groups, spec.k, spec.n
    return (groups, n, k) if spec.op_b & TRANSPOSE else (groups, k, n)


def temporary(call: Call, shape: Sequence[int], dtype: DType) -> View:
    """Returns a contiguous view that stands for memory which a launch will be given."""
    return View.contiguous(True, 0, tuple(shape), dtype, call.device)


def sorted_rows(call: Call, slots: int, columns: int, dtype: DType) -> View:
    """Returns a `temporary` with a row for each slot, from which a plan for any number is made.

    So it has at least two, since an axis of one has no stride of its own.
    """
    return temporary(call, (min(max(slots, 2), MAX_EXTENT), columns), dtype)


def sorted_product(
    call: Call,
    groups: int,
    spec: Spec,
    a: View,
    b: View,
    bias: View | None = None,
    out: View | None = None,
    beta: Any = 0.0,
) -> Product:
    """Checks a product over groups that a sort is yet to find. The result keeps no array alive."""
    offsets: Any = temporary(call, (groups + 1,), INT32)
    if call.device == HOST:
        offsets = np.zeros(groups + 1, np.int32)
    _, product = ragged.parse((a, b, bias, offsets, None), spec, out, beta)
    product.arithmetic = call.library.arithmetic(product.operand, spec.precision)
    return product


class SortedProduct(NamedTuple):
    """Holds one of a layer's products."""

    product: Product
    role: str | None = None  # "a" or "b", if that operand has each slot's row of some tokens
    is_swapped: bool = False  # it makes the transpose, from its operands in the other order
    term: Product | None = None  # which adds an adapter's narrow rows times a factor to the result

    # If the weights lie in two stacks, these plain products together do what `product` stands for.
    by_stack: tuple[Product, ...] = ()

    @property
    def with_term(self) -> Product:
        """The product as a kernel that adds the term by itself takes it."""
        return replace(self.product, low_rank=self.term.b) if self.term else self.product


def adapter_products(
    call: Call, base: Product, of_base: Spec, factors: tuple[View, View], is_transposed: bool,
    scale: float,
) -> tuple[Product, Product]:  # fmt: skip
    """Returns the products that make an adapter's narrow rows, and that add those to `base`'s."""
    (first, second), spec = factors, adapter_spec(of_base, is_transposed)
    narrow = sorted_product(call, base.groups, spec._replace(alpha=scale), base.a, first)
    rows = temporary(call, narrow.out.shape, base.operand)
    term = sorted_product(
        call, base.groups, spec._replace(out_dtype=base.out.dtype.name), rows, second
    )
    return narrow, replace(term, beta=1.0)


def half_of_columns(matrix: View, half: int) -> View:
    """Returns the first or the second half of a matrix's columns."""
    rows, columns = matrix.shape[0], matrix.shape[1] // 2
    start = matrix.pointer + half * columns * matrix.strides[1]
    return replace(matrix, pointer=start, shape=(rows, columns))


def on_two_stacks(
    of_each: Sequence[Product], rows: View, out: View, bias: View | None = None
) -> SortedProduct:
    """Returns the product of `rows` with two stacks, given that of some rows with each.

    The stacks stand side by side if each takes all of the rows' columns. Otherwise each takes half
    of them, and the second's term is added to the first's.
    """
    first, second = of_each
    groups, k, _ = first.b.shape

    def part(half: int, own: Product) -> Product:
        if k < rows.shape[1]:
            return replace(own, a=half_of_columns(rows, half), beta=float(half))
        return replace(
            own, out=half_of_columns(out, half), bias=bias and half_of_columns(bias, half)
        )

    both = replace(first.b, shape=(groups, rows.shape[1], out.shape[1]))
    whole = replace(first, a=rows, b=both, out=out, bias=bias, second_b=second.b)
    return SortedProduct(whole, by_stack=(part(0, first), part(1, second)))
