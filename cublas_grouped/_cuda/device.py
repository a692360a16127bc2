"""A GPU as a plain value, so that the choice of a backend can be tested without one."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from .._errors import BackendError
from . import driver, install
from .install import Component


@dataclass(frozen=True, eq=False)
class Device:
    index: int
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    multiprocessor_shared_bytes: int
    cublas: Component
    nvrtc: Component

    @property
    def is_like_h100(self) -> bool:
        """By name, for the H800 and H20 share its compute capability but not its float64 rate."""
        return "H100" in self.name or "H200" in self.name


def _runtime() -> Any:
    if fault := install.driver().fault:
        raise BackendError(fault)
    from cuda.bindings import runtime

    return runtime


def _ask(function: str, *arguments: object) -> int:
    status, value = getattr(_runtime(), function)(*arguments)
    if status:
        raise BackendError(f"{function} failed with {status.name}.")
    return int(value)


def device_count() -> int:
    return _ask("cudaGetDeviceCount")


def current_device() -> int:
    return _ask("cudaGetDevice")


@cache
def probe(index: int) -> Device:
    """Asks for single attributes: a full property query takes milliseconds."""
    attributes = _runtime().cudaDeviceAttr
    major, minor, multiprocessors, shared_bytes = (
        _ask("cudaDeviceGetAttribute", attribute, index)
        for attribute in (
            attributes.cudaDevAttrComputeCapabilityMajor,
            attributes.cudaDevAttrComputeCapabilityMinor,
            attributes.cudaDevAttrMultiProcessorCount,
            attributes.cudaDevAttrMaxSharedMemoryPerMultiprocessor,
        )
    )
    limits = multiprocessors, shared_bytes
    name = driver.call("cuDeviceGetName", 256, index).partition(b"\0")[0].decode()
    libraries = install.for_gpu("cuBLAS", install.cublas()), install.nvrtc_for((major, minor))
    return Device(index, name, (major, minor), *limits, *libraries)
