"""Each operation as a PyTorch operator, for torch.compile, meta tensors and tensor subclasses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._arrays import torch_private as private
from .._arrays.borrowed import describe, describe_all
from .._arrays.torch import LIBRARY
from .._ops.operation import Arrays, Framework, Operation
from .._ops.planned import Composite
from .torch_autograd import PyTorchFramework, Record, as_tensor, batched
from .torch_signatures import Signature

_PLAIN = torch.Tensor, torch.nn.Parameter, type(None)
_ADDING = "_adding"  # ends the name of the operator that has an operation's `added_role`

_SIGNATURES: dict[str, Signature] = {}  # by the operator's name
_FLOP_FORMULAS: dict[Any, Any] = {}  # by operator


def call(framework: Framework, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
    """Calls the operation's operator, and returns its results as a list."""
    arrays = [x if x is None else as_tensor(x) for x in arrays]
    if any(type(x) not in _PLAIN and hasattr(x, "device_mesh") for x in arrays):
        if operation.is_list:
            return operation.one_by_one(framework, arrays, spec)
        from .torch_sharding import as_dtensors, refuse_sharded_experts

        refuse_sharded_experts(operation, arrays, spec)
        arrays = as_dtensors(arrays)
    elif not torch.compiler.is_dynamo_compiling() and any(
        x is not None and x.is_meta for x in arrays
    ):
        _check_meta(operation, arrays, spec)
    if not torch.compiler.is_dynamo_compiling() and private.has_modes():
        _update_counters()
    if operation.is_list:
        operator = getattr(torch.ops.cublas_grouped, operation.name)
        return operator(*_by_role(operation, arrays), *spec) if arrays else []
    adds = operation.added_role is not None and arrays[operation.added_role] is not None
    name = operation.name + _ADDING * adds
    operator = getattr(torch.ops.cublas_grouped, name)
    results = operator(*_SIGNATURES[name].as_arguments([*arrays, *spec]))
    if adds:
        return list(results[: len(operation.results(arrays, spec))])
    return results if operation.returns_list else [results]


def _update_counters() -> None:
    """Gives our formulas to each active `FlopCounterMode`, which may be older than they are."""
    for formulas in private.flop_registries():
        formulas |= _FLOP_FORMULAS | formulas


def _add_flop_formula(name: str, formula: Callable[..., int]) -> None:
    operator = getattr(torch.ops.cublas_grouped, name)
    _FLOP_FORMULAS[operator] = register_flop_formula(operator, get_raw=True)(formula)


def count_flops(operation: Operation, arrays: Arrays, spec: Any) -> None:
    """Has a call with `out` counted. No operator runs that, so one that does nothing stands in."""
    _update_counters()
    described = [as_tensor(x) if isinstance(x, Sequence) else x for x in arrays]
    torch.ops.cublas_grouped.into_out(operation.flops(described, spec))


torch.library.custom_op(
    "cublas_grouped::into_out", lambda flops: None, mutates_args=(), schema="(int flops) -> ()"
)
_add_flop_formula("into_out", lambda flops, out_val: flops)


def _check_meta(operation: Operation, arrays: Arrays, spec: Any) -> None:
    """Checks a call on meta tensors.

    No real operator comes to do it, since one meta tensor is enough to keep that away.
    """
    for name, x in zip(operation.names(arrays, spec), arrays, strict=False):
        if x is not None and not x.is_meta:
            raise ValueError(f"{name} is on {x.device}, but another argument is a meta tensor.")
    operation.check([describe(x) if x is not None and x.is_meta else x for x in arrays], spec)


def _check_before_gradients(operation: Operation, arrays: Arrays, spec: Any) -> None:
    """Checks a traced call that needs gradients, unless an extent is a symbol.

    Its backward pass is traced before the real operator runs, and would fail on arrays that do not
    fit with a message about gradients.
    """
    present = [x for x in arrays if x is not None]
    is_static = all(type(extent) is int for x in present for extent in x.shape)
    if is_static and any(x.requires_grad for x in present):
        operation.check(describe_all(arrays), spec)


# A list operator takes a list for each role. The last role's leaves out those that are absent, and
# is followed by the others' places.


def _by_role(operation: Operation, arrays: Arrays, places: Any = None) -> list[Any]:
    count = len(arrays) // len(operation.roles)
    *whole, last = (list(arrays[i : i + count]) for i in range(0, len(arrays), count))
    places = [i for i, x in enumerate(last) if x is not None] if places is None else places
    return [*whole, [last[i] for i in places], places]


