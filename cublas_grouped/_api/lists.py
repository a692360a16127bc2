"""The way of a list, from what the caller gave to the framework or the plan that runs it."""

from collections.abc import Sequence
from typing import Any

from .. import _frameworks
from .._arguments import list_arrays, options, stacks, sums, vectors
from .._arguments.blocks import Blocks
from .._arguments.list_options import Settings
from .._arrays.namespaces import namespace_of
from .._core.pairs import BIAS, OUT, A, B
from .._core.spec import ListSpec, Spec, SumSpec
from .._core.tracing import is_compiling, is_tensor, never_compiled
from .._ops import GROUPED, RAGGED, SUMMED
from .._runtime import lists as plans


def multiply(given: Sequence[Any], settings: Settings, kept: Sequence[str] = ()) -> Any:
    """Runs a list, whose `given` arrays are A_list, B_list, out and bias.

    Autocast leaves the `kept` types alone.
    """
    if not (type(given[A]) is type(given[B]) is list and given[OUT] is given[BIAS] is None):
        given = list_arrays.gather(given)
        if any([isinstance(x, Blocks) for x in given if x is not None and type(x) is not list]):
            return _uncompiled(given, settings, kept)  # torch.compile has to break its graph
    return _run_or_trace(given, settings, kept)


def _run_or_trace(given: Sequence[Any], settings: Settings, kept: Sequence[str]) -> Any:
    if is_compiling():
        return _in_framework(given, settings, kept)
    if (results := plans.multiply_if_warm(given, settings)) is not None:
        return results
    if (given[OUT] is None or _frameworks.is_counting_flops()) and binding_for(given):
        return _in_framework(given, settings, kept)
    return plans.check_and_multiply(given, settings)


_uncompiled = never_compiled(_run_or_trace)


def binding_for(given: Sequence[Any]) -> Any:
    """Returns the framework's binding that has to take a call on these arrays, if any."""
    arrays = list_arrays.arrays_in(given[A]) + list_arrays.arrays_in(given[B])
    if given[BIAS] is not None:
        arrays += list_arrays.arrays_in(given[BIAS])
    return _frameworks.binding_for(arrays)


def _in_framework(given: Sequence[Any], settings: Settings, kept: Sequence[str]) -> Any:
    """Hands a list to the framework that is tracing or differentiating it."""
    options.check_settings(settings.precision, settings.backend)
    (a, b, out, bias), count = given, list_arrays.count_of(given[A], A)
    options.check_length(list_arrays.count_of(b, B), "B_list", count)
    if _is_batch(given, settings):
        operands = a, b, bias, None, None
        return _frameworks.call(RAGGED, operands, _batch_spec(settings), kept=kept)[0]

    are_blocks = isinstance(a, Blocks) and isinstance(b, Blocks)
    if (are_blocks or stacks.are_given(given)) and out is bias is None:
        wholes = (a.buffer, b.buffer) if are_blocks else (a, b)
        if is_tensor(wholes[0]) and not is_compiling():
            from .._frameworks import torch_blocks

            if torch_blocks.are_differentiated_whole(wholes, count, settings):
                product = torch_blocks.product if are_blocks else torch_blocks.product_of_stacks
                return product(multiply, a, b, settings)

    spec, results = _specify(settings, count), count
    if settings.sum_into is not None:
        entries = None if out is None else list_arrays.count_of(out, OUT)
        spec = SumSpec.summing(spec, sums.as_tuple(settings.sum_into, count, entries))
        results = max(spec.sum_into, default=-1) + 1 if entries is None else entries
    betas = options.each_of(settings.beta, "beta", results, options.number)
    if out is None and any(betas):
        raise ValueError(f"beta is {settings.beta}, so there must be an out for it to scale.")
    sum_into = spec.sum_into if isinstance(spec, SumSpec) else None
    matrices, finish = vectors.as_matrices(given, settings.trans_a, settings.trans_b, sum_into)

    arrays = [x for role in (A, B, BIAS) for x in list_arrays.members(matrices[role], role, count)]
    outs = None if out is None else list_arrays.members(matrices[OUT], OUT, results)
    operation = GROUPED if sum_into is None else SUMMED
    ys = list(_frameworks.call(operation, arrays, spec, outs, betas if outs else 0.0, kept=kept))
    return finish(ys) if finish else _returned(ys, given, settings, spec.out_dtype)


def _is_batch(given: Sequence[Any], settings: Settings) -> bool:
    """Returns whether it is one batched product, whose matrices a framework need not take apart."""
    if not stacks.are_given(given) or given[OUT] is not None or isinstance(given[BIAS], list):
        return False
    may_vary = settings.alpha, settings.beta, settings.trans_a, settings.trans_b
    if settings.sum_into is not None or any([options.is_for_each(x) for x in may_vary]):
        return False
    return not options.number(settings.beta, "beta")


def _batch_spec(settings: Settings) -> Spec:
    return _specify(settings, 1).of(0)._replace(names="A_list B_list out bias group_sizes")  # type: ignore[no-any-return]


def _specify(settings: Settings, count: int) -> Any:
    """Returns the `ListSpec`."""
    result = options.result_type(settings.out_dtype)
    return ListSpec(
        options.each_of(settings.trans_a, "trans_a", count, options.matrix_op),
        options.each_of(settings.trans_b, "trans_b", count, options.matrix_op),
        options.each_of(settings.alpha, "alpha", count, options.number),
        result.name if result else None,
        settings.precision,
        settings.backend,
    )


def _returned(
    results: list[Any], given: Sequence[Any], settings: Settings, out_dtype: str | None
) -> Any:
    """Returns a framework's results in the form that the caller gets."""
    a, b, out, _ = given
    if isinstance(a, Blocks) and isinstance(b, Blocks):
        return Blocks.pack(results) if results else Blocks(a.buffer[:0], [])
    if not stacks.are_given(given):
        return results
    if out is not None:
        return out if list_arrays.is_array(out) else results
    # The spec has an op for each pair, and so none that would shape the result of no pairs.
    count = list_arrays.count_of(a, A)
    ops_a = options.per_pair(settings.trans_a, "trans_a", count, options.matrix_op)
    ops_b = options.per_pair(settings.trans_b, "trans_b", count, options.matrix_op)
    return _stacked(results, given, stacks.result_shape(given, ops_a, ops_b), out_dtype)


def _stacked(
    results: list[Any], given: Sequence[Any], shape: tuple[int, int, int], out_dtype: str | None
) -> Any:
    """Joins the results that a framework has given for two stacks."""
    namespace, (count, rows, columns) = namespace_of(given[A]), shape
    if count:
        return namespace.xp.stack(results)
    empty = given[A].reshape(0, rows, 1) * given[B].reshape(0, 1, columns)
    return namespace.cast(empty, out_dtype) if out_dtype else empty
