"""What a device offers."""

import operator
from dataclasses import dataclass
from functools import cache
from typing import Any

from .._backends import select
from .._core.problem import HOST
from .._cuda import install
from .._cuda.device import current_device, device_count, probe


@dataclass(frozen=True)
class Capabilities:
    """Holds what `capabilities` has found out about a device."""

    compute_capability: tuple[int, int] | None
    cublas_version: tuple[int, ...] | None
    backends: tuple[str, ...]


def capabilities(device: Any = None) -> Capabilities:
    """Returns what a device offers. The GPU is asked once.

    Args:
        device: A GPU's number, "cpu", "cuda:1", or a device of CuPy, PyTorch or JAX. None is the
            current GPU, or the CPU if there is no usable one.

    Returns:
        An object with `compute_capability` and `cublas_version`, which are tuples or None, and
        `backends`, the names of those that can run.

    Example:
        >>> cg.capabilities("cpu").backends
        ('cpu',)
    """
    return _capabilities(_device_index(device))


@cache
def _capabilities(index: int) -> Capabilities:
    if index == HOST:
        return Capabilities(None, None, ("cpu",))
    if index >= device_count():
        raise ValueError(f"device is GPU {index}, but there are only {device_count()}.")
    device = probe(index)
    usable = [
        name
        for name, backend in select.GPU_BACKENDS.items()
        if not backend.unavailable_reason(device)
    ]
    return Capabilities(device.compute_capability, device.cublas().version, (*usable, "cpu"))


def _device_index(device: Any) -> int:
    """Returns the number of the GPU that a value names in any library's spelling, or `HOST`."""
    if device is None:
        return HOST if install.driver().error else current_device()
    kind, _, number = str(device).partition(":")  # as PyTorch and JAX print theirs
    if getattr(device, "platform", kind) == "cpu":
        return HOST
    if kind == "cuda" and (number.isdecimal() or not number):
        return getattr(device, "local_hardware_id", int(number) if number else current_device())
    try:
        index = operator.index(getattr(device, "id", device))
    except TypeError:
        index = -1
    if index < 0:
        raise ValueError(f'device is {device!r}, but must be a GPU\'s number, "cuda:N" or "cpu".')
    return index
