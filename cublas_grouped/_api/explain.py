"""How a call would run. Nothing is computed."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._arguments import blocks, gather, layer, list_arrays, lists, operands, options, ragged, rows
from .._arguments.list_options import Settings
from .._arrays.library import Call
from .._core.dtypes import INT32
from .._core.layer import LayerArrays
from .._core.pairs import OUT
from .._core.problem import HOST, View
from .._frameworks import binding_for, callback_reason, checked_sums
from .._ops import GATHER, OFFSETS, RAGGED, SCALED
from .._runtime import layer as layer_plans
from .._runtime import list_parts
from .._runtime.checked import CheckedCall
from .._runtime.planning import Description
from . import layers, lora, products, routed
from .lora import LoRA
from .quantized import unpacked
from .rows import QuantizedRows

_ADAPTER_APART = "the adapter of b is added by two narrow products of its own"
_NO_AUTOCAST = "float64"  # as an `out_dtype`, which no cast to 16 bits could give


@dataclass(frozen=True, repr=False)
class Explanation:
    """Holds what `explain` has found. Printed, it has a line for each finding."""

    backend: str
    refused: dict[str, str]
    copies: list[str]
    syncs: bool
    _helpers: tuple[str, ...] = ()  # other backends that get some pairs of a list, or a product
    _under_jit: str = ""  # who launches it, for JAX's arrays on a GPU
    _cublas_calls: Sequence[str] = ()  # each with the products that it gets, and why

    def __repr__(self) -> str:
        lines = [f"backend: {self.backend}", *(f"also:    {text}" for text in self._helpers)]
        lines += [f"cuBLAS:  {call}" for call in self._cublas_calls]
        lines += [f"syncs:   {'yes' if self.syncs else 'no'}"]
        lines += [f"jit:     {self._under_jit}"] * bool(self._under_jit)
        lines += [f"copies:  {copy}" for copy in self.copies or ["none"]]
        lines += [f"refused: {name}: {reason}" for name, reason in self.refused.items()]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says how `function(*args, **kwargs)` would run, or raises what it would raise.

    Returns:
        An object with `backend` (its name), `refused` (each refusing backend's reason), `copies`
        (a description of each operand copy) and `syncs` (whether the host would wait for the GPU).
        Printed, it also says which of cuBLAS's calls would run, for how many products and why.

    Example:
        >>> cg.explain(cg.ragged_matmul, np.ones((3, 2)), np.ones((2, 2, 4)), [1, 2]).backend
        'cpu'
    """
    if not any(function is ours for ours in _EXPLAINED):
        names = ", ".join(ours.__name__ for ours in _EXPLAINED)
        raise TypeError(f"function is {function!r}, but must be one of {names}.")
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    if explainer := _EXPLAINED[function]:
        if isinstance(weights := arguments.get("b"), LoRA):
            arguments["b"], arguments["trans_b"] = lora.base_of(weights, "b", arguments["trans_b"])
            of_base = explainer(**arguments)
            return replace(of_base, copies=[*of_base.copies, _ADAPTER_APART])
        return explainer(**arguments)
    given = [arguments.pop(name) for name in ("A_list", "B_list", "out", "bias")]
    return _explain_list(given, Settings(**arguments), function is products.plan)


def _as_run(given: list[Any], out_dtype: Any) -> list[Any]:
    """Returns the matrices, or their lists, as a framework would pass them on."""
    arrays = [x for some in given for x in list_arrays.arrays_in(some)]
    if given[OUT] is not None or not (binding := binding_for(arrays)):
        return given
    result = options.result_type(out_dtype)
    stand_in = partial(binding.stand_in, out_dtype=result and result.name)

    def replaced(x: Any) -> Any:
        if isinstance(x, blocks.Blocks):
            return blocks.with_buffer(x, stand_in(x.buffer))
        return list(map(stand_in, x)) if isinstance(x, list) else stand_in(x)

    return list(map(replaced, given))


def _explanation(call: Call, plan: Description) -> Explanation:
    """Returns what a plan has said, together with what follows from the arrays' libraries."""
    under_jit = ""
    if call.library.binding == "jax" and plan.traced_backends:
        reason = callback_reason(plan.traced_backends)
        under_jit = f"a callback into Python, as {reason}" if reason else "launched without Python"
    has_work = bool(plan.traced_backends)
    waits_for_foreign = has_work and any(not library.has_stream for library, _ in call.foreign)
    details = tuple(plan.helpers), under_jit, plan.cublas_calls
    syncs = plan.reads_back or waits_for_foreign
    return Explanation(plan.backend, plan.refused, list(plan.copies), syncs, *details)


