"""Very small products, and matrices times vectors, on small_list.cu."""

from functools import cache
from typing import NamedTuple

from ..._core.columns import is_always
from ..._core.dtypes import DType
from ..._core.pairs import Pairs
from ..._core.problem import ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..common import ListLaunch, list_launch
from ..common.list_launch import TableLaunch
from ..common.list_table import Grid, ListKernel

_THREADS, _WARP = 128, 32
_BATCH = 4  # `kBatch`: the steps along k whose loads are in flight together
_ELEMENTS = 4  # `kElements`, for which a thread reads a pair once, if it is in no chain

_SMALL_AREA = 144  # of an average result. From here on the tensor cores win, even with padding.
_SHORT_K = 64  # for each lane that is free to share it. A tile's loads pay off over a longer one.
_SHORT_K_OF_VECTORS = 96  # the same, for a matrix that fills the tiles along one side
_MOST_TRIPS = 96  # to memory that one thread makes in turn, at about 0.4 µs each
_MOST_IDLE = 4  # threads for each that has work, beyond those that the GPU holds at once
_RESIDENT_THREADS = 1024  # on a multiprocessor


class Team(NamedTuple):
    """Holds the threads of each job, and those of them that share one element.

    All are powers of two.
    """

    threads: int
    k_lanes: int
    link_lanes: int


def variant(operand: DType, result: DType, has_chains: bool) -> Variant:
    return Variant.of("small_list", OPERAND=operand, RESULT=result, HAS_CHAINS=int(has_chains))


@cache
def _kernel(operand: DType, result: DType, has_chains: bool, device: Device) -> ListKernel:
    return ListKernel(variant(operand, result, has_chains), device, _THREADS)


def _power_of_two(least: float, most: int = 1 << 20) -> int:
    return min(1 << max(int(least + 0.99) - 1, 0).bit_length(), most)


def team_for(pairs: Pairs, device: Device) -> Team | None:
    """Returns how the kernel would share out the pairs, or None if tiles suit them better.

    All jobs get teams of one size, so it leaves lists alone whose pairs differ too much.
    """
    totals, size = pairs.totals, pairs.operand.size
    resident, area = _RESIDENT_THREADS * device.multiprocessors, totals.area / pairs.length
    k, links = totals.work / totals.area, pairs.length / totals.results
    spare = _power_of_two(resident / (area * totals.results))
    is_small = area <= (_SMALL_AREA / 2 if size == 16 else _SMALL_AREA)
    if totals.most_columns == 1 or totals.most_rows == 1:
        if not is_small and k > _SHORT_K_OF_VECTORS * spare:
            return None
    elif not is_small or k > _SHORT_K * spare:
        return None

    # Lanes share a k that is contiguous, since their loads then are too. They share any k, and the
    # links of chains, where the GPU would otherwise be idle.
    is_along_k = (totals.most_columns == 1 and is_always(pairs.a.column_strides, size)) or (
        totals.most_rows == 1 and is_always(pairs.b.row_strides, size)
    )
    k_lanes = _power_of_two(k / _BATCH, _WARP if is_along_k else min(spare, _WARP))
    link_lanes = _power_of_two(min(links / 2, spare / k_lanes), _WARP // k_lanes)
    lanes = k_lanes * link_lanes

    # Lanes take several elements if there are enough, but not so many that the largest lags.
    trips = ceil_div(totals.most_links, link_lanes) * (
        1 + ceil_div(totals.longest_k, _BATCH * k_lanes)
    )
    if trips > _MOST_TRIPS:
        return None
    largest = totals.most_rows * totals.most_columns
    each = min(max(area * totals.results * lanes / resident, 1), _ELEMENTS if links == 1 else 1)
    at_once = _power_of_two(max(area / each, largest * trips / _MOST_TRIPS), 1 << 31)
    threads = at_once * lanes * totals.results
    if threads > min(_MOST_IDLE * area * lanes * totals.results + resident, 1 << 31):
        return None
    return Team(at_once * lanes, k_lanes, link_lanes) if largest < 1 << 31 else None


def prepare(pairs: Pairs, team: Team, device: Device, is_reused: bool) -> ListLaunch:
    jobs = list_launch.jobs_of(pairs, is_sorted=False)
    blocks = ceil_div(jobs.length * team.threads, _THREADS)
    grid = Grid(blocks, jobs.length, 0, 0, *team)
    kernel = _kernel(pairs.operand, pairs.result, pairs.heads is not None, device)
    return TableLaunch(pairs, kernel, jobs, grid, 0, is_reused)
