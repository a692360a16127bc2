"""What stands between the two products of an expert."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

Function = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "identity"]
FUNCTIONS = get_args(Function)


@dataclass(frozen=True)
class Activation:
    """Describes an activation, which is `f(gate) * (up + shift)` if it is gated, and otherwise
    `f(h)`.

    Attributes:
        function: The name of `f`. "relu2" is the square of "relu".
        gated: Whether `h` holds `gate` in its first half and `up` in its second.
        interleaved: Whether they are its even and its odd columns instead.
        alpha: Makes "silu" `g * sigmoid(alpha * g)`.
        limit: First holds `up` within plus and minus it, and `gate` at or below it.
        limit_after: Whether the limit holds `f(gate)`, and not `gate`.
        shift: Is added to `up`.

    Raises:
        TypeError, ValueError: For a bad field, or one that would have no effect.

    Example:
        >>> clamped = cg.Activation("silu", gated=True, limit=7.0)
        >>> x, w_in, w_out = np.ones((1, 10)), np.ones((1, 10, 2)), np.ones((1, 1, 10))
        >>> y = cg.moe(x, w_in, w_out, np.array([[0]]), np.ones((1, 1)), activation=clamped)
        >>> y[0, :2].round()  # silu(7) * 7, where h is 10
        array([49., 49.])
    """

    function: Function = "silu"
    gated: bool = True
    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    limit_after: bool = False
    shift: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.function, str) and self.function in FUNCTIONS):
            raise ValueError(f"function is {self.function!r}, but must be one of {FUNCTIONS}.")
        for name in "gated", "interleaved", "limit_after":
            object.__setattr__(self, name, _flag(getattr(self, name), name))
        for name in ("alpha", "shift") if self.limit is None else ("alpha", "shift", "limit"):
            object.__setattr__(self, name, _finite(getattr(self, name), name))
        if self.limit is not None and self.limit <= 0:
            raise ValueError(f"limit is {self.limit}, but must be positive or None.")

        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f'alpha has no effect on "{self.function}", but only on "silu".')
        if self.limit_after and self.limit is None:
            raise ValueError("limit_after has no effect without a limit.")
        for name in () if self.gated else ("interleaved", "limit", "shift"):
            if getattr(self, name):
                raise ValueError(f"{name} has no effect on an activation that is not gated.")


def _flag(value: Any, name: str) -> bool:
    if not (isinstance(value, (int, np.bool_)) and value in (False, True)):
        raise TypeError(f"{name} is {value!r}, but must be False or True.")
    return bool(value)


def _finite(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} is of type {type(value).__name__}, but must be a real number.")
    value = value.item() if isinstance(value, np.generic) else value
    if not abs(value) < 2**128:
        raise ValueError(f"{name} is {value}, but must be finite in float32.")
    return float(value)


NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "reglu": Activation("relu"),
    **{name: Activation(name, gated=False) for name in FUNCTIONS},
}
