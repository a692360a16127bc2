"""Makes new arrays of weights in another form, on the device and stream of the old ones."""

from collections.abc import Callable, Sequence
from typing import Any

from ._arrays.library import Call
from ._backends import convert_cpu, convert_gpu
from ._dtypes import UINT8, DType
from ._formats import Quantization
from ._problem import HOST, View, contiguous_strides
from ._weights import Checkpoint, Units, Weights


def run(
    call: Call,
    layout: Quantization,
    source: Weights,
    kind: Callable[..., Weights],
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[DType],
) -> list[Any]:
    """`shapes` are those of one group."""
    shapes = [(source[0].shape[0], *shape) for shape in shapes]

    def work(pointers: list[int], stream: Any) -> None:
        views = (
            View(True, pointer, shape, contiguous_strides(shape, dtype.size), dtype, call.device)
            for pointer, shape, dtype in zip(pointers, shapes, dtypes, strict=True)
        )
        into(layout, source, kind(*views), stream)

    return call.run(call.library.results(shapes, dtypes, call.device), work)


def into(layout: Quantization, source: Weights, target: Weights, stream: Any) -> None:
    converter = convert_cpu if source[0].device == HOST else convert_gpu
    if (group := converter.run(layout, source, target, stream)) is not None:
        fault = f"b[{group}] has NaN or Inf, or a number past the range of float32"
        if isinstance(source, Checkpoint):
            fault = f"data[{group}] or scales[{group}] has NaN, Inf or a byte that is no code"
        raise ValueError(f"{fault}, which {layout.name} weights cannot hold.")


def to_units(call: Call, layout: Quantization, source: Weights) -> Any:
    return run(call, layout, source, Units, [layout.shape], [UINT8])[0]
