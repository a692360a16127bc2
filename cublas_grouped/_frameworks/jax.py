"""Each operation as a JAX primitive, with its rules for jit, jvp, transposition and vmap."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._arguments import quantized
from .._arrays import jax as adapter
from .._arrays import library_for
from .._arrays.borrowed import Symbols, describe
from .._arrays.namespaces.jax import NAMESPACE
from .._core.dtypes import DType
from .._core.errors import require_version
from .._core.problem import HOST, View
from .._ops import OPERATIONS
from .._ops.operation import Arrays, Operation, Saved
from .._ops.planned import Composite
from .._ops.step import Step
from .._ops.vmap import Batched
from .._quant.formats import Quantization
from . import jax_steps, require_own, xla
from .jax_steps import described, live, zero_tangent

require_version("JAX", jax.__version__, (0, 10), "under jit, grad or vmap ")

ARRAY, OWN = jax.Array, "a JAX array under a JAX transformation"


def call(operation: Operation, arrays: Arrays, spec: Any, *unused: object) -> Sequence[Any]:
    """Checks an operation and binds its primitive.

    Integers on the host become constants now, and so does JAX's precision.
    """
    require_own(ARRAY, OWN, operation, arrays, spec)
    count = len(arrays) - operation.integers
    own = [*arrays[:count], *map(_on_device, arrays[count:])]
    symbols = Symbols()
    views = [
        given if x is None else describe(x, symbols) for x, given in zip(own, arrays, strict=True)
    ]
    _, checked, spec = operation.check(views, spec)
    arrays = [
        x if isinstance(y, View) or y is None else jnp.asarray(y, jnp.int32)
        for x, y in zip(own, checked, strict=True)
    ]
    arrays[count:] = [x if x is None else jnp.atleast_1d(x) for x in arrays[count:]]
    return FRAMEWORK.apply(operation, arrays, with_precision(spec))


def with_precision(spec: Any) -> Any:
    """Returns the spec with JAX's present default as its precision, unless it names one."""
    default = "tf32" if adapter.LIBRARY.allows_tf32() else "highest"
    return spec._replace(precision=spec.precision or default)


def alike(arrays: Arrays) -> list[Any]:
    """Returns the arrays unsharded, since XLA cannot partition our calls.

    Under shard_map they all vary over the same axes.
    """
    leaves, tree = jax.tree.flatten(list(arrays))
    types = list(map(jax.typeof, leaves))
    varying = frozenset().union(*(each.manual_axis_type.varying for each in types))
    for i, each in enumerate(types):
        leaves[i] = NAMESPACE.plain(leaves[i])
        if missing := varying - each.manual_axis_type.varying:
            leaves[i] = jax.lax.pcast(leaves[i], tuple(sorted(missing, key=str)), to="varying")
    return tree.unflatten(leaves)  # type: ignore[no-any-return]


def stand_in(x: Any, out_dtype: str | None) -> Any:
    """Returns the array itself. `explain` then refuses a tracer, whose device is not known yet."""
    return x


def _on_device(x: Any) -> Any:
    """Returns integers as a JAX array, or None if they are on the host."""
    if isinstance(x, jax.Array) and (
        jnp.issubdtype(x.dtype, jnp.inexact) or x.ndim > 2 or adapter.LIBRARY.is_tracing([x], ())
    ):
        return x
    library = library_for(x)
    if library is None or library.view(x).device == HOST:
        return None
    return x if library is adapter.LIBRARY else jnp.from_dlpack(x, copy=True)


class _Jax:
    """Runs each operation as its primitive."""

    conjugates, xp = False, jnp

    def apply(self, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
        """Binds the operation's primitive.

        That takes only the arrays that are present, and `tree` puts the others back.
        """
        arrays, spec = operation.row_major(arrays, spec)
        leaves, tree = jax.tree.flatten(alike(arrays))
        return _PRIMITIVES[operation].bind(*leaves, tree=tree, spec=spec) if leaves else []

    def compose(self, step: Step, arrays: Arrays, spec: Any) -> Any:
        return jax_steps.compose(self, step, alike(arrays), with_precision(spec))

    def cast(self, x: Any, dtype: Any) -> Any:
        return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)

    def ones(self, shape: tuple[int, int], like: Any) -> Any:
        return jnp.ones(shape, like.dtype)

    def max(self, first: int, second: int) -> int:
        return max(first, second)