def _flat(operation: Operation, inputs: Sequence[Any], places: Any = None) -> tuple[Arrays, Any]:
    """Returns the arrays and the spec among an operator's inputs.

    Given the `places`, anything may stand for the arrays.
    """
    roles = len(operation.roles)
    if not operation.is_list:
        return _SIGNATURES[operation.name].from_arguments(inputs)
    last = dict(zip(inputs[roles] if places is None else places, inputs[roles - 1], strict=True))
    whole = [x for some in inputs[: roles - 1] for x in some]
    return whole + list(map(last.get, range(len(inputs[0])))), operation.spec(*inputs[roles + 1 :])


def _empty_results(operation: Operation, arrays: Arrays, spec: Any) -> list[Any]:
    results = operation.results(arrays, spec)
    return [arrays[0].new_empty(shape, dtype=getattr(torch, name)) for shape, name in results]


def define(framework: PyTorchFramework, operation: Operation) -> None:
    """Registers the operation's operator, with all that PyTorch may ask about it."""
    is_list, has_many = operation.is_list, operation.returns_list
    is_composite = isinstance(operation, Composite)  # whose steps serve for what it does not state
    signature = _SIGNATURES[operation.name] = Signature(operation)

    def returned(results: Sequence[Any]) -> Any:
        return list(results) if has_many else results[0]

    def real(*inputs: Any) -> Any:
        with LIBRARY.in_compiled_graph():
            return returned(operation.run(*_flat(operation, inputs)))

    def fake(*inputs: Any) -> Any:
        arrays, spec = _flat(operation, inputs)
        if not is_composite:  # whose gradients take their shapes from its arrays
            _check_before_gradients(operation, arrays, spec)
        return returned(_empty_results(operation, arrays, spec))

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arrays, spec = _flat(operation, inputs)
        ctx.places = inputs[len(operation.roles)]
        Record(framework, operation, spec, arrays).save(
            ctx, arrays, output if has_many else [output]
        )

    def gradients(ctx: Any, dys: Any) -> tuple[Any, ...]:
        flat = ctx.record.gradients(ctx, dys if has_many else [dys])
        rest = [None] * len(operation.spec._fields)
        if not is_list:
            return tuple(signature.as_arguments([*flat, *rest])[: len(ctx.needs_input_grad)])
        *lists, places = _by_role(operation, flat, ctx.places)
        return *lists, None if places else [], *rest  # an empty list passes for one of tensors

    def vmap(info: Any, axes: Any, *inputs: Any) -> Any:
        arrays, spec = _flat(operation, inputs)
        axes, _ = _flat(operation, axes, inputs[len(operation.roles)])
        results = batched(framework, operation, spec, info.batch_size, axes, arrays)
        return returned(results), returned([0] * len(results))

    def flops(*inputs: Any, out_val: Any) -> int:
        return operation.flops(*_flat(operation, inputs))

    name = f"cublas_grouped::{operation.name}"
    schema = f"{signature.parameters()} -> Tensor{'[]' * has_many}"
    operator = torch.library.custom_op(name, real, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    if operation.has_gradient:
        operator.register_autograd(gradients, setup_context=setup_context)
    if hasattr(operator, "register_vmap") and not is_composite:  # from PyTorch 2.5 on
        operator.register_vmap(vmap)
    _add_flop_formula(operation.name, flops)
    if operation.added_role is not None:
        _define_adding(operation, operation.roles[operation.added_role].rstrip("?"))


def _define_adding(operation: Operation, role: str) -> None:
    """Registers the operator that adds to the array of that `role`.

    torch.compile takes no list from an operator that changes a tensor, so this one always returns
    as many results as there can be. Those past the real ones are empty.
    """
    name, count = operation.name + _ADDING, operation.most_results
    signature = _SIGNATURES[name] = Signature(operation, adds=True)

    def padded(results: Sequence[Any], like: Any) -> tuple[Any, ...]:
        return *results, *[like.new_empty(0) for _ in range(count - len(results))]

    def real(*inputs: Any) -> Any:
        with LIBRARY.in_compiled_graph():
            return padded(operation.run(*signature.from_arguments(inputs)), inputs[0])

    def fake(*inputs: Any) -> Any:
        return padded(_empty_results(operation, *signature.from_arguments(inputs)), inputs[0])

    def flops(*inputs: Any, out_val: Any) -> int:
        return operation.flops(*signature.from_arguments(inputs))

    schema = f"{signature.parameters()} -> ({', '.join(['Tensor'] * count)})"
    torch.library.custom_op(
        f"cublas_grouped::{name}", real, mutates_args=[role], schema=schema
    ).register_fake(fake)
    _add_flop_formula(name, flops)
