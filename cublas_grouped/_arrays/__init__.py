"""One adapter for each array library. An adapter is imported when its first array arrives."""

from functools import lru_cache
from importlib import import_module
from typing import Any

from .library import Library

_ADAPTERS = {
    ("numpy", "ndarray"): "numpy",
    ("cupy", "ndarray"): "cupy",
    ("torch", "Tensor"): "torch",
    ("jaxlib", "ArrayImpl"): "jax",
    ("jax", "Tracer"): "jax",
    ("cublas_grouped", "View"): "borrowed",
}
_PROTOCOLS = {"__dlpack__": "dlpack", "__cuda_array_interface__": "cuda_interface"}


@lru_cache(maxsize=256)
def library_of(kind: Any) -> Library | None:
    """Returns the adapter for instances of the class `kind`, if they are arrays."""
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__]
    names = [_ADAPTERS[base] for base in bases if base in _ADAPTERS]
    names += [name for method, name in _PROTOCOLS.items() if hasattr(kind, method)]
    return import_module(f".{names[0]}", __name__).LIBRARY if names else None


def library_for(value: Any) -> Library | None:
    """Returns the adapter for an array, or None.

    Unlike `library_of`, it finds a `__cuda_array_interface__` that the instance alone has.
    """
    if (library := library_of(value.__class__)) is None and hasattr(
        value, "__cuda_array_interface__"
    ):
        return import_module(".cuda_interface", __name__).LIBRARY  # type: ignore[no-any-return]
    return library
