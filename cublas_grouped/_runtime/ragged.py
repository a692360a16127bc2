"""The plan of a ragged product: keyed on what picks the code, and run with what varies."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._arguments import sizes
from .._arrays.library import Call
from .._backends import select
from .._backends.common import Launch
from .._backends.common.sizes import prepare_check
from .._core.problem import Form, Product
from .._core.spec import TRANSPOSE, Spec
from .._cuda.device import Device
from .checked import CheckedCall, Input, Output
from .planning import Description, Launches, LaunchPlan, launches_of

# A launch takes a, b, out, the bias, the sizes and the group offset. A call has `out` last.
LAUNCH_ORDER, _TRANSPOSED_ORDER = (0, 1, 5, 2, 3, 4), (1, 0, 5, 2, 3, 4)


def key_of(product: Product, backend: str) -> object:
    """Returns all that a choice or a launch may depend on. The ragged length is no part of it."""
    a, b, out, bias, sizes = product.a, product.b, product.out, product.bias, product.sizes
    shape = b.shape if product.form is Form.ROWS else out.shape if sizes else (a.shape, b.shape)
    offset = product.group_offset
    return (
        backend, a.device, product.form, product.arithmetic,
        shape, not product.beta, not product.length,
        a.strides, b.strides, out.strides, a.conjugated, b.conjugated, out.conjugated,
        a.dtype, b.dtype, out.dtype, a.pointer & 15, b.pointer & 15, out.pointer & 15,
        bias and (bias.dtype, bias.pointer & 15, bias.strides, bias.conjugated),
        sizes and (sizes.dtype, sizes.pointer & 7, sizes.shape, sizes.strides, sizes.device),
        offset and (offset.dtype, offset.shape, offset.strides, offset.device),
        product.encoding, product.nesting, product.quantization, product.is_b_transposed,
        product.is_fp8, not product.scaled, product.reports_bad_sizes, product.has_settled_sizes,
    )  # fmt: skip


class RaggedPlan(LaunchPlan):
    """Holds the backends of one product. Its description calls the operands by the `names`."""

    def __init__(
        self, product: Product, backend: str, device: Device | None, names: Sequence[str] = "ab"
    ) -> None:
        self.product, self._backend, self._device = product, backend, device
        self._names = dict(zip("ab", names, strict=True))
        self._choice = select.for_ragged(product, device, backend)

    def backends(self, length: int) -> set[str]:
        return {self._choice.at(length)}

    def prepare(self) -> Launches:
        choice = self._choice
        built = {name: self._launch_of(name) for name in {choice.at(0), choice.backend}}
        return Launches(choice.short_length, built[choice.at(0)], built[choice.backend])

    def shared_launches(self) -> Launches:
        """Returns its launches through the cache, for a plan that has this product among others."""
        return launches_of(key_of(self.product, self._backend), lambda _: self, self._device)

    def _launch_of(self, name: str) -> Launch:
        product, device = self.product, self._device
        if 0 not in product.out.shape:
            return select.prepare_ragged(name, product, device)
        if device and product.reports_bad_sizes:
            return prepare_check(product, device)
        return lambda *_: None

    def describe(self, length: int) -> Description:
        product, device, name = self.product, self._device, self._choice.at(length)
        refused = select.refused([product], device)
        if 0 in product.out.shape:
            return Description(name, refused)
        if device is None:
            return Description(name, refused, self._copies_on_host())

        needed = select.method(name, product).copies(product)
        roles = [(product.name_of(copy.role), copy.reason) for copy in needed]
        copies = [f"{self._names.get(role, role)} {reason}" for role, reason in roles]
        calls, reads_back = list[str](), False
        if name == "cublas":
            calls, reads_back = select.cublas_description(product, device)
        traced = replace(product, sizes=product.sizes and product.sizes.at(0, device.index))
        if_traced = frozenset(RaggedPlan(traced, self._backend, device).backends(length))
        return Description(name, refused, copies, reads_back, (), calls, if_traced)

    def _copies_on_host(self) -> list[str]:
        product, copies = self.product, []
        if product.is_fp8:
            change = "dequantized" if product.scaled else "rounded to e4m3"
            copies.append(f"{self._names['a']} is {change}")
        if product.quantization:
            weights = self._names["b"]
            copies.append(f"{weights} is dequantized to {product.operand}, a group at a time")
        return copies


def sizes_input(product: Product, spec: Spec, given_sizes: Any) -> Input | None:
    """Returns how a launch takes the product's sizes. Those from the host come as bytes."""
    if (view := product.sizes) is None:
        return None
    if product.has_sizes_on_gpu:
        return Input(view.pointer, alignment=view.dtype.size)
    reader = sizes.quick_reader(given_sizes, product.groups, spec.encoding)
    return Input(view.array.tobytes(), read_on_host=reader)


def checked_call(call: Call, product: Product, spec: Spec, given_sizes: Any) -> CheckedCall:
    """Describes a ragged product, whose inputs are a, b, the bias, the sizes and a group offset."""
    length, a, b, out, bias, _, group_offset, alpha, beta = product.arguments()
    shape, axis_of_a, axis_of_b = product.out.shape, None, None
    if product.is_transposed:  # whose result's strides change with its length, and so its plan too
        a, b, shape = b, a, shape[::-1]
    elif product.form is Form.ROWS:
        axis_of_a = spec.op_a & TRANSPOSE
    elif product.form is Form.K:
        axis_of_a, axis_of_b = 1 - (spec.op_a & TRANSPOSE), spec.op_b & TRANSPOSE

    of_sizes = sizes_input(product, spec, given_sizes)
    of_bias = Input(bias, alignment=product.bias.dtype.size) if product.bias else None
    of_offset = Input(group_offset) if product.group_offset else None

    has_ragged_rows = product.form is Form.ROWS and not product.is_transposed
    address = None if product.out.array is None else out
    return CheckedCall(
        call,
        key_of(product, spec.backend),
        partial(RaggedPlan, product, spec.backend),
        length,
        [Input(a, axis_of_a), Input(b, axis_of_b), of_bias, of_sizes, of_offset],
        [Output(shape, product.out.dtype, has_ragged_rows, address)],
        (alpha, beta),
        _TRANSPOSED_ORDER if product.is_transposed else LAUNCH_ORDER,
        product.arithmetic,
        spec.precision,
        is_repeatable=not product.nesting,
    )
