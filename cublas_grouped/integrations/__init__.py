"""Hooks that put our kernels behind other libraries' layers, and quantized weights into them."""

from importlib import import_module as _import_module
from typing import Any as _Any

from .._api.quantized import FormatName as _FormatName
from .._api.quantized import QuantizedWeights as _QuantizedWeights
from .._core.errors import BackendError as _BackendError
from .._core.errors import require_version as _require_version

__all__ = [
    "as_parameter",
    "from_pretrained",
    "patch_pyg",
    "quantize_experts",
    "register_jax",
    "register_transformers",
]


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


def quantize_experts(
    model: _Any, format: _FormatName, *, block: tuple[int, int] | None = None
) -> _Any:
    """Quantizes the experts of a transformers model in place, and puts them on our kernels.

    It works on their own device, one layer at a time. They become frozen, and `save_pretrained`
    writes them without changing a value.

    Args:
        model: A model with experts.
        format: As in `quantize`.
        block: Likewise.

    Returns:
        The model.

    Raises:
        TypeError, ValueError: Before anything changes, for a bad argument, a model without experts,
            or experts that we cannot run or that hold NaN or Inf.

    Example:
        >>> import transformers
        >>> sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        >>> model = transformers.MixtralModel(transformers.MixtralConfig(**sizes))
        >>> integrations.quantize_experts(model, "int4").layers[0].mlp.experts.down_proj.shape
        torch.Size([8, 64, 64])
    """
    register_transformers()
    from ._transformers import quantizing

    return quantizing.quantize_experts(model, format, block)


def from_pretrained(name_or_folder: _Any, **options: _Any) -> _Any:
    """Opens a causal language model of transformers, with its experts on our kernels.

    The checkpoint may be dense, or in any layout that `QuantizedWeights.from_checkpoint` reads.
    Quantized experts stay packed, and other quantized layers are dequantized.

    Args:
        name_or_folder: A model's name on the hub, or its folder.
        **options: Those of transformers' `from_pretrained`, such as `device_map` and `dtype`.

    Raises:
        OSError: For a file that is missing.
        TypeError, ValueError: For a damaged file, or a config that contradicts its tensors.

    Example:
        >>> import tempfile, transformers
        >>> sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        >>> model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     integrations.quantize_experts(model, "mxfp4").save_pretrained(folder)
        ...     model = integrations.from_pretrained(folder)
        >>> print(model.model.layers[0].mlp.experts.down_proj.stored_as)
        mxfp4 with blocks of (32, 1)
    """
    register_transformers()
    from ._transformers import loading

    return loading.from_pretrained(name_or_folder, options)


def as_parameter(weights: _QuantizedWeights, transposed: bool = False) -> _Any:
    """Returns a frozen `torch.nn.Parameter` on the weights' memory, which our products take.

    A module moves, copies, shards and saves it like any other parameter.

    Args:
        weights: Weights that were made from PyTorch's tensors.
        transposed: Whether its shape is (G, N, K), for a `moe` with `trans_b`.

    Example:
        >>> import torch
        >>> layer = torch.nn.Module()
        >>> layer.w = integrations.as_parameter(cg.quantize(torch.ones(2, 32, 1), "mxfp4"))
        >>> list(layer.state_dict()), cg.ragged_matmul(torch.ones(1, 32), layer.w, [1, 0])
        (['w'], tensor([[32.]]))
    """
    _require("torch", (2, 4))
    import torch

    from ._torch.tensor import QuantizedTensor, allow_in_torch_load

    allow_in_torch_load()
    if not (isinstance(weights, _QuantizedWeights) and isinstance(weights._memory, torch.Tensor)):
        raise TypeError("weights must be QuantizedWeights that were made from PyTorch's tensors.")
    return torch.nn.Parameter(QuantizedTensor.of(weights, bool(transposed)), requires_grad=False)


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
