"""The data of one workload, and the check that a contender's result has to pass."""

from itertools import pairwise

import numpy as np
import torch

from .workloads import Workload

DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "tf32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "c128": torch.complex128,
}


Product = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a, b and out


class Case:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.tf32 = workload.dtype == "tf32"
        groups, k, n = workload.groups, workload.k, workload.n
        options = {"dtype": DTYPES[workload.dtype], "device": "cuda"}
        x = torch.randn(workload.rows, k, **options)
        self.is_gradient = workload.form == "wgrad"
        if self.is_gradient:
            self.a, self.b = x.T, torch.randn(workload.rows, n, **options)
        elif workload.form == "nt":
            self.a, self.b = x, torch.randn(groups, n, k, **options).mT
        else:
            self.a, self.b = x, torch.randn(groups, k, n, **options)
        shape = (groups, k, n) if self.is_gradient else (workload.rows, n)
        self.out = torch.empty(shape, **options)  # for the peers that take one

    def products(self, sizes: np.ndarray, out: torch.Tensor | None = None) -> list[Product]:
        """Of each group that has something to write."""
        a, b, out = self.a, self.b, self.out if out is None else out
        spans = [slice(*span) for span in pairwise(np.cumsum([0, *sizes]).tolist())]
        if self.is_gradient:
            return [(a[:, span], b[span], out[g]) for g, span in enumerate(spans)]
        return [(a[span], b[g], out[span]) for g, span in enumerate(spans) if sizes[g]]

    def dense(self) -> Product:
        """One ordinary product with the same arithmetic."""
        return (self.a, self.b, self.out[0]) if self.is_gradient else (self.a, self.b[0], self.out)

    def bytes_moved(self, sizes: np.ndarray) -> int:
        share_of_b = 1 if self.is_gradient else np.count_nonzero(sizes) / len(sizes)
        return self.a.nbytes + int(share_of_b * self.b.nbytes) + self.out.nbytes

    def check(self, name: str, y: torch.Tensor, sizes: np.ndarray, slack: float = 0) -> None:
        assert y.isfinite().all(), f"{name} left elements unwritten"
        check(name, self.products(sizes, y), self.tf32, slack)


def check(name: str, products: list[Product], tf32: bool, slack: float) -> None:
    """The end rows of up to 32 products match float64.

    `slack` allows for peers that may round partial sums to 16 bits.
    """
    dtype = products[0][2].dtype
    limits, wide = torch.finfo(dtype), torch.promote_types(dtype, torch.float64)
    relative = 16 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps / 2
    relative += tf32 * 2.0**-9 + slack * limits.eps
    underflow = limits.smallest_normal * limits.eps / 2
    for a, b, got in products[:: -(-len(products) // 32)]:
        a, b = a[[0, -1]].to(wide), b.to(wide)
        exact = a @ b
        allowed = limits.eps / 2 * exact.abs() + relative * (a.abs() @ b.abs())
        assert ((got[[0, -1]] - exact).abs() <= allowed + underflow).all(), f"{name} is wrong"
