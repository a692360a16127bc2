"""Prepares the chosen backend's launch, keeps it, and runs it."""

import math
from typing import NamedTuple

from ._arrays.library import Call, Launch
from ._backends import cpu, portable
from ._choice import GPU_BACKENDS, choose
from ._cuda import driver
from ._cuda.device import Device, probe
from ._problem import HOST, Form, Product


class Route(NamedTuple):
    """A launch, and the ragged lengths that it is for."""

    launch: Launch
    shortest: float = 0
    longest: float = math.inf


_MAX_ROUTES = 1024
_routes: dict[object, list[Route]] = {}


def device_of(call: Call) -> Device | None:
    return None if call.device == HOST else probe(call.device)


def _key(call: Call, backend: object) -> object:
    """All that a choice or a launch may depend on. Not the ragged length, which keeps changing."""
    product = call.products[0]
    a, b, out, bias, sizes = product.a, product.b, product.out, product.bias, product.sizes
    shape = b.shape if product.form is Form.ROWS else out.shape if sizes else (a.shape, b.shape)
    return (
        backend, call.device, product.form, product.tf32, not product.beta, not product.length,
        shape, a.strides, b.strides, out.strides,
        a.dtype, b.dtype, out.dtype, a.pointer & 15, b.pointer & 15, out.pointer & 15,
        bias and (bias.dtype, bias.pointer & 15, bias.strides), product.are_offsets,
        sizes and (sizes.dtype, sizes.pointer & 7, sizes.strides, sizes.device),
    )  # fmt: skip


def _skip(products: list[Product], stream: object) -> None:
    """The launch for results without elements."""


def _prepare(call: Call, backend: object) -> list[Route]:
    """For every length at once, so that no later one has to wait for a compiler."""
    device = device_of(call)
    name, _, short_length = choose(call.products, device, backend)
    if all(0 in product.out.shape for product in call.products):
        return [Route(_skip)]
    if device is None:
        return [Route(cpu.run)]
    with driver.context(device.index):
        routes = [Route(GPU_BACKENDS[name].prepare(call.products, device), short_length + 1)]
        if short_length >= 0:
            routes.append(Route(portable.prepare(call.products, device), 0, short_length))
        return routes


def _finish(call: Call, launch: Launch) -> None:
    for library, view in call.outputs:
        library.mark_written(view)
    call.library.run(call, launch)


def run_ragged(call: Call, backend: object) -> Route:
    key = _key(call, backend) if isinstance(backend, str) else None
    routes = _routes.get(key)
    if routes is None:
        if len(_routes) >= _MAX_ROUTES:
            _routes.clear()
        routes = _routes[key] = _prepare(call, backend)
    route = routes[call.products[0].length < routes[0].shortest]
    _finish(call, route.launch)
    return route


def run_list(call: Call, backend: object) -> None:
    _finish(call, _prepare(call, backend)[0].launch)
