"""Hands the adapters that PEFT puts on experts to our hook, in place of merged weights.

PEFT wraps the experts once for each of its `target_parameters`. Around every call, the wrapper
would replace the parameter with its sum with the adapter. We leave the factors with the experts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..._api.lora import LoRA
from .._torch.tensor import QuantizedTensor
from .modules import NAME

_ACTIVE = "_cublas_grouped_adapters"  # an attribute: during a call, each projection's wrapper


def extend_peft(is_run_by_us: Callable[[Any, str], bool]) -> None:
    """Takes over where `is_run_by_us` says that our hook runs a module's parameter of some name."""
    try:
        from peft.tuners.lora.layer import ParamWrapper
    except ImportError:  # so nobody can use it
        return
    merge_for_a_call = ParamWrapper._activate_lora

    @contextmanager
    def activate(wrapper: Any, active_adapters: list[str]) -> Iterator[None]:
        experts, name = wrapper.get_base_layer(), wrapper.parameter_name
        adapters = [each for each in active_adapters if each in wrapper.lora_A]
        is_ours = bool(adapters) and is_run_by_us(experts, name)
        if is_ours and not (unknown := _unknown_option(wrapper, adapters)):
            active = vars(experts).setdefault(_ACTIVE, {})
            active[name] = wrapper, adapters[0]
            try:
                yield
            finally:
                del active[name]
            return
        if is_ours and isinstance(wrapper.get_param(), QuantizedTensor):
            raise ValueError(f"{NAME} does not support {unknown} on packed experts.")
        with merge_for_a_call(wrapper, active_adapters):
            yield

    ParamWrapper._activate_lora = activate


def _unknown_option(wrapper: Any, adapters: list[str]) -> str | None:
    """Returns what makes the wrapper's change more than one plain adapter, if anything does."""
    if len(adapters) > 1:
        return "several active adapters"
    (adapter,) = adapters
    if adapter in wrapper.lora_variant:
        return type(wrapper.lora_variant[adapter]).__name__
    if getattr(wrapper.lora_dropout[adapter], "p", 0):
        return "dropout"
    if wrapper.lora_B[adapter].bias is not None:
        return "an adapter with a bias"
    return "an adapter on a single expert" if wrapper.num_experts == 1 else None


def adapted(experts: Any, name: str, weights: Any) -> Any:
    """Returns a projection's weights, with the adapter that PEFT has made active on it, if any."""
    if not (found := vars(experts).get(_ACTIVE, {}).get(name)):
        return weights
    wrapper, adapter = found
    first, second = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    first = first.reshape(wrapper.num_experts, -1, first.shape[-1])
    second = second.reshape(len(second), -1, wrapper.num_experts).permute(2, 0, 1).contiguous()

    # The parameter, as it is stored, is changed by `left @ right`.
    is_swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    left, right = (second, first) if is_swapped else (first.mT, second.mT)
    a, b = (left, right) if experts.is_transposed else (right, left)
    return LoRA(weights, a, b, wrapper.scaling[adapter])
