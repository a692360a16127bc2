"""Which backend runs a call. The rules for "auto" are set out in docs/backends.md."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.activation import Activation
from .._core.errors import BackendError
from .._core.pairs import (
    COLUMN_STRIDE,
    CONJUGATED,
    KIND,
    OUT,
    POINTER,
    ROW_STRIDE,
    Mask,
    Pairs,
    in_order,
)
from .._core.problem import Form, Product, ceil_div
from .._core.spec import BACKENDS
from .._cuda.device import Device
from . import cublas, hopper, portable, rates
from .common import FusedMethod, ListMethod, RaggedMethod
from .common.dequantizing import Dequantizing
from .common.passes import FEW_SLOTS
from .common.rows import Rounding
from .cublas import lists as cublas_lists
from .cublas import ragged as cublas_ragged
from .hopper import fp8 as hopper_fp8
from .hopper import fused as hopper_fused
from .hopper import lists as hopper_lists
from .hopper import quantized as hopper_quantized
from .hopper import ragged as hopper_ragged
from .portable import fused as portable_fused
from .portable import lists as portable_lists
from .portable import ragged as portable_ragged


class Backend(NamedTuple):
    unavailable_reason: Callable[[Device], str | None]
    ragged: RaggedMethod
    lists: ListMethod
    decoding: RaggedMethod | None = None  # of quantized weights, in registers
    fused: FusedMethod | None = None


GPU_BACKENDS = {
    "hopper": Backend(
        hopper.unavailable_reason, hopper_ragged, hopper_lists, hopper_quantized, hopper_fused
    ),
    "portable": Backend(
        portable.unavailable_reason,
        portable_ragged,
        portable_lists,
        portable_ragged,
        portable_fused,
    ),
    "cublas": Backend(cublas.unavailable_reason, cublas_ragged, cublas_lists),
}


class _Reasons(dict[str, str | None]):
    """Why each backend cannot run a problem. Each is asked only at need: cuBLAS loads slowly."""

    def __init__(self, device: Device | None, unsupported: Callable[[str, Device], Any]) -> None:
        self._device, self._unsupported = device, unsupported

    def __missing__(self, name: str) -> str | None:
        if (device := self._device) is None:
            return None if name == "cpu" else "the arrays are on the host"
        if name == "cpu":
            return "the arrays are on a GPU"
        self[name] = GPU_BACKENDS[name].unavailable_reason(device) or self._unsupported(
            name, device
        )
        return self[name]

    def first_usable(self, backend: str) -> str:
        names = BACKENDS if backend == "auto" else (backend,)
        for name in names:
            if not self[name]:
                return name
        lines = "".join(f"\n  {name}: {self[name]}" for name in names)
        raise BackendError(f"backend={backend!r} cannot run this call.{lines}")


def refused(problems: list[Any], device: Device | None) -> dict[str, str]:
    """For `explain`: each backend's reason, if it has one for any of these products or `Pairs`."""
    each = [_reasons(problem, device) for problem in problems] or [
        _Reasons(device, lambda *_: None)
    ]
    return {name: reason for name in BACKENDS for some in each[::-1] if (reason := some[name])}


def _reasons(problem: Product | Pairs, device: Device | None) -> _Reasons:
    def unsupported(name: str, device: Device) -> str | None:
        if isinstance(problem, Pairs):
            return GPU_BACKENDS[name].lists.unsupported_reason(problem, device)
        return method(name, problem).unsupported_reason(problem, device)

    return _Reasons(device, unsupported)


# ---- Ragged products

_NARROW = 64  # a layer no wider than this on either side leaves most of a hopper tile idle
_FEW_ROWS = 16  # in each group
_LONG_K = 2048  # for each group and multiprocessor, from where hopper streams a narrow k faster


class Choice(NamedTuple):
    """`backend`, except that "portable" takes a ragged axis of up to `short_length`."""

    backend: str
    short_length: float = -1

    def at(self, length: int) -> str:
        return "portable" if length <= self.short_length else self.backend


