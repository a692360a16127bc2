"""The plan of `gather_matmul` and its gradients: a ragged product on rows that it sorts first."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._arguments.gather import GatherArrays, Gathering
from .._arrays.library import Call
from .._backends import routed
from .._backends.common import Launch
from .._backends.common.blend import Copier
from .._backends.common.passes import Routed, Spread
from .._backends.common.sorting import Sort
from .._core.problem import Form, View
from .._core.spec import Spec
from .._cuda.device import Device
from .._cuda.stream import Stream
from . import ragged
from .arena import INDICES, SORT_WORKSPACE, Arena, Buffer, offsets_of
from .checked import CheckedCall, Input, Output, dense_input
from .planning import Description, Launches, LaunchPlan, Temporaries

_LAUNCH_ORDER = 0, 1, 4, 2, 3, 5  # as a ragged product's, with a null for its group offset


class _Scratch(NamedTuple):
    """Holds the temporaries of one call."""

    a: Any  # sorted
    other: Any  # the sorted results, or with a ragged k the sorted `b`
    dense_out: Any  # in place of an `out` that has other strides
    order: Any
    places: Any
    offsets: Any
    workspace: Any


def _row_bytes(gathering: Gathering) -> tuple[int, int]:
    """Returns the length of a row of `a`, and of the other array that has one for each id."""
    product = gathering.product
    if product.form is Form.K:
        a, other = product.a.transposed(), product.b
    else:
        a, other = product.a, product.out
    return a.shape[1] * a.dtype.size, other.shape[1] * other.dtype.size


def _arena(gathering: Gathering, has_copies: bool) -> Arena[_Scratch]:
    a_bytes, other_bytes = _row_bytes(gathering)
    a, other = (Buffer(nbytes * has_copies) for nbytes in (a_bytes, other_bytes))
    dense_out = Buffer(other_bytes if gathering.strided_out else 0)
    offsets = offsets_of(gathering.product.groups)
    return Arena(_Scratch(a, other, dense_out, INDICES, INDICES, offsets, SORT_WORKSPACE))


class GatherPlan(LaunchPlan):
    """Leaves the rows in place if a backend can take them so, and else multiplies sorted copies."""

    def __init__(self, gathering: Gathering, backend: str, device: Device | None) -> None:
        self._gathering, self._device, product = gathering, device, gathering.product
        self._sorted = ragged.RaggedPlan(product, backend, device)
        self._in_place = routed.InPlace()
        if device and not gathering.strided_out:
            self._in_place = routed.for_picked_rows(product, device, backend)

    def _is_in_place(self, length: int) -> bool:
        return length <= max(self._in_place.most_unsorted, self._in_place.most_ordered)

    def backends(self, length: int) -> set[str]:
        if self._is_in_place(length):
            return {self._in_place.backend}
        return self._sorted.backends(length)

    def describe(self, length: int) -> Description:
        product = self._sorted.describe(length)
        if self._is_in_place(length):
            copies = [] if length <= self._in_place.most_unsorted else ["the ids are sorted"]
            name = self._in_place.backend
            return Description(name, product.refused, copies, traced_backends=frozenset([name]))
        copies = [
            "a is sorted by its ids",
            *product.copies,
            "the result is put back in their order",
        ]
        if self._gathering.strided_out:
            copies.append("out is written through a copy, as it is not contiguous")
        return replace(product, copies=copies)

    def prepare(self) -> Launches:
        (product, ids, _), device, in_place = self._gathering, self._device, self._in_place
        if 0 in product.out.shape:
            return Launches.always(lambda *_: None)
        if device is None:
            return Launches.always(routed.prepare_on_host(product, ids))
        sorting = self._prepare_sorting(device)
        if in_place.most_unsorted <= 0:
            return Launches.always(sorting)
        unsorted = routed.prepare_unsorted(product, ids.dtype, device)
        return Launches(in_place.most_unsorted, unsorted, sorting)

    def _prepare_sorting(self, device: Device) -> Launch:
        """Returns the launch for more rows than can do without a sort."""
        gathering, most_ordered = self._gathering, self._in_place.most_ordered
        product, (a_bytes, other_bytes) = gathering.product, _row_bytes(gathering)
        has_ragged_k, reads_out = product.form is Form.K, bool(product.beta)
        sort = Sort(device, gathering.ids.dtype, product.groups, a_bytes)
        arenas = {has_copies: _arena(gathering, has_copies) for has_copies in (False, True)}
        if most_ordered >= 0:
            ordered = replace(product, gathered="a")
            through_order = routed.prepare_fused(self._in_place.backend, ordered, device)
        if most_ordered < math.inf:
            on_copies, spread = self._sorted.shared_launches(), Spread(device, other_bytes)
        copy_in, copy_out = _copiers(gathering.strided_out, product.out, device)

        def launch(length: int, a: int, b: int, out: int, bias: int, ids: int, *rest: Any) -> None:
            stream: Stream = rest[-1]
            has_copies = length > most_ordered
            _memory, scratch = arenas[has_copies].borrow(stream, length)
            routing = Routed(scratch.order, scratch.places, scratch.offsets)
            others = bias, routing.offsets, *rest

            sorted_a = scratch.a if has_copies else 0
            sort.launch(stream, ids, 0, length, routing, scratch.workspace, a, 1, sorted_a)
            if not has_copies:
                return through_order.fused(routing.order, 0, None, length, a, b, out, *others)
            multiply = on_copies.for_length(length)
            if has_ragged_k:
                if length:
                    spread.launch(stream, b, routing.places, length, 1, scratch.other)
                return multiply(length, sorted_a, scratch.other, out, *others)

            dense_out = scratch.dense_out if copy_out else out
            if reads_out:
                if copy_in:
                    copy_in.launch(length, dense_out, out, stream.handle)
                spread.launch(stream, dense_out, routing.places, length, 1, scratch.other)
            multiply(length, sorted_a, b, scratch.other, *others)
            spread.launch(stream, scratch.other, routing.order, length, 1, dense_out)
            if copy_out:
                copy_out.launch(length, out, dense_out, stream.handle)

        return launch


def _copiers(
    strided: View | None, dense: View, device: Device
) -> tuple[Copier, Copier] | tuple[None, None]:
    """Returns what copies a strided `out` to a contiguous one, and what copies that back."""
    if strided is None:
        return None, None
    return Copier(dense, strided, 0, device), Copier(strided, dense, 0, device)


def checked_call(
    call: Call, gathering: Gathering, views: GatherArrays, out: View | None, spec: Spec
) -> CheckedCall:
    """Describes a call whose inputs are a, b, the bias and the ids. The views are the caller's."""
    (product, ids, strided), (a, b, bias, _) = gathering, views
    has_ragged_k = product.form is Form.K
    layouts = [(x.strides, x.pointer & 15, x.conjugated) for x in (ids, strided) if x]
    inputs = [
        dense_input(a),
        dense_input(b) if has_ragged_k else Input(b.pointer),
        bias and Input(bias.pointer, alignment=bias.dtype.size),
        dense_input(views.ids),
    ]
    address = out.pointer if out else None
    result = Output(product.out.shape, product.out.dtype, not has_ragged_k, address)
    return CheckedCall(
        call,
        (GatherPlan, ids.dtype, *layouts, ragged.key_of(product, spec.backend)),
        partial(GatherPlan, gathering, spec.backend),
        product.length,
        inputs,
        [result, None],
        (product.alpha, product.beta),
        _LAUNCH_ORDER,
        product.arithmetic,
        spec.precision,
        shortest=1,
        temporaries=lambda: Temporaries(_arena(gathering, has_copies=True), [product]),
    )
