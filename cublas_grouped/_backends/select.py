"""Which backend runs a call. The rules for "auto" are set out in docs/backends.md."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._core.errors import BackendError
from .._core.pairs import Pairs
from .._core.problem import Form, Product, ceil_div
from .._core.spec import BACKENDS
from .._cuda.device import Device
from . import cublas, dividing, hopper, portable, rates
from .common import FusedMethod, Launch, ListLaunch, ListMethod, RaggedMethod
from .common.dequantizing import Dequantizing
from .common.rows import Rounding, unscaled
from .cpu import lists as cpu_lists
from .cpu import ragged as cpu_ragged
from .cublas import lists as cublas_lists
from .cublas import ragged as cublas_ragged
from .cublas.shapes_on_gpu import leaves_gpu_idle
from .hopper import fp8 as hopper_fp8
from .hopper import fused as hopper_fused
from .hopper import lists as hopper_lists
from .hopper import quantized as hopper_quantized
from .hopper import ragged as hopper_ragged
from .portable import fused as portable_fused
from .portable import lists as portable_lists
from .portable import ragged as portable_ragged
from .portable.short_lists import ShortLists


class Backend(NamedTuple):
    """Holds the ways in which one GPU backend runs each kind of call."""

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
    """Says why each backend cannot run a problem.

    Each is asked only at need: cuBLAS loads slowly.
    """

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
    """Returns, for `explain`, each backend's reason to refuse any of these products or `Pairs`."""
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
    """Names the `backend` of a product, except that "portable" takes a ragged axis of up to
    `short_length`.
    """

    backend: str
    short_length: float = -1

    def at(self, length: int) -> str:
        return "portable" if length <= self.short_length else self.backend

    def of_own_kernels(self) -> tuple[str, float]:
        """Returns the backend to fuse other work with, and the longest ragged axis that it gets.

        cuBLAS fuses nothing, so beside it that is "portable". Fusing saves a kernel, so "hopper"
        then keeps even the few rows that it would leave to "portable".
        """
        if self.backend == "cublas":
            return "portable", self.short_length
        return self.backend, math.inf


def method(name: str, product: Product) -> RaggedMethod:
    """Returns how a GPU backend runs the product."""
    if name == "hopper" and hopper_fp8.multiplies(product):
        return hopper_fp8
    ragged = GPU_BACKENDS[name].ragged
    if product.is_decodable and (decoding := GPU_BACKENDS[name].decoding):
        ragged = decoding
    elif product.quantization:
        ragged = Dequantizing(ragged)
    return Rounding(ragged) if product.is_fp8 else ragged


def for_ragged(product: Product, device: Device | None, backend: str) -> Choice:
    """Chooses the backend of a ragged product. The choice holds for every ragged length."""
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
    elif (short_length := _too_short_for_grouped_gemm(product, device)) < math.inf and not (
        reasons["cublas"] or cublas_ragged.grouped_gemm_refusal(product, device)
    ):
        choice = Choice("cublas", short_length)
    elif not (product.has_sizes_on_gpu or conjugates or reasons["cublas"]):
        choice = Choice("cublas", _too_short_for_cublas(product, device))
    else:
        return Choice("portable")
    if product.form is Form.BATCH:
        return Choice(choice.at(product.groups * product.a.shape[1]))
    return Choice("portable") if choice.short_length == math.inf else choice


def prepare_ragged(name: str, product: Product, device: Device | None) -> Launch:
    """Returns the launch of the backend of that name.

    The GPU, if there is one, has to be current.
    """
    return method(name, product).prepare(product, device) if device else cpu_ragged.prepare(product)


def cublas_description(product: Product, device: Device) -> cublas_ragged.Description:
    """Returns how the `cublas` backend runs the product, once its rows are rounded if they are."""
    rounded = unscaled(product, product.operand) if product.is_fp8 else product
    return cublas_ragged.describe(rounded, device)


def _widths(product: Product) -> tuple[int, int]:
    """Returns the layer's widths, which are the two axes that are not ragged."""
    return product.a.shape[0 if product.form is Form.K else -1], product.b.shape[-1]


def _too_short_for_hopper(product: Product, device: Device) -> float:
    """Returns the ragged length up to which `portable` beats `hopper`.

    That gives a multiprocessor at least 64 columns, so a few small experts leave half of them idle.
    """
    rows, columns = product.out.shape[-2:]
    blocks = (
        ceil_div(rows, 256) * ceil_div(columns, 128)
        if product.form is Form.K
        else ceil_div(columns, 64)
    )
    is_idle = 2 * product.groups * blocks <= device.multiprocessors
    return _FEW_ROWS * product.groups if is_idle else -1


def _too_short_for_grouped_gemm(product: Product, device: Device) -> float:
    """Returns the ragged length up to which `portable` beats cuBLASLt's grouped GEMM.

    That has Blackwell's instructions. They pay once the arithmetic outlasts the memory's traffic,
    and the host's call.
    """
    is_blackwell = device.generation in (10, 11)
    if not is_blackwell or product.operand.size != 2 or product.is_decodable:
        return math.inf
    if leaves_gpu_idle(product, device):  # where portable splits k
        return math.inf
    (other, columns), rate = _widths(product), rates.of(product.arithmetic, True, device)

    # Count the elements that move for each step along the ragged axis, and for all groups.
    passes = rates.SUMMED_RESULT if product.bias or product.beta else 1
    for_a_step, for_groups = other + columns * passes, product.groups * other * columns
    if product.form is Form.K:
        for_a_step, for_groups = other + columns, for_groups * passes

    step = other * columns * rate.portable
    if step <= for_a_step * rate.element:
        return math.inf
    return int(max(rates.GROUPED_GEMM_CALL, for_groups * rate.element) / step)


def _too_short_for_cublas(product: Product, device: Device) -> float:
    """Returns the ragged length up to which `portable` beats cuBLAS.

    That may multiply faster, but takes long to call and leaves a gap after each group.
    """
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


# ---- Lists


def for_list(
    by_types: Sequence[Pairs], device: Device | None, backend: str, is_plan: bool
) -> list[tuple[str, Pairs]]:
    """Returns backends with their pairs, to be run in this order."""
    parts = []
    for pairs in by_types:
        if device is None or backend != "auto" or portable.unavailable_reason(device):
            parts.append((_reasons(pairs, device).first_usable(backend), pairs))
        else:
            parts += dividing.divide(pairs, device, is_plan)
    return parts


def prepare_list(name: str, pairs: Pairs, device: Device | None, is_reused: bool) -> ListLaunch:
    """Returns the launch of the backend of that name.

    The GPU, if there is one, has to be current.
    """
    if device is None:
        return partial(cpu_lists.multiply_pairs, pairs)
    return GPU_BACKENDS[name].lists.prepare(pairs, device, is_reused)


def allows_portable(device: Device | None, backend: str) -> bool:
    """Returns whether `portable` can run on the device, and the caller has not ruled it out."""
    is_allowed = backend in ("auto", "portable")
    return is_allowed and device is not None and not portable.unavailable_reason(device)


def for_short_lists(pairs: Pairs, device: Device, backend: str) -> ShortLists | None:
    """Returns what launches short lists with the types of these pairs, if any backend does."""
    return ShortLists(pairs, device) if allows_portable(device, backend) else None


def cublas_calls(pairs: Pairs, device: Device) -> list[str]:
    """Returns a line for each call that the `cublas` backend would make for these pairs."""
    return cublas_lists.describe(pairs, device)
