"""A step's own gradient, for JAX. It is given as its transpose, so that both modes work."""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from .._ops import RAGGED
from .._ops.operation import Arrays, Operand
from .._ops.step import Saved, Step
from . import require_own
from .jax import FRAMEWORK, OWN, alike, call, with_precision


def compose(step: Step, arrays: Arrays, spec: Any) -> Any:
    require_own(jax.Array, OWN, RAGGED, (*arrays[:3], None, None), spec)
    spec = with_precision(spec)

    def run(*arrays: Any) -> Any:
        return step.run(call, arrays, spec)

    def jvp(arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
        y, operands = run(*arrays), [x if x is None else Operand(x.shape, x.dtype) for x in arrays]
        wanted = [x is not None and type(x) is not SymbolicZero for x in tangents]
        places, result = [i for i, is_wanted in enumerate(wanted) if is_wanted], jax.typeof(y)

        @jax.checkpoint  # type: ignore[untyped-decorator]  # so only its arguments are kept
        def tangent(kept: Arrays, given: Arrays) -> Any:
            def gradients(dy: Any) -> list[Any]:
                each = step.gradients(dy, Saved(FRAMEWORK, kept, operands, wanted, spec))
                return [each[i] for i in places]

            return jax.linear_transpose(gradients, result)(given)[0]

        return y, tangent((step.kept(arrays[0]), *arrays[1:]), [tangents[i] for i in places])

    differentiable = jax.custom_jvp(run)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable(*alike(arrays))
