"""Times jitted products beside JAX's own Mosaic kernel. Run `python -m benchmarks.mosaic`.

Needs a Hopper GPU, PyTorch, and JAX with llvmlite.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

from cublas_grouped import compat

from . import report, workloads
from .case import Case
from .jitted import Program, measure_programs
from .report import Job, Row
from .workloads import Workload

_TILES = {(128, 128): 5, (128, 192): 4, (192, 128): 4}  # with the stages that there is room for
_BAND_TILES = 1, 2, 4, 8  # across
_FINALISTS, _BRIEF_SECONDS = 3, 0.005


def _settings(columns: int) -> Iterator[dict[str, int]]:
    """Yields those of the kernel's settings that fit a width. It has no default."""
    for ((down, across), stages), band in product(_TILES.items(), _BAND_TILES):
        if columns % (band * across) == 0:
            tile = {"block_m": down, "block_n": across, "block_k": 64}
            yield tile | {"max_concurrent_steps": stages, "grid_block_n": band}


def _one_product(workload: Workload) -> Row:
    case, (sizes,) = Case(workload), workload.draws()
    torch.cuda.synchronize()
    a, b, on_gpu = *map(jnp.from_dlpack, (case.a, case.b)), jnp.asarray(sizes, "int32")
    theirs: dict[str, Program] = {}
    for settings in _settings(workload.n):
        kernel = jax.jit(partial(ragged_dot_mgpu.ragged_dot, **settings))
        theirs[str(settings)] = partial(kernel, a, b, group_sizes=on_gpu)
    brief = measure_programs(theirs, _BRIEF_SECONDS)

    programs = {name: theirs[name] for name in sorted(brief, key=brief.get)[:_FINALISTS]}
    programs["ours"] = partial(jax.jit(compat.ragged_dot), a, b, on_gpu)
    for name, run in programs.items():
        case.check(name, torch.from_dlpack(run().block_until_ready()), sizes)
    times = measure_programs(programs)
    ours, best = times.pop("ours"), min(times, key=times.get)
    return report.against({"ours": ours, "theirs": times[best]}) | {"settings": best}


def products() -> Iterator[Job]:
    for workload in workloads.load("(mixtral-up|qwen3-30b-up|qwen3-30b-down)/nn"):
        yield workload.label, partial(_one_product, workload)


if __name__ == "__main__":
    report.main("mosaic", __doc__, products)
