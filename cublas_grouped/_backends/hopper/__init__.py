"""Our own TMA and wgmma kernels, for 16-bit and TF32 products whose operands TMA can read."""

from ..._cuda.device import Device
from ..._cuda.install import dotted

OLDEST_NVRTC = 12, 6


def unavailable_reason(device: Device) -> str | None:
    if device.compute_capability != (9, 0):
        return f"it needs compute capability 9.0, not {dotted(device.compute_capability)}"
    if (version := device.nvrtc.version) and version < OLDEST_NVRTC:
        return (
            f"NVRTC {dotted(version)} does not finish building it. Install "
            f"nvidia-cuda-nvrtc-cu12 {dotted(OLDEST_NVRTC)} or later"
        )
    return device.nvrtc.error
