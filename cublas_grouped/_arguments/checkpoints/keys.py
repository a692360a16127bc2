"""Reads a config key by key, so that none can be overlooked."""

import operator
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ..quantized import integer_pair


def word(value: Any) -> str:
    """Returns a string, a member of an enumeration or a PyTorch type as a name in lower case."""
    return str(getattr(value, "value", value)).lower().removeprefix("torch.")


class Keys:
    """Reads one mapping of a config.

    Each method marks its keys as understood, and takes null as absent.

    Args:
        given: The mapping, or None for an empty one.
        path: What errors put before a key, such as "config_groups.group_0.".
    """

    def __init__(self, given: Any, path: str = "") -> None:
        if not (given is None or isinstance(given, Mapping)):
            raise TypeError(f"The config's {path[:-1]} is {given!r}, but must be a mapping.")
        self.given: Mapping[str, Any] = given or {}
        self.path = path
        self._understood: set[str] = set()

    def name(self, key: str) -> str:
        return f"The config's {self.path}{key}"

    def value(self, *spellings: str) -> Any:
        """Returns a setting that makers spell in several ways, which must not disagree."""
        self._understood.update(spellings)
        found = {key: self.given[key] for key in spellings if self.given.get(key) is not None}
        if len(set(map(word, found.values()))) > 1:
            raise ValueError(f"The config has {found}, which are names of one setting. Keep one.")
        return next(iter(found.values()), None)

    def choice(self, *spellings: str, among: Collection[str]) -> str | None:
        for key in spellings:
            if (given := self.given.get(key)) is not None and word(given) not in among:
                raise ValueError(
                    f"{self.name(key)} is {word(given)!r}, but we read only {tuple(among)}."
                )
        return None if (value := self.value(*spellings)) is None else word(value)

    def integer(self, *spellings: str) -> int | None:
        try:
            return None if (value := self.value(*spellings)) is None else operator.index(value)
        except TypeError:
            raise TypeError(
                f"{self.name(spellings[0])} is {value!r}, but must be an integer."
            ) from None

    def flag(self, key: str) -> bool | None:
        if (value := self.value(key)) not in (None, False, True):
            raise TypeError(f"{self.name(key)} is {value!r}, but must be true or false.")
        return None if value is None else bool(value)

    def block(self, key: str) -> tuple[int, int] | None:
        """Returns a block's extents along N and along K, from a pair or from text like "64x128"."""
        if (value := self.value(key)) is None:
            return None
        if isinstance(value, str):
            with suppress(ValueError):  # other text is refused below
                n, k = map(int, value.split("x"))
                return n, k
        return integer_pair(value, self.name(key))

    def within(self, key: str) -> "Keys":
        return Keys(self.value(key), f"{self.path}{key}.")

    def refuse(self, key: str, reason: str) -> None:
        """Raises if the key is set to anything but false or empty."""
        if self.value(key):
            raise ValueError(f"{self.name(key)} is set, {reason}.")

    def require_all_known(self, harmless: Collection[str]) -> None:
        """Raises for each key that was not read, unless it is known not to change the weights."""
        known = self._understood.union(harmless)
        if unknown := [f"{self.path}{key}" for key in self.given if key not in known]:
            raise ValueError(
                f"The config has {unknown}, which we do not know, and which may change the "
                "weights. Pass a copy without any that you know does not."
            )
