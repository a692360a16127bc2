"""The ways in which an operation may be sharded, of which DTensor picks the cheapest."""

from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .._ops import OPERATIONS, RAGGED
from .._ops.operation import Arrays, Operation


def as_dtensors(arrays: Arrays) -> list[Any]:
    """Returns all arrays as DTensors.

    Those that are none, such as sizes, are taken to be the same on every rank.
    """
    mesh = next(x.device_mesh for x in arrays if isinstance(x, DTensor))
    everywhere = [Replicate()] * mesh.ndim
    return [
        x if x is None or isinstance(x, DTensor) else DTensor.from_local(x, mesh, everywhere)
        for x in arrays
    ]


def refuse_sharded_experts(operation: Operation, arrays: Arrays, spec: Any) -> None:
    """Raises for a ragged product whose stack is sharded by group, as each call would gather it."""
    if operation is not RAGGED or arrays[0].ndim + arrays[1].ndim != 5:
        return
    place = 0 if arrays[0].ndim == 3 else 1
    name, stack = operation.names(arrays, spec)[place], arrays[place]
    for axis, placement in enumerate(stack.placements if isinstance(stack, DTensor) else ()):
        if getattr(placement, "dim", None) == 0 and stack.device_mesh.size(axis) > 1:
            raise ValueError(
                f"{name} is sharded by expert, so every call would copy all experts to every rank. "
                "Use cublas_grouped.distributed.moe, which moves the tokens instead. To gather the "
                f"experts all the same, pass {name}.redistribute(placements=[Replicate(), ...])."
            )


def _shardings(operation: Operation, *inputs: Any) -> list[Any]:
    """Returns each choice of placements for the result and the arrays, of which the first
    replicates all.
    """
    arrays, settings = inputs[: len(operation.roles)], inputs[len(operation.roles) :]
    result, operands, free = operation.axes(arrays, operation.spec(*settings))

    def sharded_along(axis: str) -> tuple[list[Any], list[Any]]:
        def placement(axes: str) -> Any:
            return Shard(axes.index(axis)) if axis in axes else Replicate()

        placements = [x and placement(axes) for x, axes in zip(arrays, operands, strict=True)]
        return [Partial() if axis in free and axis not in result else placement(result)], placements

    return list(map(sharded_along, f"-{free}"))


for _operation in OPERATIONS:
    if not _operation.is_list:
        _operator = getattr(torch.ops.cublas_grouped, _operation.name).default
        register_sharding(_operator)(partial(_shardings, _operation))