def _read_plan(checked: CheckedCall, names: Sequence[str] = ()) -> Explanation:
    """Explains a call by the plan that would run it. Its arrays have those `names`."""
    plan = checked.make_plan(checked.call.gpu()).describe(checked.length)
    copied = [
        f"{name} is copied to a contiguous, aligned {each.copy_as} array"
        for name, each in zip(names, checked.inputs, strict=False)
        if each and each.copy_as and checked.call.device != HOST
    ]
    return _explanation(checked.call, replace(plan, copies=[*copied, *plan.copies]))


def _explain_ragged(a: Any, b: Any, out: Any, bias: Any, beta: Any, **rest: Any) -> Explanation:
    b, layout = unpacked(b)
    spec, outs = ragged.specify(**rest, quantization=layout), None if out is None else [out]
    sizes = rest["offsets"] if rest["group_sizes"] is None else rest["group_sizes"]
    if isinstance(a, QuantizedRows):
        spec, scales = rows.spec_for_scaled(spec, out is None), a.scales.T
        a, b, _, bias = _as_run([a.data, b, out, bias], _NO_AUTOCAST)
        return _read_plan(SCALED.parse((a, b, bias, sizes, scales), spec, outs, beta))
    a, b, _, bias = _as_run([a, b, out, bias], spec.out_dtype)
    return _read_plan(RAGGED.parse((a, b, bias, sizes, None), spec, outs, beta))


def _as_uploaded(ids: Any, name: str, first: Any) -> Any:
    """Returns the ids, or a view that stands for their copy beside `first` if they need one."""
    (_, view), device = operands.inspect(ids, name), operands.inspect(first, name)[1].device
    if view.device == device:
        return ids
    return View.contiguous(True, 0, view.shape, INT32, device)


def _explain_gather(
    a: Any, b: Any, ids: Any, bias: Any, out: Any, alpha: Any, beta: Any, **settings: Any
) -> Explanation:
    b, layout = unpacked(b)
    a, b, _, bias = _as_run([a, b, out, bias], settings["out_dtype"])
    given, chosen = gather.GatherArrays(a, b, bias, ids), gather.GatherOptions(**settings)
    arrays, spec = gather.normalized(given, "ids", alpha, chosen, layout)
    arrays = arrays._replace(ids=_as_uploaded(arrays.ids, "ids", arrays.a))
    checked = GATHER.parse(arrays, spec, None if out is None else [out], beta)
    return _read_plan(checked, arrays._fields)


def _explain_layer(
    accumulate_into: Any, sizes: tuple[Any, int] | None = None, **arguments: Any
) -> Explanation:
    """Explains `moe`, or with `sizes` and their encoding `experts`."""
    arrays, settings = layers.taken_apart(**arguments)
    given = LayerArrays(*arrays)
    first, second, _, *others = _as_run([*arrays[:2], None, *arrays[2:]], None)
    weights, _, _ = _as_run([given.expert_weights, None, None], _NO_AUTOCAST)
    given = LayerArrays(first, second, *others)._replace(
        expert_ids=given.expert_ids, expert_weights=weights
    )
    normalized = layer.normalized(given, layer.LayerOptions(*settings), sizes is not None)
    usable, spec, function = normalized.with_usable_factors(), normalized.spec, normalized.function
    if accumulate_into is not None:
        checked_sums(accumulate_into, usable, spec)
    if sizes is None:
        usable = usable._replace(expert_ids=_as_uploaded(usable.expert_ids, "expert_ids", usable.x))
    else:
        of_sizes = OFFSETS.parse((usable.x, sizes[0]), layers.offsets_spec(sizes[1], usable))
        shape = (usable.w_out.shape[0] + 1,)
        usable = usable._replace(
            offsets=View.contiguous(True, 0, shape, INT32, of_sizes.call.device)
        )
    checked = layer_plans.checked_call(*layer.parse(usable, spec, function is not None), spec)
    return _read_plan(checked, usable._fields)


def _explain_experts(rows: Any, group_sizes: Any, offsets: Any, **others: Any) -> Explanation:
    routing = {"expert_ids": None, "expert_weights": None, "first_expert": 0}
    return _explain_layer(sizes=layers.one_of(group_sizes, offsets), x=rows, **routing, **others)


def _explain_list(given: list[Any], settings: Settings, is_plan: bool) -> Explanation:
    given = list_arrays.gather(given)
    arrays = given if is_plan else _as_run(given, settings.out_dtype)
    listing = lists.parse(arrays, settings, is_plan)
    plan = list_parts.describe(listing.parts, listing.call.gpu(), settings.backend, is_plan)
    return _explanation(listing.call, plan)


_EXPLAINED: dict[Callable[..., Any], Callable[..., Explanation] | None] = {
    products.grouped_gemm: None,
    products.plan: None,
    products.ragged_matmul: _explain_ragged,
    routed.gather_matmul: _explain_gather,
    layers.moe: _explain_layer,
    layers.experts: _explain_experts,
}
