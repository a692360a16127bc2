"""Leaves a routed call out of torch.compile's graph, where the compiler could not read it."""

from collections.abc import Callable
from typing import Any

from .._core.tracing import never_compiled


def breaks_the_graph(*arrays: Any) -> bool:
    """Returns whether torch.compile, which is reading the call, has to leave it out."""
    from .._frameworks.torch_steps import can_compile

    return not can_compile(arrays)


@never_compiled
def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
