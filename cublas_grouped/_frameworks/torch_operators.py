"""Each operation as a PyTorch operator, for torch.compile, meta tensors and tensor subclasses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._arrays.borrowed import describe
from .._arrays.torch import LIBRARY
from .._ops.operation import Arrays, Framework, Operation

_TYPES = {
    str: "str", str | None: "str?", bool: "bool", int: "int", complex: "Scalar",
    tuple[int, ...]: "int[]", tuple[complex, ...]: "Scalar[]",
}  # fmt: skip
_PLAIN = torch.Tensor, torch.nn.Parameter, type(None)
_EXTENTS = "batches", "share", "held", "k", "n"  # which may be symbols

# A program that torch.export has stored calls the arguments by these names.
_STORED = {"group_offset": "first", "encoding": "cuts", "op_a": "flip_a", "op_b": "flip_b"}
_STORED |= {"ops_a": "flips_a", "ops_b": "flips_b"}


def call(framework: Framework, operation: Operation, arrays: Arrays, spec: Any) -> Sequence[Any]:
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
    operator = getattr(torch.ops.cublas_grouped, operation.name)
    if not operation.is_list:
        results = operator(*arrays, *spec)
        return results if operation.result_count > 1 else [results]
    return operator(*_by_role(operation, arrays), *spec) if arrays else []


def as_tensor(x: Any) -> Any:
    """Of integers in any spelling."""
    if isinstance(x, (list, tuple, int)):
        return torch.tensor(x, dtype=torch.int64 if x in ([], ()) else None, device="cpu")
    return x if isinstance(x, torch.Tensor) else torch.as_tensor(x)


def _check_meta(operation: Operation, arrays: Arrays, spec: Any) -> None:
    """No real operator comes to do it, and one meta tensor is enough to keep that away."""
    for name, x in zip(operation.names(arrays, spec), arrays, strict=False):
        if x is not None and not x.is_meta:
            raise ValueError(f"{name} is on {x.device}, but another argument is a meta tensor.")
    operation.check([describe(x) if x is not None and x.is_meta else x for x in arrays], spec)


# A list operator takes a list for each role. The last role's leaves out those that are absent, and
# is followed by the others' places.


def _by_role(operation: Operation, arrays: Arrays, places: Any = None) -> list[Any]:
    count = len(arrays) // len(operation.roles)
    *whole, last = (list(arrays[i : i + count]) for i in range(0, len(arrays), count))
    places = [i for i, x in enumerate(last) if x is not None] if places is None else places
    return [*whole, [last[i] for i in places], places]


def _flat(operation: Operation, inputs: Sequence[Any], places: Any = None) -> tuple[Arrays, Any]:
    """The arrays and the spec. Given the `places`, anything may stand for the arrays."""
    roles = len(operation.roles)
    if not operation.is_list:
        return inputs[:roles], operation.spec(*inputs[roles:])
    last = dict(zip(inputs[roles] if places is None else places, inputs[roles - 1], strict=True))
    whole = [x for some in inputs[: roles - 1] for x in some]
    return whole + list(map(last.get, range(len(inputs[0])))), operation.spec(*inputs[roles + 1 :])


def _schema(operation: Operation) -> str:
    fields = [("Tensor" + "?" * role.endswith("?"), role.rstrip("?")) for role in operation.roles]
    if operation.is_list:
        fields = [*(("Tensor[]", name) for _, name in fields), ("int[]", "biased")]
    for name, kind in operation.spec.__annotations__.items():
        fields.append(("SymInt" if name in _EXTENTS else _TYPES[kind], name))
    arguments = ", ".join(f"{kind} {_STORED.get(name, name)}" for kind, name in fields)
    return f"({arguments}) -> Tensor{'[]' * (operation.is_list or operation.result_count > 1)}"


def define(operation: Operation, save: Any, backward: Any, batched: Callable[..., Any]) -> None:
    """The last three are those of the eager binding."""
    is_list, has_many = operation.is_list, operation.is_list or operation.result_count > 1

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
        save(ctx, operation, spec, arrays, output)

    def gradients(ctx: Any, dys: Any) -> tuple[Any, ...]:
        flat, rest = backward(ctx, dys if has_many else [dys]), [None] * len(operation.spec._fields)
        if not is_list:
            return *flat, *rest
        *lists, places = _by_role(operation, flat, ctx.places)
        return *lists, None if places else [], *rest  # an empty list passes for one of tensors

    def vmap(info: Any, axes: Any, *inputs: Any) -> Any:
        arrays, spec = _flat(operation, inputs)
        axes, _ = _flat(operation, axes, inputs[len(operation.roles)])
        results = batched(operation, spec, info.batch_size, axes, arrays)
        return returned(results), returned([0] * len(results))

    name = f"cublas_grouped::{operation.name}"
    operator = torch.library.custom_op(name, real, mutates_args=(), schema=_schema(operation))
    operator.register_fake(fake)
    operator.register_autograd(gradients, setup_context=setup_context)
    if hasattr(operator, "register_vmap"):  # from PyTorch 2.5 on
        operator.register_vmap(vmap)
