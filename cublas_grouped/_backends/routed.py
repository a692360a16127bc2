"""Says which backend fuses what into a product whose rows pick their matrix.

It may apply a layer's activation, add an adapter's term, read its rows through their sorted order,
or need no order.
"""

from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from .._core.activation import Activation
from .._core.dtypes import DType
from .._core.problem import Form, Product, View
from .._cuda.device import Device
from . import select
from .common import FusedMethod, Launch
from .common.ragged_launch import RaggedLaunch, epilogue_copies, suits_epilogue
from .common.sorting import FEW_SLOTS
from .cpu import picked_rows
from .hopper import fp8
from .portable import few_rows
from .portable import ragged as portable


def _fusing(name: str) -> FusedMethod:
    method = select.GPU_BACKENDS[name].fused
    assert method is not None
    return method


def prepare_fused(name: str, product: Product, device: Device) -> RaggedLaunch:
    """Returns that backend's launch of a product with other work fused into it."""
    return _fusing(name).prepare(product, device)  # type: ignore[no-any-return]


# ---- Layers


class Fp8Rows(Enum):
    """Says how a fused layer treats its rows under `precision="fp8"`, in the words of `explain`."""

    QUANTIZED = "quantized"  # they are multiplied as e4m3, and the activated ones are left so
    ROUNDED = "rounded"  # to e4m3, but they keep their own type


class Fusion(NamedTuple):
    """Says what a backend does in a layer's first product, besides multiplying."""

    backend: str = ""
    most_slots: float = -1  # for which it applies the activation
    gathers: bool = False  # it reads the tokens themselves, once the slots are many
    fp8_rows: Fp8Rows | None = None  # how they come, if the pass that sorts them also rounds them


def for_layer(
    up: Product, down: Product, activation: Activation, device: Device, backend: str
) -> Fusion:
    """Returns what is fused into the first of a layer's two products.

    If that has a `low_rank` term, the activation cannot be fused without it.
    """
    if fp8.activates(up, activation) and all(_is_fp8_alone(x, device, backend) for x in (up, down)):
        return Fusion("hopper", float("inf"), fp8_rows=Fp8Rows.QUANTIZED)
    if up.is_fp8 and not (up.low_rank or _has_fp8_arithmetic(up, device, backend)):
        plain = for_layer(replace(up, is_fp8=False), down, activation, device, backend)
        rounding = Fusion(plain.backend, plain.most_slots, fp8_rows=Fp8Rows.ROUNDED)
        return rounding if plain.most_slots == float("inf") else Fusion()
    if up.low_rank and not adding_backend(replace(up, activation=activation), device, backend):
        return Fusion()
    name, most_slots = select.for_ragged(up, device, backend).of_own_kernels()
    if most_slots < 0 or not (method := _fusing(name)).activates(up, activation):
        return Fusion()
    gathering = replace(up, gathered="a", activation=activation)
    gathers = method.pays_to_gather(Form.ROWS, up.b.shape[2]) and method.gathers(gathering)
    return Fusion(name, most_slots, gathers)


def _has_fp8_arithmetic(product: Product, device: Device, backend: str) -> bool:
    is_hopper = select.for_ragged(product, device, backend).backend == "hopper"
    return is_hopper and fp8.multiplies(product)


def _is_fp8_alone(product: Product, device: Device, backend: str) -> bool:
    """Returns whether one kernel with FP8 arithmetic runs the product, with no step after it."""
    is_last = not (epilogue_copies(product) or product.low_rank)
    return is_last and _has_fp8_arithmetic(product, device, backend)


def adding_backend(product: Product, device: Device, backend: str) -> str | None:
    """Returns the backend, if any, that adds the product's further terms in the same kernel.

    Those are its `low_rank` term, and that of a second stack.
    """
    name, most_slots = select.for_ragged(product, device, backend).of_own_kernels()
    return name if most_slots == float("inf") and _fusing(name).adds_terms(product) else None


def is_always_activated(up: Product, activation: Activation) -> bool:
    """Returns whether our kernels apply the activation on every GPU, if all arrays are dense."""
    is_plain = up.operand.size == 2 and not (up.is_fp8 or up.low_rank) and up.a.shape[1] % 8 == 0
    return is_plain and suits_epilogue(up, activation)


def gathering_backend(product: Product, h_columns: int, device: Device, backend: str) -> str | None:
    """Returns the backend that reads the `gathered` operand of a plain product, if that pays."""
    if select.for_ragged(product, device, backend).at(FEW_SLOTS) != "hopper":
        return None
    method = _fusing("hopper")
    return (
        "hopper" if method.pays_to_gather(Form.K, h_columns) and method.gathers(product) else None
    )


# ---- gather_matmul


class InPlace(NamedTuple):
    """Says for how many rows at most `gather_matmul` needs no sorted copy of them."""

    most_unsorted: float = -1  # are multiplied as they lie, one by one
    most_ordered: float = -1  # are read and written through their sorted order
    backend: str = "portable"


def for_picked_rows(product: Product, device: Device, backend: str) -> InPlace:
    """Returns how far the product's rows, which are contiguous, can stay where they are."""
    if product.form is not Form.ROWS or not product.has_sums:
        return InPlace()
    may_skip_sort = select.allows_portable(device, backend)
    name, most_rows = select.for_ragged(product, device, backend).of_own_kernels()
    may_follow_order = (
        name == "portable"
        and not (product.quantization or portable.copies(product))
        and portable.readings(product)[0].k_major
    )
    return InPlace(
        few_rows.most_rows(product, device) if may_skip_sort else -1,
        most_rows if may_follow_order else -1,
    )


def prepare_unsorted(product: Product, ids: DType, device: Device) -> Launch:
    """Returns the launch for a few rows, which takes the address of their ids in place of sizes."""
    return few_rows.FewRows(product, device, ids).launch


def prepare_on_host(product: Product, ids: View) -> Launch:
    """Returns the `cpu` backend's launch, which takes the address of the ids in place of sizes."""
    return picked_rows.prepare(product, ids)
