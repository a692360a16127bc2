"""The arguments of `gather_matmul`, and of the products that its gradients are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._arrays.library import Call
from .._core.dtypes import BY_NAME, name_of, named
from .._core.problem import HOST, Form, Product, View
from .._core.spec import CONJUGATE, TRANSPOSE, Spec
from .._quant.formats import Quantization
from . import companions, operands, overlap, ragged, routed


class GatherArrays(NamedTuple):
    """Holds the arrays of `gather_matmul`."""

    a: Any
    b: Any
    bias: Any
    ids: Any


class GatherOptions(NamedTuple):
    """Holds the options of `gather_matmul` but `out` and the scalars, as the caller has spelled
    them.
    """

    trans_b: Any = False
    out_dtype: Any = None
    precision: Any = None
    backend: Any = "auto"


def normalized(
    given: GatherArrays,
    ids_name: str,
    alpha: Any,
    options: GatherOptions,
    quantization: Quantization | None,
) -> tuple[GatherArrays, Spec]:
    """Returns the arrays in libraries that we can compute with, and the spec.

    Only shapes and types are read, so tracers pass. `parse` checks what this leaves.
    """
    trans_b, out_dtype, precision, backend = options
    spec = ragged.specify(
        None, (), alpha, False, trans_b, out_dtype, precision, backend, quantization
    )._replace(names=f"a b out bias {ids_name}", clamps=True)
    ragged.check_fp8(spec, "b")
    a = companions.computable(given.a, "a")
    b, bias = (
        companions.on_same_device(given.b, "b", a),
        routed.on_same_device_if_given(given.bias, "bias", a),
    )
    operands.check_rank(a, "a", 2)
    if name_of(a.dtype) not in BY_NAME:
        operands.check_type(named(name_of(a.dtype), a.dtype.itemsize), "a")
    routed.stack_shape(b, "b", spec)
    ids = companions.integers(given.ids, ids_name, a)
    routed.require_shape(ids, ids_name, a.shape[:1], "each row of a has one")
    return GatherArrays(a, b, bias, ids), spec


class Gathering(NamedTuple):
    """Describes a checked call to its plan, and keeps no array alive."""

    product: Product  # on a GPU, of the contiguous copies that a sort would make
    ids: View
    strided_out: View | None  # an `out` on a GPU that no pass could write in place


def parse(
    arrays: Sequence[Any], spec: Spec, out: Any, beta: Any
) -> tuple[Call, Gathering, GatherArrays, View | None]:
    """Checks a call, and returns it with the views of its arrays and of its `out`.

    If `b` is a matrix, it has a row for each id too, and the result has `spec.held` matrices.
    """
    given, ids_name = GatherArrays(*arrays), spec.names.split()[-1]
    call, a = operands.begin_with(given.a, "a")
    b, ids = operands.read(call, given.b, "b"), operands.read(call, given.ids, ids_name)
    bias = None if given.bias is None else operands.read(call, given.bias, "bias")
    out = None if out is None else operands.read(call, out, "out", is_output=True)
    has_ragged_k = len(b.shape) == 2
    operands.check_rank(a, "a", 2)
    if spec.op_a & TRANSPOSE != has_ragged_k or (has_ragged_k and spec.op_b & TRANSPOSE):
        raise ValueError(f"{ids_name} must have one entry for each stored row of a.")
    routed.require_integers(ids, ids_name)
    routed.require_shape(ids, ids_name, a.shape[:1], "each row of a has one")

    groups = max(spec.held, 0) if has_ragged_k else routed.stack_shape(b, "b", spec)[0]
    product = routed.sorted_product(call, groups, spec, a, b, bias, out, beta)
    if out:
        overlap.check([("out", out)], [(ids_name, ids)])
    strided_out = None
    if call.device != HOST:
        if out and (out.pointer % 16 or out.conjugated or not out.is_contiguous()):
            strided_out = out.at(out.pointer, call.device)
        product = _of_copies(call, product, a, b, spec)
    gathering = Gathering(product, ids.at(0, call.device), strided_out)
    return call, gathering, GatherArrays(a, b, bias, ids), out


def _of_copies(call: Call, product: Product, a: View, b: View, spec: Spec) -> Product:
    """Returns the product with a contiguous stand-in for each array that has a row for each id."""

    def copy_of(view: View, op: int) -> View:
        is_conjugated = bool(op & CONJUGATE) and view.dtype.name.startswith("complex")
        return replace(routed.temporary(call, view.shape, view.dtype), conjugated=is_conjugated)

    if product.form is Form.K:
        return replace(product, a=copy_of(a, spec.op_a).transposed(), b=copy_of(b, spec.op_b))
    return replace(product, a=copy_of(a, spec.op_a), out=copy_of(product.out, 0))
