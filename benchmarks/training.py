"""Times training steps beside PyTorch's own. Run `python -m benchmarks.training`.

Needs a GPU and PyTorch.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

import cublas_grouped as cg

from . import report, timing, workloads
from .case import Case
from .report import Job, Row
from .workloads import Workload

Step = Callable[[], tuple[torch.Tensor, ...]]  # gives the output and the gradients

SPLIT_K_BYTES = 72 << 20  # four tiles of sums for each worker, which a large layer's peak hides
_SMALL_LAYERS = [  # groups, rows, k, n
    (8, 8192, 1024, 2048),
    (32, 16384, 1024, 1024),
    (64, 16384, 2048, 1024),
    (8, 16384, 2048, 2048),
    (16, 32768, 2048, 1408),
]


def _peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def assert_agree(got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Raises if any element is off by more than that share of the largest expected one."""
    assert (got - expected).abs().max() <= tolerance * expected.abs().max(), "they differ"


def result_and_gradients(
    forward: Callable[[], Any], leaves: Sequence[Any], dy: Any
) -> tuple[torch.Tensor, ...]:
    y = forward()
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def compare_steps(
    ours: Callable[[], Any], theirs: Callable[[], Any], leaves: list[Any], scratch: int = 0
) -> Row:
    step = partial(result_and_gradients, leaves=leaves, dy=torch.randn_like(ours()))
    steps = {"ours": partial(step, ours), "theirs": partial(step, theirs)}
    for got, expected in zip(steps["ours"](), steps["theirs"](), strict=True):
        assert_agree(got, expected, 2**-6 if got.dtype.itemsize == 2 else 2**-14)
    times = timing.measure({who: [step] for who, step in steps.items()})
    peaks = {who: _peak_bytes(step) for who, step in steps.items()}
    assert peaks["ours"] <= peaks["theirs"] + scratch, f"our peak memory is higher: {peaks}"
    return report.against(times) | {"peak_bytes": peaks}


def _pytorch(workload: Workload, scratch: int = 0) -> Row:
    case, (sizes,) = Case(workload), workload.draws()
    sizes = torch.tensor(sizes, dtype=torch.int32, device="cuda")
    x, w, ends = case.a.requires_grad_(), case.b.requires_grad_(), sizes.cumsum(0).int()
    ours, theirs = partial(cg.ragged_matmul, x, w, sizes), partial(torch._grouped_mm, x, w, ends)
    return compare_steps(ours, theirs, [x, w], scratch)


def pytorch() -> Iterator[Job]:
    """Forward and backward, against torch._grouped_mm."""
    for workload in workloads.load("train/.*/n[nt]"):
        if workload.dtype == "bf16":
            yield workload.label, partial(_pytorch, workload)


def small_layers() -> Iterator[Job]:
    """The same where the three kernels take 0.2 to 1 ms, so that the host's time counts."""
    for shape, form in product(_SMALL_LAYERS, ["nt", "nn"]):
        workload = Workload("small", "x".join(map(str, shape)), form, "bf16", *shape, "routed")
        yield workload.label, partial(_pytorch, workload, SPLIT_K_BYTES)


if __name__ == "__main__":
    report.main("training", __doc__, pytorch, small_layers)
