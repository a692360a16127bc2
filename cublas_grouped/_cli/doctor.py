"""Reports what is installed and what works, however little that is."""

import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np

from .. import __version__
from .._api.products import ragged_matmul
from .._arrays import borrowed, numpy
from .._arrays.library import Call, Results
from .._backends.select import GPU_BACKENDS
from .._core.errors import BackendError
from .._core.problem import HOST
from .._cuda import compiler, install
from .._cuda.device import device_count, probe
from .._cuda.stream import LEGACY_STREAM, Stream

_PACKAGES = (
    "numpy",
    "ml_dtypes",
    "cuda-bindings",
    "cuda-pathfinder",
    "nvmath-python",
    "cupy",
    "torch",
    "jax",
)


def _line(label: str, text: object) -> str:
    return f"{label:<18}{text}"


def report() -> Iterator[str]:
    """Yields the lines that the command prints."""
    yield _line("cublas_grouped", f"{__version__} on Python {platform.python_version()}")
    yield _line("packages", ", ".join(packages()))
    yield _line("kernel cache", compiler.cache_directory())
    for label, component in (
        ("driver", install.driver()),
        ("cuBLAS", install.cublas()),
        ("NVRTC", install.nvrtc()),
    ):
        version = install.dotted(component.version) if component.version else "not found"
        if label == "driver" and component.version:
            version = f"supports CUDA {version}"
        yield _line(label, f"{version} from {component.path}" if component.path else version)
        if component.error:
            yield _line("", component.error)

    yield _line("backend cpu", _state("cpu", HOST))
    try:
        yield from _gpus()
    except BackendError as error:
        yield _line("GPU", "none usable")
        for name in GPU_BACKENDS:
            yield _line(f"backend {name}", f"unavailable: {error}")


def packages() -> list[str]:
    """Returns the installed packages that matter.

    CuPy is found by prefix, since its name ends in its CUDA version, and two of it break each
    other.
    """
    installed = {(found.name or "", found.version) for found in metadata.distributions()}
    return sorted(
        f"{name} {version}"
        for name, version in installed
        if name in _PACKAGES or name.startswith("cupy-")
    )


def _gpus() -> Iterator[str]:
    for index in range(device_count()):
        device = probe(index)
        capability = install.dotted(device.compute_capability)
        yield _line(f"GPU {index}", f"{device.name}, compute capability {capability}")
        for backend_name, backend in GPU_BACKENDS.items():
            reason = backend.unavailable_reason(device)
            yield _line(
                f"backend {backend_name}",
                f"unavailable: {reason}" if reason else _state(backend_name, index),
            )


def _state(backend: Any, device: int) -> str:
    """Returns what to report of a backend. Only one that has just multiplied is ready."""
    x, w = (np.resize(np.arange(3, dtype=np.float16), shape) for shape in [(8, 64), (2, 64, 64)])
    y, sizes = np.zeros_like(x), np.array([3, 5])
    try:
        if device == HOST:
            ragged_matmul(x, w, sizes, out=y, backend=backend)
        else:
            _multiply_on_gpu([x, w, sizes, y], backend, device)
    except BackendError as error:
        return f"unavailable: {error}"
    is_right = np.array_equal(y, np.concatenate([x[:3] @ w[0], x[3:] @ w[1]]))
    return "ready" if is_right else "unavailable: it gave a wrong product. Please report this."


def _multiply_on_gpu(arrays: list[Any], backend: Any, device: int) -> None:
    """Multiplies through the driver alone, since no array library need be installed."""

    def work(pointers: object, stream: Stream) -> None:
        views = (numpy.LIBRARY.view(x).at(stream.upload(x.tobytes()), device) for x in arrays)
        x, w, sizes, y = views
        ragged_matmul(x, w, sizes, out=y, backend=backend)
        stream.download(y.pointer, arrays[-1])

    borrowed.LIBRARY.lent.stream = LEGACY_STREAM
    Call(borrowed.LIBRARY, device).run(Results(), work)
