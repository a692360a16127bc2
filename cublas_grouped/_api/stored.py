"""What a pickle of quantized weights holds in version 2, which is set out in docs/quantized.md."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from .._arguments import operands, quantized
from .._arguments.checkpoints.layouts import finite
from .._arguments.checkpoints.tensors import Expert, experts_of
from .._arrays.namespaces import namespace_of
from .._core.problem import ceil_div
from .._quant.formats import Block, Quantization, format_for
from .._quant.forms import Coded, Codes
from .._runtime import convert

_ARRAYS = "data", "scales", "zeros", "factors"


def _arrays(layout: Quantization, block: Block) -> dict[str, tuple[tuple[int, ...], str]]:
    """Returns the shape in one group, and the type, of each array that stores such weights."""
    format, k, n = layout.format, layout.k, layout.n
    grid = tuple(
        1 if step < 0 else ceil_div(size, step)
        for size, step in zip((n, k), block[::-1], strict=True)
    )
    arrays: dict[str, tuple[tuple[int, ...], str]] = {
        "data": ((n, ceil_div(k * format.bits, 8)), "uint8"),
        "scales": (grid, format.scale.name),
    }
    if format.has_zeros:
        arrays["zeros"] = grid, "uint8"
    if format.has_factors:
        arrays["factors"] = (n, 2), "float32"
    return arrays


def state_of(
    memory: Any, layout: Quantization, block: Block, matrices: Iterable[Coded]
) -> dict[str, Any]:
    """Returns what a pickle stores.

    Its arrays are of the library of `memory`, and on its device.
    """
    ns, kinds = namespace_of(memory), _arrays(layout, block)
    parts: dict[str, list[Any]] = {name: [] for name in kinds}
    with ns.working_on(memory):
        for matrix in matrices if layout.k and layout.n else ():
            codes, scales, *rest = matrix.regridded(layout.k, layout.n, layout.format.block, block)
            data = codes.data[..., 0]
            if layout.format.bits == 4:
                data = np.pad(data, [(0, 0), (0, layout.k % 2)])
                data = data[:, ::2] | data[:, 1::2] << 4
            if layout.format.has_factors:
                scales = scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
            for name, array in zip(_ARRAYS, (data, scales, *rest), strict=True):
                if array is not None:
                    parts[name].append(ns.from_host(array.copy(), memory))
        arrays = {
            name: ns.xp.stack(parts[name])
            if parts[name]
            else ns.from_host(np.ones((memory.shape[0], *shape), dtype), memory)
            for name, (shape, dtype) in kinds.items()
        }
    return dict(version=2, format=layout.format.public_name, block=block, k=layout.k, **arrays)


def restore(state: dict[str, Any]) -> tuple[Any, Quantization, Block]:
    """Checks what a pickle has stored, and returns the weights' memory, their layout and their
    block.
    """
    arrays = {name: state[name] for name in _ARRAYS if name in state}
    operands.check_rank(arrays["data"], "data", 3)
    name, block = (
        quantized.format_name(state["format"]),
        quantized.integer_pair(state["block"], "block"),
    )
    groups, n, _ = arrays["data"].shape
    if type(state["k"]) is not int or state["k"] < 0 or block[1] < -1 or block[1] == 0:
        raise ValueError(
            f"These stored weights are damaged: k is {state['k']!r} and block {block}."
        )
    layout = Quantization(format_for(name, block, "zeros" in arrays).name, state["k"], n)
    kinds, bits = _arrays(layout, block), layout.format.bits
    if bits == 6 or name == "mxfp4":
        raise ValueError(f"These stored weights are damaged: version 2 holds no {name}.")

    def matrix(expert: Expert) -> Coded:
        data = expert.codes("data", ["uint8"], "N, K bits / 8")
        if data.shape[:2] != kinds["data"][0]:
            raise ValueError(
                f"data has shape {arrays['data'].shape}, which does not hold k = {layout.k}."
            )
        read = {x: expert.values(x, [kinds[x][1]], kinds[x][0]) for x in list(kinds)[1:]}
        expert.require_all_used()
        scales, zeros, factors = map(read.get, _ARRAYS[1:])
        if zeros is not None and (zeros >> bits - 1 > 1).any():
            raise ValueError("zeros has a byte that is no code.")
        if factors is not None and not finite(factors, "factors")[:, 1].all():
            raise ValueError("factors has a divisor of zero.")
        return Coded(
            Codes(data, bits), finite(scales, "scales", ml_dtypes.float8_e4m3fn), zeros, factors
        )

    matrices = list(map(matrix, experts_of(arrays)[1]))
    call, _ = quantized.begin(arrays["data"], "data")
    return convert.assemble(call, layout, block, groups, matrices), layout, block
