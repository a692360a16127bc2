"""Which backend runs a problem. The rule for "auto" is set out in docs/backends.md."""

import math
from typing import NamedTuple

from ._backends import GpuBackend, cublas, hopper, portable
from ._cuda.device import Device
from ._errors import BackendError
from ._problem import Form, Product

GPU_BACKENDS: dict[str, GpuBackend] = {"hopper": hopper, "portable": portable, "cublas": cublas}
NAMES = (*GPU_BACKENDS, "cpu")

_NARROW = 64  # a layer no wider than this on either side leaves most of a hopper tile idle
_FEW_ROWS = 16  # in each group

# Measured on an H100, for one multiprocessor: bytes a second, and for each kind of arithmetic
# cuBLAS's FLOP a second with the share of that which the portable kernel reaches.
_BANDWIDTH = 22e9
_RATES = {
    "16 bits": (5.0e12, 0.55),
    "16 bits, unaligned": (1.0e12, 1.05),
    "tf32": (2.4e12, 0.55),
    "tf32, unaligned": (0.8e12, 1.05),
    "float32": (0.36e12, 1.15),
    "float64": (0.43e12, 0.9),
}
_UNTUNED_SHARE = 0.5
_CUBLAS_CALL, _CUBLAS_GROUP, _CUBLAS_GAP = 230e-6, 10e-6, 5e-6  # seconds


class Choice(NamedTuple):
    """`backend`, except that "portable" takes a ragged axis of up to `short_length`."""

    backend: str
    refused: dict[str, str]
    short_length: float = -1

    def at(self, length: int) -> str:
        return "portable" if length <= self.short_length else self.backend


def _refusal(name: str, products: list[Product], device: Device | None) -> str | None:
    if name == "cpu":
        return None if device is None else "the arrays are on a GPU"
    if device is None:
        return "the arrays are on the host"
    return GPU_BACKENDS[name].fault(device) or GPU_BACKENDS[name].refusal(products, device)


def choose(products: list[Product], device: Device | None, backend: object) -> Choice:
    """`device` is None for the host. The choice holds for every ragged length."""
    if not (isinstance(backend, str) and backend in ("auto", *NAMES)):
        raise ValueError(f'backend is {backend!r}, but must be "auto" or one of {NAMES}.')
    refused = {name: reason for name in NAMES if (reason := _refusal(name, products, device))}
    candidates = NAMES if backend == "auto" else (backend,)
    usable = [name for name in candidates if name not in refused]
    if not products:
        return Choice((usable or candidates)[0], refused)
    if not usable:
        lines = "".join(f"\n  {name}: {refused[name]}" for name in candidates)
        raise BackendError(f"backend={backend!r} cannot run this call.{lines}")
    if device is None or "portable" not in usable:
        return Choice(usable[0], refused)

    (product,) = products
    if "hopper" in usable and max(_widths(product)) > _NARROW:
        choice = Choice("hopper", refused, _too_short_for_hopper(product, device))
    elif "cublas" in usable and not product.has_sizes_on_gpu:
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
    size, (other, columns) = product.operand.size, _widths(product)
    kind = "16 bits" if size == 2 else "tf32" if product.tf32 else product.operand.name
    if any(max(view.strides[-2:]) % 16 for view in (product.a, product.b)):
        kind = f"{kind}, unaligned" if size == 2 or product.tf32 else kind
    rate, share = _RATES[kind]
    if not device.is_like_h100:
        share = min(share, _UNTUNED_SHARE)

    # Seconds for each step along the ragged axis.
    arithmetic = 2 * other * columns / rate / device.multiprocessors
    memory = (other + columns) * size / _BANDWIDTH / device.multiprocessors
    ours, theirs = max(arithmetic / share, memory), max(arithmetic, memory)
    if ours <= theirs:
        return math.inf
    call = _CUBLAS_CALL + _CUBLAS_GROUP * product.groups
    return int(max(call / ours, _CUBLAS_GAP * product.groups / (ours - theirs)))
