"""Grouped GEMM: many matrix products of different sizes in one call.

The examples in the docstrings take `np` for NumPy, `cg` for this package, and its modules `compat`
and `integrations` by their own names. The same calls take arrays of CuPy, PyTorch and JAX.
"""

from ._api.capabilities import capabilities
from ._api.explain import explain
from ._api.layers import experts, moe
from ._api.lora import LoRA
from ._api.plan import Plan
from ._api.products import grouped_gemm, plan, ragged_matmul
from ._api.quantized import QuantizedWeights, quantize
from ._api.routed import gather_matmul
from ._api.rows import QuantizedRows, quantize_rows
from ._arguments.blocks import Blocks
from ._core.activation import Activation
from ._core.errors import BackendError

__all__ = [
    "Activation",
    "BackendError",
    "Blocks",
    "LoRA",
    "Plan",
    "QuantizedRows",
    "QuantizedWeights",
    "capabilities",
    "experts",
    "explain",
    "gather_matmul",
    "grouped_gemm",
    "moe",
    "plan",
    "quantize",
    "quantize_rows",
    "ragged_matmul",
]
__version__ = "0.2.0"


def _publish(value: object) -> None:
    """Makes pickles record a function, or a class and its public methods, under this package.

    They would otherwise name the private module that defines it, which a later release may move.
    """
    value.__module__ = __name__
    for name in vars(value) if isinstance(value, type) else ():
        if not name.startswith("_") and callable(method := getattr(value, name)):
            _publish(method)


for _name in __all__:
    _publish(globals()[_name])