class _InSteps(_Jax):
    """Replaces each operation that has steps with those, so that JAX can transpose them."""

    def apply(self, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
        if isinstance(operation, Composite):
            return operation.in_steps(FRAMEWORK, alike(arrays), spec)
        return super().apply(operation, arrays, spec)


FRAMEWORK, _IN_STEPS = _Jax(), _InSteps()


def _like(aval: Any, shape: tuple[int, ...], dtype: str) -> Any:
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding)


def _primitive(name: str, abstract: Any, lowered: Any, parameters: Sequence[str]) -> Primitive:
    """Returns a new primitive with that shape rule, which is `lowered` by tracing a function."""

    def rule(context: Any, *operands: Any, on_host: bool, **values: Any) -> Any:
        is_exported = context.module_context.lowering_parameters.for_export
        bound = partial(lowered, on_host=on_host, is_exported=is_exported)
        return mlir.lower_fun(bound)(context, *operands, **values)

    primitive = Primitive(f"cublas_grouped_{name}")
    primitive.multiple_results = True
    primitive.def_impl(jax.disable_jit(False)(jax.jit(primitive.bind, static_argnames=parameters)))
    primitive.def_abstract_eval(abstract)
    for platform in "cpu", "cuda":
        mlir.register_lowering(primitive, partial(rule, on_host=platform == "cpu"), platform)
    return primitive


def _transposed(operation: Operation, dys: Arrays, arrays: Arrays, spec: Any) -> list[Any]:
    """Returns the gradient of each array that is present, and is yet to be defined."""
    wanted = list(map(ad.is_undefined_primal, arrays))
    operands = described([x.aval if is_so else x for x, is_so in zip(arrays, wanted, strict=True)])
    gradients = operation.gradients(dys, Saved(FRAMEWORK, arrays, operands, wanted, spec))
    return [gradient for gradient, x in zip(gradients, arrays, strict=True) if x is not None]


def _define(operation: Operation) -> Primitive:
    """Returns the operation's primitive. A rule that it does not state comes from its steps."""

    def in_steps(tree: Any, spec: Any) -> jax_steps.Function:
        return lambda *leaves: _IN_STEPS.apply(operation, tree.unflatten(leaves), spec)

    def abstract(*avals: Any, tree: Any, spec: Any) -> list[Any]:
        return [_like(avals[0], *each) for each in operation.results(tree.unflatten(avals), spec)]

    def lowered(*leaves: Any, tree: Any, spec: Any, on_host: bool, is_exported: bool) -> Any:
        arrays = tree.unflatten(leaves)
        if isinstance(operation, Composite) and not xla.can_launch(operation, arrays, on_host):
            return in_steps(tree, spec)(*leaves)
        return xla.call(operation, arrays, spec, on_host=on_host, is_exported=is_exported)

    def jvp(primals: Any, tangents: Any, *, tree: Any, spec: Any) -> tuple[Any, list[Any]]:
        arrays, moved = tree.unflatten(primals), live(tree.unflatten(tangents))
        if not isinstance(operation, Composite):
            results = FRAMEWORK.apply(operation, arrays, spec)
            terms = zip(results, operation.tangents(FRAMEWORK, arrays, moved, spec), strict=True)
            return results, [reduce(jnp.add, x) if x else zero_tangent(y) for y, x in terms]
        if (keeping := operation.keeping(spec)) == spec:  # so this is a higher derivative
            return jax_steps.jvp_through(in_steps(tree, spec), primals, tangents)
        y, *kept = FRAMEWORK.apply(operation, arrays, keeping)
        if all(x is None for x in moved):
            return [y], [zero_tangent(y)]
        leaves, tree = jax.tree.flatten((arrays, kept, moved))
        return [y], _TANGENT.bind(*leaves, operation=operation, tree=tree, spec=keeping)

    def transposed(dys: Any, *leaves: Any, tree: Any, spec: Any) -> list[Any]:
        if all(dy is None for dy in live(dys)):
            return [None] * len(leaves)
        if isinstance(operation, Composite):
            return jax_steps.transpose_through(in_steps(tree, spec), dys, leaves)
        return _transposed(operation, live(dys), tree.unflatten(leaves), spec)

    def batched(leaves: Any, axes: Any, *, tree: Any, spec: Any) -> tuple[Any, Any]:
        size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
        moved = [Batched.of(x, axis, size, jnp) for x, axis in zip(leaves, axes, strict=True)]
        results = operation.batched(FRAMEWORK, tree.unflatten(moved), spec)
        if results is None:
            results = jax_steps.batch_through(in_steps(tree, spec), leaves, axes)
        return results, [0] * len(results)

    primitive = _primitive(operation.name, abstract, lowered, ("tree", "spec"))
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transposed
    batching.primitive_batchers[primitive] = batched
    return primitive


