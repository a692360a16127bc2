"""Keeps torch.compile away from what it cannot read, without importing PyTorch."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Fields = TypeVar("_Fields")


class _Loaded:
    """Has sys.modules as its attributes.

    torch.compile would copy the dictionary as imports change it.
    """

    torch: Any


_loaded = _Loaded()
_loaded.__dict__ = sys.modules


def is_compiling() -> bool:
    """Returns whether torch.compile is reading this code. It must not get as far as a pointer."""
    compiler = getattr(getattr(_loaded, "torch", None), "compiler", None)
    return compiler is not None and compiler.is_dynamo_compiling()


def is_tensor(value: Any) -> bool:
    """Returns whether a value is PyTorch's.

    Ask this first: in PyTorch 2.4 torch.compile cannot probe a tensor for an attribute.
    """
    return isinstance(value, getattr(getattr(_loaded, "torch", None), "Tensor", ()))


def needs_gradient(value: Any) -> bool:
    """Returns whether it is a tensor whose uses autograd is recording now."""
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def replaced(fields: _Fields, **changes: Any) -> _Fields:
    """Is a NamedTuple's `_replace`, whose result PyTorch 2.11 cannot take past a graph break."""
    named: Any = fields
    pairs = zip(named._fields, named, strict=True)
    return type(fields)(*[changes.get(name, value) for name, value in pairs])


def never_compiled(function: _Function) -> _Function:
    """Keeps torch.compile out of a function that has no operator. It costs a graph break."""
    disabled: list[_Function] = []

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(_loaded.torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return cast(_Function, wrapper)
