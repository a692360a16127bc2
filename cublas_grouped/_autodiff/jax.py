"""The products as JAX primitives, with their rules for jit, jvp, transposition and vmap."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._arguments import ragged
from .._arrays import jax as adapter
from .._arrays import library_of
from .._errors import require_version
from .._problem import HOST
from .._spec import TRANSPOSE, ListSpec, Spec
from . import list_matrices, ragged_matrices, require_own, rule, vmap, xla
from .rule import ADDEND, LEFT, RIGHT, Operand
from .vmap import Batched, ragged_axes

require_version("JAX", jax.__version__, (0, 10), "under jit, grad or vmap ")

_OWN = "a JAX array under a JAX transformation"


class _Jax:
    conjugates = False
    bfloat16 = jnp.bfloat16

    def cast(self, x: Any, dtype: Any) -> Any:
        return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)

    def ones(self, shape: tuple[int, int], like: Any) -> Any:
        return jnp.ones(shape, like.dtype)

    def max(self, first: int, second: int) -> int:
        return max(first, second)


_FRAMEWORK = _Jax()


def stand_in(x: Any, out_dtype: str | None) -> Any:
    """For `explain`, which refuses tracers: their device is not known yet."""
    return x


def ragged_product(a: Any, b: Any, bias: Any, sizes: Any, first: Any, spec: Spec, kept: Any) -> Any:
    require_own(jax.Array, _OWN, ragged_matrices(spec.names, a, b, bias))
    integers = [_device_array(x) for x in (sizes, first)]
    described = [
        x if own is None else xla.describe(own)
        for x, own in zip((sizes, first), integers, strict=True)
    ]
    _, product = ragged.parse(*map(xla.describe, (a, b, bias)), *described, spec)  # type: ignore[call-arg, arg-type]
    sizes, first = (
        jnp.asarray(view.array, jnp.int32) if view and own is None else own
        for view, own in zip((product.sizes, product.first), integers, strict=True)
    )
    spec = spec._replace(cuts=product.cuts, precision=_precision(spec.precision))
    return _ragged(a, b, bias, sizes, None if first is None else first.reshape(1), spec)


def list_products(lefts: Any, rights: Any, biases: Any, spec: ListSpec, kept: Any) -> list[Any]:
    require_own(jax.Array, _OWN, list_matrices(lefts, rights, biases))
    return _list(lefts, rights, biases, spec._replace(precision=_precision(spec.precision)))


dequantize = xla.dequantize


def _device_array(integers: Any) -> Any:
    """None for those on the host, which are checked now and become constants."""
    if isinstance(integers, jax.core.Tracer):
        return integers
    library = library_of(integers.__class__)
    if library is None or (isinstance(integers, jax.Array) and len(integers.devices()) > 1):
        return integers if library else None
    if library.view(integers).device == HOST:
        return None
    return integers if library is adapter.LIBRARY else jnp.from_dlpack(integers, copy=True)


def _precision(precision: str | None) -> str:
    """JAX's setting counts as it is while tracing."""
    return precision or ("tf32" if adapter.LIBRARY.allows_tf32() else "highest")


# A primitive takes its arrays flat. `tree` puts them back, with None for those that are absent.


def _bind(primitive: Primitive, arrays: Any, spec: Any) -> Any:
    leaves, tree = jax.tree.flatten(arrays)
    types = list(map(jax.typeof, leaves))
    varying = frozenset().union(*(each.manual_axis_type.varying for each in types))
    for i, each in enumerate(types):
        if any(each.sharding.spec):  # XLA cannot partition a callback
            leaves[i] = jax.sharding.reshard(leaves[i], jax.P())
        if missing := varying - each.manual_axis_type.varying:  # under shard_map
            leaves[i] = jax.lax.pcast(leaves[i], tuple(sorted(missing, key=str)), to="varying")
    return primitive.bind(*leaves, tree=tree, spec=spec)


