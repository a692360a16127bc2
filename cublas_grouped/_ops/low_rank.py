"""An adapter's term and its gradients over sorted rows, as ragged products of a narrow width."""

from typing import Any, NamedTuple

from .._arrays.namespaces import namespace_of
from .._core.dtypes import name_of
from .._core.layer import FACTORS, adapter_spec
from .._core.spec import TRANSPOSE, Spec
from .._core.tracing import replaced
from .operation import Framework, Operand
from .ragged import RAGGED
from .step import Apply


class Factors(NamedTuple):
    """Holds the two factors of an adapter, or something about each."""

    a: Any
    b: Any


def with_factors_as(arrays: Any, dtype: str) -> Any:
    """Returns a layer's arrays, or its backward pass's, with each factor in that type."""
    factors = {name: getattr(arrays, name) for name in FACTORS}
    cast = {name: namespace_of(x).cast(x, dtype) for name, x in factors.items() if x is not None}
    return replaced(arrays, **cast)


class Adapter(NamedTuple):
    """Computes with the term `scale * rows @ a @ b`, given the spec of its base's product."""

    scale: float = 1.0
    is_transposed: bool = False  # each factor is stored with its last two axes swapped

    def _times(
        self, apply: Apply, rows: Any, factor: Any, offsets: Any, spec: Spec, is_back: bool,
        **changes: Any,
    ) -> Any:  # fmt: skip
        own = adapter_spec(spec, self.is_transposed != is_back)._replace(**changes)
        return apply(RAGGED, (rows, factor, None, offsets, None), own)[0]

    def narrow(self, apply: Apply, rows: Any, a: Any, offsets: Any, spec: Spec) -> Any:
        """Returns `scale * rows @ a`."""
        return self._times(apply, rows, a, offsets, spec, False, alpha=self.scale)

    def term(self, apply: Apply, rows: Any, factors: Factors, offsets: Any, spec: Spec) -> Any:
        """Returns the term, in the type of the product's result."""
        narrow = self.narrow(apply, rows, factors.a, offsets, spec)
        return self._times(apply, narrow, factors.b, offsets, spec, False, out_dtype=spec.out_dtype)

    def rows_gradient(
        self, apply: Apply, dy: Any, factors: Factors, offsets: Any, spec: Spec, dtype: Any
    ) -> Any:
        """Returns the term's part of the gradient of the rows, in that type."""
        narrow = self._times(apply, dy, factors.b, offsets, spec, True, alpha=self.scale)
        return self._times(apply, narrow, factors.a, offsets, spec, True, out_dtype=name_of(dtype))

    def gradients(
        self, framework: Framework, rows: Any, dy: Any, factors: Factors, offsets: Any, spec: Spec,
        wanted: Factors,
    ) -> Factors:  # fmt: skip
        """Returns the gradient of each factor that is `wanted`, which has its `Operand` or None."""

        def outer_sums(first: Any, second: Any, operand: Operand) -> Any:
            first, second = (second, first) if self.is_transposed else (first, second)
            out_dtype = None if operand.wide_dtype is None else "float32"
            own = adapter_spec(spec, False)._replace(op_a=TRANSPOSE, out_dtype=out_dtype)
            return framework.apply(RAGGED, (first, second, None, offsets, None), own)[0]

        apply, da, db = framework.apply, None, None
        if wanted.a is not None:
            narrow = self._times(apply, dy, factors.b, offsets, spec, True, alpha=self.scale)
            da = outer_sums(rows, narrow, wanted.a)
        if wanted.b is not None:
            narrow = self.narrow(apply, rows, factors.a, offsets, spec)
            db = outer_sums(narrow, dy, wanted.b)
        return Factors(da, db)
