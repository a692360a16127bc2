"""What each of PyTorch's operators does with a `QuantizedTensor`. No write is ever lost."""

from collections.abc import Callable
from typing import Any

import torch

from ..._arrays import torch_private as private
from ..._core.dtypes import REAL_NAMES, name_of
from .tensor import QuantizedTensor, factors_in, quantized_like

Rule = Callable[..., Any]  # takes the operator and its arguments, and may return NotImplemented

_RULES: dict[str, Rule] = {}


class ReadOnlyView(torch.Tensor):  # type: ignore[misc]
    """Stands for a view that cuts into the matrices, whose bytes cannot be told apart.

    A plain copy in its place would swallow writes. This one refuses them, and dequantizes only when
    it is read.
    """

    whole: QuantizedTensor

    __torch_function__ = private.no_torch_function

    def __new__(cls, whole: QuantizedTensor, like: Any) -> Any:
        layout = like.shape, like.stride(), like.storage_offset()
        view = private.new_wrapper(cls, *layout, dtype=whole.dtype, device=whole.device)
        view.whole = whole
        return view

    def dequantize(self) -> Any:
        return _laid_out_as(self, self.whole.dequantize().contiguous())

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return run(operator, types, args, kwargs or {})

    def __repr__(self, **_: Any) -> str:
        return f"ReadOnlyView({self.dequantize()})"


_OURS = QuantizedTensor, ReadOnlyView


