"""Which backends run a list. The rule for "auto" is set out in docs/backends.md.

The portable kernel takes any pair. Others get those that gain enough to pay for their launch.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import _choice, _rates
from ._backends import ListBackend, cublas_list, hopper_list, portable_list
from ._backends.hopper import type_refusal
from ._cuda.device import Device
from ._pairs import (
    COLUMN_STRIDE,
    CONJUGATED,
    KIND,
    OUT,
    POINTER,
    ROW_STRIDE,
    Mask,
    Pairs,
    turn_numbers,
)
from ._problem import ceil_div

LIST_BACKENDS: dict[str, ListBackend] = {
    "hopper": hopper_list,
    "portable": portable_list,
    "cublas": cublas_list,
}

_LAUNCH = 8e-6  # seconds that a further kernel costs, in its start and its last wave
_TENSOR_MAPS = 3e-6  # on the host, for each pair of a call that is no plan
_PORTABLE_STEP, _HOPPER_STEP = 1.5e-9, 4e-9  # for one tile to get a byte further along k
_PORTABLE_MEMORY = 1.1  # its time over the others', where memory is the limit
_HOPPER_START = 3e-6  # of a multiprocessor's time, for each tile


class Part(NamedTuple):
    backend: str
    pairs: Pairs


class Choice(NamedTuple):
    backend: str  # that has the most arithmetic
    refused: dict[str, str]  # each of them some pair
    parts: list[Part]  # to be run in this order


def choose(by_types: list[Pairs], device: Device | None, backend: object, is_plan: bool) -> Choice:
    names, refused, parts = (
        _choice.candidates(backend),
        _choice.refusals(device, lambda *_: None),
        [],
    )
    first = next((name for name in names if name not in refused), names[0])
    for pairs in _in_order(by_types):
        reasons = _choice.refusals(device, partial(_refusal, pairs))
        usable, refused = _choice.usable_backends(backend, reasons), reasons | refused
        if device is None or "portable" not in usable or backend != "auto":
            parts.append(Part(usable[0], pairs))
        else:
            parts += _split(pairs, device, "cublas" in usable, is_plan)
    parts = [part for part in parts if len(part.pairs)]
    if len(parts) > 1:
        first = max(parts, key=lambda part: _arithmetic(part.pairs).sum()).backend
    return Choice(parts[0].backend if len(parts) == 1 else first, refused, parts)


def _refusal(pairs: Pairs, name: str, device: Device) -> str | None:
    return LIST_BACKENDS[name].refusal(pairs, device)


def _in_order(by_types: list[Pairs]) -> list[Pairs]:
    """If pairs of different types add to one matrix, the types have to take turns."""
    heads = [pairs.heads for pairs in by_types if pairs.heads is not None]
    if len(heads) < 2 or sum(len(np.unique(h)) for h in heads) == len(
        np.unique(np.concatenate(heads))
    ):
        return by_types
    positions = np.concatenate([pairs.positions for pairs in by_types])
    order, turns = positions.argsort(), np.zeros(positions.max() + 1, np.int64)
    turns[positions[order]] = turn_numbers(np.concatenate(heads)[order])
    parts = (
        pairs.unchained()[turns[pairs.positions] == turn]
        for turn in range(turns.max() + 1)
        for pairs in by_types
    )
    return list(filter(len, parts))


def _arithmetic(pairs: Pairs) -> Any:
    m, n, k = pairs.extents
    return m * n * k.astype(float)


def _split(pairs: Pairs, device: Device, has_cublas: bool, is_plan: bool) -> list[Part]:
    (m, n, k), size = pairs.extents, pairs.operand.size
    aligned, unaligned = (
        _rates.of(pairs.operand, pairs.tf32, fits, device) for fits in (True, False)
    )
    arithmetic, latency = _arithmetic(pairs), k * (size * _PORTABLE_STEP)
    if max(arithmetic.sum() * unaligned.portable, latency.max()) < _LAUNCH:
        return [Part("portable", pairs)]

    operands = pairs.entries[:OUT]
    pitches = np.maximum(operands[:, ROW_STRIDE], operands[:, COLUMN_STRIDE])
    is_aligned = ((operands[:, POINTER] | pitches) % 16 == 0).all(axis=0)
    memory = (m * k + k * n + m * n.astype(float)) * aligned.element
    rate = np.where(is_aligned, aligned.portable, unaligned.portable)
    portable = np.maximum(
        portable_list.estimate(pairs, device)[1] * rate, memory * _PORTABLE_MEMORY
    )
    cublas = np.maximum(arithmetic * np.where(is_aligned, aligned.cublas, unaligned.cublas), memory)

    own, to_hopper = portable, np.zeros(len(pairs), bool)
    if not (
        _choice.GPU_BACKENDS["hopper"].fault(device) or type_refusal(pairs.operand, pairs.tf32)
    ):
        padded = ceil_div(m, 32) * 32 * ceil_div(n, 128) * 128.0 * k
        starts = ceil_div(m, 256) * ceil_div(n, 256) * (_HOPPER_START / device.multiprocessors)
        hopper = np.maximum(padded * aligned.cublas + starts, memory)
        to_hopper = _for_hopper(pairs, portable, hopper, is_plan)
        own = np.where(to_hopper, hopper, portable)
        latency = np.where(to_hopper, k * (size * _HOPPER_STEP), latency)

    to_cublas = np.zeros(len(pairs), bool)
    if has_cublas and pairs.heads is None:
        to_cublas = _for_cublas(own, cublas, latency, is_plan)
        to_cublas &= (pairs.entries[:, KIND] < CONJUGATED).all(axis=0)  # it might need a copy
    return [
        Part("cublas", pairs[to_cublas]),
        Part("hopper", pairs[to_hopper & ~to_cublas]),
        Part("portable", pairs[~(to_hopper | to_cublas)]),
    ]


def _for_hopper(pairs: Pairs, portable: Any, hopper: Any, is_plan: bool) -> Mask:
    fits = hopper_list.readable(pairs).all(axis=0)
    gains = portable - hopper - (0 if is_plan else _TENSOR_MAPS)
    chosen = fits & (gains >= 0)
    if pairs.heads is not None:  # a chain cannot be parted
        chosen &= np.bincount(pairs.heads, ~chosen)[pairs.heads] == 0
    gain_of_some, gain_of_all = gains[chosen].sum() - _LAUNCH, gains.sum() if fits.all() else 0
    if max(gain_of_some, gain_of_all) <= 0:
        return np.zeros_like(fits)
    return fits if gain_of_all >= gain_of_some else chosen


def _for_cublas(own: Any, cublas: Any, latency: Any, is_plan: bool) -> Mask:
    """It gets what it multiplies faster, and a k that would outlast the rest: we split none."""
    each = cublas + _rates.CUBLAS_GAP
    chosen = own > each + _rates.CUBLAS_GROUP
    is_late = latency > own.sum() + _LAUNCH
    if (
        is_late.any()
        and np.maximum(each, _rates.CUBLAS_GROUP)[is_late].sum() < latency.max() - own.sum()
    ):
        chosen |= is_late
    host = 0 if is_plan else _rates.CUBLAS_CALL + _rates.CUBLAS_GROUP * chosen.sum()
    return chosen & (max(own.sum(), latency.max()) > host)