def _ragged(a: Any, b: Any, bias: Any, sizes: Any, first: Any, spec: Spec) -> Any:
    # Kernels want the ragged axis outermost. XLA cancels this against a caller's own transpose.
    if a.ndim == 2 and ragged_axes(a.ndim, b.ndim, spec)[LEFT] == 1:
        a, spec = a.T, spec._replace(flip_a=spec.flip_a ^ TRANSPOSE)
    if b.ndim == 2 and ragged_axes(a.ndim, b.ndim, spec)[RIGHT] == 1:
        b, spec = b.T, spec._replace(flip_b=spec.flip_b ^ TRANSPOSE)
    return _bind(_RAGGED, (a, b, bias, sizes, first), spec)[0]


def _list(lefts: Any, rights: Any, biases: Any, spec: ListSpec) -> list[Any]:
    return list(_bind(_LIST, [list(lefts), list(rights), list(biases)], spec)) if lefts else []


def _tangent(terms: Sequence[Any], result: Any) -> Any:
    return reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(result).to_tangent_aval())


def _is_live(tangent: Any) -> bool:
    return tangent is not None and type(tangent) is not ad.Zero


def _operand(x: Any) -> Operand:
    value, aval = (None, x.aval) if ad.is_undefined_primal(x) else (x, x)
    return Operand(value, aval.shape, aval.dtype)


def _without_k(a: Any, b: Any, flip_a: int, flip_b: int) -> tuple[Any, Any]:
    """Operands whose product is nothing but its bias."""
    a_axis, b_axis = -1 - (flip_a & TRANSPOSE), -2 + (flip_b & TRANSPOSE)
    return jax.lax.slice_in_dim(a, 0, 0, axis=a_axis), jax.lax.slice_in_dim(b, 0, 0, axis=b_axis)


def _ragged_jvp(primals: Any, tangents: Any, spec: Spec) -> tuple[list[Any], list[Any]]:
    (a, b, _, sizes, first), (da, db, dbias, _, _) = primals, tangents
    products = [(da, b)] * _is_live(da) + [(a, db)] * (_is_live(db) and not spec.format)
    terms = [_ragged(*each, None, sizes, first, spec) for each in products]
    if _is_live(dbias):
        b = jnp.zeros((len(b), 0, spec.n), a.dtype) if spec.format else b
        empty = _without_k(a, b, spec.flip_a, spec.flip_b)
        terms.append(_ragged(*empty, dbias, sizes, first, spec._replace(format=None)))
    result = _ragged(*primals, spec)  # type: ignore[call-arg]
    return [result], [_tangent(terms, result)]


def _ragged_transpose(dys: Sequence[Any], arrays: Any, spec: Spec) -> list[Any]:
    (dy,), (a, b, bias, sizes, first) = dys, arrays
    operands, gradients = (_operand(a), _operand(b)), [None] * len(arrays)

    def multiply(a: Any, b: Any, spec: Spec) -> Any:
        return _ragged(a, b, None, sizes, first, spec)

    for side in LEFT, RIGHT:
        if _is_live(dy) and operands[side].value is None:
            narrow = rule.narrowed(_FRAMEWORK, dy, operands)
            gradients[side] = rule.operand_gradient(
                _FRAMEWORK, multiply, side, narrow, operands, spec
            )
    if _is_live(dy) and ad.is_undefined_primal(bias):
        ranks = len(operands[LEFT].shape), len(operands[RIGHT].shape)
        gradients[ADDEND] = rule.bias_gradient(
            _FRAMEWORK, multiply, dy, ranks, _operand(bias), spec
        )
    return gradients


def _select(spec: ListSpec, indices: Sequence[int]) -> ListSpec:
    flips_a, flips_b, alphas = (tuple(map(each.__getitem__, indices)) for each in spec[:3])
    return spec._replace(flips_a=flips_a, flips_b=flips_b, alphas=alphas)  # type: ignore[arg-type]


