"""Lets any GPU backend take quantized weights, by turns of groups that fit in bounded scratch."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from .._cuda.device import Device
from .._cuda.stream import Stream
from .._problem import Form, Product, View
from .._weights import Plain, Units, memory_of, stand_in
from . import GpuBackend, convert_gpu, staging
from .staging import Copy

_SCRATCH_BYTES = 64 << 20  # unless one group takes more


class Dequantizing:
    def __init__(self, backend: GpuBackend) -> None:
        self.READS_SIZES_BACK = backend.READS_SIZES_BACK
        self._backend = backend

    def copies(self, product: Product) -> list[Copy]:
        dtype, groups = product.operand, _turn_groups(product)
        reason = f"is dequantized to {dtype}, {groups} of {product.groups} groups at a time"
        return [Copy("b", dtype, reason), *self._backend.copies(product)]

    def prepare(self, product: Product, device: Device) -> Callable[[Product, Stream], None]:
        return staging.prepare(self._prepare, product, self._backend.copies(product), device)

    def _prepare(self, product: Product, device: Device) -> Callable[[Product, Stream], None]:
        launches = [self._backend.prepare(part, device) for _, part in _turns(product, product.b)]

        def run(product: Product, stream: Stream) -> None:
            assert product.quantization is not None
            layout, b = product.quantization, product.b
            scratch = b.at(stream.scratch(_turn_groups(product) * _group_bytes(product)), b.device)
            memory = memory_of(b, layout)
            values = stand_in(memory, layout, b.dtype).at(scratch.pointer, b.device)
            for launch, (turn, part) in zip(launches, _turns(product, scratch), strict=True):
                source = Units(memory.rows(turn.start, turn.stop))
                convert_gpu.run(layout, source, Plain(values), stream)
                launch(part, stream)

        return run


def _group_bytes(product: Product) -> int:
    assert product.quantization is not None
    return max(stand_in(product.b, product.quantization, product.operand).strides[0], 16)


def _turn_groups(product: Product) -> int:
    return max(min(_SCRATCH_BYTES // _group_bytes(product), product.groups), 1)


def _turns(product: Product, b: View) -> Iterator[tuple[range, Product]]:
    """Each one's groups, and its part of the product, whose matrices start at `b`."""
    step, groups = _turn_groups(product), product.groups
    for start in range(0, max(groups, 1), step):
        stop = min(start + step, groups)
        bias = product.bias and product.bias.rows(start, stop)
        part = replace(product, b=b, bias=bias, quantization=None)
        if product.form is Form.BATCH:
            part.a, part.out = product.a.rows(start, stop), product.out.rows(start, stop)
            part.b = b.rows(0, stop - start)
        elif step < groups:
            part.turn = range(start, stop)
        yield range(start, stop), part
