"""Drop-ins for other libraries' grouped products.

Each has its original's signature and meaning, and takes arrays of every supported library. Only
DGL's originals follow autocast. For the others it casts only operands that they would refuse.
"""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from .._api import lists as _lists
from .._api import routed as _routed
from .._arguments import operands as _operands
from .._arguments import options as _options
from .._arguments.list_options import Settings as _Settings
from .._core.dtypes import CASTABLE as _ALL
from .._core.problem import Encoding as _Encoding
from .._core.spec import Spec as _Spec
from .._frameworks import call as _call
from .._ops import RAGGED as _RAGGED
from . import _dot_general

__all__ = [
    "gather_mm",
    "gmm",
    "grouped_matmul",
    "grouped_mm",
    "ragged_dot",
    "ragged_dot_general",
    "segment_matmul",
    "segment_mm",
]


def gmm(
    a: _Any,
    b: _Any,
    batch_sizes: _Any,
    trans_b: bool = False,
    *,
    trans_a: bool = False,
    c: _Any = None,
) -> _Any:
    """Does as `ops.gmm` of the grouped_gemm package, with the keywords of its `backend.gmm`.

    Args:
        a: Rows of shape (M, K).
        b: Weights of shape (G, K, N), or with `trans_a` rows of shape (M, N).
        batch_sizes: G row counts, on the host or on the GPU.
        trans_b: Whether the weights are stored as (G, N, K).
        trans_a: Whether to compute the weights' gradient, of shape (G, K, N).
        c: An array to write the result into.

    Example:
        >>> compat.gmm(np.ones((3, 1)), np.array([[[1.0]], [[10.0]]]), np.array([1, 2])).ravel()
        array([ 1., 10., 10.])
    """
    op_a, op_b = _options.matrix_op(trans_a, "trans_a"), _options.matrix_op(trans_b, "trans_b")
    if op_a and op_b:
        raise ValueError("trans_a and trans_b are both set, but at most one may be.")
    _operands.check_rank(a, "a", 2)
    _operands.check_rank(b, "b", 2 if op_a else 3)
    arrays = a, b, None, batch_sizes, None
    spec = _Spec("a b c bias batch_sizes", _Encoding.SIZES, op_a, op_b)
    return _call(_RAGGED, arrays, spec, None if c is None else [c], kept=("bfloat16",))[0]


def segment_matmul(inputs: _Any, ptr: _Any, other: _Any, bias: _Any = None) -> _Any:
    """Does as `pyg_lib.ops.segment_matmul`.

    It computes `inputs[ptr[g]:ptr[g + 1]] @ other[g] + bias[g]` for each g.

    Example:
        >>> other = np.array([[[1.0]], [[10.0]]])
        >>> compat.segment_matmul(np.ones((3, 1)), np.array([0, 1, 3]), other).ravel()
        array([ 1., 10., 10.])
    """
    _operands.check_rank(inputs, "inputs", 2)
    _operands.check_rank(other, "other", 3)
    spec = _Spec("inputs other out bias ptr", _Encoding.OFFSETS)
    return _call(_RAGGED, (inputs, other, bias, ptr, None), spec, kept=_ALL)[0]


def grouped_matmul(
    inputs: _Sequence[_Any], others: _Sequence[_Any], biases: _Sequence[_Any] | None = None
) -> list[_Any]:
    """Does as `pyg_lib.ops.grouped_matmul`.

    It computes `inputs[i] @ others[i] + biases[i]` for each i.

    Example:
        >>> compat.grouped_matmul([np.ones((1, 2))], [np.ones((2, 1))], [np.ones(1)])
        [array([[3.]])]
    """
    try:
        return list(_lists.multiply((inputs, others, None, biases), _Settings(), _ALL))
    except (TypeError, ValueError) as error:
        message = str(error).partition(" If B_list")[0]  # that remedy is an argument we lack
        for ours, theirs in ("A_list", "inputs"), ("B_list", "others"), ("bias", "biases"):
            message = message.replace(ours, theirs)
        raise type(error)(message) from None


