"""Finds the driver, cuBLAS and NVRTC, or says what to install."""

import ctypes
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec

_EXTRAS = (
    "Install cublas_grouped with its cuda13 extra (driver 580 or later) or its cuda12 extra "
    "(driver 525 or later). To change from one to the other, start a new virtual environment: pip "
    "would leave the first one's CuPy and CUDA libraries in place."
)


@dataclass(frozen=True)
class Component:
    """Says where a CUDA library is and in which version, or why it cannot be used."""

    version: tuple[int, ...] | None = None
    path: str | None = None
    error: str | None = None  # why it cannot be used, and the remedy


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _missing(name: str, error: Exception, remedy: str = _EXTRAS) -> Component:
    cause = str(error).partition("\n")[0].rstrip(".:")
    return Component(error=f"{name} could not be loaded ({cause}). {remedy}")


def _found(name: str, version: tuple[int, ...], path: str, oldest: tuple[int, ...]) -> Component:
    if version >= oldest:
        return Component(version, path)
    problem = f"{name} is {dotted(version)}, but {dotted(oldest)} or later is needed. {_EXTRAS}"
    return Component(version, path, problem)


def _load(library: str) -> str:
    """Reuses a copy that PyTorch, JAX or CuPy has loaded already."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return str(load_nvidia_dynamic_lib(library).abs_path)


@cache
def driver() -> Component:
    """Finds the driver. Its version is that of the newest CUDA that it supports."""
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        return _missing("cuda-bindings", error)
    try:
        (status,) = bindings.cuInit(0)
    except (RuntimeError, OSError) as error:
        return _missing("The NVIDIA driver", error, "Install driver 525 or later to use a GPU.")
    major, rest = divmod(bindings.cuDriverGetVersion()[1], 1000)
    needed = bindings.CUDA_VERSION // 1000
    problem = None
    if status:
        problem = (
            f"The NVIDIA driver offers no GPU ({status.name}). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    elif major < needed:
        problem = (
            f"The NVIDIA driver supports CUDA {major}, but cuda-bindings is for CUDA {needed}. "
            f"Update the driver, or change the extra. {_EXTRAS}"
        )
    return Component((major, rest // 10), None, problem)


@cache
def cublas() -> Component:
    """Asks the library itself for its version: nvmath is slow to import, and needs a driver."""
    if not find_spec("nvmath"):
        return Component(error=f"nvmath-python, which calls cuBLAS, is missing. {_EXTRAS}")
    try:
        path = _load("cublas")
        get_property = ctypes.CDLL(path).cublasGetProperty
    except (ImportError, RuntimeError, OSError) as error:
        return _missing("cuBLAS", error)
    parts = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    for index, part in enumerate(parts):
        get_property(index, ctypes.byref(part))
    return _found("cuBLAS", tuple(part.value for part in parts), path, oldest=(12, 5))


@cache
def nvrtc() -> Component:
    try:
        from cuda.bindings import nvrtc as bindings

        path = _load("nvrtc")
        _, *version = bindings.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        return _missing("NVRTC", error)
    return _found("NVRTC", tuple(version), path, oldest=(12, 4))


def for_gpu(name: str, library: Component) -> Component:
    """Returns the library with an error if it is of a later CUDA than the driver's.

    Such a one loads, but can run nothing.
    """
    newest = driver().version
    if library.error or not (library.version and newest) or library.version[0] <= newest[0]:
        return library
    problem = f"{name} is {dotted(library.version)}, but the driver supports only CUDA {newest[0]}."
    return replace(library, error=f"{problem} {_EXTRAS}")


@cache
def _targets() -> list[tuple[int, int]]:
    from cuda.bindings import nvrtc as bindings

    return [divmod(number, 10) for number in bindings.nvrtcGetSupportedArchs()[1]]


def architecture(compute_capability: tuple[int, int]) -> str:
    """Returns the architecture to build for.

    A GPU that NVRTC does not know gets PTX, which its driver compiles.
    """
    major, minor = newest = max(each for each in _targets() if each <= compute_capability)
    if newest != compute_capability:
        return f"compute_{major}{minor}"
    return f"sm_{major}{minor}{'a' if major == 9 else ''}"


def nvrtc_for(compute_capability: tuple[int, int]) -> Component:
    """Returns NVRTC, with an error if it cannot build for that compute capability."""
    library = for_gpu("NVRTC", nvrtc())
    if library.error or not library.version or compute_capability >= min(_targets()):
        return library
    problem = (
        f"NVRTC {dotted(library.version)} cannot build for compute capability "
        f"{dotted(compute_capability)}. It needs CUDA 12. {_EXTRAS}"
    )
    return replace(library, error=problem)
