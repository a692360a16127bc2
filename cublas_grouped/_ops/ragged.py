"""The ragged product, in all its forms."""

from collections.abc import Sequence
from typing import Any

from .._arguments import ragged
from .._core.problem import HOST, Encoding
from .._core.spec import TRANSPOSE, Spec, backend_for_gradients, precision_for_gradients
from .._runtime import ragged as plans
from .._runtime.checked import CheckedCall
from .._runtime.guard import Scalars
from . import rule, vmap
from .operation import Arrays, Checked, Framework, Operand, Result, Saved
from .planned import Planned
from .rule import ADDEND, LEFT, RIGHT, Factors

SIZES = 3  # the place of what says which group a row has, among the arrays

# By the operands' ranks: the axes of the result and of the bias, and those that may be sharded.
_AXES = {
    (2, 3): ("mn", "gn", "nk"),
    (2, 2): ("gmn", "gn", "mn"),
    (3, 2): ("mn", "gm", "mk"),
    (3, 3): ("gmn", "gn", "gmnk"),
}


class Ragged(Planned):
    """Multiplies groups that sizes cut out of an axis. The operands' ranks say which axis."""

    name, spec, integers = "ragged_matmul", Spec, 2
    roles: tuple[str, ...] = "a", "b", "bias?", "sizes?", "group_offset?"
    read_product = staticmethod(ragged.parse)

    def names(self, arrays: Arrays, spec: Spec) -> Sequence[str]:
        a, b, _, bias, _ = spec.names.split()
        return a, b, bias

    def count_groups(self, sizes: Any, spec: Spec) -> int:
        """Returns how many matrices the result of a ragged k has."""
        listed = sizes.shape[-1] - int(spec.encoding == Encoding.OFFSETS)
        return spec.batches * (listed if spec.held < 0 else spec.held)

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        a, b, sizes = arrays[LEFT], arrays[RIGHT], arrays[SIZES]
        stack = a.shape[:1] if a.ndim == b.ndim == 3 else ()
        if a.ndim == b.ndim == 2 and sizes is not None:
            stack = (self.count_groups(sizes, spec),)
        shape, typed = ((spec.k, spec.n), a) if spec.format else (b.shape, b)
        return [rule.result(a, shape, typed, (spec.op_a, spec.op_b), stack, spec.out_dtype)]

    def flops(self, arrays: Arrays, spec: Spec) -> int:
        a, b, (result,) = arrays[LEFT], arrays[RIGHT], self.results(arrays, spec)
        matrices = a.shape[0] if a.ndim == b.ndim == 3 else 1
        return 2 * matrices * a.shape[-2] * a.shape[-1] * result.shape[-1]  # type: ignore[no-any-return]

    def check(self, arrays: Arrays, spec: Spec) -> Checked:
        _, product = self.read_product(arrays, spec)
        views = product.sizes, product.group_offset
        sizes, offset = (
            view.array if view and view.device == HOST else given
            for view, given in zip(views, arrays[SIZES:], strict=True)
        )
        checked = *arrays[:SIZES], sizes, offset if offset is arrays[-1] else offset.reshape(1)
        return Checked(
            lambda gpu: plans.RaggedPlan(product, spec.backend, gpu).backends(product.length),
            checked,
            spec._replace(encoding=product.encoding, clamps=True),
        )

    def parse(self, arrays: Arrays, spec: Spec, out: Any = None, beta: Any = 0.0) -> CheckedCall:
        call, product = self.read_product(arrays, spec, out and out[0], beta)
        return plans.checked_call(call, product, spec, arrays[SIZES])

    def guarded_settings(self, spec: Spec, beta: Any) -> tuple[Scalars, tuple[Any, ...]]:
        fixed = spec if spec.alpha == 1 else spec._replace(alpha=1.0)
        return (spec.alpha, beta), (spec.op_b & TRANSPOSE, self, fixed)

    def dependencies(
        self, wanted: Sequence[bool], spec: Any
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        return (wanted[RIGHT], wanted[LEFT], False, True, True), (True,)

    def gradients(self, dys: Arrays, saved: Saved) -> list[Any]:
        (dy,), framework, operands, spec = dys, saved.framework, saved.operands, saved.spec
        ops = spec.op_a, spec.op_b
        gradients: list[Any] = [None] * len(saved.arrays)
        ranks = len(operands[LEFT].shape), len(operands[RIGHT].shape)
        if saved.wanted[ADDEND]:
            gradients[ADDEND] = self.bias_gradient(dy, saved, ranks)
        dy = rule.narrowed(framework, dy, operands[LEFT], operands[RIGHT])
        # The weights' comes first, so that its scratch memory is free again for the rows'.
        for side in (RIGHT, LEFT) if ranks[RIGHT] == 3 else (LEFT, RIGHT):
            if saved.wanted[side]:
                is_transposed = self.is_gradient_transposed(operands[side], spec)
                own, other = ops[side] ^ TRANSPOSE * is_transposed, saved.arrays[1 - side]
                factors = rule.gradient(framework, side, dy, other, own, ops[1 - side], spec.alpha)
                y = self._gradient(factors, operands[side], saved)
                gradients[side] = y.mT if is_transposed else y
        return gradients

    def is_gradient_transposed(self, operand: Operand, spec: Spec) -> bool:
        """Returns whether an operand's gradient is made as the transpose of a contiguous array."""
        if spec.format:  # quantized weights have to stay on the right
            return bool(spec.op_a & TRANSPOSE)
        return operand.is_transposed

    def bias_gradient(self, dy: Any, saved: Saved, ranks: tuple[int, int]) -> Any:
        """Returns the sum of `dy` over each group, which is its product with ones."""
        framework, bias = saved.framework, saved.operands[ADDEND]
        if ranks[LEFT] == ranks[RIGHT]:
            wide = dy if bias.wide_dtype is None else framework.cast(dy, bias.wide_dtype)
            return framework.cast(wide.sum(1), bias.gradient_dtype)
        are_rows = ranks[LEFT] == 2
        width = 8 if dy.dtype.itemsize == 2 else 1  # rows of 16 bytes suit every kernel
        ones = framework.ones((dy.shape[0 if are_rows else 1], width), dy)
        factors = Factors(ones, dy, TRANSPOSE, 0 if are_rows else TRANSPOSE, 1.0)
        exact = saved._replace(spec=saved.spec._replace(precision="highest", format=None))
        return self._gradient(factors, bias, exact)[:, 0]

    def _gradient(self, factors: Factors, operand: Operand, saved: Saved) -> Any:
        """Multiplies the factors over the forward pass's groups, into that operand's type."""
        spec = saved.spec._replace(
            op_a=factors.op_a,
            op_b=factors.op_b,
            alpha=factors.alpha,
            out_dtype=None if operand.wide_dtype is None else "float32",
            precision=precision_for_gradients(saved.spec.precision),
            backend=backend_for_gradients(saved.spec.backend),
            clamps=True,  # the forward pass has reported bad sizes already
        )
        arrays = factors.a, factors.b, None, *saved.arrays[SIZES:]
        y = self.over_same_groups(saved.framework, arrays, operand.shape[0], spec)
        return saved.framework.cast(y, operand.gradient_dtype)

    def over_same_groups(
        self, framework: Framework, arrays: Arrays, groups: int, spec: Spec
    ) -> Any:
        """Returns a product of the backward pass. If that is a stack, it has `groups` matrices."""
        a, b, _, _, group_offset = arrays
        if a.ndim + b.ndim > 4 or (spec.batches == 1 and group_offset is None):
            return framework.apply(self, arrays, spec)[0]

        # Each batch gets matrices of its own, and those of batches that share theirs are added up.
        share, owners = spec.share, spec.batches // spec.share
        held = groups // owners
        (y,) = framework.apply(self, arrays, spec._replace(share=1, held=held))
        if share == 1:
            return y
        axes = (held * owners, share, 1) if spec.is_group_major else (owners, share, held)
        return y.reshape(*axes, *y.shape[1:]).sum(1).reshape(groups, *y.shape[1:])

    def tangents(
        self, framework: Framework, arrays: Arrays, tangents: Arrays, spec: Spec
    ) -> list[list[Any]]:
        (a, b, _, *integers), (da, db, dbias, *_) = arrays, tangents
        spec, terms = spec._replace(precision=precision_for_gradients(spec.precision)), list[Any]()
        for left, right in (da, b), (a, db):
            if left is not None and right is not None:
                terms += framework.apply(self, (left, right, None, *integers), spec)
        if dbias is not None:
            b = framework.ones((len(b), 0, spec.n), a) if spec.format else b  # type: ignore[arg-type]
            empty = rule.without_k(a, b, spec.op_a, spec.op_b)
            terms += framework.apply(self, (*empty, dbias, *integers), spec._replace(format=None))
        return [terms]

    def batched(self, framework: Framework, arrays: Arrays, spec: Spec) -> list[Any]:
        return [vmap.ragged(lambda *call: framework.apply(self, *call)[0], arrays, spec)]

    def axes(self, arrays: Arrays, spec: Spec) -> tuple[str, Sequence[str], str]:
        a, b, bias, _, _ = arrays
        result, addend, free = _AXES[a.ndim, b.ndim]
        left = ("gkm" if spec.op_a & TRANSPOSE else "gmk")[-a.ndim :]
        right = ("gnk" if spec.op_b & TRANSPOSE else "gkn")[-b.ndim :]
        free = "" if spec.format else free if bias is None else free.replace("k", "")
        return result, (left, right, addend, "", ""), free

    def row_major(self, arrays: Arrays, spec: Spec) -> tuple[Arrays, Spec]:
        """Transposes operands so that the ragged axis is outermost, as kernels want it.

        XLA cancels this against a caller's transpose.
        """
        a, b, *others = arrays
        axes = vmap.ragged_axes(a.ndim, b.ndim, spec)
        if a.ndim == 2 and axes[LEFT] == 1:
            a, spec = a.T, spec._replace(op_a=spec.op_a ^ TRANSPOSE)
        if b.ndim == 2 and axes[RIGHT] == 1:
            b, spec = b.T, spec._replace(op_b=spec.op_b ^ TRANSPOSE)
        return (a, b, *others), spec


RAGGED = Ragged()
