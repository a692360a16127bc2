"""An `Activation` and its gradient, in an array library's own functions."""

import math
from collections.abc import Callable
from typing import Any

from .._arrays.namespaces import Namespace
from .._core.activation import Activation
from .._core.dtypes import name_of

_CUBIC = 0.044715  # of the tanh form of GELU, which is g * sigmoid(_STEEPNESS * (g + _CUBIC * g³))
_STEEPNESS = 2 * math.sqrt(2 / math.pi)
_ROOT_HALF, _NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


def activate(ns: Namespace, activation: Activation, h: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Returns the activation's value, and a function that turns the value's gradient into that of
    `h`.
    """
    if not activation.gated:
        value, slope = _function(ns, activation, h)
        return value, lambda dy: dy * slope()

    xp, limit, half = ns.xp, activation.limit, h.shape[1] // 2
    gate, up = (h[:, ::2], h[:, 1::2]) if activation.interleaved else (h[:, :half], h[:, half:])
    is_before = limit is not None and not activation.limit_after
    opened, slope = _function(ns, activation, xp.clip(gate, None, limit) if is_before else gate)
    left = xp.clip(opened, None, limit) if activation.limit_after else opened
    right = up if limit is None else xp.clip(up, -limit, limit)
    right = right + activation.shift if activation.shift else right

    def gradient(dy: Any) -> Any:
        dgate, dup = dy * (right * slope()), dy * left
        if limit is not None:
            dgate = xp.where((gate if is_before else opened) <= limit, dgate, 0)
            dup = xp.where(abs(up) <= limit, dup, 0)
        return xp.stack([dgate, dup], 2 if activation.interleaved else 1).reshape(h.shape)

    return left * right, gradient


def _function(ns: Namespace, activation: Activation, g: Any) -> tuple[Any, Callable[[], Any]]:
    """Returns f(g), and a function that gives its slope."""
    function = activation.function
    if function == "silu":
        scaled = g if activation.alpha == 1 else g * activation.alpha
        s = ns.sigmoid(scaled)
        return g * s, lambda: s * (1 + scaled * (1 - s))
    if function == "gelu":
        p = ns.erfc(g * -_ROOT_HALF) / 2
        return g * p, lambda: p + g * ns.xp.exp(g * g / -2) * _NORMAL_PEAK
    if function == "gelu_tanh":
        s = ns.sigmoid(_STEEPNESS * g * (1 + _CUBIC * g * g))
        return g * s, lambda: s + s * (1 - s) * g * _STEEPNESS * (1 + 3 * _CUBIC * g * g)
    if function == "identity":
        return g, lambda: 1
    positive = ns.xp.clip(g, 0, None)
    if function == "relu":
        return positive, lambda: ns.cast(g > 0, name_of(g.dtype))
    return positive * positive, lambda: 2 * positive
