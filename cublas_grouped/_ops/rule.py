"""The derivatives of one product.

For y = a @ b, the gradients are dy @ b.T and a.T @ dy. That holds for every ragged form as it
stands, since the ranks of the two factors pick the form of each product. All transposes are ops,
so nothing is copied, and each gradient is again a product that has a gradient.
"""

from collections.abc import Sequence
from operator import methodcaller
from typing import Any, NamedTuple

from .._core.columns import Column, each, is_complex
from .._core.dtypes import BY_NAME, FLOAT32, name_of, promote
from .._core.spec import CONJUGATE, TRANSPOSE
from .operation import Framework, Result

LEFT, RIGHT, ADDEND = range(3)


class Factors(NamedTuple):
    """Holds the product that gives a gradient or a tangent."""

    a: Any
    b: Any
    op_a: int
    op_b: int
    alpha: Any


def result(
    a: Any, shape_b: Any, b: Any, ops: Sequence[int], stack: Any, name: str | None
) -> Result:
    """Returns the result of one product, after the axes of its `stack`, in the type of that `name`.

    Without a name the types of `a` and `b` promote.
    """
    rows, columns = a.shape[-2 + (ops[0] & TRANSPOSE)], shape_b[-1 - (ops[1] & TRANSPOSE)]
    types = (BY_NAME.get(name_of(x.dtype), FLOAT32) for x in (a, b))
    return Result((*stack, rows, columns), name or promote(*types).name)


def gradient(
    framework: Framework, side: int, dy: Any, other: Any, own: int, others: int, alpha: Column
) -> Factors:
    """Returns the product that gives one operand's gradient, as that is before its `own` op."""
    conjugate = CONJUGATE * framework.conjugates
    others = others ^ TRANSPOSE ^ conjugate ^ own
    if type(alpha) is not float and (own ^ conjugate) & CONJUGATE and is_complex(alpha):
        alpha = each(methodcaller("conjugate"), alpha)
    if (side == RIGHT) != own & TRANSPOSE:
        return Factors(other, dy, others, own, alpha)
    return Factors(dy, other, own, others, alpha)


def narrowed(framework: Framework, dy: Any, a: Any, b: Any) -> Any:
    """Returns `dy` in bfloat16 if the operands are, so that their products stay that fast.

    float16 lacks the range for that.
    """
    is_bfloat16 = name_of(a.dtype) == "bfloat16" and (b.dtype == a.dtype or b.dtype.itemsize == 1)
    return framework.cast(dy, a.dtype) if is_bfloat16 and dy.dtype != a.dtype else dy


def without_k(a: Any, b: Any, op_a: int, op_b: int) -> tuple[Any, Any]:
    """Returns operands whose product is nothing but its bias."""
    return (
        a[..., :0, :] if op_a & TRANSPOSE else a[..., :0],
        b[..., :0] if op_b & TRANSPOSE else b[..., :0, :],
    )
