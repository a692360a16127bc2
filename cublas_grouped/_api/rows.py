"""Rows in FP8."""

import sys
from typing import Any

from .._arguments import operands, quantized, rows
from .._core.locks import once
from .._core.problem import Encoding
from .._core.spec import NAMES, Spec
from .._core.tracing import is_compiling
from .._frameworks import call
from .._ops.scaled import DEQUANTIZE_ROWS, QUANTIZE_ROWS


class QuantizedRows:
    """Holds rows in e4m3 with a scale for each 128 columns, as the `a` of `ragged_matmul`.

    Args:
        data: The codes, of shape (M, K), as bytes or as `float8_e4m3fn`. They are not copied.
        scales: float32 of shape (M, ceil(K / 128)), with any strides.

    Raises:
        TypeError, ValueError: For a wrong type, shape or device.

    Example:
        >>> codes = np.full((1, 2), 0x38, np.uint8)  # 1.0 in e4m3
        >>> cg.QuantizedRows(codes, np.full((1, 1), 3, np.float32)).dequantize("float32")
        array([[3., 3.]], dtype=float32)
    """

    __slots__ = ("_data", "_scales")

    def __init__(self, data: Any, scales: Any) -> None:
        self._data, self._scales = rows.checked_parts(data, scales)
        if not is_compiling() and "jax" in sys.modules:
            _register_pytree()

    @property
    def data(self) -> Any:
        """The codes, as uint8."""
        return self._data

    @property
    def scales(self) -> Any:
        return self._scales

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the rows, which is (M, K)."""
        return tuple(self._data.shape)

    def __repr__(self) -> str:
        return f"QuantizedRows(shape={tuple(getattr(self._data, 'shape', ()))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedRows, (self._data, self._scales)

    def dequantize(self, dtype: Any = None) -> Any:
        """Returns a new (M, K) array of each code times its scale, in float32 and then in `dtype`.

        Args:
            dtype: A real type, by default bfloat16.

        Example:
            >>> cg.quantize_rows(np.array([[448.0, 17.0]])).dequantize("float32")
            array([[448.,  16.]], dtype=float32)
        """
        spec = Spec(
            NAMES[Encoding.SIZES],
            out_dtype=quantized.value_type("bfloat16" if dtype is None else dtype).name,
        )
        return call(DEQUANTIZE_ROWS, (self._data, self._scales.T), spec)[0]


def quantize_rows(a: Any) -> QuantizedRows:
    """Rounds rows to e4m3 as `precision="fp8"` does, on their own device and without a wait.

    Each 128 columns of a row are divided by their largest magnitude over 448, and rounded to the
    nearest even code.

    Args:
        a: Real rows of shape (M, K), with any strides. No gradient flows back to them.

    Raises:
        TypeError, ValueError: For a wrong type or shape.

    Example:
        >>> cg.quantize_rows(np.array([[896.0, 1.0]])).scales
        array([[2.]], dtype=float32)
    """
    a = rows.without_history(a, "a")
    operands.check_rank(a, "a", 2)
    data, scales = call(QUANTIZE_ROWS, (a,), Spec(NAMES[Encoding.SIZES]))
    return QuantizedRows(data, scales.T)


def _of_leaves(_: None, leaves: Any) -> QuantizedRows:
    made = object.__new__(QuantizedRows)
    made._data, made._scales = leaves
    return made


@once
def _register_pytree() -> None:
    sys.modules["jax"].tree_util.register_pytree_node(
        QuantizedRows, lambda made: ((made._data, made._scales), None), _of_leaves
    )
