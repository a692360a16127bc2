"""Checks the buffers that take the place of a plan's own for one run."""

from typing import Any

from .._arrays.library import Call
from .._core.pairs import OUT
from .._core.problem import View
from . import blocks, operands
from .blocks import Blocks

NAMES = "A", "B", "out"  # as `Plan.run` calls them


class Replaceable:
    """Holds an argument of a plan that is `Blocks`, and checks the buffers that stand in for it."""

    def __init__(self, planned: Blocks, role: int) -> None:
        self._role, self._name = role, NAMES[role]
        _, self.view = operands.inspect(planned.buffer, self._name)
        self._length = blocks.needed_length(planned)
        self.nbytes = self._length * self.view.dtype.size  # that the blocks reach into a buffer

    def read(self, call: Call, buffer: Any) -> View:
        """Checks a buffer, and admits it to the call."""
        if isinstance(buffer, Blocks):
            raise ValueError(f"{self._name} is Blocks, but must be a buffer. Pass its .buffer.")
        library, view = operands.inspect(buffer, self._name)
        self.check(view)
        if not library.is_mutable:
            raise TypeError(f"{self._name} is a {library.name} array, which no plan takes.")
        operands.admit(call, library, view, self._name, self._role == OUT)
        return view

    def check(self, view: View) -> None:
        name, planned = self._name, self.view
        if len(view.shape) != 1:
            raise ValueError(f"{name} has shape {view.shape}, but must be a buffer with one axis.")
        if view.dtype is not planned.dtype:
            raise ValueError(f"{name} has type {view.dtype}, but the plan is for {planned.dtype}.")
        if view.device != planned.device:
            places = operands.place(view.device), operands.place(planned.device)
            raise ValueError(f"{name} is on {places[0]}, but the plan is for {places[1]}.")
        if view.shape[0] < self._length:
            raise ValueError(
                f"{name} has {view.shape[0]} elements, but the plan's blocks need {self._length}."
            )
        if view.strides[0] != view.dtype.size and view.shape[0] > 1:
            raise ValueError(
                f"{name} has a stride of {view.strides[0]} bytes, but must be contiguous."
            )
