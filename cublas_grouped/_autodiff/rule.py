"""The gradient rule, for any framework.

For y = a @ b, the gradients are dy @ b.T and a.T @ dy. That holds for every ragged form as it
stands, since the ranks of the two factors pick the form of each product. All transposes are flips,
so nothing is copied, and each gradient is again a product that has a gradient.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

from .._spec import CONJUGATE, TRANSPOSE, ListSpec, Spec

LEFT, RIGHT, ADDEND = range(3)


class Framework(Protocol):
    conjugates: bool  # PyTorch's gradients are the conjugates of JAX's
    bfloat16: Any

    def cast(self, x: Any, dtype: Any) -> Any:
        """To a real type, it keeps the real part."""

    def ones(self, shape: tuple[int, int], like: Any) -> Any: ...

    def max(self, first: int, second: int) -> int:
        """Of extents, which may be symbols."""


class Operand(NamedTuple):
    """What the rule has to know about one, whether or not its values were kept."""

    value: Any
    shape: tuple[int, ...]
    dtype: Any


class _Product(NamedTuple):
    a: Any
    b: Any
    flip_a: int
    flip_b: int
    alpha: complex


def _product(
    framework: Framework, side: int, dy: Any, other: Any, flips: Sequence[int], alpha: complex
) -> _Product:
    """That is the gradient of one operand, as it is stored."""
    own, conjugate = flips[side], CONJUGATE * framework.conjugates
    factors = [(dy, own), (other, flips[1 - side] ^ TRANSPOSE ^ conjugate ^ own)]
    (a, flip_a), (b, flip_b) = factors[::-1] if (side == RIGHT) != own & TRANSPOSE else factors
    is_conjugate = isinstance(alpha, complex) and (own ^ conjugate) & CONJUGATE
    return _Product(a, b, flip_a, flip_b, alpha.conjugate() if is_conjugate else alpha)


def narrowed(framework: Framework, dy: Any, operands: Sequence[Operand]) -> Any:
    """A float32 `dy` would turn bfloat16 products into float32 ones. float16 lacks the range."""
    types = [x.dtype for x in operands if x.dtype.itemsize > 1]  # and not quantized
    is_bfloat16 = all(dtype == framework.bfloat16 for dtype in types)
    return framework.cast(dy, framework.bfloat16) if is_bfloat16 else dy


def _backend(backend: str) -> str:
    """hopper refuses the gradients of some products that it takes."""
    return "auto" if backend == "hopper" else backend


Multiply = Callable[[Any, Any, Spec], Any]  # with the sizes of the product in hand


def operand_gradient(
    framework: Framework,
    multiply: Multiply,
    side: int,
    dy: Any,
    operands: Sequence[Operand],
    spec: Spec,
) -> Any:
    own, flips = operands[side], (spec.flip_a, spec.flip_b)
    if spec.format and spec.flip_a:  # quantized weights have to stay on the right
        gradient = operand_gradient(
            framework, multiply, side, dy, operands, spec._replace(flip_a=0)
        )
        return gradient.mT
    a, b, flip_a, flip_b, alpha = _product(
        framework, side, dy, operands[1 - side].value, flips, spec.alpha
    )
    spec = spec._replace(flip_a=flip_a, flip_b=flip_b, alpha=alpha)
    return framework.cast(_multiply(multiply, a, b, own.shape[0], spec), own.dtype)


def bias_gradient(
    framework: Framework,
    multiply: Multiply,
    dy: Any,
    ranks: tuple[int, int],
    bias: Operand,
    spec: Spec,
) -> Any:
    """A sum over each group is a product with ones. 16 bytes of them a row suit every kernel."""
    if ranks[LEFT] == ranks[RIGHT]:
        return framework.cast(dy.sum(1), bias.dtype)
    are_rows, width = ranks[LEFT] == 2, 8 if dy.dtype.itemsize == 2 else 1
    ones = framework.ones((dy.shape[0 if are_rows else 1], width), dy)
    spec = spec._replace(
        flip_a=TRANSPOSE,
        flip_b=0 if are_rows else TRANSPOSE,
        alpha=1.0,
        precision="highest",
        format=None,
    )
    return framework.cast(_multiply(multiply, ones, dy, bias.shape[0], spec)[:, 0], bias.dtype)


def _multiply(multiply: Multiply, a: Any, b: Any, groups: int, spec: Spec) -> Any:
    """`groups` counts the matrices of the result, if it has any."""
    spec = spec._replace(out_dtype=None, backend=_backend(spec.backend))
    if a.ndim + b.ndim > 4:
        return multiply(a, b, spec)
    owners, share = spec.batches // spec.share, spec.share
    held = groups // owners
    result = multiply(a, b, spec._replace(share=1, held=held))
    if share == 1:
        return result
    axes = (held * owners, share, 1) if spec.is_group_major else (owners, share, held)
    return result.reshape(*axes, *result.shape[1:]).sum(1).reshape(groups, *result.shape[1:])


def list_gradients(
    framework: Framework,
    multiply: Callable[[list[Any], list[Any], ListSpec], Sequence[Any]],
    wanted: Sequence[tuple[int, int]],
    bias_types: dict[int, Any],
    dys: Sequence[Any],
    pairs: Sequence[Sequence[Operand]],
    spec: ListSpec,
) -> list[list[Any]]:
    """Of the left operands, the right ones and the biases, with None for those not asked for.

    `wanted` has pairs and sides, which take one call. The biases in `bias_types` take another.
    """
    gradients: list[list[Any]] = [[None] * len(dys) for _ in range(3)]

    def run(products: Sequence[_Product], precision: str | None) -> Sequence[Any]:
        if not products:
            return []
        lefts, rights, flips_a, flips_b, alphas = zip(*products, strict=True)
        settings = ListSpec(flips_a, flips_b, alphas, None, precision, _backend(spec.backend))
        return multiply(list(lefts), list(rights), settings)

    def product(i: int, side: int) -> _Product:
        flips, other = (spec.flips_a[i], spec.flips_b[i]), pairs[i][1 - side].value
        return _product(framework, side, narrow[i], other, flips, spec.alphas[i])

    narrow = {i: narrowed(framework, dys[i], pairs[i]) for i in dict(wanted)}
    results = run([product(*each) for each in wanted], spec.precision)
    for (i, side), result in zip(wanted, results, strict=True):
        gradients[side][i] = framework.cast(result, pairs[i][side].dtype)

    summed = [dys[i] for i in bias_types]
    longest = reduce(framework.max, [dy.shape[0] for dy in summed], 0)
    ones = {
        dtype: framework.ones((1, longest), dy)
        for dtype, dy in {dy.dtype: dy for dy in summed}.items()
    }
    sums = run(
        [_Product(ones[dy.dtype][:, : dy.shape[0]], dy, 0, 0, 1.0) for dy in summed], "highest"
    )
    for (i, dtype), result in zip(bias_types.items(), sums, strict=True):
        gradients[ADDEND][i] = framework.cast(result[0], dtype)
    return gradients
