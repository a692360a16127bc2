"""Each library's own array functions, for the work between products. torch.compile can read it."""

from importlib import import_module
from typing import Any

from ..._core.tracing import is_tensor
from .. import library_for
from .numpy import Namespace

__all__ = ["Namespace", "namespace_of"]


def namespace_of(array: Any) -> Namespace:
    """It has to be of NumPy, CuPy, PyTorch or JAX."""
    if is_tensor(array):
        from .torch import NAMESPACE

        return NAMESPACE
    library = library_for(array)
    assert library
    return import_module(f".{library.name.lower()}", __name__).NAMESPACE  # type: ignore[no-any-return]
