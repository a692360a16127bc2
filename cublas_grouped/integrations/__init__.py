"""One-line hooks that put our kernels behind other libraries' layers."""

from importlib import import_module as _import_module
from typing import Any as _Any

from .._core.errors import BackendError as _BackendError
from .._core.errors import require_version as _require_version

__all__ = ["patch_pyg", "register_jax", "register_transformers"]


def register_transformers(*, mxfp4: bool = False) -> None:
    """Adds the experts implementation "cublas_grouped" to transformers.

    Choose it with `experts_implementation="cublas_grouped"` when loading a model, or later with
    `model.set_experts_implementation("cublas_grouped")`.

    Args:
        mxfp4: Whether gpt-oss checkpoints that are loaded with it keep their experts in MXFP4, on
            our kernels, and frozen. Otherwise transformers dequantizes them or runs them itself.

    Example:
        >>> import transformers
        >>> integrations.register_transformers()
        >>> sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
        >>> model = transformers.MixtralModel(transformers.MixtralConfig(**sizes))
        >>> model.set_experts_implementation("cublas_grouped")
    """
    _require("transformers", (5, 8))
    from . import _transformers

    _transformers.register()
    if mxfp4:
        _import_module("._transformers.mxfp4", __name__).register()


def register_jax() -> list[_Any]:
    """Lets this process run JAX programs that another has exported or serialized.

    Returns:
        The `disabled_checks` that `jax.export.export` needs for a program that calls us.

    Example:
        >>> import jax
        >>> product = jax.jit(cg.ragged_matmul)
        >>> export = jax.export.export(
        ...     product, platforms=["cuda"], disabled_checks=integrations.register_jax()
        ... )
        >>> a, b = np.ones((3, 8), np.float16), np.ones((2, 8, 8), np.float16)
        >>> export(a, b, np.array([1, 2], np.int32)).out_avals
        (ShapedArray(float16[3,8]),)
    """
    _require("jax", (0, 10))
    _require("llvmlite", (0, 45))
    from .._frameworks import xla_handler

    xla_handler.register()
    return [_import_module("jax.export").DisabledSafetyCheck.custom_call(xla_handler.TARGET)]


def patch_pyg() -> None:
    """Puts us behind PyG's HeteroLinear, HeteroDictLinear and RGCNConv, and so behind HGTConv.

    It holds for layers that exist already, needs no pyg_lib, and changes no model's results beyond
    rounding. `torch_geometric.backend.use_segment_matmul = False` turns it off again.

    Example:
        >>> import torch
        >>> from torch_geometric.nn import HeteroLinear
        >>> integrations.patch_pyg()
        >>> HeteroLinear(4, 2, num_types=3)(torch.ones(5, 4), torch.tensor([0, 2, 1, 1, 0])).shape
        torch.Size([5, 2])
    """
    _require("torch_geometric", (2, 6))
    from . import _pyg

    _pyg.patch()


def _require(package: str, oldest: tuple[int, int]) -> None:
    try:
        version = _import_module(package).__version__
    except ImportError as error:
        raise _BackendError(
            f"{package} could not be imported. Install {package} {oldest[0]}.{oldest[1]} or later."
        ) from error
    _require_version(package, version, oldest)
