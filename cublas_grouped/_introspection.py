"""The public functions that describe a call or a device, and compute nothing."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from . import _api, _choice, _dispatch
from ._arguments import lists, ragged
from ._arrays.library import Call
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
    choice = _choice.choose(call.products, _dispatch.device_of(call), requested)
    if call.device == HOST or all(0 in product.out.shape for product in call.products):
        return Explanation(choice.backend, choice.refused, [], False)

    name = choice.at(call.products[0].length)
    backend = _choice.GPU_BACKENDS[name]
    copies = [_describe(copy, call) for copy in backend.copies(call.products)]
    reads_back = backend.READS_SIZES_BACK and call.products[0].has_sizes_on_gpu
    waits = any(not library.has_stream for library, _ in call.guests)
    return Explanation(name, choice.refused, copies, reads_back or waits)


def _describe(copy: Copy, call: Call) -> str:
    if not call.products[0].form:
        name = {"a": "A_list", "b": "B_list"}.get(copy.role, copy.role) + f"[{copy.position}]"
    else:
        name = {"a": "b", "b": "a"}.get(copy.role, copy.role) if call.transposed else copy.role
    return f"{name} {copy.reason}"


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
    usable = [name for name, backend in _choice.GPU_BACKENDS.items() if not backend.fault(device)]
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
