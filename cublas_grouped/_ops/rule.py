"""The derivatives of one product.

For y = a @ b, the gradients are dy @ b.T and a.T @ dy. That holds for every ragged form as it
stands, since the ranks of the two factors pick the form of each product. All transposes are ops,
so nothing is copied, and each gradient is again a product that has a gradient.
"""

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

from .._core.columns import Column, each, is_complex
from .._core.dtypes import BY_NAME, FLOAT32, name_of, promote
from .._core.spec import CONJUGATE, TRANSPOSE
from .operation import Framework, Result

LEFT, RIGHT, ADDEND = range(3)


def result(
    a: Any, shape_b: Any, b: Any, ops: Sequence[int], stack: Any, name: str | None
) -> Result:
    rows, columns = a.shape[-2 + (ops[0] & TRANSPOSE)], shape_b[-1 - (ops[1] & TRANSPOSE)]
    types = (BY_NAME.get(name_of(x.dtype), FLOAT32) for x in (a, b))
    return (*stack, rows, columns), name or promote(*types).name


def gradient(
    framework: Framework, side: int, dy: Any, other: Any, own: int, others: int, alpha: Column
) -> tuple[Any, Any, int, int, Column]:
    """The a, b, op_a, op_b and alpha that give an operand's, as it is before its `own` op."""
    conjugate = CONJUGATE * framework.conjugates
    others = others ^ TRANSPOSE ^ conjugate ^ own
    if type(alpha) is not float and (own ^ conjugate) & CONJUGATE and is_complex(alpha):
        alpha = each(methodcaller("conjugate"), alpha)
    if (side == RIGHT) != own & TRANSPOSE:
        return other, dy, others, own, alpha
    return dy, other, own, others, alpha


def narrowed(framework: Framework, dy: Any, a: Any, b: Any) -> Any:
    """A float32 `dy` would turn bfloat16 products into float32 ones. float16 lacks the range."""
    bfloat16 = framework.xp.bfloat16
    if (
        dy.dtype != bfloat16
        and a.dtype == bfloat16
        and (b.dtype == bfloat16 or b.dtype.itemsize == 1)
    ):
        return framework.cast(dy, bfloat16)
    return dy


def without_k(a: Any, b: Any, op_a: int, op_b: int) -> tuple[Any, Any]:
    """Operands whose product is nothing but its bias."""
    return (
        a[..., :0, :] if op_a & TRANSPOSE else a[..., :0],
        b[..., :0] if op_b & TRANSPOSE else b[..., :0, :],
    )
