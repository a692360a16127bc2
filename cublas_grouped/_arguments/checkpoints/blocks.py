"""Works out which weights each scale of a checkpoint covers, and never guesses."""

from typing import Any, NamedTuple

import numpy as np

from ..._core.problem import ceil_div
from ..._quant.formats import Block
from .configs import WHOLE, Scheme
from .tensors import Expert

_USUAL_BLOCK = 128  # of FP8, for which the kernels are fastest


def extent_of_block(
    extent: int, count: int, configured: int | None, name: str, may_be_short: bool = True
) -> int:
    """Returns how many of an axis's `extent` weights each of its `count` scales covers.

    Without a config there are two readings: equal blocks, or blocks of a power of two of which the
    last is short. The shapes have to allow exactly one.
    """
    if configured is not None:
        if count != (1 if configured < 1 else ceil_div(extent, configured)):
            raise ValueError(
                f"{name} has {count} for {extent} weights, but the config's block is {configured}."
            )
        return WHOLE if configured < 1 or (count == 1 and configured % 32) else configured
    if count == 1:
        return WHOLE
    readings = set()
    if count and extent:
        least = ceil_div(extent, count)
        power = 1 << (least - 1).bit_length()
        readings |= {least} if extent % count == 0 else set()
        readings |= {power} if may_be_short and ceil_div(extent, power) == count else set()
    if len(readings) == 1:
        return int(readings.pop())
    found = (
        "fits blocks of {} and of {}".format(*sorted(readings)) if readings else "tells no block"
    )
    raise ValueError(f"{name} has {count} for {extent} weights, which {found}. Pass the config.")


def block_of(shape: tuple[int, ...], name: str, k: int, n: int, scheme: Scheme) -> Block:
    """Returns the block of scales for a tensor, its channels, groups or blocks, columns first."""
    if len(shape) > 2:
        raise ValueError(f"An expert's {name} has shape {shape}, but must have up to 2 axes.")
    is_grid, (across, down) = len(shape) == 2, (*shape, 1, 1)[:2]
    block_k = extent_of_block(k, down, scheme.block_k, name)
    if across == n and scheme.block_n in (None, 1):
        return block_k, 1
    block_n = extent_of_block(n, across, scheme.block_n, name, may_be_short=is_grid)
    usual = _USUAL_BLOCK, _USUAL_BLOCK
    if (
        is_grid
        and scheme.block_n is None
        and covered((block_k, block_n), k, n) == covered(usual, k, n)
    ):
        return usual
    return block_k, block_n


def covered(block: Block, k: int, n: int) -> tuple[int, ...]:
    """Returns the extents of a matrix's first block, which is all that tells two blocks apart."""
    pairs = zip(block, (k, n), strict=True)
    return tuple(extent if step == WHOLE else min(step, extent) for step, extent in pairs)


class Groups(NamedTuple):
    """Holds the blocks along K, as a tensor with each row's group gives them."""

    extent: int
    scales: Any  # for each block, the index of its scale


def groups_of_rows(expert: Expert, name: str, k: int, count: int, scheme: Scheme) -> Groups | None:
    """Reads the tensor `name`, if there is one, for weights that have `count` scales along K.

    They may be a rank's rows of a larger matrix, with all of its scales or only with their own. If
    they start inside a group, the groups are cut into smaller blocks.
    """
    groups = expert.values(name, ("int64", "int32"), (k,)) if name in expert else np.empty(0)
    if (groups == -1).all():  # as compressed-tensors leaves one that it has not used
        if scheme.is_reordered:
            raise ValueError(
                f"The config says that the rows are reordered, but there is no {name}."
            )
        return None
    steps = np.diff(groups)
    if groups[0] < 0 or ((steps != 0) & (steps != 1)).any():
        raise ValueError(
            f"{name} reorders the rows (activation order), which no kernel of ours reads."
        )
    starts = steps.nonzero()[0] + 1  # of all groups but the first
    if count == len(starts) + 1:
        groups = groups - groups[0]
    elif count <= groups[-1]:
        raise ValueError(f"{name} names group {groups[-1]}, but there are {count} scales along K.")

    lengths, size = np.diff([0, *starts, k]), scheme.block_k
    if size is not None and not (
        len(lengths) == 1 if size < 1 else lengths.max() <= size and (lengths[1:-1] == size).all()
    ):
        raise ValueError(
            f"{name} has groups of {lengths.max()} rows, but the config's block is {size}."
        )
    if len(starts) == 0:
        return Groups(extent_of_block(k, 1, size, name), groups[:1])
    extent = int(np.gcd.reduce([*starts, size or 0]))
    if extent % 32 and len(lengths) > 1 and lengths[0] < (size or lengths[1]):
        raise ValueError(
            f"{name} starts inside a group, {lengths[0]} rows before its end. Cut the weights at a "
            "multiple of 32 rows."
        )
    return Groups(extent, groups[::extent])
