"""The arguments of `QuantizedWeights.from_checkpoint`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._arrays.library import Call
from ..._quant.formats import Block, Quantization, format_for
from ..._quant.forms import Coded
from . import configs, layouts
from .tensors import Projection, experts_of


class Parsed(NamedTuple):
    call: Call
    layout: Quantization
    block: Block
    dtype: str
    matrices: list[Coded]


def parse(tensors: Any, layout: Any) -> Parsed:
    config = configs.read(layout)
    call, experts = experts_of(tensors)
    if not experts:
        raise ValueError("tensors has no expert.")
    found: list[Projection] = []
    for index, expert in enumerate(experts):
        try:
            found.append(layouts.READERS[config.layout](expert, config))
            expert.require_all_used()
        except (TypeError, ValueError) as error:
            where = "" if isinstance(tensors, Mapping) else f" It is that of expert {index}."
            raise type(error)(f"{error}{where}") from None
        if found[index].kind != found[0].kind:
            raise ValueError(
                f"Expert {index} is {found[index].kind}, but expert 0 is {found[0].kind}."
            )
    first = found[0]
    name = format_for(first.format, first.block, first.coded.zeros is not None).name
    matrices = [each.coded for each in found]
    return Parsed(call(), Quantization(name, first.k, first.n), first.block, first.dtype, matrices)
