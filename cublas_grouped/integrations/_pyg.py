"""The forward passes of PyG's per-type layers.

PyG has fused paths of its own for pyg_lib, but they are no good to us. RGCNConv's gives other
numbers for a mean, HeteroDictLinear's mixes up outputs if the keys come in another order, and
HeteroLinear's is chosen by timing trials and spends most of its step on the bias's gradient.
"""

from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType
from typing import Any

import torch
import torch_geometric
from torch_geometric.index import index2ptr
from torch_geometric.nn import HeteroDictLinear, HeteroLinear, RGCNConv

from .._api.products import grouped_gemm, ragged_matmul
from .._api.routed import gather_matmul
from .._arrays import torch_private as private


def patch() -> None:
    """Replaces the layers' forward methods, unless that has been done."""
    for layer, ours in (
        (HeteroLinear, _hetero_linear),
        (HeteroDictLinear, _hetero_dict_linear),
        (RGCNConv, _rgcn),
    ):
        if not hasattr(layer.forward, "by_cublas_grouped"):
            layer.forward = _in_place_of(layer.forward, ours)


def _in_place_of(original: Any, ours: Callable[..., Any]) -> Any:
    """Returns a forward method that tries `ours` first.

    That gives None for a call that it leaves to the original.
    """
    backend = torch_geometric.backend

    def forward(*args: Any, **kwargs: Any) -> Any:
        result = None if backend.use_segment_matmul is False else ours(*args, **kwargs)
        return original(*args, **kwargs) if result is None else result

    # TorchScript compiles the original's source, and looks its names up in this function's globals.
    wrapper: Any = FunctionType(forward.__code__, original.__globals__, closure=forward.__closure__)
    wrapper.by_cublas_grouped = True
    return update_wrapper(wrapper, original)


def _is_supported(x: Any) -> bool:
    """Returns whether a value is a dense tensor of floats, on a device of ours."""
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_floating_point()
    return is_dense and (x.is_cuda or x.is_cpu)


def _hetero_linear(self: Any, x: Any, type_vec: Any) -> Any:
    if not (_is_supported(x) and x.ndim == 2 and type_vec.shape == x.shape[:1]):
        return None
    _check_types(type_vec, "type_vec", self.num_types, may_wait=not self.is_sorted)
    if self.is_sorted or not (type_vec[1:] < type_vec[:-1]).any():
        offsets = index2ptr(type_vec, self.num_types)
        return ragged_matmul(x, self.weight, offsets=offsets, bias=self.bias).to(x.dtype)
    return gather_matmul(x, self.weight, type_vec, bias=self.bias).to(x.dtype)


def _check_types(types: Any, name: str, count: int, may_wait: bool) -> None:
    """Refuses a type outside the layer's, as the original's indexing does.

    On a GPU that is an assertion in a kernel.
    """
    message = f"{name} has an entry outside the layer's {count} types."
    are_known = ((types >= 0) & (types <= min(count - 1, torch.iinfo(types.dtype).max))).all()
    if torch.compiler.is_compiling() or (types.is_cuda and not may_wait):
        private.assert_async(are_known, message)
    elif not are_known:
        raise IndexError(message)


def _hetero_dict_linear(self: Any, x_dict: dict[str, Any]) -> Any:
    """Returns what `HeteroDictLinear` does, from one list, or None to leave the call to it."""
    keys = [key for key in self.lins if key in x_dict]
    xs, layers = [x_dict[key] for key in keys], [self.lins[key] for key in keys]
    if not all(map(_is_supported, xs)) or any(map(_has_hooks, layers)):
        return None
    rows = [x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1]) for x in xs]
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    ys = grouped_gemm(rows, weights, bias=biases, trans_b=True)
    return {
        key: y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])
        for key, x, y in zip(keys, xs, ys, strict=True)
    }


def _has_hooks(layer: Any) -> bool:
    """Returns whether a layer has hooks, or is no plain one any more.

    A lazy one has a hook too, until its first call.
    """
    return private.has_hooks(layer) or type(layer) is not torch_geometric.nn.Linear


def _rgcn(self: Any, x: Any, edge_index: Any, edge_type: Any = None) -> Any:
    """Returns what `RGCNConv` does, from one ragged product, or None to leave the call to it."""
    sources, targets = x if isinstance(x, tuple) else (x, x)
    is_plain = (
        self.num_blocks is None
        and self.aggr in ("add", "sum", "mean")
        and self.flow == "source_to_target"
        and not (self.explain or _has_message_hooks(self))
        and isinstance(edge_index, torch.Tensor)
        and edge_index.layout == torch.strided
        and edge_type is not None
    )
    if not (is_plain and _is_supported(sources) and _is_supported(targets) and sources.ndim == 2):
        return None
    weight, nodes = self.weight, len(targets)
    if ((edge_index[1] < 0) | (edge_index[1] >= nodes)).any():  # which the original reports
        return None
    _check_types(edge_type, "edge_type", self.num_relations, may_wait=True)
    if self.num_bases is not None:
        weight = (self.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])

    # As in the original, neighbours are pooled first: a row for each relation that a node has.
    keys = edge_type.long() * nodes + edge_index[1]
    keys, rows, degrees = keys.unique(return_inverse=True, return_counts=True)
    neighbours = sources.index_select(0, edge_index[0])
    pooled = sources.new_zeros(len(keys), sources.shape[1]).index_add_(0, rows, neighbours)
    if self.aggr == "mean":
        pooled = pooled / degrees[:, None]
    starts = torch.arange(self.num_relations + 1, device=keys.device) * nodes
    offsets = torch.searchsorted(keys, starts)
    messages = ragged_matmul(pooled, weight, offsets=offsets)

    dtype = torch.promote_types(messages.dtype, torch.get_default_dtype())
    out = messages.new_zeros(nodes, self.out_channels, dtype=dtype)
    out = out.index_add_(0, keys % max(nodes, 1), messages.to(dtype))
    if self.root is not None:
        out = out + targets @ self.root
    return out if self.bias is None else out + self.bias


def _has_message_hooks(conv: Any) -> bool:
    """Returns whether a layer has hooks or a subclass's own steps, which need the original's
    message passing.
    """
    steps = "propagate", "message", "aggregate"
    hooks = (
        getattr(conv, f"_{step}_forward_{kind}hooks") for step in steps for kind in ("", "pre_")
    )
    overrides = (
        getattr(type(conv), step) is not getattr(RGCNConv, step)
        for step in ("message", "aggregate", "update")
    )
    return any(hooks) or any(overrides)
