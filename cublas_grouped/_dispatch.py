"""Prepares the chosen backend's launch of a ragged product, keeps it, and runs it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ._arrays.library import Call, Results
from ._backends import cpu
from ._choice import Choice, choose, method
from ._cuda import driver
from ._cuda.device import Device, probe
from ._problem import HOST, Form, Product

Launch = Callable[[Product, Any], None]  # the second argument is a Stream, or None on the host


class Route(NamedTuple):
    choice: Choice
    launches: dict[str, Launch]  # of each backend that it may name


_MAX_ROUTES = 1024
_routes: dict[object, Route] = {}


def device_of(call: Call) -> Device | None:
    return None if call.device == HOST else probe(call.device)


def _key(call: Call, product: Product, backend: object) -> object:
    """All that a choice or a launch may depend on. Not the ragged length, which keeps changing."""
    a, b, out, bias, sizes = product.a, product.b, product.out, product.bias, product.sizes
    shape = b.shape if product.form is Form.ROWS else out.shape if sizes else (a.shape, b.shape)
    return (
        backend, call.device, product.form, product.tf32, not product.beta, not product.length,
        shape, a.strides, b.strides, out.strides, a.conjugated, b.conjugated, out.conjugated,
        a.dtype, b.dtype, out.dtype, a.pointer & 15, b.pointer & 15, out.pointer & 15,
        bias and (bias.dtype, bias.pointer & 15, bias.strides, bias.conjugated),
        sizes and (sizes.dtype, sizes.pointer & 7, sizes.strides, sizes.device),
        product.cuts, product.nesting and _nesting_key(product),
        product.quantization, product.is_b_flipped,
    )  # fmt: skip


def _nesting_key(product: Product) -> object:
    sizes, first = product.sizes, product.first
    return (
        product.nesting,
        sizes and sizes.shape,
        first and (first.dtype, first.strides, first.device),
    )


def _skip(product: Product, stream: object) -> None:
    """The launch for a result without elements."""


def _prepare(call: Call, product: Product, backend: object) -> Route:
    """For every length at once, so that no later one has to wait for a compiler."""
    device = device_of(call)
    choice = choose(product, device, backend)
    names = {choice.at(0), choice.backend}
    if 0 in product.out.shape:
        return Route(choice, dict.fromkeys(names, _skip))
    if device is None:
        return Route(choice, {"cpu": cpu.run})
    with driver.context(device.index):
        return Route(
            choice, {name: method(name, product).prepare(product, device) for name in names}
        )


def run(call: Call, product: Product, backend: object) -> tuple[Any, Route]:
    """Returns the new result, or None if the product has an `out` already."""
    key = _key(call, product, backend) if isinstance(backend, str) else None
    route = _routes.get(key)
    if route is None:
        if len(_routes) >= _MAX_ROUTES:
            _routes.clear()
        route = _routes[key] = _prepare(call, product, backend)
    launch, out = route.launches[route.choice.at(product.length)], product.out
    if out.array is not None:
        call.run(Results(), lambda _, stream: launch(product, stream))
        return None, route

    def work(pointers: list[int], stream: object) -> None:
        (out.pointer,) = pointers
        launch(product, stream)

    shape = out.shape[::-1] if product.is_transposed else out.shape
    return call.run(call.library.results([shape], [out.dtype], call.device), work)[0], route
