"""Recognises a call that repeats an earlier one, and runs it without checking it all again.

A call repeats another if the two differ only in their addresses, their values, their scalars and
their ragged length. The guard is made from the `CheckedCall` of the first, and knows nothing about
any one operation. Whatever it does not recognise, a bad array too, goes through the full checks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import and_, itemgetter
from typing import Any, NamedTuple

from .._arguments import options, overlap
from .._arrays import library_for
from .._arrays.library import Call, Library
from .._core.dtypes import FLOAT32
from .._core.problem import HOST, MAX_EXTENT, View, contiguous_strides
from .._cuda import driver
from .._cuda.bad_sizes import raise_if_reported
from .._cuda.stream import Stream
from . import cache
from .checked import CheckedCall, Input
from .planning import Launches

_MOST_ALIKE = 8  # calls under one key

Arrays = Sequence[Any]  # an operation's arrays, with None for those absent, and then its `out`
Scalars = tuple[Any, ...]  # alpha and beta, or nothing

# Takes what launches a call and returns its results, and then the call's arrays and scalars.
Differentiate = Callable[[Callable[[], Sequence[Any]], Arrays, Scalars], Sequence[Any]]


class Miss(NamedTuple):
    """Stands for a call that was not recognised, and that may be remembered once it has run."""

    key: object
    arrays: Arrays
    differentiate: Differentiate | None = None  # hands each repeat to autograd


def run_if_repeated(
    arrays: Arrays, scalars: Scalars, settings: tuple[Any, ...]
) -> tuple[Sequence[Any] | None, Miss | None]:
    """Returns the results and None, or else None and, if the call can have one, its `Miss`.

    `settings` are all other arguments in any spelling. The second array, which is usually the
    weights, tells most calls apart, and the first setting says whether it is transposed.
    """
    try:
        shape = getattr(arrays[1], "shape", ())
        if len(shape) == 2:  # whose other axis may be ragged
            shape = shape[settings[0] in options.UNTRANSPOSED]
        key = shape, settings, *map(type, arrays)
        entry = cache.entries.get(key)
    except (AttributeError, TypeError, RuntimeError, ValueError):
        return None, None
    if entry is not None:
        entry.used = cache.clock()
        for repeat in entry.plan:
            if (results := repeat(arrays, scalars)) is not None:
                return results, None
    return None, Miss(key, arrays)


def remember(miss: Miss, checked: CheckedCall, launches: Launches) -> None:
    """Lets later calls like this one skip their checks, if its arrays are ordinary ones."""
    if not checked.is_repeatable or checked.call.device == HOST or checked.call.foreign:
        return
    if repeat := _guarded(miss, checked, launches):
        cache.add(miss.key, (repeat, *(cache.find(miss.key) or ())[: _MOST_ALIKE - 1]))


def same_precision(library: Library, precision: str | None) -> Callable[[], bool]:
    """Returns a test of whether float32 would still be multiplied as it is now."""
    arithmetic = library.arithmetic(FLOAT32, precision)
    return lambda: library.arithmetic(FLOAT32, precision) is arithmetic


def same_arrays(
    call: Call, arrays: Arrays, has_float32: bool, precision: str | None
) -> Callable[[Arrays], bool] | None:
    """Returns the guard of a list, which repeats only with its very layouts and addresses."""
    library = call.library
    if call.foreign or not library.ordinary_types.issuperset(map(type, arrays)):
        return None
    are_the_same = library.recogniser(arrays)
    if are_the_same is None or not has_float32:
        return are_the_same
    is_same_precision = same_precision(library, precision)
    return lambda others: are_the_same(others) and is_same_precision()


class _Watched(NamedTuple):
    """Holds one of the arrays that lie on the GPU, as the first call had it."""

    place: int  # among the call's arrays
    view: View
    free_axis: int | None
    alignment: int

    @property
    def extent(self) -> int:
        return 0 if self.free_axis is None else self.view.shape[self.free_axis]


def _watched(arrays: Arrays, checked: CheckedCall) -> list[_Watched] | None:
    """Returns the arrays on the GPU, with any `out` last, or None if one of them is unusual."""
    library, given, watched = checked.call.library, list(checked.inputs), []
    if arrays[-1] is not None:
        (out,) = filter(None, checked.outputs)
        given.append(Input(out.address, 0 if out.is_ragged else None))
    for place, each in enumerate(given):
        if each and not each.read_on_host:
            if library_for(array := arrays[place]) is not library:
                return None
            view = library.view(array)
            if view.array is not array or view.pointer % each.alignment:
                return None
            watched.append(_Watched(place, view, each.free_axis, each.alignment))
    return watched


def _extents(checked: CheckedCall, free: Sequence[_Watched], extent: int) -> range:
    """Returns the extents that the shortest free axis may have, given the one that it has now.

    An axis of one element passes with any stride, so such a call may say nothing about longer ones.
    """
    are_dense = all(
        view.strides == contiguous_strides(view.shape, view.dtype.size) for _, view, *_ in free
    )
    if extent == 1 and not (checked.shortest == 1 and are_dense):
        return range(1, 2)
    return range(checked.shortest, MAX_EXTENT // (checked.length // extent) + 1)


def _guarded(
    miss: Miss, checked: CheckedCall, launches: Launches
) -> Callable[[Arrays, Scalars], Sequence[Any] | None] | None:
    """Returns a function that runs a repeat of the call, and gives None for any other call.

    It is a closure, since variables are quicker to read than attributes. It keeps no array alive.
    """
    call, has_out, differentiate = checked.call, miss.arrays[-1] is not None, miss.differentiate
    library, index, device = call.library, call.device, call.gpu()
    if device is None or (watched := _watched(miss.arrays, checked)) is None:
        return None

    # Relate every free axis, and the call's length, to the shortest free axis.
    free = sorted((x for x in watched if x.free_axis is not None), key=lambda x: x.extent)
    if free:
        if not (unit := free[0].extent) or not checked.length:
            return None
        lead, lead_axis, extents = free[0].place, free[0].free_axis, _extents(checked, free, unit)
    elif checked.length and not cache.is_repeated((miss.key, checked.length)):
        return None  # only this length would fit, and it may never come again
    else:
        unit, lead, lead_axis, extents = 1, None, None, range(1, 2)
    followers = [(x.place, x.free_axis, x.extent // unit) for x in free[1:]]
    length_each, least, most = checked.length // unit, extents[0], extents[-1]

    # Make the tests of the arrays.
    places = [x.place for x in watched]
    on_gpu = itemgetter(*places) if len(places) > 1 else lambda arrays: [arrays[places[0]]]
    free_axes, masks = [x.free_axis for x in watched], [x.alignment - 1 for x in watched]
    match = library.matcher(on_gpu(miss.arrays), free_axes, differentiate is not None)
    are_apart = None
    if has_out:
        steps = [x.extent and x.view.strides[x.free_axis or 0] * x.extent // unit for x in watched]
        are_apart = overlap.quick_check([x.view for x in watched], steps, unit)
    if match is None or (has_out and are_apart is None):
        return None
    on_host = [(i, x.read_on_host) for i, x in enumerate(checked.inputs) if x and x.read_on_host]
    operand = checked.arithmetic.operand if checked.arithmetic else None
    is_same_precision = same_precision(library, checked.precision) if operand is FLOAT32 else None
    has_beta = bool(checked.scalars and checked.scalars[1])

    # A launch's addresses are collected as those on the GPU, those on the host, the new, and null.
    new = [] if has_out else [x for x in checked.outputs if x]
    collected = [*places, *(place for place, _ in on_host)]
    inputs = [collected.index(i) if x else -1 for i, x in enumerate(checked.inputs)]
    outputs = [len(places) - 1] if has_out else range(len(collected), len(collected) + len(new))
    arrange = itemgetter(*checked.arranged(inputs, outputs, absent=-1))
    shapes = [
        (x.shape[0] // unit, x.shape[1:], x.dtype) if x.is_ragged else (0, x.shape, x.dtype)
        for x in new
    ]
    short_length, short, long = launches
    context, empty, current_stream = driver.context(index), library.empty, library.current_stream
    largest_scalar = options.FLOAT32_MAX

    def launch(arrays: Arrays, scalars: Scalars, addresses: list[Any], extent: int) -> list[Any]:
        raise_if_reported(index)
        results = []
        for rows_each, shape, dtype in shapes:
            result, address = empty(
                (extent * rows_each, *shape) if rows_each else shape, dtype, index
            )
            results.append(result)
            addresses.append(address)
        if has_out:
            results.append(arrays[-1])
            library.mark_written(results)
        addresses.append(0)
        length, stream = extent * length_each, Stream(current_stream(index), device, library)
        try:
            (short if length <= short_length else long)(
                length, *arrange(addresses), *scalars, stream
            )
        finally:
            stream.finish()
        return results

    def repeat(arrays: Arrays, scalars: Scalars) -> Sequence[Any] | None:
        addresses: list[Any] | None = match(on_gpu(arrays))
        if addresses is None or any(map(and_, addresses, masks)):
            return None
        if not context.is_current():  # as on autograd's thread, before PyTorch's first launch
            with context:
                return repeat(arrays, scalars)
        extent = 1 if lead is None else arrays[lead].shape[lead_axis]
        if not least <= extent <= most or (is_same_precision and not is_same_precision()):
            return None
        for place, axis, factor in followers:
            if arrays[place].shape[axis] != extent * factor:
                return None
        if are_apart and not are_apart(extent, addresses):
            return None
        for place, read in on_host:
            if (packed := read(arrays[place], extent * length_each)) is None:
                return None
            addresses.append(packed)
        if scalars:
            alpha, beta = scalars
            if not (
                type(alpha) is type(beta) is float and abs(alpha) + abs(beta) <= largest_scalar
            ):
                assert operand is not None
                beta = options.scalar(beta, "beta", operand)
                scalars = options.scalar(alpha, "alpha", operand), beta
            if (beta != 0) is not has_beta:
                return None
        if differentiate:
            return differentiate(
                partial(launch, arrays, scalars, addresses, extent), arrays, scalars
            )
        return launch(arrays, scalars, addresses, extent)

    return repeat