def method(name: str, product: Product) -> RaggedMethod:
    """How a GPU backend runs the product."""
    if name == "hopper" and hopper_fp8.multiplies(product):
        return hopper_fp8
    ragged = GPU_BACKENDS[name].ragged
    if product.is_decodable and (decoding := GPU_BACKENDS[name].decoding):
        ragged = decoding
    elif product.quantization:
        ragged = Dequantizing(ragged)
    return Rounding(ragged) if product.is_fp8 else ragged


def for_ragged(product: Product, device: Device | None, backend: str) -> Choice:
    """The choice holds for every ragged length."""
    reasons = _reasons(product, device)
    first = reasons.first_usable(backend)
    if device is None or backend != "auto" or reasons["portable"]:
        return Choice(first)
    if first == "hopper" and (product.is_decodable or hopper_fp8.multiplies(product)):
        return Choice(first)

    conjugates = product.a.conjugated or product.b.conjugated  # cuBLAS might need a copy
    if first == "hopper" and max(_widths(product)) > _NARROW:
        choice = Choice("hopper", _too_short_for_hopper(product, device))
    elif first == "hopper" and product.form is Form.K and min(_widths(product)) > _NARROW // 2:
        choice = Choice("hopper", _LONG_K * max(product.groups, device.multiprocessors))
    elif not (product.has_sizes_on_gpu or conjugates or reasons["cublas"]):
        choice = Choice("cublas", _too_short_for_cublas(product, device))
    else:
        return Choice("portable")
    if product.form is Form.BATCH:
        return Choice(choice.at(product.groups * product.a.shape[1]))
    return Choice("portable") if choice.short_length == math.inf else choice


def activating(
    product: Product, device: Device, backend: str, activation: Activation
) -> str | None:
    """The backend that applies it in a layer's first product, if any. That saves a kernel, so it
    holds even for a few rows."""
    name = for_ragged(product, device, backend).backend
    fused = GPU_BACKENDS[name].fused
    return name if fused and fused.activates(product, activation) else None


def gathers(product: Product, device: Device, backend: str) -> bool:
    """Whether the backend that would run it, for many slots, can read its `gathered` operand."""
    is_hopper = for_ragged(product, device, backend).at(FEW_SLOTS) == "hopper"
    return is_hopper and hopper_fused.gathers(product)


def _widths(product: Product) -> tuple[int, int]:
    """Of the layer: the two axes that are not ragged."""
    return product.a.shape[0 if product.form is Form.K else -1], product.b.shape[-1]


def _too_short_for_hopper(product: Product, device: Device) -> float:
    """It gives a multiprocessor at least 64 columns, so a few small experts leave half idle."""
    rows, columns = product.out.shape[-2:]
    blocks = (
        ceil_div(rows, 256) * ceil_div(columns, 128)
        if product.form is Form.K
        else ceil_div(columns, 64)
    )
    is_idle = 2 * product.groups * blocks <= device.multiprocessors
    return _FEW_ROWS * product.groups if is_idle else -1


def _too_short_for_cublas(product: Product, device: Device) -> float:
    """It may multiply faster, but takes long to call and leaves a gap after each group."""
    other, columns = _widths(product)
    is_aligned = not any(max(view.strides[-2:]) % 16 for view in (product.a, product.b))
    rate = rates.of(product.arithmetic, is_aligned, device)

    # Seconds for each step along the ragged axis.
    memory = (other + columns) * rate.element
    ours, theirs = (max(other * columns * each, memory) for each in (rate.portable, rate.cublas))
    if ours <= theirs:
        return math.inf
    call = rates.CUBLAS_CALL + rates.CUBLAS_GROUP * product.groups
    return int(max(call / ours, rates.CUBLAS_GAP * product.groups / (ours - theirs)))


# ---- Lists. portable takes any pair. Others get those that gain enough to pay for their launch.

_TENSOR_MAPS = 3e-6  # seconds on the host, for each pair of a call that is no plan
_PORTABLE_MEMORY = 1.1  # its time over the others', where memory is the limit
_SPLITTING = 25e-6  # that partial sums add to portable's time
_HOPPER_START = 3e-6  # of a multiprocessor's time, for each tile


