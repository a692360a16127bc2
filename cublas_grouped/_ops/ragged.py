"""The ragged product, in all its forms."""

from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import ragged
from .._backends import select
from .._core.problem import HOST, Encoding
from .._core.spec import TRANSPOSE, Spec, backend_for_gradients, precision_for_gradients
from .._runtime import ragged as plans
from .._runtime import warm
from . import rule, vmap
from .operation import Arrays, Framework, Operation, Result
from .rule import ADDEND, LEFT, RIGHT

# By the operands' ranks: the axes of the result and of the bias, and those that may be sharded.
_AXES = {
    (2, 3): ("mn", "gn", "nk"),
    (2, 2): ("gmn", "gn", "mn"),
    (3, 2): ("mn", "gm", "mk"),
    (3, 3): ("gmn", "gn", "gmnk"),
}


class Ragged(Operation):
    name, spec, integers = "ragged_matmul", Spec, 2
    roles = "a", "b", "bias?", "sizes?", "group_offset?"
    parse = staticmethod(ragged.parse)

    def names(self, arrays: Arrays, spec: Spec) -> Sequence[str]:
        a, b, _, bias, _ = spec.names.split()
        return a, b, bias

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        a, b, _, sizes, _ = arrays
        stack = a.shape[:1] if a.ndim == b.ndim == 3 else ()
        if a.ndim == b.ndim == 2 and sizes is not None:
            listed = sizes.shape[-1] - int(spec.encoding == Encoding.OFFSETS)
            stack = (spec.batches * (listed if spec.held < 0 else spec.held),)
        shape, typed = ((spec.k, spec.n), a) if spec.format else (b.shape, b)
        return [rule.result(a, shape, typed, (spec.op_a, spec.op_b), stack, spec.out_dtype)]

    def check(self, arrays: Arrays, spec: Spec) -> tuple[Callable[[Any], set[str]], Arrays, Spec]:
        _, product = self.parse(arrays, spec)
        views = product.sizes, product.group_offset
        sizes, offset = (
            view.array if view and view.device == HOST else given
            for view, given in zip(views, arrays[3:], strict=True)
        )
        checked = *arrays[:3], sizes, offset if offset is arrays[4] else offset.reshape(1)
        spec = spec._replace(encoding=product.encoding, clamps=True)

        def backends(device: Any) -> set[str]:
            return {select.for_ragged(product, device, spec.backend).at(product.length)}

        return backends, checked, spec

    def run(
        self, arrays: Arrays, spec: Spec, out: Any = None, beta: Any = 0.0, key: object = None
    ) -> Sequence[Any]:
        """`key` is from `warm.run`, if the caller has tried that already."""
        a, b, bias, sizes, group_offset = arrays
        given = a, b, bias, sizes, out and out[0]
        if key is None and group_offset is None:
            result, key = warm.run(
                given, spec.alpha, beta, (spec.op_b & TRANSPOSE, spec[:4], spec[5:])
            )
            if result is not None:
                return (result,)
        call, product = self.parse(arrays, spec, given[4], beta)
        plan = plans.plan_for(call, product, spec.backend)
        results = plans.run(plan, call, product)
        if key is not None:
            warm.remember(key, plan, call, product, given, spec)
        return out or results

    def bind(self, arrays: Arrays, spec: Spec, out: Arrays) -> Callable[..., None] | None:
        call, product = ragged.parse(arrays, spec, out[0])
        length, alpha, is_transposed = product.length, product.alpha, product.is_transposed
        launch = plans.plan_for(call, product, spec.backend).launch_for(length)

        def bound(stream: Any, a: int, b: int, bias: int, sizes: int, offset: int, y: int) -> None:
            a, b = (b, a) if is_transposed else (a, b)
            launch(length, a, b, y, bias, sizes, offset, alpha, 0.0, stream)

        return bound

    def dependencies(
        self, wanted: Sequence[bool], spec: Any
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        return (wanted[RIGHT], wanted[LEFT], False, True, True), (True,)

    def gradients(
        self,
        framework: Framework,
        dys: Arrays,
        values: Arrays,
        operands: Sequence[Any],
        wanted: Sequence[bool],
        spec: Spec,
    ) -> list[Any]:
        (dy,), ops, gradients = dys, (spec.op_a, spec.op_b), [None] * 5
        ranks = len(operands[LEFT].shape), len(operands[RIGHT].shape)
        if wanted[ADDEND]:
            gradients[ADDEND] = self.bias_gradient(
                framework, dy, values, ranks, operands[ADDEND], spec
            )
        dy = rule.narrowed(framework, dy, operands[LEFT], operands[RIGHT])
        # The weights' comes first, so that its scratch memory is free again for the rows'.
        for side in (RIGHT, LEFT) if ranks[RIGHT] == 3 else (LEFT, RIGHT):
            if wanted[side]:
                shape, dtype, is_transposed = operands[side]
                if spec.format:  # quantized weights have to stay on the right
                    is_transposed = spec.op_a & TRANSPOSE
                own = ops[side] ^ TRANSPOSE * is_transposed
                product = rule.gradient(
                    framework, side, dy, values[1 - side], own, ops[1 - side], spec.alpha
                )
                y = framework.cast(self._derived(framework, product, values, shape[0], spec), dtype)
                gradients[side] = y.mT if is_transposed else y
        return gradients

    def bias_gradient(
        self, framework: Framework, dy: Any, values: Arrays, ranks: Any, bias: Any, spec: Spec
    ) -> Any:
        """A sum over each group is a product with ones. Rows of 16 bytes suit every kernel."""
        if ranks[LEFT] == ranks[RIGHT]:
            return framework.cast(dy.sum(1), bias.dtype)
        are_rows, width = ranks[LEFT] == 2, 8 if dy.dtype.itemsize == 2 else 1
        ones = framework.ones((dy.shape[0 if are_rows else 1], width), dy)
        product = ones, dy, TRANSPOSE, 0 if are_rows else TRANSPOSE, 1.0
        spec = spec._replace(precision="highest", format=None)
        sums = self._derived(framework, product, values, bias.shape[0], spec)
        return framework.cast(sums[:, 0], bias.dtype)

    def _derived(
        self, framework: Framework, product: Any, values: Arrays, groups: int, spec: Spec
    ) -> Any:
        """Another product over the same groups. If it gives a stack, that has `groups`."""
        a, b, op_a, op_b, alpha = product
        precision, share = precision_for_gradients(spec.precision), spec.share
        backend = backend_for_gradients(spec.backend)
        clamps = True  # the forward pass has reported bad sizes already
        spec = Spec(
            spec.names,
            spec.encoding,
            op_a,
            op_b,
            alpha,
            None,
            precision,
            backend,
            clamps,
            *spec[9:],
        )
        arrays = a, b, None, values[3], values[4]
        if a.ndim + b.ndim > 4 or (spec.batches == 1 and values[4] is None):
            return framework.apply(self, arrays, spec)[0]
        owners = spec.batches // share
        (y,) = framework.apply(
            self, arrays, spec._replace(share=1, held=(held := groups // owners))
        )
        if share == 1:
            return y
        axes = (held * owners, share, 1) if spec.is_group_major else (owners, share, held)
        return y.reshape(*axes, *y.shape[1:]).sum(1).reshape(groups, *y.shape[1:])

    def tangents(
        self, framework: Framework, arrays: Arrays, tangents: Arrays, spec: Spec
    ) -> list[list[Any]]:
        (a, b, _, *integers), (da, db, dbias, _, _) = arrays, tangents
        spec = spec._replace(precision=precision_for_gradients(spec.precision))
        calls = [((da, b, None), spec)] * (da is not None) + [((a, db, None), spec)] * (
            db is not None
        )
        if dbias is not None:
            b = framework.ones((len(b), 0, spec.n), a) if spec.format else b  # type: ignore[arg-type]
            empty = rule.without_k(a, b, spec.op_a, spec.op_b)
            calls.append(((*empty, dbias), spec._replace(format=None)))
        return [[framework.apply(self, (*some, *integers), each)[0] for some, each in calls]]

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
        """Kernels want the ragged axis outermost. XLA cancels this against a caller's transpose."""
        a, b, *others = arrays
        axes = vmap.ragged_axes(a.ndim, b.ndim, spec)
        if a.ndim == 2 and axes[LEFT] == 1:
            a, spec = a.T, spec._replace(op_a=spec.op_a ^ TRANSPOSE)
        if b.ndim == 2 and axes[RIGHT] == 1:
            b, spec = b.T, spec._replace(op_b=spec.op_b ^ TRANSPOSE)
        return (a, b, *others), spec


RAGGED = Ragged()
