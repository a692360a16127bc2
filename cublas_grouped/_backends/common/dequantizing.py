"""Lets any GPU backend take quantized weights, a few groups at a time in bounded scratch."""

from collections.abc import Iterator
from dataclasses import replace

from ..._core.problem import Form, Product, View
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..._quant.forms import Plain, Repacked, memory_of, stand_in
from . import Copy, Launch, RaggedMethod, convert_gpu, launch_of, staging

_SCRATCH_BYTES = 64 << 20  # unless one group takes more


class Dequantizing:
    """Runs another backend's products on weights that it dequantizes first."""

    def __init__(self, backend: RaggedMethod) -> None:
        self._backend = backend

    def copies(self, product: Product) -> list[Copy]:
        dtype, groups = product.operand, _groups_at_a_time(product)
        reason = f"is dequantized to {dtype}, {groups} of {product.groups} groups at a time"
        return [Copy("b", dtype, reason), *self._backend.copies(product)]

    def unsupported_reason(self, product: Product, device: Device) -> str | None:
        return self._backend.unsupported_reason(product, device)

    def prepare(self, product: Product, device: Device) -> Launch:
        copies = self._backend.copies(product)
        return staging.prepare(
            lambda staged: self._prepare(staged, device), product, copies, device
        )

    def _prepare(self, product: Product, device: Device) -> Launch:
        launches = [self._backend.prepare(part, device) for _, part in _ranges(product, product.b)]

        def dequantize_and_multiply(product: Product, stream: Stream) -> None:
            assert product.quantization is not None
            layout, b = product.quantization, product.b
            scratch = b.at(
                stream.scratch(_groups_at_a_time(product) * _group_bytes(product)), b.device
            )
            memory = memory_of(b, layout)
            values = stand_in(memory, layout, b.dtype).at(scratch.pointer, b.device)
            for launch, (groups, part) in zip(launches, _ranges(product, scratch), strict=True):
                source = Repacked(memory.rows(groups.start, groups.stop))
                convert_gpu.convert(layout, source, Plain(values), stream)
                launch(*part.arguments(), stream)

        return launch_of(product, dequantize_and_multiply)


def _group_bytes(product: Product) -> int:
    assert product.quantization is not None
    return max(stand_in(product.b, product.quantization, product.operand).strides[0], 16)


def _groups_at_a_time(product: Product) -> int:
    return max(min(_SCRATCH_BYTES // _group_bytes(product), product.groups), 1)


def _ranges(product: Product, b: View) -> Iterator[tuple[range, Product]]:
    """Yields each range of groups that is dequantized at a time, with its part of the product.

    That part's matrices start at `b`.
    """
    step, groups = _groups_at_a_time(product), product.groups
    for start in range(0, max(groups, 1), step):
        stop = min(start + step, groups)
        bias = product.bias and product.bias.rows(start, stop)
        part = replace(product, b=b, bias=bias, quantization=None, is_b_transposed=False)
        if product.form is Form.BATCH:
            part.a, part.out = product.a.rows(start, stop), product.out.rows(start, stop)
            part.b = b.rows(0, stop - start)
        elif step < groups:
            part.group_range = range(start, stop)
        yield range(start, stop), part
