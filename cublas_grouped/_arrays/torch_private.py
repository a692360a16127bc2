"""Every private name of PyTorch that the package uses. docs/limits.md has the tested releases.

Most are what torch.compile's own output calls. Their public twins take 2 to 10 times as long, which
would be most of a warm call. The others have no twin.
"""

import sys
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

_guards = torch._C._dynamo.guards

TensorGuards = _guards.TensorGuards
empty_on_cpu = _guards._empty_strided_cpu
is_zero_tensor = torch.Tensor._is_zerotensor
is_functional = torch._is_functional_tensor
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_under_torch_func = torch._C._are_functorch_transforms_active
has_modes = torch._C._len_torch_dispatch_stack  # guards overlook that of make_fx
assert_async = torch._assert_async

# These are how PyTorch's manual says to write a tensor that wraps another.
new_wrapper = torch.Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
map_only = _pytree.tree_map_only

# A build for the CPU has none of these.
empty_on_current_gpu: Any = getattr(_guards, "_empty_strided_cuda", None)
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_HAS_PRECISIONS = hasattr(torch.backends.cuda.matmul, "fp32_precision")  # allow_tf32 may then raise


def allows_tf32() -> bool:
    if _HAS_PRECISIONS:
        return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")
    return bool(torch._C._get_cublas_allow_tf32())


def is_recording_operators() -> bool:
    """Returns whether something records each operator, as make_fx, fake tensors, selective
    checkpoints and torch.jit.trace do.
    """
    return bool(has_modes() or torch._C._get_tracing_state())


def is_in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_collective(kind: type) -> bool:
    """Returns whether it wraps a result that may still be on its way from other ranks."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and kind is module.AsyncCollectiveTensor


def wait_for(result: Any) -> Any:
    """Returns the result of a functional collective, once it has arrived."""
    return torch.ops._c10d_functional.wait_tensor(result)


def has_hooks(module: Any) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks or module._backward_hooks)


def members(module: Any) -> tuple[str, ...]:
    """Returns the names of its own parameters, buffers and modules."""
    return *module._parameters, *module._buffers, *module._modules


def release_saved(ctx: Any) -> None:
    """Frees a node's saved tensors during its backward pass, unless the graph is retained.

    PyTorch's compiled functions do so too.
    """
    ctx.maybe_clear_saved_tensors()


def flop_registries() -> list[dict[Any, Any]]:
    """Returns the formulas of each active `FlopCounterMode`, which it copied when it was made."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    counters = (getattr(mode, "counter", mode) for mode in modes)  # it was its own mode in 2.4
    return [each.flop_registry for each in counters if hasattr(each, "flop_registry")]


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an operator writes into.

    The schemas of collectives do not say, so their names have to.
    """
    if operator.namespace == "c10d":
        return _pytree.tree_leaves(args[0]) if operator._opname.endswith("_") else []
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    return _pytree.tree_leaves([given.get(name) for name in names])  # type: ignore[no-any-return]


def replace_parameters(module: Any, parameters: dict[str, Any]) -> None:
    """Replaces several parameters in one step, which no thread and no interrupt can split."""
    module._parameters.update(parameters)


def is_under_fsdp(module: Any) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


# ---- For `distributed`


def check(condition: Any) -> None:
    """Tells torch.compile what it may assume of a number that is not known yet."""
    torch._check(condition)


def group_named(name: str) -> Any:
    """Returns a process group, which an operator can take only by its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def start_all_to_all(rows: Any, received: list[int], sent: list[int], group_name: str) -> Any:
    """Starts PyTorch's differentiable all-to-all, and returns what has yet to have `arrived`.

    `all_to_all_single` of the functional collectives calls the same operator, but wraps its result
    in a subclass. That module gives the operator its gradient, and DTensor's imports it.
    """
    return torch.ops._c10d_functional.all_to_all_single.default(rows, received, sent, group_name)


def arrived(result: Any) -> Any:
    """Does what `wait_for` does, but adds no node to autograd's graph unless it is traced."""
    if torch.compiler.is_compiling() or has_modes():
        return wait_for(result)
    with torch._C._AutoDispatchBelowAutograd():
        torch.ops._c10d_functional.wait_tensor.default(result)
    return result
