"""Runs a layer whose weights' gradients are added to the caller's float32 tensors."""

from collections.abc import Callable
from typing import Any

import torch

from .._arrays import torch_private as private
from .._core.layer import STACKS, LayerArrays, LayerSpec
from .._core.tracing import replaced
from .._ops import LAYER, layer
from .._ops.operation import Arrays
from .._ops.rule import RIGHT
from .._ops.step import Step
from . import torch as binding
from . import torch_steps


def checked_sums(given: Any, arrays: LayerArrays, spec: LayerSpec) -> LayerArrays:
    """Checks `accumulate_into`, and returns each of its entries in the place of its weights."""
    names = [name for name in STACKS if getattr(arrays, name) is not None]
    if not isinstance(given, (tuple, list)):
        raise TypeError(
            f"accumulate_into is of type {type(given).__name__}, but must be a tuple with one "
            "tensor for each stack of weights."
        )
    if len(given) != len(names):
        raise ValueError(
            f"accumulate_into has {len(given)} entries, but there are {len(names)} stacks of "
            "weights, and each has one."
        )
    by_name = dict(zip(names, given, strict=True))
    for index, name in enumerate(names):
        if given[index] is not None:
            is_quantized = bool(spec.format_out if name == "w_out" else spec.format_in)
            _check(given[index], f"accumulate_into[{index}]", getattr(arrays, name), is_quantized)
    return LayerArrays(*[by_name.get(name) for name in LayerArrays._fields])


def _check(total: Any, name: str, weights: Any, is_quantized: bool) -> None:
    if is_quantized:
        raise TypeError(f"{name} must be None: its weights are quantized, and have no gradient.")
    if not isinstance(total, torch.Tensor) or hasattr(total, "device_mesh"):
        raise TypeError(f"{name} is of type {type(total).__name__}, but must be a plain tensor.")
    if total.dtype != torch.float32:
        raise TypeError(f"{name} has type {total.dtype}, but must be float32.")
    if total.shape != weights.shape:
        raise ValueError(
            f"{name} has shape {tuple(total.shape)}, but its weights have {tuple(weights.shape)}."
        )
    if total.device != weights.device:
        raise ValueError(f"{name} is on {total.device}, but its weights are on {weights.device}.")
    if total.requires_grad or total is weights:
        raise ValueError(f"{name} is a parameter or has a history. Pass a buffer for gradients.")
    if any([step == 0 and n > 1 for step, n in zip(total.stride(), total.shape, strict=True)]):
        raise ValueError(f"{name} is broadcast, so that some of its elements share memory.")


def run(
    arrays: LayerArrays, spec: LayerSpec, function: Callable[..., Any] | None, sums: LayerArrays
) -> Any:
    """Returns the result of a layer, whose backward pass adds to the `sums`."""
    if private.is_under_torch_func():
        raise TypeError("accumulate_into changes tensors in place, which torch.func cannot follow.")
    names = [name for name in STACKS if getattr(sums, name) is not None and torch.is_grad_enabled()]
    needs_own_nodes = function is not None or not any(
        [x is not None and x.requires_grad for x in arrays]
    )
    if needs_own_nodes:
        arrays = replaced(
            arrays, **{name: _needing_gradient(getattr(arrays, name)) for name in names}
        )
    if function is None:
        return binding.call(LAYER, arrays, spec, (), sums=sums if names else ())[0]

    arrays = LayerArrays(*binding.autocast_all(LAYER, arrays, spec, ()))

    def compose(step: Step, own: Arrays, spec: Any) -> Any:
        weights = own[RIGHT]
        totals = [getattr(sums, name) for name in names if getattr(arrays, name) is weights]
        return torch_steps.compose(
            binding.FRAMEWORK, step, own, spec, [None, *totals] if totals else ()
        )

    return layer.in_steps(compose, arrays, spec, function)[0]


def _needing_gradient(weights: Any) -> Any:
    """Returns a new tensor on the same memory, which has a backward pass even if it is frozen."""
    return weights.view_as(weights) if weights.requires_grad else weights.detach().requires_grad_()
