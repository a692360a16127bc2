"""Runs a plan on other buffers than its own."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

from numpy import ndarray

from .._arguments import blocks, buffers, lists, operands
from .._arguments.blocks import Blocks
from .._arguments.buffers import Replaceable
from .._arguments.list_options import Settings
from .._arguments.list_overlap import Footprint
from .._arguments.listing import Listing
from .._arrays.library import NO_RESULTS, Call, Results
from .._backends import select
from .._core.dtypes import FLOAT32, Arithmetic
from .._core.pairs import BIAS, OUT, ROLE_NAMES, A, B
from .._core.problem import View
from .._core.tracing import needs_gradient
from .._cuda.stream import Stream
from .._runtime import lists as plans
from .._runtime.recorded_list import RecordedList
from .lists import multiply

Oddities = tuple[tuple[bool, bool, bool], ...]


def _oddities(view: View) -> tuple[bool, bool, bool]:
    """Returns all that a table depends on, in a buffer of the planned type."""
    size = view.dtype.size
    return view.pointer % size != 0, view.conjugated, view.strides[0] != size and view.shape[0] > 1


class Replacing:
    """Gives a plan's tables other addresses, which takes no work for each block.

    A buffer whose elements are not aligned, or are lazily conjugated, needs other tables. Those
    are recorded by the first such run, as are those of a plan that has a backend beside `portable`.
    """

    def __init__(
        self,
        given: Sequence[Any],
        settings: Settings,
        listing: Listing,
        results: Any,
        recorded: RecordedList,
    ) -> None:
        self._call, self._listing, self._results = listing.call, listing, results
        self._given, self._has_out = list(given), given[OUT] is not None
        if isinstance(results, Blocks):
            self._given[OUT] = results
        self._planned = {
            role: Replaceable(self._given[role], role)
            for role in (A, B, OUT)
            if isinstance(self._given[role], Blocks)
        }
        self._views = {role: planned.view for role, planned in self._planned.items()}
        self._recorded: dict[Oddities, RecordedList] = {}
        if recorded.is_movable:
            self._recorded[tuple(map(_oddities, self._views.values()))] = recorded

        # The options have to stay as they are now, whatever becomes of the caller's own objects.
        is_tf32 = self._call.library.arithmetic(FLOAT32, settings.precision) is Arithmetic.TF32
        kept = Settings._make(
            copy(x) if isinstance(x, (Sequence, ndarray)) else x for x in settings
        )
        targets = listing.sums.targets if listing.sums else None
        self._settings = kept._replace(precision="tf32" if is_tf32 else "highest", sum_into=targets)
        self._has_tables = select.allows_portable(self._call.gpu(), settings.backend)

    def run_on(self, replacements: Sequence[Any]) -> Any:
        """Returns the results for these buffers of A, B and `out`. None keeps the plan's own."""
        given = {role: x for role, x in enumerate(replacements) if x is not None}
        for role in given:
            if role not in self._planned:
                raise ValueError(
                    f"{buffers.NAMES[role]} cannot be replaced, since {ROLE_NAMES[role]} was not "
                    "planned as Blocks."
                )
        is_new = not self._has_out and OUT not in given
        if is_new and any(map(needs_gradient, given.values())):
            return self._differentiate(given)

        # Check the buffers.
        planned, views = self._call, self._views.copy()
        call = Call(planned.library, planned.device)
        call.foreign += planned.foreign
        if not is_new and OUT not in given:
            call.outputs += planned.outputs
        for role, buffer in given.items():
            views[role] = self._planned[role].read(call, buffer)
        if not (self._has_tables and self._listing.parts) or (is_new and OUT not in views):
            return plans.check_and_multiply(self._arguments(given, is_new), self._settings)
        if not is_new and self._may_overlap(views, given):
            lists.parse(self._arguments(given, is_new), self._settings)  # which raises if they do

        # Launch.
        addresses, allocation = {role: view.pointer for role, view in views.items()}, NO_RESULTS
        if is_new:
            allocation = self._allocation
        recorded = self._recorded_for(views, given, is_new)

        def work(pointers: Sequence[int], stream: Stream) -> None:
            if is_new:
                addresses[OUT] = pointers[0]
            recorded.replay(addresses, stream)

        arrays = call.run(allocation, work)
        if is_new or OUT in given:
            return blocks.with_buffer(
                self._results, arrays[0] if is_new else self._native(given[OUT], OUT)
            )
        return list(self._results) if type(self._results) is list else self._results

    @cached_property
    def _allocation(self) -> Results:
        assert self._listing.new
        return self._listing.new.allocation(self._call)

    @staticmethod
    def _native(buffer: Any, role: int) -> Any:
        return operands.native(buffer, buffers.NAMES[role], may_be_written=role == OUT)

    def _arguments(self, given: dict[int, Any], is_new: bool) -> list[Any]:
        """Returns the arrays of the call of `grouped_gemm` that a run stands for."""
        arguments = self._given.copy()
        for role, buffer in given.items():
            arguments[role] = blocks.with_buffer(arguments[role], self._native(buffer, role))
        if is_new:
            arguments[OUT] = None
        return arguments

    def _differentiate(self, given: dict[int, Any]) -> Any:
        """Makes the call that a run stands for, so that PyTorch can follow it."""
        from .._frameworks import torch

        for role, buffer in given.items():
            self._planned[role].read(
                Call(self._call.library, self._call.device), torch.detached(buffer)
            )
        with torch.without_autocast(self._call.device):
            return multiply(self._arguments(given, True), self._settings)

    def _recorded_for(
        self, views: dict[int, View], given: dict[int, Any], is_new: bool
    ) -> RecordedList:
        """Returns the launches for buffers like these, and records them if there are none yet."""
        key = tuple(map(_oddities, views.values()))
        if key not in self._recorded:
            settings = self._settings._replace(backend="portable")
            listing = lists.parse(self._arguments(given, is_new), settings, is_plan=True)
            parts = plans.prepare(listing)
            addresses = {role: view.pointer for role, view in views.items()}
            values = listing.values([addresses.get(OUT, 0)])

            def record(_: Sequence[int], stream: Stream) -> None:
                self._recorded[key] = RecordedList(parts, values, addresses, stream)

            self._call.library.allocate_and_run(self._call, NO_RESULTS, record)
        return self._recorded[key]

    def _may_overlap(self, views: dict[int, View], given: dict[int, Any]) -> bool:
        """Returns whether `out` may meet an input, by where their buffers start and end."""
        spans = {
            role: (views[role].pointer, views[role].pointer + self._planned[role].nbytes)
            for role in given
        }
        if OUT not in spans:
            return any(self._footprints[OUT].meets(*span) for span in spans.values())
        start, end = spans.pop(OUT)
        if any(low < end and start < high for low, high in spans.values()):
            return True
        kept = self._footprints.keys() - given.keys()
        return any(self._footprints[role].meets(start, end) for role in kept)

    @cached_property
    def _footprints(self) -> dict[int, Footprint]:
        """Where the plan's own arrays lie, by role."""
        listing = self._listing
        roles = {
            A: listing.a,
            B: listing.b,
            OUT: listing.out if self._has_out else None,
            BIAS: listing.bias,
        }
        return {role: Footprint.of(x, listing.count) for role, x in roles.items() if x}
