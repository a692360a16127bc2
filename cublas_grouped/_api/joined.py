"""Joins quantized weights along N, changing no value."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arguments import operands, quantized
from .._arrays.namespaces import namespace_of
from .._quant.formats import UNIT, Block, Quantization, format_for
from .._quant.forms import Coded, Codes
from .._runtime import convert


class Part(NamedTuple):
    """Holds the insides of one `QuantizedWeights`."""

    memory: Any
    layout: Quantization
    block: Block


def matrices_of(memory: Any, layout: Quantization) -> Iterator[Coded]:
    """Yields each group's codes and scales on the host, one at a time."""
    for group in range(memory.shape[0] if layout.n else 0):
        yield convert.disassemble(
            layout, quantized.on_host(memory[group], "The array in these weights")
        )


def join(parts: Sequence[Part]) -> Part:
    """Returns the parts side by side. Their memory is only concatenated if each starts a slice."""
    first, (call, _) = parts[0], quantized.begin(parts[0].memory, "weights[0]")
    for i, part in enumerate(parts):
        quantized.check_memory(
            operands.read(call, part.memory, f"weights[{i}]"), part.layout, f"weights[{i}]"
        )
        if _kind(part) != _kind(first):
            raise ValueError(f"weights[{i}] is {_kind(part)}, but weights[0] is {_kind(first)}.")
    parts = [part for part in parts if part.layout.n] or parts[:1]
    (k_step, n_step), widths = parts[0].block, [part.layout.n for part in parts]
    keeps_block = len(parts) == 1 or (
        n_step > 0
        and all(part.block[1] == n_step for part in parts)
        and not any(n % n_step for n in widths[:-1])
    )
    block, has_zeros = (
        (k_step, n_step if keeps_block else 1),
        any(x.layout.format.has_zeros for x in parts),
    )
    format = format_for(first.layout.format.public_name, block, has_zeros)
    layout, ns = Quantization(format.name, first.layout.k, sum(widths)), namespace_of(first.memory)
    are_alike = all(x.layout.format is format and namespace_of(x.memory) is ns for x in parts)
    if are_alike and not any(n % UNIT for n in widths[:-1]):
        with ns.working_on(first.memory):
            return Part(ns.xp.concatenate([part.memory for part in parts], axis=1), layout, block)

    each = (list(matrices_of(part.memory, part.layout)) for part in parts)
    matrices = [_side_by_side(some, parts, layout) for some in zip(*each, strict=True)]
    stored = format.block[0], 1
    return Part(
        convert.assemble(call, layout, stored, first.memory.shape[0], matrices), layout, block
    )


def _kind(part: Part) -> str:
    layout = part.layout
    return (
        f"{layout.format.public_name} with {part.memory.shape[0]} groups, K = {layout.k} and "
        f"blocks of {part.block[0]} along K"
    )


def _side_by_side(matrices: Sequence[Coded], parts: Sequence[Part], layout: Quantization) -> Coded:
    """Joins one group's matrices along N, and gives every column scales of its own."""
    format, columns = layout.format, []
    for matrix, (_, own, _) in zip(matrices, parts, strict=True):
        codes, scales, zeros, factors = matrix.regridded(
            own.k, own.n, own.format.block, (format.block[0], 1)
        )
        if zeros is None and format.has_zeros:
            zeros = np.full(scales.shape, 1 << format.bits - 1, np.uint8)
        columns.append((codes.data, scales, zeros, factors))
    data, *rest = (
        None if some[0] is None else np.concatenate(some) for some in zip(*columns, strict=True)
    )
    return Coded(Codes(data, 8), *rest)
