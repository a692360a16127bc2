"""Makes new arrays of weights in another form, on the device and stream of the old ones."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._arrays.library import Call
from .._backends.common import convert_cpu, convert_gpu
from .._core.dtypes import UINT8, DType
from .._core.problem import HOST, View
from .._cuda.stream import Stream
from .._quant.formats import Block, Quantization
from .._quant.forms import Checkpoint, Coded, Codes, Repacked, Weights


def into_new(
    call: Call,
    layout: Quantization,
    source: Weights,
    kind: Callable[..., Weights],
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[DType],
    block: Block | None = None,
) -> list[Any]:
    """Converts weights into new arrays of that `kind`, whose `shapes` are those of one group.

    Plain values get a scale for each `block`.
    """
    shapes = [(source[0].shape[0], *shape) for shape in shapes]

    def work(pointers: list[int], stream: Any) -> None:
        views = (
            View.contiguous(True, pointer, shape, dtype, call.device)
            for pointer, shape, dtype in zip(pointers, shapes, dtypes, strict=True)
        )
        into(layout, source, kind(*views), stream, block)

    return call.run(call.library.results(shapes, dtypes, call.device), work)


def into(
    layout: Quantization, source: Weights, target: Weights, stream: Any, block: Block | None = None
) -> None:
    """Converts weights into arrays that exist already, and raises if they have NaN or Inf."""
    converter = convert_cpu if source[0].device == HOST else convert_gpu
    if (group := converter.convert(layout, source, target, stream, block)) is not None:
        problem = f"b[{group}] has NaN or Inf, or a number past the range of float32"
        if isinstance(source, Checkpoint):
            problem = f"data[{group}] or scales[{group}] has NaN, Inf or a byte that is no code"
        raise ValueError(f"{problem}, which {layout.format.public_name} weights cannot hold.")


def repack(call: Call, layout: Quantization, source: Weights, block: Block | None = None) -> Any:
    """Returns new memory with the weights in the layout that our kernels read."""
    return into_new(call, layout, source, Repacked, [layout.shape], [UINT8], block)[0]


def assemble(
    call: Call, layout: Quantization, block: Block, groups: int, matrices: Iterable[Coded]
) -> Any:
    """Returns the memory of new weights, made from one matrix at a time with a scale for each
    `block`.
    """
    shape = groups, *layout.shape

    def work(pointers: list[int], stream: Any) -> None:
        memory = View.contiguous(True, pointers[0], shape, UINT8, call.device)
        for group, matrix in enumerate(matrices if layout.n else ()):
            stored = matrix.regridded(layout.k, layout.n, block, layout.format.block)
            if stream is None:
                are_numbers = convert_cpu.pack(layout, stored, memory.rows(group, group + 1))
            else:  # each matrix's scratch memory is free for the next
                own = Stream(stream.handle, stream.device, stream.owner)
                try:
                    are_numbers = convert_gpu.pack(
                        layout, stored, memory.rows(group, group + 1), own
                    )
                finally:
                    own.finish()
            if not are_numbers:
                raise ValueError(f"The codes of expert {group} include NaN.")

    return call.run(call.library.results([shape], [UINT8], call.device), work)[0]


def disassemble(layout: Quantization, memory: Any) -> Coded:
    """Returns one group's matrix from its memory on the host, with the scales that are stored and a
    code in each byte.
    """
    codes, *rest = convert_cpu.load_repacked(layout, memory)
    return Coded(Codes(codes[..., None], 8), *rest)
