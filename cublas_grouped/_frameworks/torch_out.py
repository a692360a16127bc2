"""Writes `out` under torch.compile, as a second step, since our operators write no argument.

Importing this module imports the compiler, so only a call that is being compiled does it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .._core.dtypes import CASTABLE, name_of
from .._core.spec import SumSpec
from .._ops.operation import Arrays, Framework, Operation


def write(
    framework: Framework,
    operation: Operation,
    arrays: Arrays,
    spec: Any,
    outs: Arrays,
    betas: Sequence[Any],
) -> None:
    """Runs the operation, and stores each result plus `beta * out`, rounded once."""
    if isinstance(spec, SumSpec):
        spec, outs, betas = _without_untouched(spec, outs, betas)
    if all(name_of(y.dtype) in CASTABLE for y in outs):
        spec = spec._replace(out_dtype="float32")
    results = framework.apply(operation, arrays, spec)
    for y, result in zip(outs, results, strict=True):
        if y.shape != result.shape:
            raise ValueError(f"out has shape {y.shape} but the result has shape {result.shape}.")
    _store(list(outs), list(results), list(betas))


def _without_untouched(
    spec: SumSpec, outs: Arrays, betas: Sequence[Any]
) -> tuple[SumSpec, Arrays, Sequence[Any]]:
    """Scales each `out` that has no pair, and returns the call without those."""
    targets = spec.sum_into
    if not all(0 <= j < len(outs) for j in targets):
        raise ValueError(f"sum_into is {targets}, but out has {len(outs)} entries.")
    for j, (y, beta) in enumerate(zip(outs, betas, strict=True)):
        if j not in targets:
            y.mul_(beta) if beta else y.zero_()
    used = sorted(set(targets))
    renumbered = spec._replace(sum_into=tuple(used.index(j) for j in targets))
    return renumbered, [outs[j] for j in used], [betas[j] for j in used]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _store(outs: list[Any], results: list[Any], betas: list[Any]) -> list[Any]:
    """Stores the results. For an `out` that repeats, it carries the sum on unrounded.

    The compiler's later stages trace this, since its first cannot ask where a view starts.
    """
    totals: dict[int, Any] = {}  # by the first place of each `out`
    for i, (y, result, beta) in enumerate(zip(outs, results, betas, strict=True)):
        head = next((j for j in totals if _are_the_same(outs[j], y)), i)
        old = totals[head] if head in totals else y.to(result.dtype)
        totals[head] = result + beta * old if beta else result
        y.copy_(totals[head])
    return results


def _are_the_same(first: Any, second: Any) -> bool:
    if first.untyped_storage() is not second.untyped_storage():
        return False
    if first.storage_offset() != second.storage_offset():
        return False
    return bool(first.shape == second.shape and first.stride() == second.stride())
