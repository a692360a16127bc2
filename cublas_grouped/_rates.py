"""What the choice of a backend assumes about speed. All was measured on an H100."""

from typing import NamedTuple

from ._cuda.device import Device
from ._dtypes import COMPLEX, DOUBLES, DType

CUBLAS_CALL, CUBLAS_GROUP = 230e-6, 10e-6  # seconds on the host
CUBLAS_GAP = 5e-6  # on the GPU, between two products

# For one multiprocessor: bytes a second, and for each kind of arithmetic cuBLAS's FLOP a second
# with the share of that which the portable kernel reaches.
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


class Rates(NamedTuple):
    """Seconds of the whole GPU."""

    element: float  # to read or write one
    cublas: float  # for one multiply-add
    portable: float


def of(operand: DType, tf32: bool, is_aligned: bool, device: Device) -> Rates:
    if operand.size == 2 or tf32:
        kind = ("tf32" if tf32 else "16 bits") + ("" if is_aligned else ", unaligned")
    else:
        kind = "float64" if operand in DOUBLES else "float32"
    rate, share = _RATES[kind]
    if not device.is_like_h100:
        share = min(share, _UNTUNED_SHARE)
    seconds = (8 if operand in COMPLEX else 2) / rate / device.multiprocessors
    return Rates(operand.size / _BANDWIDTH / device.multiprocessors, seconds, seconds / share)