def _list_jvp(primals: Any, tangents: Any, spec: ListSpec) -> tuple[list[Any], list[Any]]:
    results, products = _list(*primals, spec), []  # type: ignore[call-arg]
    for i, (a, b, _, da, db, dbias) in enumerate(zip(*primals, *tangents, strict=True)):
        products += [(i, da, b, None)] * _is_live(da) + [(i, a, db, None)] * _is_live(db)
        if _is_live(dbias):
            products.append((i, *_without_k(a, b, spec.flips_a[i], spec.flips_b[i]), dbias))
    terms: list[list[Any]] = [[] for _ in results]
    if products:
        indices, lefts, rights, biases = zip(*products, strict=True)
        for i, term in zip(
            indices, _list(lefts, rights, biases, _select(spec, indices)), strict=True
        ):
            terms[i].append(term)
    return results, list(map(_tangent, terms, results))


def _list_transpose(dys: Sequence[Any], arrays: Any, spec: ListSpec) -> list[list[Any]]:
    pairs = [(_operand(a), _operand(b)) for a, b, _ in zip(*arrays, strict=True)]
    live = [i for i, dy in enumerate(dys) if _is_live(dy)]
    wanted = [(i, side) for i in live for side in (LEFT, RIGHT) if pairs[i][side].value is None]
    summed = {
        i: arrays[ADDEND][i].aval.dtype for i in live if ad.is_undefined_primal(arrays[ADDEND][i])
    }

    def multiply(lefts: list[Any], rights: list[Any], spec: ListSpec) -> Any:
        return _list(lefts, rights, [None] * len(lefts), spec)

    return rule.list_gradients(_FRAMEWORK, multiply, wanted, summed, dys, pairs, spec)


def _define(
    name: str,
    check: Callable[..., Any],
    run: Callable[..., Any],
    jvp: Any,
    transpose: Any,
    batch: Any,
) -> Primitive:
    """Each rule takes the arrays in their tree."""
    primitive = Primitive(f"cublas_grouped_{name}")
    primitive.multiple_results = True

    def abstract(*avals: Any, tree: Any, spec: Any) -> list[Any]:
        sharding = avals[0].sharding.update(spec=jax.P())
        update = partial(avals[0].update, weak_type=False, sharding=sharding)
        return [update(shape=y.shape, dtype=y.dtype) for y in check(tree.unflatten(avals), spec)]

    def lowered(*leaves: Any, tree: Any, spec: Any, on_host: bool) -> Any:
        return jax.tree.leaves(run(tree.unflatten(leaves), spec, on_host))

    def transposed(dys: Any, *leaves: Any, tree: Any, spec: Any) -> list[Any]:
        gradients = transpose(dys, tree.unflatten(leaves), spec)
        is_absent = jax.tree.leaves(tree.unflatten([False] * len(leaves)), lambda x: x is None)
        flat = zip(jax.tree.leaves(gradients, lambda x: x is None), is_absent, strict=True)
        return [gradient for gradient, absent in flat if absent is not None]

    def batched(leaves: Any, axes: Any, *, tree: Any, spec: Any) -> tuple[Any, Any]:
        size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
        moved = [Batched.of(x, axis, size, jnp) for x, axis in zip(leaves, axes, strict=True)]
        results = batch(tree.unflatten(moved), spec)
        return results, [0] * len(results)

    jitted = jax.jit(primitive.bind, static_argnames=("tree", "spec"))
    primitive.def_impl(jax.disable_jit(False)(jitted))
    primitive.def_abstract_eval(abstract)
    for platform in "cpu", "cuda":
        lowering = mlir.lower_fun(partial(lowered, on_host=platform == "cpu"))
        mlir.register_lowering(primitive, lowering, platform)
    ad.primitive_jvps[primitive] = lambda primals, tangents, *, tree, spec: jvp(
        tree.unflatten(primals), tree.unflatten(tangents), spec
    )
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = batched
    return primitive


_RAGGED = _define(
    "ragged_matmul",
    lambda *arguments: xla.check_ragged(*arguments)[1:],
    xla.ragged_product,
    _ragged_jvp,
    _ragged_transpose,
    partial(vmap.ragged, _ragged),
)
_LIST = _define(
    "grouped_gemm",
    lambda *arguments: xla.check_list(*arguments)[1],
    xla.list_products,
    _list_jvp,
    _list_transpose,
    partial(vmap.pairs, _ragged),
)
