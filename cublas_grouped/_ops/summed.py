"""A list whose products are added into fewer results, by `sum_into`."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from .._arguments import sums
from .._core.dtypes import BY_NAME, accumulator
from .._core.spec import SumSpec
from .grouped import GROUPED, Grouped
from .operation import Arrays, Framework, Result, Saved


def _by_result(values: Sequence[Any], spec: SumSpec) -> list[list[Any]]:
    """Sorts what each pair has by the pairs' results."""
    groups: list[list[Any]] = [[] for _ in range(max(spec.sum_into, default=-1) + 1)]
    for value, target in zip(values, spec.sum_into, strict=True):
        groups[target].append(value)
    return groups


class Summed(Grouped):
    """Multiplies each pair of a list, and adds the products up by their spec's `sum_into`."""

    name, spec = "summed_gemm", SumSpec  # type: ignore[assignment]

    def results(self, arrays: Arrays, spec: Any) -> list[Result]:
        sums.read(spec.sum_into, len(spec.alphas), None, are_few=True)  # or a result has no shape
        return [group[0] for group in _by_result(super().results(arrays, spec), spec)]

    def dependencies(self, wanted: Sequence[bool], spec: Any) -> tuple[Any, Any]:
        needed, are_differentiable = super().dependencies(wanted, spec)
        return needed, list(map(any, _by_result(are_differentiable, spec)))

    def gradients(self, dys: Arrays, saved: Saved) -> list[Any]:
        """Returns the arrays' gradients, for which each product gets the gradient of its sum."""
        by_pair = [dys[target] for target in saved.spec.sum_into]
        return GROUPED.gradients(by_pair, saved._replace(spec=saved.spec.unsummed()))

    def tangents(
        self, framework: Framework, arrays: Arrays, tangents: Arrays, spec: Any
    ) -> list[list[Any]]:
        """Returns each result's tangent as one sum, so that it too is rounded once."""
        terms = self.tangent_terms(arrays, tangents, spec)
        targets = [spec.sum_into[term.pair] for term in terms]
        numbers = {target: i for i, target in enumerate(dict.fromkeys(targets))}
        renumbered = spec._replace(sum_into=tuple(map(numbers.__getitem__, targets)))
        results = self.multiply_terms(framework, terms, renumbered)
        count = max(spec.sum_into) + 1
        return [[results[numbers[j]]] if j in numbers else [] for j in range(count)]

    def batched(self, framework: Framework, arrays: Arrays, spec: Any) -> list[Any]:
        """Returns the sums for a batch of calls, under `vmap`."""
        values = [x and x.value for x in arrays]
        return self._added(framework, GROUPED.batched, arrays, values, spec)

    def one_by_one(self, framework: Framework, arrays: Arrays, spec: Any) -> Sequence[Any]:
        return self._added(framework, GROUPED.one_by_one, arrays, arrays, spec)

    def _added(
        self, framework: Framework, multiply: Any, arrays: Arrays, values: Arrays, spec: Any
    ) -> list[Any]:
        """Has `multiply` give unrounded products, and the framework add those up."""
        types = [name for _, name in self.results(values, spec)]
        wide = {accumulator(BY_NAME[name]).name for name in types}
        unrounded = spec._replace(out_dtype="float32") if wide == {"float32"} else spec
        groups = _by_result(multiply(framework, arrays, unrounded.unsummed()), spec)
        return [
            framework.cast(reduce(add, group), getattr(framework.xp, name))
            for group, name in zip(groups, types, strict=True)
        ]


SUMMED = Summed()
