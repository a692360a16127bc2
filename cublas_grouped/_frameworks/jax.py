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
from .._arrays.borrowed import describe
from .._arrays.namespaces.jax import NAMESPACE
from .._core.dtypes import DType
from .._core.errors import require_version
from .._core.problem import HOST, View
from .._ops import OPERATIONS
from .._ops.operation import Arrays, Operand, Operation
from .._ops.vmap import Batched
from .._quant.formats import Quantization
from . import require_own, xla

require_version("JAX", jax.__version__, (0, 10), "under jit, grad or vmap ")

OWN = "a JAX array under a JAX transformation"


def call(operation: Operation, arrays: Arrays, spec: Any, *unused: object) -> Sequence[Any]:
    """Integers on the host are checked now, and become constants. So does JAX's precision."""
    require_own(jax.Array, OWN, operation, arrays, spec)
    count = len(arrays) - operation.integers
    own = [*arrays[:count], *map(_on_device, arrays[count:])]
    symbols: dict[Any, int] = {}
    described = [
        given if x is None else describe(x, symbols) for x, given in zip(own, arrays, strict=True)
    ]
    _, checked, spec = operation.check(described, spec)
    arrays = [
        x if isinstance(y, View) or y is None else jnp.asarray(y, jnp.int32)
        for x, y in zip(own, checked, strict=True)
    ]
    arrays[count:] = [x if x is None else jnp.atleast_1d(x) for x in arrays[count:]]
    return FRAMEWORK.apply(operation, arrays, with_precision(spec))


def with_precision(spec: Any) -> Any:
    default = "tf32" if adapter.LIBRARY.allows_tf32() else "highest"
    return spec._replace(precision=spec.precision or default)


def alike(arrays: Arrays) -> list[Any]:
    """None is sharded, since XLA cannot partition our calls. Under shard_map all vary alike."""
    leaves, tree = jax.tree.flatten(list(arrays))
    types = list(map(jax.typeof, leaves))
    varying = frozenset().union(*(each.manual_axis_type.varying for each in types))
    for i, each in enumerate(types):
        leaves[i] = NAMESPACE.plain(leaves[i])
        if missing := varying - each.manual_axis_type.varying:
            leaves[i] = jax.lax.pcast(leaves[i], tuple(sorted(missing, key=str)), to="varying")
    return tree.unflatten(leaves)  # type: ignore[no-any-return]


def stand_in(x: Any, out_dtype: str | None) -> Any:
    """For `explain`, which refuses tracers: their device is not known yet."""
    return x


def _on_device(x: Any) -> Any:
    """None for integers on the host."""
    if isinstance(x, jax.Array) and (
        jnp.issubdtype(x.dtype, jnp.inexact) or x.ndim > 2 or adapter.LIBRARY.is_tracing([x], ())
    ):
        return x
    library = library_for(x)
    if library is None or library.view(x).device == HOST:
        return None
    return x if library is adapter.LIBRARY else jnp.from_dlpack(x, copy=True)


class _Jax:
    conjugates, xp = False, jnp

    def apply(self, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
        """A primitive takes its arrays without those that are absent. `tree` puts those back."""
        arrays, spec = operation.row_major(arrays, spec)
        leaves, tree = jax.tree.flatten(alike(arrays))
        return _PRIMITIVES[operation].bind(*leaves, tree=tree, spec=spec) if leaves else []

    def cast(self, x: Any, dtype: Any) -> Any:
        return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)

    def ones(self, shape: tuple[int, int], like: Any) -> Any:
        return jnp.ones(shape, like.dtype)

    def max(self, first: int, second: int) -> int:
        return max(first, second)


FRAMEWORK = _Jax()


def _live(tangents: Sequence[Any]) -> list[Any]:
    return [
        None
        if type(x) is ad.Zero or (x is not None and not jnp.issubdtype(x.dtype, jnp.inexact))
        else x
        for x in tangents
    ]


def _like(aval: Any, shape: tuple[int, ...], dtype: str) -> Any:
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding)


def _primitive(name: str, abstract: Any, lowered: Any, parameters: Sequence[str]) -> Primitive:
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


def _define(operation: Operation) -> Primitive:
    def abstract(*avals: Any, tree: Any, spec: Any) -> list[Any]:
        return [_like(avals[0], *each) for each in operation.results(tree.unflatten(avals), spec)]

    def lowered(*leaves: Any, tree: Any, spec: Any, **where: bool) -> Any:
        return xla.call(operation, tree.unflatten(leaves), spec, **where)

    def jvp(primals: Any, tangents: Any, *, tree: Any, spec: Any) -> tuple[Any, list[Any]]:
        arrays, tangents = tree.unflatten(primals), _live(tree.unflatten(tangents))
        results = FRAMEWORK.apply(operation, arrays, spec)
        terms = operation.tangents(FRAMEWORK, arrays, tangents, spec)
        return results, [
            reduce(jnp.add, some) if some else ad.Zero(jax.typeof(y).to_tangent_aval())
            for y, some in zip(results, terms, strict=True)
        ]

    def transposed(dys: Any, *leaves: Any, tree: Any, spec: Any) -> list[Any]:
        arrays, dys = tree.unflatten(leaves), _live(dys)
        if all(dy is None for dy in dys):
            return [None] * len(leaves)
        wanted = list(map(ad.is_undefined_primal, arrays))
        types = (x.aval if is_wanted else x for x, is_wanted in zip(arrays, wanted, strict=True))
        operands = [x if x is None else Operand(x.shape, x.dtype) for x in types]
        gradients = operation.gradients(FRAMEWORK, dys, arrays, operands, wanted, spec)
        return [gradient for gradient, x in zip(gradients, arrays, strict=True) if x is not None]

    def batched(leaves: Any, axes: Any, *, tree: Any, spec: Any) -> tuple[Any, Any]:
        size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
        moved = [Batched.of(x, axis, size, jnp) for x, axis in zip(leaves, axes, strict=True)]
        results = operation.batched(FRAMEWORK, tree.unflatten(moved), spec)
        return results, [0] * len(results)

    primitive = _primitive(operation.name, abstract, lowered, ("tree", "spec"))
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transposed
    batching.primitive_batchers[primitive] = batched
    return primitive


_PRIMITIVES = {operation: _define(operation) for operation in OPERATIONS}


def dequantize(memory: Any, layout: Quantization, dtype: DType) -> Any:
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
