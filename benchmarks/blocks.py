"""Times many small blocks, and block-sparse matrices times vectors, beside CuPy's own means.

Run `python -m benchmarks.blocks`. Needs PyTorch, CuPy and a GPU.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import cupy
import numpy as np
from cupyx.scipy.sparse import coo_matrix

import cublas_grouped as cg

from . import report, timing
from .random_lists import pool, random_shapes, rng
from .report import Job, Row

_MANY = 100_000


def _against(ours: Callable[[], Any], theirs: Callable[[], Any]) -> Row:
    return report.against(timing.measure({"ours": [ours], "theirs": [theirs]}))


def _assert_close(y: Any, expected: Any) -> None:
    assert cupy.allclose(y, expected, 0, 1e-10), "we are wrong"


def _on_new_shapes(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Row:
    draw = partial(random_shapes, 1000, 8, 120)
    y, expected = (call(*example).buffer for example in [draw()] for call in (ours, theirs))
    _assert_close(y[: len(expected)], expected)
    return report.against(timing.on_new_inputs({"ours": (ours, draw), "theirs": (theirs, draw)}))


def _real_times_complex() -> Row:
    def multiply(casts_first: bool, lefts: Any, rights: Any) -> Any:
        real = pool("f64")[: int(lefts[:, 0] @ lefts[:, 1])]
        a = cg.Blocks(real.astype(complex) if casts_first else real, lefts)
        return cg.grouped_gemm(a, cg.Blocks(pool("c128"), rights))

    return _on_new_shapes(partial(multiply, False), partial(multiply, True))


def _with_out() -> Row:
    def multiply(has_out: bool, lefts: Any, rights: Any) -> Any:
        a, b, out = cg.Blocks(pool("f64"), lefts), cg.Blocks(pool("f64"), rights), None
        if has_out:
            out = cg.Blocks(pool("f64", "outputs"), np.stack([lefts[:, 0], rights[:, 1]], 1))
        return cg.grouped_gemm(a, b, out=out)

    return _on_new_shapes(partial(multiply, True), partial(multiply, False))


def new_blocks() -> Iterator[Job]:
    yield "1,000 real times complex, against casting first", _real_times_complex
    yield "1,000 with out, against the same without", _with_out


def _stacks(side: int) -> Row:
    a, b = cupy.random.standard_normal((2, _MANY, side, side))
    _assert_close(cg.grouped_gemm(a, b), a @ b)
    return _against(partial(cg.grouped_gemm, a, b), partial(cupy.matmul, a, b))


def _padded(blocks: cg.Blocks) -> Any:
    """Returns the blocks, which have no gaps, as a stack of 8 × 8 that is filled up with zeros."""
    (heights, widths), steps = blocks.shapes.T[..., None, None], np.arange(8)
    is_within = cupy.asarray((steps[:, None] < heights) & (steps < widths))
    stack = cupy.zeros(is_within.shape)
    stack[is_within] = blocks.buffer[: int(is_within.sum())]
    return stack


def _small_plan() -> Row:
    memory = pool("f64"), pool("f64")[1 << 24 :]
    a, b = map(cg.Blocks, memory, random_shapes(_MANY, 2, 8))
    plan, theirs = cg.plan(a, b), partial(cupy.matmul, _padded(a), _padded(b))
    _assert_close(_padded(plan.run()), theirs())
    return _against(plan.run, theirs)


def small() -> Iterator[Job]:
    for side in 3, 8:
        yield f"Two 3-D arrays of {side} × {side}", partial(_stacks, side)
    yield "A plan of blocks of 2 to 8", _small_plan


def _stencil(cells: int) -> tuple[Any, Any]:
    """Returns the row and the column of each block of a 27-point stencil on a cube, by rows."""
    grid = np.indices([cells] * 3).reshape(3, -1, 1)
    neighbours = grid + np.array(list(product([-1, 0, 1], repeat=3))).T[:, None]
    rows, steps = ((neighbours >= 0) & (neighbours < cells)).all(0).nonzero()
    return rows, np.ravel_multi_index(tuple(neighbours[:, rows, steps]), [cells] * 3)


def _block_sparse(side: int, cells: int, is_new: bool) -> Row:
    rows, columns = _stencil(cells)
    values = cupy.random.standard_normal((len(rows), side, side))
    x = cupy.asarray(rng.standard_normal(cells**3 * side))
    places = np.indices((side, side))[:, None] + side * np.array([rows, columns])[..., None, None]
    matrix = coo_matrix((values.ravel(), tuple(cupy.asarray(places.reshape(2, -1))))).tocsr()

    pieces = cg.Blocks(x, [(side, 1)] * cells**3)
    plan = cg.plan(
        cg.Blocks(values.ravel(), [(side, side)] * len(rows)), pieces[columns], sum_into=rows
    )
    ours = partial(plan.run, B=x.copy()) if is_new else plan.run
    _assert_close(ours().buffer, matrix @ x)
    return _against(ours, partial(matrix.__matmul__, x))


def block_sparse() -> Iterator[Job]:
    """A plan of a block-sparse matrix times a vector, against the same matrix as CuPy's CSR."""
    for (side, cells), is_new in product([(3, 20), (16, 10)], [False, True]):
        label = f"{side} × {side} on {cells}³ cells" + ", on a new vector" * is_new
        yield label, partial(_block_sparse, side, cells, is_new)


if __name__ == "__main__":
    report.main("blocks", __doc__, new_blocks, small, block_sparse)