def run(operator: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that has one of our tensors among its arguments."""
    if any(hasattr(kind, "device_mesh") for kind in types):  # a DTensor goes first
        return NotImplemented
    is_view = operator.is_view and isinstance(args[0], _OURS)
    rule = _RULES.get(str(operator.overloadpacket))
    if not rule and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # in inference mode, PyTorch leaves that step to us

    # PyTorch gives a view its base's version counter, which a tensor of inference mode lacks.
    if is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        with torch.inference_mode(False):
            return run(operator, types, args, kwargs)
    if rule and (result := rule(operator, *args, **kwargs)) is not NotImplemented:
        return result
    if is_view:
        return _read_only_views(operator, *args, **kwargs)
    written = private.written_by(operator, args, kwargs)
    if any(isinstance(x, _OURS) for x in written):
        # PyTorch takes a TypeError in `w += x` as a cue to compute `w = w + x`, in silence.
        raise RuntimeError(
            f"{operator} cannot write into quantized weights. Use copy_ on whole experts, or "
            "assign the module a new parameter."
        )
    args, kwargs = private.map_only(_OURS, lambda x: x.dequantize(), (args, kwargs))
    return operator(*args, **kwargs)


def _laid_out_as(x: Any, dense: Any) -> Any:
    return dense.as_strided(x.shape, x.stride(), x.storage_offset())


def _read_only_views(operator: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    whole = x.whole if isinstance(x, ReadOnlyView) else x
    stand_in = _laid_out_as(x, torch.empty(whole.shape, dtype=x.dtype, device="meta"))
    views = operator(stand_in, *args, **kwargs)
    if isinstance(views, torch.Tensor) and views.dtype != x.dtype:
        raise TypeError(f"Quantized weights have no bits of {x.dtype} to view as {views.dtype}.")
    return private.map_only(torch.Tensor, lambda like: ReadOnlyView(whole, like), views)


def _rule_for(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for those operators, where their first argument is a `QuantizedTensor`."""

    def register(rule: Rule) -> Rule:
        def checked(operator: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
            is_packed = isinstance(x, QuantizedTensor)
            return rule(operator, x, *args, **kwargs) if is_packed else NotImplemented

        _RULES.update(dict.fromkeys(names.split(), checked))
        return rule

    return register


def _on_bytes(operator: Any, x: QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
    return private.map_only(torch.Tensor, x.with_bytes, operator(x.packed, *args, **kwargs))


# ---- Moving, copying and allocating

_rule_for("aten.is_pinned aten._pin_memory aten.record_stream")(_on_bytes)


@_rule_for("aten.detach aten.alias")
def _alias(operator: Any, x: QuantizedTensor) -> Any:
    return x.with_bytes(x.packed)


@_rule_for("aten.clone aten._to_copy aten.empty_like")
def _like(operator: Any, x: QuantizedTensor, dtype: Any = None, **options: Any) -> Any:
    """Moves or allocates the bytes. Another real type changes only what they are dequantized to."""
    if name_of(dtype := dtype or x.dtype) not in REAL_NAMES:
        return NotImplemented
    options.pop("memory_format", None)
    return x.of_bytes(operator(x.packed, **options), x.stored_as, dtype)


@_rule_for("aten.new_empty aten.new_zeros")
def _new(operator: Any, x: QuantizedTensor, shape: Any, dtype: Any = None, **options: Any) -> Any:
    if tuple(shape[1:]) != x.stored_as.matrix_shape or dtype not in (None, x.dtype):
        return NotImplemented
    packed = x.packed.new_zeros((shape[0], *x.stored_as.layout.shape), **options)
    if x.stored_as.layout.format.has_factors:
        factors_in(packed).fill_(1)
    return x.with_bytes(packed)


def _copy(operator: Any, target: Any, source: Any, non_blocking: bool = False) -> Any:
    """Fills the packed memory in place, so that a captured graph follows."""
    if isinstance(target, ReadOnlyView):
        return NotImplemented
    for x in target, source:
        if name_of(x.dtype) not in REAL_NAMES:
            raise TypeError(
                f"Codes of type {x.dtype} mean nothing without their scales, so they cannot be "
                "copied to or from quantized weights. Use load_state_dict, with both."
            )
    if not isinstance(target, QuantizedTensor):
        return NotImplemented
    if not isinstance(source, QuantizedTensor):
        if target.is_meta:
            return target
        values = source.to(target.device).expand(target.shape).contiguous()
        values = values.dequantize() if isinstance(values, ReadOnlyView) else values
        if target.dequantize().equal(values):  # which a second rounding might change
            return target
        source = quantized_like(target, values)
    if source.stored_as != target.stored_as:
        raise ValueError(
            f"{source!r} cannot be copied into {target!r} without changing values. Copy its "
            "dequantize(), or pass assign=True to load_state_dict."
        )
    target.packed.copy_(source.packed, non_blocking)
    if not target.packed.is_inference():  # so that a backward pass notices
        torch.autograd.graph.increment_version(target.packed)
    return target


_RULES["aten.copy_"] = _copy


# ---- Views that keep each matrix whole


def _is_along_groups(x: QuantizedTensor, axis: int) -> bool:
    return bool(x.ndim == 3 and axis % 3 == 0)


@_rule_for("aten.split aten.split_with_sizes")
def _split(operator: Any, x: QuantizedTensor, sizes: Any, axis: int = 0) -> Any:
    return _on_bytes(operator, x, sizes) if _is_along_groups(x, axis) else NotImplemented


@_rule_for("aten.select aten.unbind aten.index_select")
def _pick(operator: Any, x: QuantizedTensor, axis: int = 0, *rest: Any) -> Any:
    return _on_bytes(operator, x, 0, *rest) if _is_along_groups(x, axis) else NotImplemented


@_rule_for("aten.slice")
def _slice(operator: Any, x: QuantizedTensor, axis: int = 0, *bounds: Any) -> Any:
    if _is_along_groups(x, axis):
        return _on_bytes(operator, x, 0, *bounds)
    everything = range(x.shape[axis])
    is_whole = everything[slice(*(*bounds, None, None, None)[:3])] == everything
    return x.with_bytes(x.packed) if is_whole else NotImplemented


@_rule_for("aten.view aten.expand")
def _same_shape(operator: Any, x: QuantizedTensor, shape: Any, **_: Any) -> Any:
    is_same = not isinstance(shape, torch.dtype) and tuple(shape) == x.shape
    return x.with_bytes(x.packed) if is_same else NotImplemented


@_rule_for("aten.as_strided")
def _same_layout(operator: Any, x: QuantizedTensor, shape: Any, steps: Any, start: Any = 0) -> Any:
    is_same = tuple(shape) == x.shape and tuple(steps) == x.stride() and not start
    return x.with_bytes(x.packed) if is_same else NotImplemented


@_rule_for("aten.transpose aten.t")
def _transpose(operator: Any, x: QuantizedTensor, first: int = 0, second: int = 1) -> Any:
    if {first % x.ndim, second % x.ndim} != {x.ndim - 2, x.ndim - 1}:
        return NotImplemented
    return x.of_bytes(x.packed, x.stored_as.transposed(), x.dtype)


# ---- Sharding the groups over ranks

_rule_for("""
    _c10d_functional.all_gather_into_tensor _c10d_functional.wait_tensor
""")(_on_bytes)


@_rule_for("_c10d_functional._wrap_tensor_autograd")
def _arrived(operator: Any, x: QuantizedTensor) -> Any:
    """Waits for a collective's result at once, where PyTorch would wrap it to wait later."""
    return x.with_bytes(private.wait_for(x.packed))


@_rule_for("aten.constant_pad_nd")
def _pad(operator: Any, x: QuantizedTensor, padding: Any, value: Any = 0) -> Any:
    *others, more_groups = padding
    if len(padding) != 6 or any(others) or value or more_groups < 0:
        return NotImplemented
    return torch.cat([x, x.new_zeros((more_groups, *x.shape[1:]))])


def _concatenate(operator: Any, parts: Any, axis: int = 0) -> Any:
    first = parts[0]
    are_alike = all(
        isinstance(x, QuantizedTensor) and x.stored_as == first.stored_as for x in parts
    )
    if not (are_alike and _is_along_groups(first, axis)):
        return NotImplemented
    return first.with_bytes(torch.cat([x.packed for x in parts]))


def _send_bytes(operator: Any, targets: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a broadcast or a scatter, which fills its `targets`."""

    def bytes_of(x: Any) -> Any:
        if isinstance(x, ReadOnlyView) and x.numel() == x.whole.numel():  # as DDP flattens it
            x = x.whole
        if not isinstance(x, QuantizedTensor):
            raise TypeError(f"{operator} takes quantized weights only whole, and with no others.")
        return x.packed

    _, work = operator(*private.map_only(torch.Tensor, bytes_of, (targets, *args)), **kwargs)
    return targets, work


_RULES["aten.cat"] = _concatenate
_RULES["c10d.broadcast_"] = _RULES["c10d.scatter_"] = _send_bytes
