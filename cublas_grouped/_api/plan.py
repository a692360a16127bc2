"""A list of products that is checked, allocated and uploaded once, to be run many times."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .._arguments import list_arrays, lists
from .._arguments.blocks import Blocks
from .._arguments.list_options import Settings
from .._arrays.library import NO_RESULTS, Library, UnusableArray
from .._core.pairs import OUT
from .._cuda.stream import Stream
from .._runtime import lists as plans
from .._runtime.recorded_list import RecordedList
from .replacing import Replacing


class Plan:
    """Holds a list of products that `plan` has prepared. It keeps its operands alive.

    Example:
        >>> isinstance(cg.plan([np.eye(2)], [np.eye(2)]), cg.Plan)
        True
    """

    def __init__(self, given: Sequence[Any], settings: Settings) -> None:
        given = [list(x) if type(x) is list else x for x in list_arrays.gather(given)]
        listing = lists.parse(given, settings, is_plan=True)
        parts = plans.prepare(listing)
        self._call, new = listing.call, listing.new

        # Make the results, and record the launches.
        addresses = {
            role: matrices.whole.pointer
            for role, matrices in enumerate((listing.a, listing.b, listing.out))
            if matrices and matrices.whole and isinstance(given[role], Blocks)
        }

        def record(pointers: Sequence[int], stream: Stream | None) -> None:
            if new and new.blocks is not None:
                addresses[OUT] = pointers[0]
            self._recorded = RecordedList(parts, listing.values(pointers), addresses, stream)

        allocation = new.allocation(self._call) if new else NO_RESULTS
        if arrays := self._call.library.allocate_and_run(self._call, allocation, record):
            self._call.outputs.append((self._call.library, arrays))
        self._results = new.returned(arrays) if new else lists.returned_out(given)
        self._work = lambda _, stream, replay=self._recorded.replay: replay(addresses, stream)
        self._replacing = Replacing(given, settings, listing, self._results, self._recorded)

        # Watch the arrays, since a tensor's memory can change under it.
        by_library: defaultdict[Library, list[Any]] = defaultdict(list)
        for library, some in self._call.inputs + self._call.outputs:
            by_library[library] += some
        watchers = (library.watcher(some) for library, some in by_library.items())
        self._watchers = list(filter(None, watchers))

    def run(self, A: Any = None, B: Any = None, *, out: Any = None) -> Any:
        """Multiplies what the operands hold now, on the stream that is current now.

        Each argument that was planned as `Blocks` may be given another buffer, for this run alone.
        That has to be contiguous, long enough, and of the same type and device.

        Args:
            A: A 1-D buffer in place of that of `A_list`.
            B: Likewise, for `B_list`.
            out: Likewise, for the planned `out`, or the plan's own results if those are `Blocks`.

        Returns:
            The results, in the form that `grouped_gemm` gives them. They are the same arrays each
            time, unless a buffer is given. If that is an operand's and there is no `out`, they are
            new, and PyTorch can differentiate them.

        Raises:
            TypeError: If an array has come to need a gradient, or has lost its memory.
            ValueError: If one has been given other memory, or another shape or type, or if a
                buffer does not fit the plan.

        Example:
            >>> A, B = cg.Blocks(np.ones(2), [(1, 2)]), cg.Blocks(np.ones(2), [(2, 1)])
            >>> cg.plan(A, B).run(A=np.array([3.0, 4.0]))[0]
            array([[7.]])
        """
        try:
            for is_in_place in self._watchers:
                if not is_in_place():
                    raise ValueError(
                        "An array of this plan has moved in memory, or changed its shape or type. "
                        "Plan again."
                    )
        except UnusableArray as reason:
            raise TypeError(f"An array of this plan {reason} Then plan again.") from None
        if not (A is B is out is None):
            return self._replacing.run_on((A, B, out))
        self._call.run(NO_RESULTS, self._work)
        return list(self._results) if type(self._results) is list else self._results
