"""Sorts slots by the group that they name, for any number of either."""

from math import gcd, isqrt

from ..._core.dtypes import DType
from ..._core.problem import ceil_div, round_up
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from .passes import PIECES, THREADS, WARP, Routed, Spread, id_type, kernel

FEW_SLOTS = 2048  # for sort_few_rows.cu, whose work grows with their square
_MOST_DIGITS = 1024 + 2  # `kMostDigits` in sort_slots.cu. Two of them hold the most groups' keys.
_SLOTS_OF_A_BLOCK = 1024  # at least, in sort_slots.cu

# The sort's workspace holds an order of the slots, and then each block's count of each digit.
WORKSPACE_BYTES_A_SLOT = 4 + ceil_div(4 * _MOST_DIGITS, _SLOTS_OF_A_BLOCK)
WORKSPACE_BYTES_MORE = 4 * _MOST_DIGITS + 16


class Sort:
    """Sorts the slots stably. Given `row_bytes`, it can also copy each slot's row to its place."""

    def __init__(self, device: Device, ids: DType, groups: int, row_bytes: int = 0) -> None:
        piece, kind = gcd(row_bytes, 16), id_type(ids)
        keys = groups + 2  # with one for the ids before the groups, and one for those after
        has_two_digits = keys > _MOST_DIGITS
        self._digits = isqrt(keys - 1) + 1 if has_two_digits else keys
        self._few = kernel(device, "sort_few_rows", ID=kind, PIECE=PIECES[piece])
        self._many = kernel(device, "sort_slots", ID=kind, TWO_DIGITS=int(has_two_digits))
        self._find_offsets = kernel(device, "find_offsets", ID=kind) if has_two_digits else None
        self._spread = Spread(device, row_bytes) if row_bytes else None
        self._groups, self._width = groups, row_bytes // piece

    def launch(
        self, stream: Stream, ids: int, first: int, slots: int, routed: Routed, workspace: int,
        tokens: int = 0, top_k: int = 1, rows: int = 0,
    ) -> None:  # fmt: skip
        """Writes the routing of groups that are numbered from `first`, and any sorted `rows`."""
        groups = self._groups
        if slots <= FEW_SLOTS:
            copy = tokens, top_k, self._width if rows else 0, rows
            threads = (slots + groups + 1) * WARP
            self._few.launch(stream, threads, ids, first, groups, slots, *routed, *copy)
            return

        blocks = min(ceil_div(slots, _SLOTS_OF_A_BLOCK), stream.device.multiprocessors)
        table = workspace + round_up(4 * slots, 16)

        def sort_by_a_digit(earlier_order: int, order: int) -> None:
            inputs = ids, earlier_order, first, groups, slots, self._digits, table
            self._many.launch(stream, blocks * THREADS, *inputs, 0, 0, 0)
            self._many.launch(
                stream, blocks * THREADS, *inputs, order, routed.places, routed.offsets
            )

        if self._find_offsets:
            sort_by_a_digit(0, workspace)
            sort_by_a_digit(workspace, routed.order)
            arguments = ids, routed.order, first, groups, slots, routed.offsets
            self._find_offsets.launch(stream, groups + 1, *arguments)
        else:
            sort_by_a_digit(0, routed.order)
        if self._spread and rows:
            self._spread.launch(stream, tokens, routed.places, slots, top_k, rows)
