"""cuBLAS's grouped call, and one ordinary GEMM a product where that is faster or the only way."""

from ..._cuda.device import Device


def unavailable_reason(device: Device) -> str | None:
    return device.cublas().error or device.nvrtc.error