def segment_mm(a: _Any, b: _Any, seglen_a: _Any) -> _Any:
    """Does as `dgl.ops.segment_mm`.

    It multiplies each run of `seglen_a[g]` rows of `a` by `b[g]`.

    Example:
        >>> b = np.array([[[1.0]], [[10.0]]])
        >>> compat.segment_mm(np.ones((3, 1)), b, np.array([1, 2])).ravel()
        array([ 1., 10., 10.])
    """
    _operands.check_rank(a, "a", 2)
    _operands.check_rank(b, "b", 3)
    return _call(_RAGGED, (a, b, None, seglen_a, None), _Spec("a b out bias seglen_a"))[0]


def gather_mm(a: _Any, b: _Any, *, idx_b: _Any) -> _Any:
    """Does as `dgl.ops.gather_mm`.

    It computes `a[i] @ b[idx_b[i]]` for each i, and an id outside `b` gives zeros.

    Example:
        >>> b = np.array([[[1.0]], [[10.0]]])
        >>> compat.gather_mm(np.ones((3, 1)), b, idx_b=np.array([1, 0, 1])).ravel()
        array([10.,  1., 10.])
    """
    return _routed.gather(a, b, None, idx_b, "idx_b")


def grouped_mm(
    mat_a: _Any, mat_b: _Any, *, offs: _Any = None, bias: _Any = None, out_dtype: _Any = None
) -> _Any:
    """Does as `torch.nn.functional.grouped_mm`. The ranks pick the form, as in `ragged_matmul`.

    Args:
        mat_a: The left operand.
        mat_b: The right operand.
        offs: Where each of the G groups ends. Output past the last is zero.
        bias: One vector for each group.
        out_dtype: The operands' type, or float32 from 16-bit operands.

    Example:
        >>> b = np.array([[[1.0]], [[10.0]]])
        >>> compat.grouped_mm(np.ones((4, 1)), b, offs=np.array([1, 3], np.int32)).ravel()
        array([ 1., 10., 10.,  0.])
    """
    result = _options.result_type(out_dtype)
    spec = _Spec(
        "mat_a mat_b out bias offs", _Encoding.ENDS, out_dtype=result.name if result else None
    )
    return _call(_RAGGED, (mat_a, mat_b, bias, offs, None), spec, kept=_ALL)[0]


def ragged_dot(
    lhs: _Any,
    rhs: _Any,
    group_sizes: _Any,
    precision: _Any = None,
    preferred_element_type: _Any = None,
    group_offset: _Any = None,
    out_sharding: _Any = None,
) -> _Any:
    """Does as `jax.lax.ragged_dot`, on (m, k) and (g, k, n). Sizes are clamped, on the host too.

    With `group_offset`, `rhs` holds only the groups from that index on, while `group_sizes` lists
    all. The rows of the other groups are zero.

    Example:
        >>> rhs = np.array([[[1.0]], [[10.0]]])
        >>> compat.ragged_dot(np.ones((3, 1)), rhs, np.array([1, 2])).ravel()
        array([ 1., 10., 10.])
    """
    _operands.check_rank(lhs, "lhs", 2)
    _operands.check_rank(rhs, "rhs", 3)
    settings = precision, preferred_element_type, group_offset, out_sharding
    return _dot_general.product(lhs, rhs, group_sizes, _dot_general.BASIC, *settings)


def ragged_dot_general(
    lhs: _Any,
    rhs: _Any,
    group_sizes: _Any,
    ragged_dot_dimension_numbers: _Any,
    precision: _Any = None,
    preferred_element_type: _Any = None,
    group_offset: _Any = None,
    out_sharding: _Any = None,
) -> _Any:
    """Does as `jax.lax.ragged_dot_general`, with a ragged non-contracting, contracting or batch
    axis.

    The dimension numbers are JAX's own, or any object with their three attributes. For a ragged
    contracting axis, entry j of the result is that of group `group_offset + j`.

    Example:
        >>> import jax
        >>> ragged_k = jax.lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])
        >>> lhs, rhs, sizes = np.ones((1, 3)), np.ones((3, 1)), np.array([1, 2])
        >>> compat.ragged_dot_general(lhs, rhs, sizes, ragged_k).ravel()
        array([1., 2.])
    """
    axes = _dot_general.Axes.of(ragged_dot_dimension_numbers)
    settings = precision, preferred_element_type, group_offset, out_sharding
    return _dot_general.product(lhs, rhs, group_sizes, axes, *settings)
