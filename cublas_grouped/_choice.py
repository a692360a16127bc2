"""Which backend runs a ragged product. The rule for "auto" is set out in docs/backends.md."""

import math
from collections.abc import Callable
from typing import NamedTuple

from . import _rates
from ._arguments.options import BACKENDS, check_backend
from ._backends import GpuBackend, Method, cublas, hopper, hopper_quantized, portable
from ._backends.dequantizing import Dequantizing
from ._cuda.device import Device
from ._errors import BackendError
from ._problem import Form, Product

GPU_BACKENDS: dict[str, GpuBackend] = {"hopper": hopper, "portable": portable, "cublas": cublas}

_NARROW = 64  # a layer no wider than this on either side leaves most of a hopper tile idle
_FEW_ROWS = 16  # in each group
_LONG_K = 2048  # for each group and multiprocessor, from where hopper streams a narrow k faster


class Choice(NamedTuple):
    """`backend`, except that "portable" takes a ragged axis of up to `short_length`."""

    backend: str
    refused: dict[str, str]
    short_length: float = -1

    def at(self, length: int) -> str:
        return "portable" if length <= self.short_length else self.backend


def candidates(backend: object) -> tuple[str, ...]:
    check_backend(backend)
    return BACKENDS if backend == "auto" else (str(backend),)


def refusals(device: Device | None, refusal: Callable[[str, Device], str | None]) -> dict[str, str]:
    """`device` is None for the host. `refusal` is asked about each backend that works there."""
    if device is None:
        return dict.fromkeys(GPU_BACKENDS, "the arrays are on the host")
    reasons = {name: b.fault(device) or refusal(name, device) for name, b in GPU_BACKENDS.items()}
    reasons["cpu"] = "the arrays are on a GPU"
    return {name: reason for name, reason in reasons.items() if reason}


def usable_backends(backend: object, refused: dict[str, str]) -> list[str]:
    names = candidates(backend)
    if usable := [name for name in names if name not in refused]:
        return usable
    lines = "".join(f"\n  {name}: {refused[name]}" for name in names)
    raise BackendError(f"backend={backend!r} cannot run this call.{lines}")


def method(name: str, product: Product) -> Method:
    """How a GPU backend runs the product."""
    if name == "hopper" and hopper_quantized.decodes(product):
        return hopper_quantized
    return Dequantizing(GPU_BACKENDS[name]) if product.quantization else GPU_BACKENDS[name]


def choose(product: Product, device: Device | None, backend: object) -> Choice:
    """The choice holds for every ragged length."""
    decodes = hopper_quantized.decodes(product)

    def refusal(name: str, device: Device) -> str | None:
        return None if decodes and name == "hopper" else GPU_BACKENDS[name].refusal(product, device)

    refused = refusals(device, refusal)
    usable = usable_backends(backend, refused)
    if device is None or "portable" not in usable or (decodes and "hopper" in usable):
        return Choice(usable[0], refused)

    conjugates = product.a.conjugated or product.b.conjugated  # cuBLAS might need a copy
    if "hopper" in usable and max(_widths(product)) > _NARROW:
        choice = Choice("hopper", refused, _too_short_for_hopper(product, device))
    elif "hopper" in usable and product.form is Form.K and min(_widths(product)) > _NARROW // 2:
        choice = Choice("hopper", refused, _LONG_K * max(product.groups, device.multiprocessors))
    elif "cublas" in usable and not (product.has_sizes_on_gpu or conjugates):
        choice = Choice("cublas", refused, _too_short_for_cublas(product, device))
    else:
        return Choice("portable", refused)
    if product.form is Form.BATCH:
        return Choice(choice.at(product.groups * product.a.shape[1]), refused)
    return Choice("portable", refused) if choice.short_length == math.inf else choice


def _widths(product: Product) -> tuple[int, int]:
    """Of the layer: the two axes that are not ragged."""
    return product.a.shape[0 if product.form is Form.K else -1], product.b.shape[-1]


def _too_short_for_hopper(product: Product, device: Device) -> float:
    """It gives a multiprocessor at least 64 columns, so a few small experts leave half idle."""
    blocks = product.groups * math.ceil(product.b.shape[-1] / 64)
    is_idle = product.form is not Form.K and 2 * blocks <= device.multiprocessors
    return _FEW_ROWS * product.groups if is_idle else -1


def _too_short_for_cublas(product: Product, device: Device) -> float:
    """It may multiply faster, but takes long to call and leaves a gap after each group."""
    other, columns = _widths(product)
    is_aligned = not any(max(view.strides[-2:]) % 16 for view in (product.a, product.b))
    rates = _rates.of(product.operand, product.tf32, is_aligned, device)

    # Seconds for each step along the ragged axis.
    memory = (other + columns) * rates.element
    ours, theirs = (max(other * columns * rate, memory) for rate in (rates.portable, rates.cublas))
    if ours <= theirs:
        return math.inf
    call = _rates.CUBLAS_CALL + _rates.CUBLAS_GROUP * product.groups
    return int(max(call / ours, _rates.CUBLAS_GAP * product.groups / (ours - theirs)))
