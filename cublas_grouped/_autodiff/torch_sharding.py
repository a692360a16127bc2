"""The ways in which a ragged product may be sharded, of which DTensor picks the cheapest."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .._spec import TRANSPOSE, Spec

# By the operands' ranks: the axes of the result and of the bias, and those that may be sharded.
_AXES = {
    (2, 3): ("mn", "gn", "nk"),
    (2, 2): ("gmn", "gn", "mn"),
    (3, 2): ("mn", "gm", "mk"),
    (3, 3): ("gmn", "gn", "gmnk"),
}


def replicated(x: Any, others: list[Any]) -> Any:
    """Sizes and weights that are no DTensors are taken to be the same on every rank."""
    if x is None or isinstance(x, DTensor):
        return x
    mesh = next(other.device_mesh for other in others if isinstance(other, DTensor))
    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)


@register_sharding(torch.ops.cublas_grouped.ragged_matmul.default)  # type: ignore[untyped-decorator]
def _shardings(a: Any, b: Any, bias: Any, sizes: Any, first: Any, *settings: Any) -> list[Any]:
    spec = Spec(*settings)
    result, addend, free = _AXES[a.ndim, b.ndim]
    left = ("gkm" if spec.flip_a & TRANSPOSE else "gmk")[-a.ndim :]
    right = ("gnk" if spec.flip_b & TRANSPOSE else "gkn")[-b.ndim :]

    def sharded_along(axis: str) -> tuple[list[Any], list[Any]]:
        def placement(axes: str) -> Any:
            return Shard(axes.index(axis)) if axis in axes else Replicate()

        inputs = zip((a, b, bias, sizes, first), (left, right, addend, "", ""), strict=True)
        placements = [None if x is None else placement(axes) for x, axes in inputs]
        return [Partial() if axis == "k" else placement(result)], placements

    axes = "" if spec.format else free if bias is None else free.replace("k", "")
    return list(map(sharded_along, f"-{axes}"))
