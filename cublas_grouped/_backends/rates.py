"""What the choice of a backend assumes about speed. All but `_scale` was measured on an H100."""

from functools import cache
from typing import Any, NamedTuple

from .._core.dtypes import COMPLEX, DOUBLES, Arithmetic
from .._cuda.device import Device

# Seconds on the host.
CUBLAS_CALL, CUBLAS_GROUP = 100e-6, 10e-6
GROUPED_GEMM_CALL = 70e-6  # of cuBLASLt's, for any number of groups
LIST_CALL, LIST_PAIR = 30e-6, 3e-6  # for a list, and for each pair that Python visits
MOST_VISITED = 50  # pairs, whose time a list is counted as taking. Long ones tend to be `Blocks`.
LIST_PLAN = 400e-6  # the GPU's time, up to which estimates for each pair cannot pay
HOPPER_LIST_PLAN = 150e-6  # likewise, up to which tensor maps cannot
CUBLAS_LIST_CALL = 40e-6  # by which cuBLAS delays a list's first launch
HIDDEN_WORK = 100e6  # multiply-adds in float64, that the GPU does in the host's time for one pair

# Seconds on the GPU.
CUBLAS_GAP = 5e-6  # between two products
LAUNCH = 8e-6  # for a further kernel, in its start and its last wave

# The time of a 16-bit result that cuBLAS has to sum in float32, over that of writing it once.
SUMMED_RESULT = 16

# For one multiprocessor: bytes a second, and for each kind of arithmetic cuBLAS's FLOP a second
# with the share of that which the portable kernel reaches.
_BANDWIDTH = 22e9
_RATES = {
    "16 bits": (5.0e12, 0.55),
    "16 bits, unaligned": (1.0e12, 1.05),
    "tf32": (2.4e12, 0.55),
    "tf32, unaligned": (0.8e12, 1.05),
    "float32": (0.36e12, 1.15),
    "float64": (0.43e12, 0.88),
    "float64, unaligned": (0.38e12, 1.0),
    "complex128": (0.45e12, 0.82),
}
_UNTUNED_SHARE = 0.5
_FLOAT64, _SLOW_FLOAT64 = {(8, 0): 0.35, (10, 0): 0.5}, 0.02


class Rates(NamedTuple):
    """Holds times in seconds, each of the whole GPU but for `step`."""

    element: float  # to read or write one
    cublas: float  # for one multiply-add
    portable: float
    step: float  # of one portable tile along k, on a GPU that has little else to do

    def latency(self, k: Any) -> Any:
        """Returns the time from the start of such a tile to its end."""
        return 1.6e-6 + k * self.step


@cache
def of(arithmetic: Arithmetic, is_aligned: bool, device: Device) -> Rates:
    """Returns the rates of a device in that arithmetic, for operands that are 16-byte aligned or
    not.
    """
    operand = arithmetic.operand
    if arithmetic.has_wgmma:
        kind = "16 bits" if operand.size == 2 else "tf32"
    else:
        kind = operand.name if operand in DOUBLES else "float32"
    if not is_aligned and f"{kind}, unaligned" in _RATES:
        kind += ", unaligned"
    rate, share = _RATES[kind]
    if not device.is_like_h100:
        share = min(share, _UNTUNED_SHARE)
    seconds = (8 if operand in COMPLEX else 2) / rate / device.multiprocessors
    element = operand.size / _BANDWIDTH / device.multiprocessors
    memory, theirs, ours = _scale(kind, device)
    step = 1.5e-9 * operand.size if arithmetic.has_wgmma else 14e-9
    return Rates(element / memory, seconds / theirs, seconds / share / ours, step / ours)


def _scale(kind: str, device: Device) -> tuple[float, float, float]:
    """Returns a multiprocessor's speed of memory, of cuBLAS and of `portable` over an H100's, by
    NVIDIA's data sheets.

    Blackwell for data centres doubles the bandwidth. It doubles the tensor cores' rate too, but
    only for instructions of its own, which cuBLAS has and which need aligned operands.
    """
    capability = device.compute_capability
    blackwell = 2 if device.generation == 10 else 1
    if kind.startswith(("float64", "complex128")) and not device.is_like_h100:
        float64 = _FLOAT64.get(capability, _SLOW_FLOAT64)
        return blackwell, float64, float64
    return blackwell, blackwell if kind in ("16 bits", "tf32") else 1, 1


def hopper_latency(k: Any, arithmetic: Arithmetic) -> Any:
    """Returns the time from the start of one of hopper's tiles to its end."""
    return 2e-6 + k * (arithmetic.operand.size * 4e-9)
