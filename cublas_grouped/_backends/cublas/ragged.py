"""Ragged products on cuBLAS."""

import struct
from collections import defaultdict
from ctypes import c_uint64
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from ..._core.dtypes import BFLOAT16, COMPLEX, FLOAT32, FLOAT64, DType
from ..._core.errors import BackendError
from ..._core.problem import Form, Product, View
from ..._cuda import cublas
from ..._cuda.cublas import GroupedCall, Shape, Types
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..common import Copy, Launch, blend, launch_of, staging
from ..common.blend import Blend
from . import group_pointers
from .group_pointers import Walk

READS_SIZES_BACK = True


class Gemm(NamedTuple):
    types: Types
    shape: Shape
    pointers: tuple[int, ...]  # A, B and C

    def has_sums(self) -> bool:
        return 0 not in (self.shape.m, self.shape.n, self.shape.k)

    def is_groupable(self) -> bool:
        operand, result = self.types.operand, self.types.result
        has_type = operand is result and operand not in COMPLEX
        return has_type and cublas.is_aligned_for_grouping(self.shape, operand.size, *self.pointers)

    def is_faster_alone(self, count: int) -> bool:
        """The grouped call saves about 10 µs of host time for each of `count` products.

        But it takes as long to start as three launches, never splits k, and its kernels run at half
        the ordinary ones' rate or less. The limits are where a product loses what it saved.
        """
        shape, size = self.shape, self.types.operand.size
        if count <= 3 or shape.k >= 1024 * count:
            return True
        if self.types.operand is FLOAT64:
            limit = 0.5e9
        elif size == 2 and (shape.lda | shape.ldb | shape.ldc) % 8:
            limit = 0.15e9
        else:
            limit = 3e9 if self.types.arithmetic.has_wgmma else 2e9
        return 2 * shape.m * shape.n * shape.k >= limit


def unsupported_type(operand: DType, device: Device) -> str | None:
    if device.compute_capability < (8, 0) and operand is BFLOAT16:
        return "bfloat16 needs compute capability 8.0 or later"
    return None


def unsupported_reason(product: Product, device: Device) -> str | None:
    if product.nesting:
        return "it takes neither a batch of ragged products nor a group offset"
    return unsupported_type(product.operand, device)


def copies(product: Product) -> list[Copy]:
    out = product.out
    if 0 in out.shape:
        return []
    needed = staging.operand_copies(product)
    if out.dtype.size == 2 and (product.bias or product.beta):
        reason = "is summed in float32, since cuBLAS may round to 16 bits before it adds"
        needed.append(Copy("out", FLOAT32, reason))
    elif out.conjugated:
        needed.append(Copy("out", out.dtype, "is conjugated, which cuBLAS cannot write"))
    else:
        needed += staging.layout_copy("out", out, out.dtype)

    copied = [copy.role for copy in needed]
    for role, view in ("a", product.a), ("b", product.b):
        if view.conjugated and product.has_sums and role not in copied:
            by_column = "out" not in copied and _layout(out)[0]
            if _layout(view)[0] == by_column:
                reason = "is conjugated, which cuBLAS does only together with a transpose"
                needed.append(Copy(role, view.dtype, reason))
    return needed


def prepare(product: Product, device: Device) -> Launch:
    return launch_of(product, _run)


def _run(product: Product, stream: Stream) -> None:
    if product.has_sizes_on_gpu and stream.is_capturing():
        raise BackendError(
            "The cublas backend has to read sizes on the GPU back, which a CUDA graph cannot "
            "capture. Pass sizes on the host; explain() says why no other backend took the call."
        )
    staging.run(product, copies(product), stream, _run_ragged)


def _run_ragged(product: Product, stream: Stream) -> None:
    walks = _walks(product)
    gemm, transposed = None, False
    if product.has_sums:
        gemm, transposed = _describe(product.group(0, 0, product.length))
    if transposed:
        walks[:2] = walks[1], walks[0]
    if product.has_sizes_on_gpu:
        table, offsets = group_pointers.build(product, walks, stream)
    else:
        table, offsets = None, product.host_offsets()[0]

    groups = product.group_range or range(product.groups)
    spans = list(enumerate(pairwise(offsets[groups.start : groups.stop + 1])))
    parts = (
        [product.outside(0, offsets[0]), product.outside(offsets[-1], product.length)]
        if product.form is Form.ROWS and groups.start == 0
        else []
    )
    all_need_it = _needs_prefill(product)
    if all_need_it or product.form is Form.K:
        parts += [product.group(g, *span) for g, span in spans if all_need_it or span[0] == span[1]]
    _prefill(parts, stream)
    if gemm:
        axis = "k" if product.form is Form.K else "n" if transposed else "m"
        gemms = [
            Gemm(
                gemm.types,
                gemm.shape._replace(**{axis: stop - start}) if product.sizes else gemm.shape,
                tuple([walk.at(group, start) for walk in walks]),
            )
            for group, (start, stop) in spans
        ]
        multiply(gemms, stream, None if product.group_range else table)


