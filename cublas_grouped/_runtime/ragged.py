"""The plan of a ragged product: keyed on what picks the code, and run with what varies."""

from typing import Any, NamedTuple

from .._arrays.library import Call, Results
from .._backends import select
from .._backends.common import Launch
from .._backends.common.sizes import prepare_check
from .._backends.cpu import ragged as cpu_ragged
from .._core.problem import Form, Product
from .._cuda import driver
from . import cache


class RaggedPlan(NamedTuple):
    """Both launches are built at once, so that no later length has to wait for a compiler."""

    short_length: float
    short: Launch
    long: Launch

    def launch_for(self, length: int) -> Launch:
        return self.short if length <= self.short_length else self.long


def key_of(call: Call, product: Product, backend: str) -> object:
    """All that a choice or a launch may depend on. The ragged length is no part of it."""
    a, b, out, bias, sizes = product.a, product.b, product.out, product.bias, product.sizes
    shape = b.shape if product.form is Form.ROWS else out.shape if sizes else (a.shape, b.shape)
    offset = product.group_offset
    return (
        backend, call.device, product.form, product.arithmetic,
        shape, not product.beta, not product.length,
        a.strides, b.strides, out.strides, a.conjugated, b.conjugated, out.conjugated,
        a.dtype, b.dtype, out.dtype, a.pointer & 15, b.pointer & 15, out.pointer & 15,
        bias and (bias.dtype, bias.pointer & 15, bias.strides, bias.conjugated),
        sizes and (sizes.dtype, sizes.pointer & 7, sizes.shape, sizes.strides, sizes.device),
        offset and (offset.dtype, offset.shape, offset.strides, offset.device),
        product.encoding, product.nesting, product.quantization, product.is_b_transposed,
        product.is_fp8, not product.scaled, product.reports_bad_sizes,
    )  # fmt: skip


def _prepare(call: Call, product: Product, backend: str) -> RaggedPlan:
    device, is_empty = call.gpu(), 0 in product.out.shape
    choice = select.for_ragged(product, device, backend)

    def prepare(name: str) -> Launch:
        if is_empty and not product.reports_bad_sizes:
            return lambda *_: None
        if device is None:
            return cpu_ragged.prepare(product)
        with driver.context(device.index):
            if is_empty:
                return prepare_check(product, device)
            return select.method(name, product).prepare(product, device)

    launches = {name: prepare(name) for name in {choice.at(0), choice.backend}}
    return RaggedPlan(choice.short_length, launches[choice.at(0)], launches[choice.backend])


def plan_for(call: Call, product: Product, backend: str) -> RaggedPlan:
    if (plan := cache.find(key := key_of(call, product, backend))) is None:
        cache.add(key, plan := _prepare(call, product, backend))
    return plan  # type: ignore[no-any-return]


def run(plan: RaggedPlan, call: Call, product: Product) -> list[Any]:
    """Returns the new result, unless the product has an `out` already."""
    out, results = product.out, Results()
    if out.array is None:
        shape = out.shape[::-1] if product.is_transposed else out.shape
        results = call.library.results([shape], [out.dtype], call.device)

    def work(pointers: list[int], stream: object) -> None:
        if pointers:
            (out.pointer,) = pointers
        plan.launch_for(product.length)(*product.arguments(), stream)

    return call.run(results, work)
