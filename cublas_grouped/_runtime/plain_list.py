"""The short way of a plain list. If it is light, all that depends on its shapes is one table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arguments import blocks, lists, plain_list
from .._arguments.blocks import Blocks
from .._arrays.library import Library
from .._backends.portable import plain_lists
from .._core.pairs import PlainList, scalars
from .._core.problem import MAX_GROUPS
from .._cuda import driver
from .._cuda.bad_sizes import raise_if_reported
from .._cuda.device import probe
from .._cuda.stream import Stream
from . import cache
from .lists import prepare

# Hashes of recent lists. Keeping one that never comes back would only cost time.
_seen = [0] * 251


def run(given: Sequence[Any], settings: tuple[Any, ...]) -> list[Any] | None:
    """None unless the list is plain."""
    lefts, rights, outs, biases = given
    if not (type(lefts) is type(rights) is list and 0 < len(lefts) == len(rights) <= MAX_GROUPS):
        return None
    for others in outs, biases:
        if others is not None and not (type(others) is list and len(others) == len(lefts)):
            return None
    try:
        key = id(lefts[0]), id(rights[-1]), len(lefts), not outs, not biases, settings
        known = cache.find(key)
    except TypeError:  # as for one value for each pair
        return None
    if known and known[0](given):
        return known[1](outs)  # type: ignore[no-any-return]
    if not ((found := plain_list.read(given, settings)) and (plain := plain_list.check(*found[1]))):
        return None
    (library, read), a, device = found, plain.a, probe(index := plain.a.device)
    if not (context := driver.context(index)).is_current():
        with context:
            return run(given, settings)
    launch = settings[-1] in ("auto", "portable") and plain_lists.prepare(plain, device)
    launch = launch or _planned(library, read, given, settings)
    allocate = None if outs else library.matrices(plain.m, plain.n, plain.result, index)
    written = plain.out and plain.out.pointers

    def multiply(outs: Any) -> list[Any]:
        raise_if_reported(index)
        if outs:
            library.mark_written(outs)
        results, pointers = allocate() if allocate else (list(outs), written)
        stream = Stream(library.current_stream(index), device, library)
        try:
            launch(pointers, stream)  # type: ignore[arg-type]
        finally:
            stream.finish()
        return results

    number = hash((key[0], a.pointers[0], a.rows[0], a.columns[-1], plain.n[-1]))
    if _seen[number % len(_seen)] == number:
        cache.add(key, (_recogniser(library, plain, given, settings[5]), multiply), len(lefts))
    _seen[number % len(_seen)] = number
    return multiply(outs)


def _recogniser(
    library: Library, plain: PlainList, example: Sequence[Any], precision: str | None
) -> Callable[[Sequence[Any]], bool]:
    """Of the very same call: arrays with these layouts and addresses. It keeps none of them."""

    def flat(given: Sequence[Any]) -> list[Any]:
        return [*given[0], *given[1], *(given[2] or ()), *(given[3] or ())]

    match = library.matcher(arrays := flat(example), [None] * len(arrays))
    assert match
    pointers, arithmetic, context = match(arrays), plain.arithmetic, driver.context(plain.a.device)

    def is_same(given: Sequence[Any]) -> bool:
        if pointers is None or match(flat(given)) != pointers or not context.is_current():
            return False
        return library.arithmetic(arithmetic.operand, precision) is arithmetic

    return is_same


def run_blocks(given: Sequence[Any], settings: tuple[Any, ...]) -> Blocks | None:
    """None unless both operands are `Blocks`, and are plain and light."""
    if (found := plain_list.read_blocks(given, settings)) is None:
        return None
    (library, plain), index = found, found[1].a.device
    areas = plain.m * plain.n
    ends = areas.cumsum()
    starts, length = ends - areas, int(ends[-1])
    with driver.context(index):
        if not (launch := plain_lists.prepare_blocks(plain, areas, device := probe(index))):
            return None
        raise_if_reported(index)
        buffer, pointer = library.empty((length,), plain.result, index)
        stream = Stream(library.current_stream(index), device, library)
        try:
            launch(starts * plain.result.size + pointer, stream)
        finally:
            stream.finish()
    return blocks.made(buffer, length, np.array([plain.m, plain.n]).T, starts)


def _planned(
    library: Library, read: Any, given: Sequence[Any], settings: tuple[Any, ...]
) -> plain_lists.PlainLaunch:
    """By the plan that any list with these layouts has."""
    *roles, arithmetic, (alpha, beta, *options) = read
    values = np.zeros((len(given[0]), 8), np.int64)
    for role, columns in enumerate(roles):
        values[:, role] = columns.pointers if columns else 0
    scalars(values)[:] = alpha, beta
    layouts = (x and (*map(tuple, x[1:5]), x.dtype, x.device) for x in roles)
    key = library, arithmetic, not beta, (values[:, :4] & 15).tobytes(), *options, *layouts
    if (plan := cache.find(key)) is None:
        plan = prepare(lists.parse(given, settings), settings[-1], is_reused=False)
        cache.add(key, plan, len(values))

    def launch(outs: Sequence[int], stream: Stream) -> None:
        for step in plan.steps(values.copy(), outs, stream):
            step(stream)

    return launch
