"""The plan of a layer whose rows stay in e4m3 from its sort to its second product."""

from collections.abc import Sequence
from dataclasses import replace

from .._arguments.routed import Layer
from .._arrays.library import Call
from .._backends import select
from .._backends.common import passes, ragged_launch, rows
from .._backends.common.passes import Routed
from .._backends.hopper import fp8
from .._core.activation import Activation
from .._core.dtypes import UINT8, DType
from .._core.problem import Product, View
from .._cuda.stream import Stream
from .passes import Kept


def takes(call: Call, layer: Layer, up: Product, down: Product) -> bool:
    """Of a layer that has a plan at all."""
    assert isinstance(layer.activation, Activation)
    return fp8.activates(up, layer.activation) and all(
        fp8.multiplies(product)
        and select.for_ragged(product, call.gpu(), layer.spec_in.backend).backend == "hopper"
        and not ragged_launch.epilogue_copies(product)
        for product in (up, down)
    )


class Fp8LayerPlan:
    """As `LayerPlan`."""

    def __init__(
        self, call: Call, layer: Layer, up: Product, down: Product, ids: DType, weights: DType
    ) -> None:
        device, activation = call.gpu(), layer.activation
        assert device and isinstance(activation, Activation)
        (groups, inner, hidden), dtype, slot = down.b.shape, up.operand, down.out.dtype
        self.arithmetic, self._top_k = up.arithmetic, layer.ids.shape[1]
        self.kept = Kept(self._top_k, groups, up.out.shape[1], dtype)
        self._widths, self._result_bytes = (hidden, inner), hidden * slot.size

        self._sort, self._spread = (
            passes.Sort(device, ids, groups),
            rows.Converter(device, dtype, UINT8),
        )
        self._up = fp8.Fp8Launch(replace(up, activation=activation), device)
        self._down = fp8.Fp8Launch(down, device)
        self._sum = passes.Sum(device, slot, weights, dtype, groups, hidden)

    def run(
        self, stream: Stream, tokens: int, first: int, arrays: Sequence[int], y: int, *kept: int
    ) -> None:
        x, ids, weights, w_in, w_out, bias_in, bias_out = arrays
        slots, (hidden, inner), device = tokens * self._top_k, self._widths, stream.device.index
        padded = slots + 7 & -8  # so that each part starts on a 16-byte boundary

        # The slots' results replace their rows of x.
        first_bytes = max(padded * self._result_bytes, rows.scratch_bytes(padded, hidden))
        nbytes = first_bytes + rows.scratch_bytes(padded, inner)
        routing_bytes = Routed.nbytes(slots, self.kept.groups)
        _memory, start = stream.owner.intermediate(nbytes + routing_bytes, stream)
        spread = rows.scaled_at(start, slots, hidden, device)
        activated = rows.scaled_at(start + first_bytes, slots, inner, device)
        h, routed = (kept[0], Routed(*kept[1:])) if kept else (0, Routed.at(start + nbytes, slots))
        rest = routed.offsets, 0, 1.0, 0.0, stream

        self._sort.run(stream, ids, first, slots, routed)
        source = View.contiguous(True, x, (tokens, hidden), self.kept.dtype, device)
        self._spread.run(stream, source, spread, routed.places, self._top_k)
        self._up.activating(activated, h, slots, spread, w_in, bias_in, *rest)
        self._down.launch(slots, activated, w_out, start, bias_out, *rest)
        self._sum.run(stream, start, weights, routed, tokens, self._top_k, y)
