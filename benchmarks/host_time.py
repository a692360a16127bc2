"""Times how long a warm ragged_matmul keeps the host. Run `python -m benchmarks.host_time`.

Needs PyTorch, CuPy and a GPU.
"""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import count
from operator import matmul
from typing import Any

import torch

import cublas_grouped as cg

from . import report, timing
from .report import Job, Row


def _host_cost(library: str) -> Row:
    """Warm calls whose M and addresses keep changing, beside one small product of the library's."""
    convert = torch.as_tensor if library == "PyTorch" else import_module("cupy").from_dlpack

    def random(*shape: int, dtype: torch.dtype = torch.float16) -> Any:
        return convert(torch.randn(shape, dtype=dtype, device="cuda"))

    sizes, alphas = convert(torch.full((8,), 8, dtype=torch.int32, device="cuda")), count(1.0, 1e-6)
    pairs = [(random(64 + i, 64), random(8, 64, 64)) for i in range(200)]
    wide, multiply = random(8, 64, 64, dtype=torch.float32), cg.ragged_matmul
    calls = {
        "plain": [lambda x=x, w=w: multiply(x, w, sizes) for x, w in pairs],
        "out": [
            lambda x=x, w=w, y=y: multiply(x, w, sizes, out=y)
            for (x, w), y in ((pair, random(*pair[0].shape)) for pair in pairs)
        ],
        "new alpha": [lambda x=x, w=w: multiply(x, w, sizes, alpha=next(alphas)) for x, w in pairs],
        "two types": [lambda x=x: multiply(x, wide, sizes) for x, _ in pairs],
        "one matmul": [partial(matmul, pairs[0][0], pairs[0][1][0])] * len(pairs),
    }
    times = timing.host_time(calls)
    ratio = round(times["one matmul"] / times["plain"], 3)
    return {"ratio": ratio, "microseconds": report.rounded(times)}


def warm_calls() -> Iterator[Job]:
    return ((library, partial(_host_cost, library)) for library in ("PyTorch", "CuPy"))


if __name__ == "__main__":
    report.main("host_time", __doc__, warm_calls)
