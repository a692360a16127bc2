"""Each library's own array functions, for the work between products. torch.compile can read it."""

from functools import cache
from importlib import import_module
from typing import Any

from ..._core.tracing import is_tensor
from .. import library_for
from ..library import Library
from .numpy import Namespace

__all__ = ["Namespace", "namespace_of"]


def namespace_of(array: Any) -> Namespace:
    """Returns the functions of the array's library, which has to be NumPy, CuPy, PyTorch or JAX."""
    if is_tensor(array):
        from .torch import NAMESPACE

        return NAMESPACE
    return _namespace(library_for(array))


@cache
def _namespace(library: Library) -> Namespace:
    return import_module(f".{library.name.lower()}", __name__).NAMESPACE  # type: ignore[no-any-return]