def _walks(product: Product) -> list[Walk]:
    """Of `a`, `b` and `out`. Each either has an axis of groups or is cut by them."""
    a = product.a.transposed() if product.form is Form.K else product.a
    return [
        Walk(view.pointer, view.strides[0], 0)
        if len(view.shape) == 3
        else Walk(view.pointer, 0, view.strides[0])
        for view in (a, product.b, product.out)
    ]


def _needs_prefill(product: Product) -> bool:
    return product.bias is not None or product.a.shape[-1] == 0


def _prefill(products: list[Product], stream: Stream) -> None:
    """Writes `beta * out + bias` first, where cuBLAS would not."""
    blends = [
        Blend(p.out, p.bias and p.bias.repeated(p.out.shape[0]), p.beta)
        for p in products
        if _needs_prefill(p)
    ]
    blend.run(blends, stream)


def _layout(view: View) -> tuple[bool, int]:
    layout = staging.leading_dimension(view)
    if layout is None:
        raise BackendError(f"cuBLAS cannot index a matrix of shape {view.shape} with 32 bits.")
    return layout


class Stored(NamedTuple):
    """How a matrix lies in memory, in the terms of BLAS."""

    pointer: int
    is_by_column: bool
    leading_dimension: int
    is_conjugated: bool


def _operation(operand: Stored, out: Stored) -> int:
    if operand.is_by_column == out.is_by_column:
        return cublas.AS_STORED
    return cublas.ADJOINT if operand.is_conjugated else cublas.TRANSPOSED


def gemm_of(
    types: Types,
    a: Stored,
    b: Stored,
    out: Stored,
    extents: tuple[int, int, int],
    *factors: complex,
) -> Gemm:
    """Returns a product in cuBLAS's terms, in which one with a row-major `out` is transposed.

    The `extents` are m, n and k, and the `factors` alpha and beta.
    """
    m, n, k = extents
    if not out.is_by_column:
        a, b, m, n = b, a, n, m
    leading = a.leading_dimension, b.leading_dimension, out.leading_dimension
    shape = Shape(_operation(a, out), _operation(b, out), m, n, k, *leading, *factors)
    return Gemm(types, shape, (a.pointer, b.pointer, out.pointer))


def _describe(product: Product) -> tuple[Gemm, bool]:
    """Returns the product in cuBLAS's terms, and whether it is transposed in those."""
    views = product.a, product.b, product.out
    a, b, out = (Stored(view.pointer, *_layout(view), view.conjugated) for view in views)
    (m, k), n = product.a.shape, product.b.shape[1]
    types, beta = (
        Types(product.arithmetic, product.out.dtype),
        1.0 if product.bias else product.beta,
    )
    return gemm_of(types, a, b, out, (m, n, k), product.alpha, beta), not out.is_by_column


def multiply(gemms: list[Gemm], stream: Stream, table: int | None = None) -> None:
    """`table`, if given, holds the pointers of `gemms` on the GPU already, in their order."""
    have_sums = [gemm.has_sums() for gemm in gemms]
    count = sum(have_sums)
    alone, together, placed = [], defaultdict(list), []
    for gemm, has_sums in zip(gemms, have_sums, strict=True):
        # Unless it has a place in a table, what goes alone anyway need not be looked at.
        is_alone = gemm.is_faster_alone(count)
        groupable = (table is not None or not is_alone) and gemm.is_groupable()
        table = table if groupable else None
        if has_sums:
            if groupable and not is_alone:
                together[gemm.types].append(gemm)
                placed.append(gemm.shape)
                continue
            alone.append(gemm)
        placed.append(gemm.shape._replace(n=0))  # keeps its place in the table, as an empty product

    calls = []
    for types, members in together.items():
        if table is None:
            members.sort(key=lambda gemm: gemm.shape)
            pointers = list(chain(*zip(*(gemm.pointers for gemm in members), strict=True)))
            shapes = [gemm.shape for gemm in members]
            address = stream.table(struct.pack(f"{len(pointers)}Q", *pointers))
        else:
            shapes, address = placed, c_uint64(table)
        alike = [(shape, len(list(equal))) for shape, equal in groupby(shapes)]
        calls.append((types, alike, address))

    grouped: list[GroupedCall] = []  # made by the first step, when the tables have addresses

    # In a capture cuBLAS has the graph allocate its workspace.
    nbytes = cublas.workspace_bytes(stream.device.compute_capability)
    workspace = 0 if stream.is_capturing() else stream.workspace(nbytes)

    def step(stream: Stream) -> None:
        if len(grouped) < len(calls):
            grouped[:] = [GroupedCall(types, groups, at.value) for types, groups, at in calls]
        with cublas.borrow_handle(stream.device.index, stream.handle, workspace, nbytes) as handle:
            for call in grouped:
                call.run(handle)
            for gemm in alone:
                cublas.gemm(handle, gemm.types, gemm.shape, *gemm.pointers)

    stream.enqueue(step)
