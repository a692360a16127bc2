"""Weights with a low-rank adapter."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._arguments import companions, lora, operands, options
from .._arrays import library_for
from .._arrays.namespaces import namespace_of
from .._core.dtypes import BY_NAME, name_of, promote
from .._core.locks import once
from .._core.spec import Spec, backend_for_gradients, precision_for_gradients
from .._core.tracing import is_compiling
from .._frameworks import binding_for, call
from .._ops.operation import Operation
from .quantized import Packed, unpacked


@dataclass(frozen=True, eq=False)
class LoRA:
    """Stands for the weights `base + scale * a @ b`, which are never formed.

    It goes wherever `QuantizedWeights` may. Gradients reach `a`, `b` and a dense `base`. With
    `trans_b`, each of the three that is dense has its last two axes swapped.

    Attributes:
        base: Weights of shape (G, K, N), dense or quantized.
        a: Of shape (G, K, r), with any rank r. It is cast to the rows' type.
        b: Of shape (G, r, N), likewise.
        scale: A real number.

    Raises:
        TypeError, ValueError: For a bad field. The shapes are checked by the call that takes it.

    Example:
        >>> weights = cg.LoRA(np.ones((1, 2, 2)), np.ones((1, 2, 1)), np.eye(2)[None, :1], 0.5)
        >>> cg.ragged_matmul(np.ones((1, 2)), weights, [1])
        array([[3., 2.]])
    """

    base: Any
    a: Any
    b: Any
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not is_compiling():
            object.__setattr__(self, "scale", lora.scale_of(self.scale))
            for name in "base", "a", "b":
                if not operands.has_shape(x := getattr(self, name)):
                    raise TypeError(f"{name} is of type {type(x).__name__}, but must be an array.")
            if "jax" in sys.modules:
                _register_pytree()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoRA, (self.base, self.a, self.b, self.scale)


@once
def _register_pytree() -> None:
    sys.modules["jax"].tree_util.register_pytree_node(
        LoRA, lambda weights: ((weights.base, weights.a, weights.b), weights.scale), _of_leaves
    )


def _of_leaves(scale: float, leaves: Any) -> LoRA:
    """Puts weights together for JAX. A leaf may be anything, so none is checked."""
    weights = object.__new__(LoRA)
    vars(weights).update(zip(("base", "a", "b", "scale"), (*leaves, scale), strict=True))
    return weights


def base_of(weights: LoRA, name: str, trans_b: Any) -> tuple[Any, Any]:
    """Checks the shapes, and returns the base and the `trans_b` with which it is multiplied."""
    base, is_transposed = weights.base, bool(options.matrix_op(trans_b, "trans_b"))
    _, layout = unpacked(base, trans_b)
    shape = tuple(base.shape)
    if layout:
        shape = *shape[:-2], layout.k, layout.n
    elif is_transposed:
        shape = *shape[:-2], *shape[:-3:-1]
    lora.check_shapes(name, base.shape, shape, weights.a, weights.b, is_transposed)
    if not isinstance(base, Packed):
        return base, trans_b
    return base.mT if is_transposed and hasattr(base, "mT") else base, False


def multiply(
    operation: Operation, spec: Spec, rows: Any, integers: tuple[Any, ...], weights: LoRA,
    by_base: Callable[[], Any], has_out: bool,
) -> Any:  # fmt: skip
    """Returns what `by_base` does, plus the adapter's term over the same groups.

    The `spec` is that of the call, as if its weights were dense. Only `by_base` reports bad sizes.
    """
    rows = companions.computable(rows, "a")
    if (dtype := BY_NAME.get(name_of(rows.dtype))) is None:
        return by_base()  # which says what is wrong with that type
    if not isinstance(weights.base, Packed):
        dtype = promote(dtype, BY_NAME.get(name_of(weights.base.dtype), dtype))
    a, b = (lora.factor(x, name, rows) for x, name in ((weights.a, "b.a"), (weights.b, "b.b")))
    a, b = (namespace_of(x).cast(x, dtype.name) for x in (a, b))
    spec = spec._replace(
        precision=precision_for_gradients(spec.precision),
        backend=backend_for_gradients(spec.backend),
        clamps=True,
    )
    to_narrow = spec._replace(alpha=weights.scale, out_dtype=None)
    (narrow,) = call(operation, (rows, a, None, *integers), to_narrow)

    y = by_base()
    arrays, spec = (narrow, b, None, *integers), spec._replace(op_a=0, out_dtype=name_of(y.dtype))
    if not has_out and (
        is_compiling() or binding_for([y, narrow, b], integers) or not _is_mutable(y)
    ):
        return y + call(operation, arrays, spec)[0]
    return call(operation, arrays, spec, [y], 1.0)[0]


def _is_mutable(array: Any) -> bool:
    library = library_for(array)
    return library is not None and library.is_mutable
