"""Our own mma.sync and FMA kernels, for every type, form and layout."""

from ..._cuda.device import Device
from ..._cuda.install import dotted


def unavailable_reason(device: Device) -> str | None:
    if device.compute_capability < (8, 0):
        return f"it needs compute capability 8.0 or later, not {dotted(device.compute_capability)}"
    return device.nvrtc.error