def for_list(
    by_types: list[Pairs], device: Device | None, backend: str, is_plan: bool
) -> list[tuple[str, Pairs]]:
    """Backends with their pairs, to be run in this order."""
    parts = []
    for pairs in in_order(by_types):
        reasons = _reasons(pairs, device)
        if device is None or backend != "auto" or reasons["portable"]:
            parts.append((reasons.first_usable(backend), pairs))
        elif not is_plan and portable_lists.light_tile_of(pairs, device):
            parts.append(("portable", pairs))
        else:
            parts += _divide(pairs, device, reasons, is_plan)
    return [part for part in parts if len(part[1])]


def _divide(
    pairs: Pairs, device: Device, reasons: _Reasons, is_plan: bool
) -> list[tuple[str, Pairs]]:
    (m, n, k), arithmetic, operands = pairs.extents, pairs.arithmetic, pairs.entries[:OUT]
    aligned, unaligned = (rates.of(arithmetic, fits, device) for fits in (True, False))
    pitches = np.maximum(operands[:, ROW_STRIDE], operands[:, COLUMN_STRIDE])
    is_aligned = ((operands[:, POINTER] | pitches) % 16 == 0).all(axis=0)
    memory = (m * k + k * n + m * n.astype(float)) * aligned.element
    rate = np.where(is_aligned, aligned.portable, unaligned.portable)
    own = np.maximum(portable_lists.estimate(pairs, device)[1] * rate, memory * _PORTABLE_MEMORY)

    to_hopper = to_cublas = np.zeros(len(pairs), bool)
    if arithmetic.has_wgmma and not hopper.unavailable_reason(device):
        padded = ceil_div(m, 32) * 32 * ceil_div(n, 128) * 128.0 * k
        starts = ceil_div(m, 256) * ceil_div(n, 256) * (_HOPPER_START / device.multiprocessors)
        times = np.maximum(padded * aligned.cublas + starts, memory)
        to_hopper = _for_hopper(pairs, own, times, is_plan)
        own = np.where(to_hopper, times, own)

    if pairs.heads is None:
        padded = ceil_div(m, 64) * ceil_div(n, 64) * 4096.0 * k
        theirs = np.maximum(padded * np.where(is_aligned, aligned.cublas, unaligned.cublas), memory)
        gains = own > theirs + rates.CUBLAS_GAP + rates.CUBLAS_GROUP
        gains &= (pairs.entries[:, KIND] < CONJUGATED).all(axis=0)  # it might need a copy
        host = 0 if is_plan else rates.CUBLAS_CALL + rates.CUBLAS_GROUP * gains.sum()
        if gains.any() and own.sum() > host and not reasons["cublas"]:
            to_cublas = gains
    return [
        ("cublas", pairs[to_cublas]),
        ("hopper", pairs[to_hopper & ~to_cublas]),
        ("portable", pairs[~(to_hopper | to_cublas)]),
    ]


def _for_hopper(pairs: Pairs, on_portable: Any, on_hopper: Any, is_plan: bool) -> Mask:
    """It has no partial sums, so it gets no chain and no k that would outlast all the rest."""
    heads = pairs.head_indices()
    latency = np.bincount(heads, rates.hopper_latency(pairs.extents[2], pairs.arithmetic))[heads]
    fits = hopper_lists.readable(pairs).all(axis=0) & (latency < on_portable.sum() + _SPLITTING)
    gains = on_portable - on_hopper - (0 if is_plan else _TENSOR_MAPS)
    chosen = np.bincount(heads, ~fits | (gains < 0))[heads] == 0  # a chain cannot be parted
    gain_of_some = gains[chosen].sum() - rates.LAUNCH
    gain_of_all = gains.sum() if fits.all() else 0
    if max(gain_of_some, gain_of_all) <= 0:
        return np.zeros_like(fits)
    return fits if gain_of_all >= gain_of_some else chosen
