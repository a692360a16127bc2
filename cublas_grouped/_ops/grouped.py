"""A list of products. Its arrays are all left operands, then all right ones, then all biases."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

from .._arguments import lists
from .._arguments.list_options import Ops, Settings
from .._arguments.options import MatrixOp
from .._backends import select
from .._core.pairs import BIAS, ROLE_NAMES, A, B
from .._core.spec import TRANSPOSE, ListSpec, backend_for_gradients
from .._runtime import lists as plans
from .._runtime.guard import Miss
from . import rule, vmap
from .operation import Arrays, Checked, Framework, Operation, Result, Saved
from .ragged import RAGGED
from .rule import ADDEND, LEFT, RIGHT


def _roles(arrays: Arrays) -> tuple[list[Any], list[Any], list[Any]]:
    count = len(arrays) // 3
    return list(arrays[:count]), list(arrays[count : 2 * count]), list(arrays[2 * count :])


def _pairs(arrays: Arrays) -> Iterator[tuple[int, Any]]:
    return enumerate(zip(*_roles(arrays), strict=True))


def _arguments(arrays: Arrays, spec: Any, out: Any, beta: Any) -> tuple[list[Any], Settings]:
    """Returns the call as `grouped_gemm` has it, with one value for an option if that will do."""
    lefts, rights, biases = _roles(arrays)
    has_bias = not all(map(is_, biases, repeat(None)))
    given = [lefts, rights, out and list(out), biases if has_bias else None]
    alpha = spec.alphas[0] if len(set(spec.alphas)) == 1 else tuple(spec.alphas)
    trans_a, trans_b = (
        Ops(ops) if len(set(ops)) != 1 else MatrixOp(ops[0]) if ops[0] else False
        for ops in (spec.ops_a, spec.ops_b)
    )
    rest = spec.out_dtype, spec.precision, spec.backend, getattr(spec, "sum_into", None)
    return given, Settings(alpha, beta, trans_a, trans_b, *rest)


class Term(NamedTuple):
    """Holds one product of the tangent of a `pair`."""

    pair: int
    a: Any
    b: Any
    bias: Any = None


class Grouped(Operation):
    """Multiplies each pair of a list."""

    name, spec, is_list = "grouped_gemm", ListSpec, True
    returns_list = True
    roles = "lefts", "rights", "biases?"

    def names(self, arrays: Arrays, spec: ListSpec) -> Sequence[str]:
        stems = ROLE_NAMES[A], ROLE_NAMES[B], ROLE_NAMES[BIAS]
        return [f"{stem}[{i}]" for stem in stems for i in range(len(spec.alphas))]

    def results(self, arrays: Arrays, spec: ListSpec) -> list[Result]:
        return [
            rule.result(a, b.shape, b, (spec.ops_a[i], spec.ops_b[i]), (), spec.out_dtype)
            for i, (a, b, _) in _pairs(arrays)
        ]

    def flops(self, arrays: Arrays, spec: ListSpec) -> int:
        lefts, products = _roles(arrays)[LEFT], Grouped.results(self, arrays, spec)
        pairs = zip(lefts, products, strict=True)
        return sum(2 * a.shape[0] * a.shape[1] * y.shape[1] for a, y in pairs)

    def check(self, arrays: Arrays, spec: ListSpec) -> Checked:
        by_types = lists.parse(*_arguments(arrays, spec, None, 0.0)).parts

        def backends(device: Any) -> set[str]:
            return {name for name, _ in select.for_list(by_types, device, spec.backend, False)}

        return Checked(backends, arrays, spec)

    def run(
        self,
        arrays: Arrays,
        spec: ListSpec,
        out: Any = None,
        beta: Any = 0.0,
        miss: Miss | None = None,
    ) -> Sequence[Any]:
        call = _arguments(arrays, spec, out, beta)
        results = plans.multiply_if_warm(*call) or plans.check_and_multiply(*call)
        return out or results

    def dependencies(
        self, wanted: Sequence[bool], spec: Any
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        lefts, rights, _ = _roles(wanted)
        return rights + lefts + [False] * len(lefts), [any(pair) for _, pair in _pairs(wanted)]

    def gradients(self, dys: Arrays, saved: Saved) -> list[Any]:
        """Returns the gradients. Those of all operands take one call, and the biases' another."""
        framework, values, operands = saved.framework, saved.arrays, saved.operands
        wanted, spec = saved.wanted, saved.spec
        count, ops = len(dys), (spec.ops_a, spec.ops_b)
        factors, products, biases = [], [], {}  # `factors` and `biases` go by places in `values`
        for i, dy in enumerate(dys):
            if dy is None:
                continue
            left, right, bias = i, count + i, ADDEND * count + i
            if wanted[bias]:
                biases[bias] = dy
            if wanted[left] or wanted[right]:
                dy = rule.narrowed(framework, dy, operands[left], operands[right])
            for side, own, other in (LEFT, left, values[right]), (RIGHT, right, values[left]):
                if wanted[own]:
                    stored = ops[side][i] ^ TRANSPOSE * operands[own].is_transposed
                    others, alpha = ops[1 - side][i], spec.alphas[i]
                    factors.append(own)
                    products.append(
                        rule.gradient(framework, side, dy, other, stored, others, alpha)
                    )

        gradients = [None] * len(values)
        spec = spec._replace(out_dtype=None, backend=backend_for_gradients(spec.backend))
        for j, y in zip(factors, self._derived(framework, products, spec), strict=True):
            y = framework.cast(y, operands[j].dtype)
            gradients[j] = y.mT if operands[j].is_transposed else y
        if biases:
            sums = self._sums_of_rows(framework, list(biases.values()), spec)
            for j, y in zip(biases, sums, strict=True):
                gradients[j] = framework.cast(y[0], operands[j].dtype)
        return gradients

    def _sums_of_rows(self, framework: Framework, dys: Arrays, spec: ListSpec) -> Sequence[Any]:
        """Adds up the rows of each matrix, by multiplying it with a row of ones."""
        longest = reduce(framework.max, [dy.shape[0] for dy in dys], 0)
        ones = {t: framework.ones((1, longest), dy) for t, dy in {x.dtype: x for x in dys}.items()}
        products = [(ones[dy.dtype][:, : dy.shape[0]], dy, 0, 0, 1.0) for dy in dys]
        return self._derived(framework, products, spec._replace(precision="highest"))

    def _derived(
        self, framework: Framework, products: list[Any], spec: ListSpec, biases: Arrays = ()
    ) -> Sequence[Any]:
        """Multiplies products as `rule.gradient` gives them, in one list."""
        if not products:
            return []
        lefts, rights, ops_a, ops_b, alphas = zip(*products, strict=True)
        arrays = *lefts, *rights, *(biases or [None] * len(lefts))
        return framework.apply(self, arrays, spec._replace(ops_a=ops_a, ops_b=ops_b, alphas=alphas))

    def tangents(
        self, framework: Framework, arrays: Arrays, tangents: Arrays, spec: ListSpec
    ) -> list[list[Any]]:
        terms = self.tangent_terms(arrays, tangents, spec)
        by_pair: list[list[Any]] = [[] for _ in spec.alphas]
        for term, result in zip(terms, self.multiply_terms(framework, terms, spec), strict=True):
            by_pair[term.pair].append(result)
        return by_pair

    def tangent_terms(self, arrays: Arrays, tangents: Arrays, spec: ListSpec) -> list[Term]:
        """Returns the products that add up to the pairs' tangents."""
        terms = []
        for (i, (a, b, _)), (_, (da, db, dbias)) in zip(
            _pairs(arrays), _pairs(tangents), strict=True
        ):
            terms += [Term(i, da, b)] * (da is not None) + [Term(i, a, db)] * (db is not None)
            if dbias is not None:
                terms.append(Term(i, *rule.without_k(a, b, spec.ops_a[i], spec.ops_b[i]), dbias))
        return terms

    def multiply_terms(self, framework: Framework, terms: list[Term], spec: Any) -> Sequence[Any]:
        """Multiplies each term with the options of its pair."""
        products = [(a, b, spec.ops_a[i], spec.ops_b[i], spec.alphas[i]) for i, a, b, _ in terms]
        return self._derived(framework, products, spec, [term.bias for term in terms])

    def batched(self, framework: Framework, arrays: Arrays, spec: ListSpec) -> list[Any]:
        def multiply(*call: Any) -> Any:
            return framework.apply(RAGGED, *call)[0]

        return [vmap.pair(multiply, pair, spec.of(i)) for i, pair in _pairs(arrays)]

    def one_by_one(self, framework: Framework, arrays: Arrays, spec: ListSpec) -> Sequence[Any]:
        stacks = ((i, [x if x is None else x[None] for x in pair]) for i, pair in _pairs(arrays))
        return [framework.apply(RAGGED, (*x, None, None), spec.of(i))[0][0] for i, x in stacks]


GROUPED = Grouped()
