"""Gradients and tracing: one rule, and its bindings to PyTorch and JAX."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any

from .._arrays import library_of
from .._pairs import ROLE_NAMES


def binding_for(matrices: Sequence[Any], *integers: Any) -> Any:
    """The module that has to take a call on these arrays, if any."""
    for library in {*map(library_of, {*map(type, matrices), *map(type, integers)})}:
        if library and library.is_tracing(matrices, integers):
            return _binding(library.binding)
    return None


@cache
def _binding(name: str) -> Any:
    return import_module(f".{name}", __name__)


def require_own(kind: Any, description: str, named: Iterable[tuple[str, Any]]) -> None:
    for name, array in named:
        if not isinstance(array, kind):
            raise TypeError(
                f"{name} is of type {type(array).__name__}, but must be {description}: no gradient "
                "could pass through another library. Convert it."
            )


def ragged_matrices(names: str, a: Any, b: Any, bias: Any) -> list[tuple[str, Any]]:
    a_name, b_name, _, bias_name, _ = names.split()
    return [(a_name, a), (b_name, b)] + ([] if bias is None else [(bias_name, bias)])


def list_matrices(lefts: Any, rights: Any, biases: Any) -> Iterable[tuple[str, Any]]:
    a_name, b_name, _, bias_name = ROLE_NAMES
    return chain(
        ((f"{a_name}[{i}]", x) for i, x in enumerate(lefts)),
        ((f"{b_name}[{i}]", x) for i, x in enumerate(rights)),
        ((f"{bias_name}[{i}]", x) for i, x in enumerate(biases) if x is not None),
    )
