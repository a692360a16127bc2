"""Times lists that the library has never seen. Run `python -m benchmarks.new_lists`.

Needs PyTorch, CuPy and a GPU.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

import cupy
import numpy as np
import torch

import cublas_grouped as cg

from . import report, timing
from .case import DTYPES, check
from .random_lists import POOL, loop, pool, random_arrays, random_shapes, rng
from .report import Job, Row, rounded


def _check(lefts: Any, rights: Any, results: Any) -> None:
    products = [tuple(map(torch.from_dlpack, x)) for x in zip(lefts, rights, results, strict=True)]
    check("ours", products, False, 0)


def _new_list(count: int, dtype: str) -> Row:
    def draw() -> list[Any]:
        return [random_arrays(shapes, dtype) for shapes in random_shapes(count, 8, 120)]

    _check(*(example := draw()), cg.grouped_gemm(*example))
    contenders = {"ours": (cg.grouped_gemm, draw), "theirs": (loop, draw)}
    return report.against(timing.on_new_inputs(contenders))


def new_lists() -> Iterator[Job]:
    for count, dtype in [(2, "f64"), (8, "f64"), (16, "c128"), (16, "f16")]:
        yield f"{count} pairs, {dtype}", partial(_new_list, count, dtype)
    for count in 32, 128, 1000:
        yield f"{count:,} pairs, f64", partial(_new_list, count, "f64")


def _new_blocks(count: int) -> Row:
    buffers = pool("f64")[: POOL // 2], pool("f64")[POOL // 2 :]

    def ours(*shapes: Any) -> Any:
        return cg.grouped_gemm(cg.Blocks(buffers[0], shapes[0]), cg.Blocks(buffers[1], shapes[1]))

    draw = partial(random_shapes, count, 4, 32)
    _check(*map(cg.Blocks, buffers, example := draw()), ours(*example))
    theirs = loop, lambda: [random_arrays(shapes, "f64") for shapes in draw()]
    return report.against(timing.on_new_inputs({"ours": (ours, draw), "theirs": theirs}))


def new_blocks() -> Iterator[Job]:
    return ((f"Blocks, {count:,} pairs", partial(_new_blocks, count)) for count in (1000, 10_000))


def _gram(count: int, depth: int, dtype: str, columns: tuple[int, int]) -> Row:
    widths = np.random.default_rng(0).integers(columns[0], columns[1] + 1, count).tolist()
    random = partial(torch.randn, dtype=DTYPES[dtype], device="cuda")
    rights = [cupy.from_dlpack(random(depth, width)) for width in widths]
    lefts = [x.T for x in rights]
    calls = {"ours": cg.grouped_gemm, "theirs": loop}
    _check(lefts, rights, cg.grouped_gemm(lefts, rights))
    return report.against(
        timing.measure({name: [partial(call, lefts, rights)] for name, call in calls.items()})
    )


def gram() -> Iterator[Job]:
    """`x.T @ x` for each of some tall matrices. These lists repeat."""
    kinds = product([(8, 100_000), (20, 20_000)], ["f32", "f64"], [(8, 32), (32, 128)])
    for (count, depth), dtype, columns in kinds:
        label = "{} of depth {:,}, {} to {} columns, {}".format(count, depth, *columns, dtype)
        yield label, partial(_gram, count, depth, dtype, columns)


def _summed(count: int, outputs: int) -> Row:
    a, b, separate = (cupy.random.standard_normal((count, 32, 32)) for _ in range(3))
    totals, owners = cupy.zeros((outputs, 32, 32)), rng.integers(0, outputs, count)
    plans = {
        "summed": cg.plan(a, b, out=[totals[i] for i in owners.tolist()], beta=1),
        "separate": cg.plan(a, b, out=separate, beta=1),
    }
    plans["summed"].run()
    expected = cupy.asarray(np.eye(outputs)[owners].T) @ (a @ b).reshape(count, -1)
    assert cupy.allclose(totals.reshape(outputs, -1), expected, 0, 1e-10), "the sums are wrong"
    times = timing.measure({name: [plan.run] for name, plan in plans.items()})
    return {"ratio": round(times["separate"] / times["summed"], 2), "microseconds": rounded(times)}


def summed() -> Iterator[Job]:
    """A plan whose products are added into a few outputs, against one with an output for each."""
    for count, outputs in (1000, 1), (10_000, 500):
        yield f"{count:,} products into {outputs}", partial(_summed, count, outputs)


_FIRST_CALL = """
import sys, time, cupy, numpy, cublas_grouped as cg
shapes = numpy.random.default_rng(0).integers(8, 121, (32, 3)).tolist()
lists = [[cupy.asarray(numpy.ones(s[i : i + 2], sys.argv[1])) for s in shapes] for i in (0, 1)]
start = time.perf_counter()
assert cg.grouped_gemm(*lists)[0].get()[0, 0] == shapes[0][1]
print(time.perf_counter() - start)
"""


def _first_call() -> Row:
    row = {}
    for dtype in "float16", "float32", "float64", "complex128":
        with TemporaryDirectory() as empty:
            caches = {"CUBLAS_GROUPED_CACHE_DIR": empty, "CUDA_CACHE_PATH": empty}
            command = sys.executable, "-c", _FIRST_CALL, dtype
            row[dtype] = round(float(subprocess.check_output(command, env=os.environ | caches)), 2)
    return row


def first_call() -> Iterator[Job]:
    """Seconds, in a new process with no kernel cached."""
    yield "32 pairs", _first_call


if __name__ == "__main__":
    report.main("new_lists", __doc__, new_lists, new_blocks, gram, summed, first_call)
