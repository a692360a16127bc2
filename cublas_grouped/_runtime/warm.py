"""Finds a ragged plan from the caller's own arrays, without validating them again.

A call repeats an earlier one if the two differ only in their addresses, sizes, scalars and ragged
length. That covers the usual layer and its gradients: arrays of one library, on 16-byte boundaries.
Anything else, and a bad array too, gives None here and takes the general path.
"""

import struct
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np

from .._arguments import options, overlap
from .._arrays.library import Call
from .._core.dtypes import FLOAT32
from .._core.problem import MAX_EXTENT, Encoding, Form, Product
from .._core.spec import TRANSPOSE, Spec
from .._cuda import driver
from .._cuda.bad_sizes import raise_if_reported
from .._cuda.stream import Stream
from . import cache
from .ragged import RaggedPlan

_MAX_ALIKE = 8

# Takes (a, b, bias, sizes, out), alpha and beta. Gives the result, or None if it does not apply.
_Shortcut = Callable[[tuple[Any, ...], Any, Any], Any]


def run(arrays: tuple[Any, ...], alpha: Any, beta: Any, settings: tuple[Any, ...]) -> Any:
    """Returns the result and None, or else None and the key under which to `remember` this call.

    `settings` are all other arguments in any spelling, with the `op` of `b` first.
    """
    a, b, bias, sizes, out = arrays
    try:
        shape = b.shape
        shape = shape if len(shape) == 3 else shape[settings[0] in options.UNTRANSPOSED]
        key = a.__class__, sizes.__class__, shape, bias is None, out is None, not beta, settings
        entry = cache.entries.get(key)
    except (AttributeError, TypeError, IndexError, RuntimeError, ValueError):
        return None, None
    if entry is not None:
        entry.used = cache.clock()
        for shortcut in entry.plan:
            if (result := shortcut(arrays, alpha, beta)) is not None:
                return result, None
    return None, key


def remember(
    key: object, plan: RaggedPlan, call: Call, product: Product, arrays: Sequence[Any], spec: Spec
) -> None:
    sizes, shortest = product.sizes, _shortest(product)
    if (
        call.gpu()
        and not (call.foreign or product.is_transposed or product.nesting)
        and (sizes is None or (product.length >= shortest and sizes.is_aligned(sizes.dtype.size)))
        and (product.a.pointer | product.b.pointer | product.out.pointer) % 16 == 0
        and (product.bias is None or product.bias.is_aligned(product.bias.dtype.size))
        and (shortcut := _shortcut(plan, call, product, arrays, spec))
    ):
        add(key, shortcut)


def _shortest(product: Product) -> int:
    """An axis of one element passes with a stride that a longer one would not, except with ids."""
    return 1 if product.encoding == Encoding.IDS else 2


def add(key: object, shortcut: Callable[..., Any]) -> None:
    cache.add(key, (shortcut, *(cache.find(key) or ())[: _MAX_ALIKE - 1]))


def _shortcut(
    plan: RaggedPlan, call: Call, product: Product, example: Sequence[Any], spec: Spec
) -> _Shortcut | None:
    """A closure, since its variables are quicker to read than attributes. It keeps no array."""
    library, index, device, has_out = call.library, call.device, call.gpu(), example[4] is not None
    is_rows, is_k = product.form is Form.ROWS, product.form is Form.K
    a_axis, b_axis = int(is_k != spec.op_a & TRANSPOSE), spec.op_b & TRANSPOSE
    has_ids, shortest = product.encoding == Encoding.IDS, _shortest(product)
    free = [a_axis if product.sizes else None, b_axis if is_k else None, None]
    free += [0 if has_ids else None, 0 if is_rows else None]
    on_host = product.sizes is not None and not product.has_sizes_on_gpu
    views = product.a, product.b, product.bias, None if on_host else product.sizes
    places = [i for i, view in enumerate(views) if view] + [4] * has_out
    present = itemgetter(*places)
    spread = itemgetter(*(places.index(i) if i in places else -1 for i in range(5)))
    if any(
        view.array is not array
        for view, array in zip((*views, product.out), example, strict=True)
        if view and view.array is not None
    ):
        return None
    match = library.matcher(present(example), present(free))
    are_apart = overlap.quick_check(product, views) if has_out else None
    if match is None or device is None or (has_out and are_apart is None):
        return None

    read_offsets = on_host and _offsets_reader(example[3], product.groups, spec.encoding)
    bias_mask, sizes_mask = (view.dtype.size - 1 if view else 0 for view in views[2:])
    operand, arithmetic, precision = product.operand, product.arithmetic, spec.precision
    dtype, shape, (short_length, short, long) = product.out.dtype, product.out.shape, plan
    context, empty, current_stream = driver.context(index), library.empty, library.current_stream
    most = options.FLOAT32_MAX

    def shortcut(arrays: tuple[Any, ...], alpha: Any, beta: Any) -> Any:
        pointers = match(present(arrays))
        if pointers is None:
            return None
        pointers.append(0)
        a, b, bias, sizes, out = pointers = spread(pointers)
        if (a | b | out) & 15 or bias & bias_mask or sizes & sizes_mask:
            return None
        if not context.is_current():  # as on autograd's thread, before PyTorch's first launch
            with context:
                return shortcut(arrays, alpha, beta)
        length, result = 0, arrays[4]
        if is_rows or is_k:
            length = arrays[0].shape[a_axis]
            other = arrays[1].shape[b_axis] if is_k else arrays[3].shape[0] if has_ids else length
            if not shortest <= length == other <= MAX_EXTENT:
                return None
            if read_offsets and not (sizes := read_offsets(arrays[3], length)):
                return None
        if operand is FLOAT32 and library.arithmetic(operand, precision) is not arithmetic:
            return None
        if not (type(alpha) is type(beta) is float and abs(alpha) + abs(beta) <= most):
            alpha = options.scalar(alpha, "alpha", operand)
            beta = options.scalar(beta, "beta", operand)
        raise_if_reported(index)
        if are_apart is None:
            result, out = empty((length, shape[1]) if is_rows else shape, dtype, index)
        elif (is_rows and result.shape[0] != length) or not are_apart(length, pointers):
            return None
        else:
            library.mark_written((result,))
        stream = Stream(current_stream(index), device, library)
        launch = short if length <= short_length else long
        try:
            launch(length, a, b, out, bias, sizes, 0, alpha, beta, stream)
        finally:
            stream.finish()
        return result

    return shortcut


def _offsets_reader(example: Any, groups: int, encoding: int) -> Callable[[Any, int], bytes | None]:
    """Checks and packs sizes on the host that are of the same kind as the `example`."""
    pack, is_sequence = struct.Struct(f"{groups + 1}I").pack, isinstance(example, Sequence)
    dtype = getattr(example, "dtype", None)

    def read(sizes: Any, length: int) -> bytes | None:
        try:
            if len(sizes) > groups + 1:
                return None
            if is_sequence:
                offsets = list(sizes)
            elif sizes.dtype == dtype and (isinstance(sizes, np.ndarray) or sizes.is_cpu):
                offsets = sizes.tolist()
            else:
                return None
            if encoding != Encoding.OFFSETS:
                offsets = [0, *(accumulate(offsets) if encoding == Encoding.SIZES else offsets)]
            packed = pack(*offsets)
        except (AttributeError, TypeError, OverflowError, RuntimeError, struct.error):
            return None
        return packed if offsets == sorted(offsets) and offsets[-1] <= length else None

    return read
