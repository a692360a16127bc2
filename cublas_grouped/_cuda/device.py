"""A GPU as a plain value, so that the choice of a backend can be tested without one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from .._core.errors import BackendError
from . import driver, install
from .install import Component


@dataclass(frozen=True, eq=False)
class Device:
    """Holds all about a GPU that the choice of a backend or of a kernel depends on."""

    index: int
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    multiprocessor_shared_bytes: int
    cublas: Callable[[], Component]  # the library is slow to load, and most calls never need it
    nvrtc: Component

    @property
    def generation(self) -> int:
        """The major number of its compute capability, which is 9 for Hopper."""
        major, _ = self.compute_capability
        return major

    @property
    def is_like_h100(self) -> bool:
        """Whether it is an H100 or an H200.

        The H800 and H20 share their compute capability, but not their float64 rate.
        """
        return "H100" in self.name or "H200" in self.name


def _start() -> None:
    if error := install.driver().error:
        raise BackendError(error)


def device_count() -> int:
    _start()
    return int(driver.call("cuDeviceGetCount"))


def current_device() -> int:
    """Returns the current GPU as CUDA's runtime has it: that of the thread's context, or else the
    first.
    """
    _start()
    return int(driver.call("cuCtxGetDevice")) if int(driver.call("cuCtxGetCurrent")) else 0


@cache
def probe(index: int) -> Device:
    """Asks for single attributes: a full property query takes milliseconds."""
    _start()

    def ask(attribute: str) -> int:
        number = getattr(driver.bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return int(driver.call("cuDeviceGetAttribute", number, index))

    def cublas() -> Component:
        return install.for_gpu("cuBLAS", install.cublas())

    name = driver.call("cuDeviceGetName", 256, index).partition(b"\0")[0].decode()
    capability = ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")
    limits = ask("MULTIPROCESSOR_COUNT"), ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
    return Device(index, name, capability, *limits, cublas, install.nvrtc_for(capability))
