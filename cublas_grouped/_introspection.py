"""The public functions that describe a call or a device, and compute nothing."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from . import _api, _dispatch
from ._arguments import lists, ragged
from ._backends.staging import Copy
from ._cuda import install
from ._cuda.device import current_device, device_count, probe
from ._problem import HOST

_PARSERS: dict[object, Callable[..., Any]] = {
    _api.grouped_gemm: lists.parse,
    _api.ragged_matmul: ragged.parse,
}


@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str
    refused: dict[str, str]
    copies: list[str]
    syncs: bool

    def __repr__(self) -> str:
        lines = [f"backend: {self.backend}", f"syncs:   {'yes' if self.syncs else 'no'}"]
        lines += [f"copies:  {copy}" for copy in self.copies or ["none"]]
        lines += [f"refused: {name}: {reason}" for name, reason in self.refused.items()]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says how `function(*args, **kwargs)` would run, or raises what it would raise.

    Returns:
        An object with `backend` (its name), `refused` (each refusing backend's reason), `copies`
        (a description of each operand copy) and `syncs` (whether the host would wait for the GPU).
    """
    if not callable(function) or function not in _PARSERS:
        raise TypeError(f"function is {function!r}, but must be grouped_gemm or ragged_matmul.")
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    requested = bound.arguments.pop("backend")
    call = _PARSERS[function](**bound.arguments)
    name, refused = _dispatch.choose(call.products, _dispatch.device_of(call), requested)
    if call.device == HOST or all(0 in product.out.shape for product in call.products):
        return Explanation(name, refused, [], False)

    backend, sizes = _dispatch.GPU_BACKENDS[name], call.products[0].sizes
    copies = [_describe(copy, bool(sizes)) for copy in backend.copies(call.products)]
    reads_back = backend.READS_SIZES_BACK and sizes is not None and sizes.device != HOST
    waits = any(not library.has_stream for library, _ in call.guests)
    return Explanation(name, refused, copies, reads_back or waits)


def _describe(copy: Copy, is_ragged: bool) -> str:
    name = {"a": "A_list", "b": "B_list", "out": "out"}[copy.role] + f"[{copy.position}]"
    return f"{copy.role if is_ragged else name} {copy.reason}"


@dataclass(frozen=True)
class Capabilities:
    compute_capability: tuple[int, int] | None
    cublas_version: tuple[int, ...] | None
    backends: tuple[str, ...]


def capabilities(device: Any = None) -> Capabilities:
    """What a device offers. The GPU is asked once.

    Args:
        device: A GPU's number, "cpu", "cuda:1", or a device of CuPy, PyTorch or JAX. None is the
            current GPU, or the CPU if there is no usable one.

    Returns:
        An object with `compute_capability` and `cublas_version`, which are tuples or None, and
        `backends`, the names of those that can run.
    """
    return _capabilities(_device_index(device))


@cache
def _capabilities(index: int) -> Capabilities:
    if index == HOST:
        return Capabilities(None, None, ("cpu",))
    if index >= device_count():
        raise ValueError(f"device is GPU {index}, but there are only {device_count()}.")
    device = probe(index)
    usable = [name for name, backend in _dispatch.GPU_BACKENDS.items() if not backend.fault(device)]
    return Capabilities(device.compute_capability, device.cublas.version, (*usable, "cpu"))


def _device_index(device: Any) -> int:
    if device is None:
        return HOST if install.driver().fault else current_device()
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