_PRIMITIVES = {operation: _define(operation) for operation in OPERATIONS}


def _define_tangent() -> Primitive:
    """Returns the primitive for the tangent of an operation that keeps results for its gradient.

    Its operands are that one's arrays, what it has kept, and the arrays' tangents. Reverse mode
    only ever transposes it, which gives the operation's own backward pass. Anything else gets the
    transpose of that pass in steps.
    """

    def backward(framework: Any, dy: Any, leaves: Any, operation: Any, tree: Any, spec: Any) -> Any:
        """Returns the gradient for each tangent that is among the `leaves`."""
        arrays, kept, tangents = tree.unflatten(leaves)
        wanted = [x is not None for x in tangents]
        saved = Saved(framework, arrays, described(arrays), wanted, spec, kept)
        gradients = zip(operation.gradients([dy], saved), wanted, strict=True)
        return [gradient for gradient, is_wanted in gradients if is_wanted]

    def abstract(*avals: Any, operation: Operation, tree: Any, spec: Any) -> list[Any]:
        arrays, _, _ = tree.unflatten(avals)
        return [_like(avals[0], *operation.results(arrays, spec)[0])]

    def in_steps(
        *leaves: Any, on_host: bool = False, is_exported: bool = False, **call: Any
    ) -> Any:
        (result,), (_, _, tangents) = (
            abstract(*map(jax.typeof, leaves), **call),
            call["tree"].unflatten(leaves),
        )
        gradients = partial(backward, _IN_STEPS, leaves=leaves, **call)
        return list(jax.linear_transpose(gradients, result)(jax.tree.leaves(tangents)))

    def transposed(dys: Any, *leaves: Any, **call: Any) -> list[Any]:
        if (dy := live(dys)[0]) is None:
            return [None] * len(leaves)
        gradients = backward(FRAMEWORK, dy, leaves, **call)
        aligned = zip(leaves, [None] * (len(leaves) - len(gradients)) + gradients, strict=True)
        return [gradient if ad.is_undefined_primal(x) else None for x, gradient in aligned]

    def jvp(primals: Any, tangents: Any, **call: Any) -> Any:
        return jax_steps.jvp_through(partial(in_steps, **call), primals, tangents)

    def batched(leaves: Any, axes: Any, **call: Any) -> Any:
        return jax_steps.batch_through(partial(in_steps, **call), leaves, axes), [0]

    primitive = _primitive("tangent", abstract, in_steps, ("operation", "tree", "spec"))
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transposed
    batching.primitive_batchers[primitive] = batched
    return primitive


_TANGENT = _define_tangent()


def dequantize(memory: Any, layout: Quantization, dtype: DType) -> Any:
    """Returns the values of quantized weights whose memory is traced."""
    quantized.check_memory(describe(memory), layout, "these weights")
    return _DEQUANTIZE.bind(*alike([memory]), layout=layout, dtype=dtype.name)[0]


def _dequantized(aval: Any, layout: Quantization, dtype: str) -> list[Any]:
    return [_like(aval, (aval.shape[0], layout.k, layout.n), dtype)]


def _dequantize_batch(arrays: Any, axes: Any, **parameters: Any) -> tuple[Any, Any]:
    memory = jnp.moveaxis(arrays[0], axes[0], 0)
    (values,) = _DEQUANTIZE.bind(jax.lax.collapse(memory, 0, 2), **parameters)
    return [values.reshape(*memory.shape[:2], *values.shape[1:])], [0]


_DEQUANTIZE = _primitive("dequantize", _dequantized, xla.dequantize, ("layout", "dtype"))
batching.primitive_batchers[_DEQUANTIZE] = _dequantize_batch
