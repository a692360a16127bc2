"""The data of one workload, and the check that a contender's result has to pass."""

from itertools import pairwise

import numpy as np
import torch

from .workloads import Workload

_DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "tf32": torch.float32,
    "f64": torch.float64,
}


class Case:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.tf32 = workload.dtype == "tf32"
        groups, k, n = workload.groups, workload.k, workload.n
        options = {"dtype": _DTYPES[workload.dtype], "device": "cuda"}
        self.x = torch.randn(workload.rows, k, **options)
        if workload.form == "nt":
            self.w = torch.randn(groups, n, k, **options).mT
        else:
            self.w = torch.randn(groups, k, n, **options)
        self.out = torch.empty(workload.rows, n, **options)  # for the peers that take one

    def bytes_moved(self, sizes: np.ndarray) -> int:
        return self.x.nbytes + self.out.nbytes + np.count_nonzero(sizes) * self.w[0].nbytes

    def check(self, name: str, y: torch.Tensor, sizes: np.ndarray, slack: float = 0) -> None:
        """Every element is finite, and up to 32 groups' end rows match float64.

        `slack` allows for peers that may round partial sums to 16 bits.
        """
        assert y.isfinite().all(), f"{name} left elements unwritten"
        spans = spans_of(sizes)
        relative = 16 * torch.finfo(torch.promote_types(y.dtype, torch.float32)).eps / 2
        relative += self.tf32 * 2.0**-9 + slack * torch.finfo(y.dtype).eps
        for group, start, stop in spans[:: -(-len(spans) // 32)]:
            a, b = self.x[[start, stop - 1]].double(), self.w[group].double()
            exact = a @ b
            allowed = torch.finfo(y.dtype).eps / 2 * exact.abs() + relative * (a.abs() @ b.abs())
            error = (y[[start, stop - 1]] - exact).abs()
            assert (error <= allowed).all(), f"{name} is wrong in group {group}"


def spans_of(sizes: np.ndarray) -> list[tuple[int, int, int]]:
    """The index, first row and end row of each group that has rows."""
    offsets = np.cumsum([0, *sizes]).tolist()
    return [(g, start, stop) for g, (start, stop) in enumerate(pairwise(offsets)) if stop > start]
