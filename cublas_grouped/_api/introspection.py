"""The public functions that describe a call or a device, and compute nothing."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from .._arguments import blocks, list_arrays, lists, options, ragged, vectors
from .._arrays.library import Call
from .._backends import select
from .._core.pairs import OUT, ROLE_NAMES
from .._core.problem import HOST
from .._core.spec import BACKENDS
from .._cuda import install
from .._cuda.device import current_device, device_count, probe
from .._frameworks import binding_for
from . import products
from .quantized import QuantizedWeights

_LIST_NAMES = dict(zip(("a", "b", "out", "bias"), ROLE_NAMES, strict=True))


@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str
    refused: dict[str, str]
    copies: list[str]
    syncs: bool
    _helpers: tuple[str, ...] = ()  # other backends that get some pairs of a list

    def __repr__(self) -> str:
        lines = [f"backend: {self.backend}", *(f"also:    {text}" for text in self._helpers)]
        lines += [f"syncs:   {'yes' if self.syncs else 'no'}"]
        lines += [f"copies:  {copy}" for copy in self.copies or ["none"]]
        lines += [f"refused: {name}: {reason}" for name, reason in self.refused.items()]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says how `function(*args, **kwargs)` would run, or raises what it would raise.

    Returns:
        An object with `backend` (its name), `refused` (each refusing backend's reason), `copies`
        (a description of each operand copy) and `syncs` (whether the host would wait for the GPU).
    """
    if not any(
        function is ours for ours in (products.grouped_gemm, products.ragged_matmul, products.plan)
    ):
        raise TypeError(
            f"function is {function!r}, but must be grouped_gemm, plan or ragged_matmul."
        )
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    if function is products.ragged_matmul:
        return _explain_ragged(**arguments)
    given = [arguments.pop(name) for name in ("A_list", "B_list", "out", "bias")]
    return _explain_list(given, tuple(arguments.values()), function is products.plan)


def _as_run(given: list[Any], out_dtype: Any) -> list[Any]:
    """The matrices, or their lists, as a framework would pass them on."""
    arrays = [x for some in given for x in list_arrays.arrays_in(some)]
    if given[OUT] is not None or not (binding := binding_for(arrays)):
        return given
    result = options.result_type(out_dtype)
    stand_in = partial(binding.stand_in, out_dtype=result and result.name)

    def replaced(x: Any) -> Any:
        if isinstance(x, blocks.Blocks):
            return blocks.like(x, stand_in(x.buffer))
        return list(map(stand_in, x)) if isinstance(x, list) else stand_in(x)

    return list(map(replaced, given))


def _explain_ragged(a: Any, b: Any, out: Any, bias: Any, beta: Any, **rest: Any) -> Explanation:
    b, layout = (b._memory, b._layout) if isinstance(b, QuantizedWeights) else (b, None)
    spec = ragged.specify(**rest, quantization=layout)
    a, b, _, bias = _as_run([a, b, out, bias], spec.out_dtype)
    sizes = rest["offsets"] if rest["group_sizes"] is None else rest["group_sizes"]
    call, product = ragged.parse((a, b, bias, sizes, None), spec, out, beta)
    name = select.for_ragged(product, call.gpu(), spec.backend).at(product.length)
    refused = select.refused([product], call.gpu())
    if 0 in product.out.shape:
        return Explanation(name, refused, [], False)
    if call.device == HOST:
        copies = [f"b is dequantized to {product.operand}, a group at a time"] if layout else []
        return Explanation(name, refused, copies, False)
    method = select.method(name, product)
    copies = [f"{product.name_of(copy.role)} {copy.reason}" for copy in method.copies(product)]
    reads_back = method.READS_SIZES_BACK and product.has_sizes_on_gpu
    return Explanation(name, refused, copies, reads_back or _waits_for_foreign(call))


def _explain_list(given: list[Any], settings: tuple[Any, ...], is_plan: bool) -> Explanation:
    given, _ = vectors.as_matrices(list_arrays.gather(given), *settings[2:4])
    listing = lists.parse(given if is_plan else _as_run(given, settings[4]), settings, is_plan)
    device, (by_types, _), requested = listing.call.gpu(), lists.check(listing), settings[-1]
    parts = select.for_list(by_types, device, requested, is_plan)
    refused = select.refused(by_types, device)
    names = BACKENDS if requested == "auto" else [requested]
    name = next((name for name in names if name not in refused), names[0])
    if device is None or not parts:
        return Explanation(name, refused, [], False)
    name, _ = max(parts, key=lambda part: part[1].totals[1])
    copies = [
        f"{_LIST_NAMES[copy.role]}[{position}] {copy.reason}"
        for backend, pairs in parts
        for position, copy in select.GPU_BACKENDS[backend].lists.copies(pairs, listing.values)
    ]
    helpers = [
        f"{backend}, for {len(pairs)} of the pairs" for backend, pairs in parts if backend != name
    ]
    return Explanation(name, refused, copies, _waits_for_foreign(listing.call), tuple(helpers))


def _waits_for_foreign(call: Call) -> bool:
    return any(not library.has_stream for library, _ in call.foreign)


@dataclass(frozen=True)
class Capabilities:
    compute_capability: tuple[int, int] | None
    cublas_version: tuple[int, ...] | None
    backends: tuple[str, ...]


def capabilities(device: Any = None) -> Capabilities:
    """What a device offers. The GPU is asked once.

    Args:
        device: A GPU's number, "cpu", "cuda:1", or a device of CuPy, PyTorch or JAX. None is the
            current GPU, or the CPU if there is no usable one.

    Returns:
        An object with `compute_capability` and `cublas_version`, which are tuples or None, and
        `backends`, the names of those that can run.
    """
    return _capabilities(_device_index(device))


@cache
def _capabilities(index: int) -> Capabilities:
    if index == HOST:
        return Capabilities(None, None, ("cpu",))
    if index >= device_count():
        raise ValueError(f"device is GPU {index}, but there are only {device_count()}.")
    device = probe(index)
    usable = [
        name
        for name, backend in select.GPU_BACKENDS.items()
        if not backend.unavailable_reason(device)
    ]
    return Capabilities(device.compute_capability, device.cublas().version, (*usable, "cpu"))


def _device_index(device: Any) -> int:
    if device is None:
        return HOST if install.driver().error else current_device()
    kind, _, number = str(device).partition(":")  # as PyTorch and JAX print theirs
    if getattr(device, "platform", kind) == "cpu":
        return HOST
    if kind == "cuda" and (number.isdecimal() or not number):
        return getattr(device, "local_hardware_id", int(number) if number else current_device())
    try:
        index = operator.index(getattr(device, "id", device))
    except TypeError:
        index = -1
    if index < 0:
        raise ValueError(f'device is {device!r}, but must be a GPU\'s number, "cuda:N" or "cpu".')
    return index
