"""Each operation as a PyTorch operator, for torch.compile, meta tensors and tensor subclasses."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._arrays import torch_private as private
from .._arrays.borrowed import describe
from .._arrays.torch import LIBRARY
from .._core.layer import FACTORS
from .._ops.operation import Arrays, Framework, Operation
from .._ops.planned import Composite
from .torch_autograd import PyTorchFramework, Record, as_tensor, batched

_TYPES = {
    str: "str", str | None: "str?", bool: "bool", int: "int", complex: "Scalar",
    float: "Scalar", float | None: "Scalar?",
    tuple[int, ...]: "int[]", tuple[complex, ...]: "Scalar[]",
}  # fmt: skip
_PLAIN = torch.Tensor, torch.nn.Parameter, type(None)
_EXTENTS = "batches", "share", "held", "k", "n", "first_expert", "extents"  # which may be symbols

# A program that torch.export has stored calls the arguments by these names.
_STORED = {"group_offset": "first", "encoding": "cuts", "op_a": "flip_a", "op_b": "flip_b"}
_STORED |= {"ops_a": "flips_a", "ops_b": "flips_b"}

# It may also lack these, which therefore come last and have these defaults.
_DEFAULTS = dict.fromkeys(FACTORS) | {"scale_in": 1.0, "scale_out": 1.0}

_ORDERS: dict[str, list[int]] = {}  # by name: each argument's place among the arrays and the spec
_FLOP_FORMULAS: dict[Any, Any] = {}  # by operator


def call(framework: Framework, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
    """Calls the operation's operator, and returns its results as a list."""
    arrays = [x if x is None else as_tensor(x) for x in arrays]
    if any(type(x) not in _PLAIN and hasattr(x, "device_mesh") for x in arrays):
        if operation.is_list:
            return operation.one_by_one(framework, arrays, spec)
        from .torch_sharding import as_dtensors

        arrays = as_dtensors(arrays)
    elif not torch.compiler.is_dynamo_compiling() and any(
        x is not None and x.is_meta for x in arrays
    ):
        _check_meta(operation, arrays, spec)
    if not torch.compiler.is_dynamo_compiling() and private.has_modes():
        _update_counters()
    operator = getattr(torch.ops.cublas_grouped, operation.name)
    if not operation.is_list:
        results = operator(*_as_arguments(operation, [*arrays, *spec]))
        return results if operation.returns_list else [results]
    return operator(*_by_role(operation, arrays), *spec) if arrays else []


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


def _names(operation: Operation) -> list[str]:
    return [*[role.rstrip("?") for role in operation.roles], *operation.spec._fields]


def _as_arguments(operation: Operation, values: Sequence[Any]) -> list[Any]:
    """Puts a value for each array, and then for each field of the spec, in the operator's order."""
    return [values[place] for place in _ORDERS[operation.name]]


def _from_arguments(operation: Operation, inputs: Sequence[Any]) -> list[Any]:
    """Undoes `_as_arguments`. PyTorch leaves out the last ones if they have their defaults."""
    values = list(_defaults(operation))
    for place, value in zip(_ORDERS[operation.name], inputs, strict=False):
        values[place] = value
    return values


@cache
def _defaults(operation: Operation) -> tuple[Any, ...]:
    return tuple(_DEFAULTS.get(name) for name in _names(operation))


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
        inputs = _from_arguments(operation, inputs)
        settings = [tuple(x) if type(x) is list else x for x in inputs[roles:]]  # to be hashed
        return inputs[:roles], operation.spec(*settings)
    last = dict(zip(inputs[roles] if places is None else places, inputs[roles - 1], strict=True))
    whole = [x for some in inputs[: roles - 1] for x in some]
    return whole + list(map(last.get, range(len(inputs[0])))), operation.spec(*inputs[roles + 1 :])


def _schema(operation: Operation) -> str:
    fields = [("Tensor" + "?" * role.endswith("?"), role.rstrip("?")) for role in operation.roles]
    if operation.is_list:
        fields = [*(("Tensor[]", name) for _, name in fields), ("int[]", "biased")]
    for name, kind in operation.spec.__annotations__.items():
        spelled = _TYPES[kind]
        fields.append((spelled.replace("int", "SymInt") if name in _EXTENTS else spelled, name))
    arguments = [
        f"{kind} {_STORED.get(name, name)}" + (f"={_DEFAULTS[name]}" if name in _DEFAULTS else "")
        for kind, name in (fields if operation.is_list else _as_arguments(operation, fields))
    ]
    return f"({', '.join(arguments)}) -> Tensor{'[]' * operation.returns_list}"


def define(framework: PyTorchFramework, operation: Operation) -> None:
    """Registers the operation's operator, with all that PyTorch may ask about it."""
    is_list, has_many = operation.is_list, operation.returns_list
    names = _names(operation)
    _ORDERS[operation.name] = sorted(range(len(names)), key=lambda i: names[i] in _DEFAULTS)

    def returned(results: Sequence[Any]) -> Any:
        return list(results) if has_many else results[0]

    def real(*inputs: Any) -> Any:
        with LIBRARY.in_compiled_graph():
            return returned(operation.run(*_flat(operation, inputs)))

    def fake(*inputs: Any) -> Any:
        arrays, spec = _flat(operation, inputs)
        results = operation.results(arrays, spec)
        return returned(
            [arrays[0].new_empty(shape, dtype=getattr(torch, name)) for shape, name in results]
        )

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
            return tuple(_as_arguments(operation, [*flat, *rest])[: len(ctx.needs_input_grad)])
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
    operator = torch.library.custom_op(name, real, mutates_args=(), schema=_schema(operation))
    operator.register_fake(fake)
    is_composite = isinstance(operation, Composite)  # whose steps serve for what it does not state
    if operation.has_gradient:
        operator.register_autograd(gradients, setup_context=setup_context)
    if hasattr(operator, "register_vmap") and not is_composite:  # from PyTorch 2.5 on
        operator.register_vmap(vmap)
    _add_flop_formula(operation.name, flops)
