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


@lru_cache(maxsize=256)
def library_of(kind: Any) -> Library | None:
    """The adapter for instances of the class `kind`, if they are arrays."""
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__]
    names = [_ADAPTERS[base] for base in bases if base in _ADAPTERS]
    if not names and not hasattr(kind, "__dlpack__"):
        return None
    module = import_module(f".{names[0] if names else 'dlpack'}", __name__)
    return module.LIBRARY  # type: ignore[no-any-return]
