"""How an operation's arrays and spec stand among the arguments of its PyTorch operator.

A program that torch.export has stored calls the arguments by their names and places, so those never
change. An argument that a later release adds comes last, and has a default.
"""

from collections.abc import Sequence
from typing import Any

from .._core.layer import FACTORS
from .._ops.operation import Arrays, Operation

_TYPES = {
    str: "str", str | None: "str?", bool: "bool", int: "int", int | None: "int?", complex: "Scalar",
    float: "Scalar", float | None: "Scalar?",
    tuple[int, ...]: "int[]", tuple[complex, ...]: "Scalar[]",
}  # fmt: skip
_EXTENTS = "batches", "share", "held", "k", "n", "first_expert", "extents"  # which may be symbols

_STORED_NAMES = {"group_offset": "first", "encoding": "cuts", "op_a": "flip_a", "op_b": "flip_b"}
_STORED_NAMES |= {"ops_a": "flips_a", "ops_b": "flips_b"}

# The arguments that have been added, in their order, each with its default.
_ADDED: dict[str, Any] = dict.fromkeys(f"{name}?" for name in FACTORS)
_ADDED |= {"scale_in": 1.0, "scale_out": 1.0, "w_up?": None, "offsets?": None, "half": None}


class Signature:
    """Describes an operator's arguments. Only one that `adds` has the operation's `added_role`."""

    def __init__(self, operation: Operation, adds: bool = False) -> None:
        self._operation = operation
        self._names = names = [*operation.roles, *operation.spec._fields]
        own = [i for i in range(len(names)) if adds or i != operation.added_role]
        added = [names.index(name) for name in _ADDED if name in names]
        self._order = [i for i in own if i not in added] + added

    def as_arguments(self, values: Sequence[Any]) -> list[Any]:
        """Puts a value for each array, and then for each field of the spec, in the right order."""
        return [values[place] for place in self._order]

    def from_arguments(self, inputs: Sequence[Any]) -> tuple[Arrays, Any]:
        """Returns the arrays and the spec. PyTorch leaves out the last if they are defaults."""
        values, count = list(map(_ADDED.get, self._names)), len(self._operation.roles)
        for place, value in zip(self._order, inputs, strict=False):
            values[place] = value
        settings = [tuple(x) if type(x) is list else x for x in values[count:]]  # to be hashed
        return values[:count], self._operation.spec(*settings)

    def parameters(self) -> str:
        """Returns the arguments as a schema spells them."""
        spelled = [self._spelled(place) for place in self._order]
        if self._operation.is_list:
            spelled.insert(len(self._operation.roles), "int[] biased")
        return f"({', '.join(spelled)})"

    def _spelled(self, place: int) -> str:
        operation, name = self._operation, self._names[place]
        if place >= len(operation.roles):
            kind = _TYPES[operation.spec.__annotations__[name]]
            kind = kind.replace("int", "SymInt") if name in _EXTENTS else kind
        elif operation.is_list:
            kind = "Tensor[]"
        elif place == operation.added_role:
            kind = "Tensor(a!)"
        else:
            kind = "Tensor?" if name.endswith("?") else "Tensor"
        default = f"={_ADDED[name]}" if name in _ADDED else ""
        return f"{kind} {_STORED_NAMES.get(name.rstrip('?'), name.rstrip('?'))}{default}"
