"""Gives JAX the derivatives of whatever is stated in steps."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from .._ops.operation import Arrays, Framework, Operand, Saved
from .._ops.step import Step

Function = Callable[..., Sequence[Any]]  # from a primitive's operands to its results


def described(arrays: Arrays) -> list[Operand | None]:
    """Returns an `Operand` for each array, abstract value or None."""
    return [None if x is None else Operand(x.shape, x.dtype) for x in arrays]


def compose(framework: Framework, step: Step, arrays: Arrays, spec: Any) -> Any:
    """Runs a step. Its tangent is the transpose of its own gradient, so that both modes work."""

    def forward(*arrays: Any) -> Any:
        return step.forward(framework.apply, arrays, spec)

    def jvp(arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
        y, operands = forward(*arrays), described(arrays)
        wanted = [x is not None and type(x) is not SymbolicZero for x in tangents]
        places, result = [i for i, is_wanted in enumerate(wanted) if is_wanted], jax.typeof(y)

        @jax.checkpoint  # type: ignore[untyped-decorator]  # so only its arguments are kept
        def tangent(kept: Arrays, given: Arrays) -> Any:
            def gradients(dy: Any) -> list[Any]:
                each = step.gradients(dy, Saved(framework, kept, operands, wanted, spec))
                return [each[i] for i in places]

            return jax.linear_transpose(gradients, result)(given)[0]

        return y, tangent((step.kept(arrays[0]), *arrays[1:]), [tangents[i] for i in places])

    differentiable = jax.custom_jvp(forward)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable(*arrays)


def live(tangents: Sequence[Any]) -> list[Any]:
    """Returns the tangents with None for each that is known to be zero, as an integer's is."""
    return [
        None if x is None or type(x) is ad.Zero or not jnp.issubdtype(x.dtype, jnp.inexact) else x
        for x in tangents
    ]


def zero_tangent(y: Any) -> Any:
    return ad.Zero(jax.typeof(y).to_tangent_aval())


def _of_some(function: Function, operands: Arrays, places: Sequence[int]) -> Function:
    """Returns the function of the operands at those places alone, with the others held."""

    def partly(*own: Any) -> list[Any]:
        given = dict(zip(places, own, strict=True))
        return list(function(*(given.get(i, x) for i, x in enumerate(operands))))

    return partly


# ---- The rules of a primitive, by tracing through a function that gives the same results


def jvp_through(function: Function, primals: Arrays, tangents: Arrays) -> tuple[Any, list[Any]]:
    """Returns the function's results and their tangents."""
    places = [i for i, x in enumerate(live(tangents)) if x is not None]
    some = ([x[i] for i in places] for x in (primals, tangents))
    results, moved = jax.jvp(_of_some(function, primals, places), *some)
    pairs = zip(results, live(moved), strict=True)
    return results, [zero_tangent(y) if x is None else x for y, x in pairs]


def transpose_through(function: Function, dys: Arrays, operands: Arrays) -> list[Any]:
    """Returns the gradient of each operand that is yet to be defined, in which the function is
    linear.
    """
    places = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    linear, types = _of_some(function, operands, places), [operands[i].aval for i in places]
    found = jax.linear_transpose(linear, *types)(list(map(ad.instantiate_zeros, dys)))
    return list(map(dict(zip(places, found, strict=True)).get, range(len(operands))))


def batch_through(function: Function, operands: Arrays, axes: Sequence[Any]) -> list[Any]:
    """Returns the function's results under vmap, with the mapped axis first."""
    return list(jax.vmap(function, tuple(axes))(*operands))
