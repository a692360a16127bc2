"""The way of a list, from what the caller gave to the framework or the plan that runs it."""

from collections.abc import Sequence
from typing import Any

from .. import _frameworks
from .._arguments import list_arrays, lists, options, stacks, vectors
from .._arguments.blocks import Blocks
from .._arrays.namespaces import namespace_of
from .._core.pairs import BIAS, OUT, A, B
from .._core.spec import ListSpec
from .._core.tracing import is_compiling, is_tensor, never_compiled
from .._ops import GROUPED
from .._runtime import lists as plans
from .._runtime import plain_list

Settings = tuple[Any, ...]  # alpha, beta, trans_a, trans_b, out_dtype, precision and backend


def multiply(given: Sequence[Any], settings: Settings, kept: Sequence[str] = ()) -> Any:
    """`given` are A_list, B_list, out and bias. Autocast leaves the `kept` types alone."""
    if not (type(given[A]) is type(given[B]) is list and given[OUT] is given[BIAS] is None):
        given = list_arrays.gather(given)
    if not is_compiling() and (results := plain_list.run(given, settings)) is not None:
        return results
    has_blocks = any([isinstance(x, Blocks) for x in given])
    return (_uncompiled if has_blocks else _general)(given, settings, kept)


def _general(given: Sequence[Any], settings: Settings, kept: Sequence[str]) -> Any:
    if not is_compiling() and (results := plain_list.run_blocks(given, settings)) is not None:
        return results
    matrices, finish = vectors.as_matrices(given, *settings[2:4])
    if finish:
        return finish(multiply(matrices, settings, kept))
    if is_compiling() or (given[OUT] is None and binding_for(given)):
        return _in_framework(given, settings, kept)
    listing = lists.parse(given, settings)
    return listing.returned(plans.run(listing, settings[-1]), given[OUT])


_uncompiled = never_compiled(_general)


def binding_for(given: Sequence[Any]) -> Any:
    arrays = (x for role in (A, B, BIAS) for x in list_arrays.arrays_in(given[role]))
    return _frameworks.binding_for(list(arrays))


def _in_framework(given: Sequence[Any], settings: Settings, kept: Sequence[str]) -> Any:
    (alpha, beta, trans_a, trans_b, out_dtype, precision, backend), out = settings, given[OUT]
    options.check_settings(precision, backend)
    count, result = list_arrays.count_of(given[A], A), options.result_type(out_dtype)
    spec = ListSpec(
        options.each_of(trans_a, "trans_a", count, options.matrix_op),
        options.each_of(trans_b, "trans_b", count, options.matrix_op),
        options.each_of(alpha, "alpha", count, options.number),
        result.name if result else None,
        precision,
        backend,
    )
    betas = options.each_of(beta, "beta", count, options.number)
    if out is None and any(betas):
        raise ValueError(f"beta is {beta}, so there must be an out for it to scale.")
    a, b, _, bias = given
    are_blocks = isinstance(a, Blocks) and isinstance(b, Blocks)
    if are_blocks and bias is None and is_tensor(a.buffer):
        from .._frameworks import torch_blocks

        if torch_blocks.takes(a, b, spec):
            return torch_blocks.product(multiply, a, b, spec)
    arrays = [x for role in (A, B, BIAS) for x in list_arrays.members(given[role], role, count)]
    outs = None if out is None else list_arrays.members(out, OUT, count)
    results = list(_frameworks.call(GROUPED, arrays, spec, outs, betas if outs else 0.0, kept=kept))
    if are_blocks:
        return Blocks.pack(results) if results else Blocks(a.buffer[:0], [])
    if not stacks.are_given(given):
        return results
    if out is not None:
        return out if list_arrays.is_array(out) else results
    # The spec has an op for each pair, and so none that would shape the result of no pairs.
    ops_a = options.per_pair(trans_a, "trans_a", count, options.matrix_op)
    ops_b = options.per_pair(trans_b, "trans_b", count, options.matrix_op)
    return _stacked(results, given, stacks.result_shape(given, ops_a, ops_b), spec.out_dtype)


def _stacked(
    results: list[Any], given: Sequence[Any], shape: tuple[int, int, int], out_dtype: str | None
) -> Any:
    """Joins the results that a framework has given for two stacks."""
    namespace, (count, rows, columns) = namespace_of(given[A]), shape
    if count:
        return namespace.xp.stack(results)
    empty = given[A].reshape(0, rows, 1) * given[B].reshape(0, 1, columns)
    return namespace.cast(empty, out_dtype) if out_dtype else empty
