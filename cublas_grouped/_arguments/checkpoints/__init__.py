"""The arguments of `QuantizedWeights.from_checkpoint`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._arrays.library import Call
from ..._quant.formats import Block, Quantization, format_for
from ..._quant.forms import Coded
from . import configs, layouts
from .blocks import covered
from .tensors import Expert, Projection, experts_of


class Parsed(NamedTuple):
    """Holds a checkpoint's projection, checked and ready to be packed."""

    call: Call
    layout: Quantization
    block: Block
    dtype: str
    matrices: list[Coded]
    scheme: configs.Scheme  # the first of the config's that fits


def parse(tensors: Any, layout: Any) -> Parsed:
    """Reads the tensors by each of the config's schemes, and raises unless those that fit agree."""
    schemes = configs.read(layout)
    call, experts = experts_of(tensors)
    if not experts:
        raise ValueError("tensors has no expert.")
    readings, fitting, errors = [], [], []
    for scheme in schemes:
        try:
            readings.append(_read(experts, scheme, are_stacked=isinstance(tensors, Mapping)))
            fitting.append(scheme)
        except (TypeError, ValueError) as error:
            errors.append(error)
    if not readings:
        reasons = " ".join(dict.fromkeys(map(str, errors)))
        preface = f"None of the config's {len(errors)} schemes fits. " * (len(errors) > 1)
        raise type(errors[0])(preface + reasons) from None

    found = readings[0]
    for other in readings[1:]:
        if not all(map(_have_same_values, found, other)):
            raise ValueError(
                f"Two of the config's schemes fit the tensors, and give other values: as "
                f"{found[0].kind}, and as {other[0].kind}. Pass a config with only the experts'."
            )
    first = found[0]
    name = format_for(first.format, first.block, first.coded.zeros is not None).name
    matrices = [each.coded for each in found]
    own = Quantization(name, first.k, first.n)
    return Parsed(call(), own, first.block, first.dtype, matrices, fitting[0])


def _read(experts: list[Expert], scheme: configs.Scheme, are_stacked: bool) -> list[Projection]:
    """Reads every expert by one scheme, or raises if that does not fit their tensors."""
    found: list[Projection] = []
    for index, expert in enumerate(each.anew() for each in experts):
        try:
            found.append(layouts.READERS[scheme.layout](expert, scheme))
            expert.require_all_used()
        except (TypeError, ValueError) as error:
            where = "" if are_stacked else f" It is that of expert {index}."
            raise type(error)(f"{error}{where}") from None
        if found[index].kind != found[0].kind:
            raise ValueError(
                f"Expert {index} is {found[index].kind}, but expert 0 is {found[0].kind}."
            )
    return found


def _have_same_values(first: Projection, second: Projection) -> bool:
    """Returns whether two readings of the same tensors give the same weights."""
    return (
        (first.format, first.k) == (second.format, second.k)
        and covered(first.block, first.k, first.n) == covered(second.block, second.k, second.n)
        and np.array_equal(first.coded.scales, second.coded.scales)
        and np.array_equal(first.coded.zeros, second.coded.zeros)
    )
