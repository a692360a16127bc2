"""Chooses a backend for a call, keeps the prepared launch, and runs it."""

from ._arrays.library import Call, Launch
from ._backends import GpuBackend, cpu, cublas, hopper
from ._cuda import driver
from ._cuda.device import Device, probe
from ._errors import BackendError
from ._problem import HOST, Product

GPU_BACKENDS: dict[str, GpuBackend] = {"hopper": hopper, "cublas": cublas}  # the faster first
NAMES = ("hopper", "portable", "cublas", "cpu")

_MAX_LAUNCHES = 1024
_launches: dict[object, Launch] = {}


def refusal(name: str, products: list[Product], device: Device | None) -> str | None:
    """`device` is None for the host."""
    if name == "cpu":
        return None if device is None else "the arrays are on a GPU"
    if device is None:
        return "the arrays are on the host"
    if name not in GPU_BACKENDS:
        return "this release does not have it"
    return GPU_BACKENDS[name].fault(device) or GPU_BACKENDS[name].refusal(products, device)


def choose(
    products: list[Product], device: Device | None, backend: object
) -> tuple[str, dict[str, str]]:
    """The backend's name, and the reasons of all that refuse."""
    if not (isinstance(backend, str) and backend in ("auto", *NAMES)):
        raise ValueError(f'backend is {backend!r}, but must be "auto" or one of {NAMES}.')
    reasons = {name: reason for name in NAMES if (reason := refusal(name, products, device))}
    candidates = NAMES if backend == "auto" else (backend,)
    for name in candidates:
        if name not in reasons or not products:
            return name, reasons
    lines = "".join(f"\n  {name}: {reasons[name]}" for name in candidates)
    raise BackendError(f"backend={backend!r} cannot run this call.{lines}")


def device_of(call: Call) -> Device | None:
    return None if call.device == HOST else probe(call.device)


def _key(call: Call, backend: object) -> object:
    """All that a choice or a launch may depend on. Not the ragged length, which keeps changing."""
    product = call.products[0]
    a, b, out, bias, sizes = product.a, product.b, product.out, product.bias, product.sizes
    return (
        backend, call.device, b.shape, a.strides, b.strides, out.strides,
        a.dtype, b.dtype, out.dtype, a.pointer & 15, b.pointer & 15, out.pointer & 15,
        not product.beta, bias and (bias.dtype, bias.pointer & 15, bias.strides), not a.shape[0],
        sizes and (sizes.dtype, sizes.pointer & 7, sizes.strides), product.are_offsets,
    )  # fmt: skip


def _skip(products: list[Product], stream: object) -> None:
    """The launch for results without elements."""


def _prepare(call: Call, backend: object) -> Launch:
    device = device_of(call)
    name, _ = choose(call.products, device, backend)
    if all(0 in product.out.shape for product in call.products):
        return _skip
    if device is None:
        return cpu.run
    with driver.context(device.index):
        return GPU_BACKENDS[name].prepare(call.products, device)


def _finish(call: Call, launch: Launch) -> None:
    for library, view in call.outputs:
        library.mark_written(view)
    call.library.run(call, launch)


def run_ragged(call: Call, backend: object) -> Launch:
    key = _key(call, backend) if isinstance(backend, str) else None
    launch = _launches.get(key)
    if launch is None:
        if len(_launches) >= _MAX_LAUNCHES:
            _launches.clear()
        launch = _launches[key] = _prepare(call, backend)
    _finish(call, launch)
    return launch


def run_list(call: Call, backend: object) -> None:
    _finish(call, _prepare(call, backend))
