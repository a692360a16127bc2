"""One step of DMRG with conserved charges: a left environment grows by one site of a Hubbard chain.

    L'[r', r] = sum over l', l and s of conj(A[l', s, r']) L[l', l] A[l, s, r]

The numbers of up and of down electrons are conserved. So L is block diagonal, and A has a block
only where the charge of r is that of l plus that of the site's state s.
"""

import time
from collections.abc import Callable
from itertools import product

import numpy as np

import cublas_grouped as cg

if ON_GPU := "cublas" in cg.capabilities().backends:
    import cupy as xp
else:
    print("No usable GPU, so running on the CPU. `python -m cublas_grouped doctor` says why.")
    xp = np

STATES = [(0, 0), (1, 0), (0, 1), (1, 1)]  # empty, up, down and both
rng = np.random.default_rng(0)


def bond(mean: float) -> dict[tuple[int, int], int]:
    """The number of states with each charge, which falls off around the mean."""
    shares = np.exp(-((np.arange(16) - mean) ** 2) / 12)
    sizes = (40 * np.outer(shares, shares)).astype(int)
    return {charge: size for charge, size in np.ndenumerate(sizes) if size}


def random_blocks(shapes: np.ndarray) -> cg.Blocks:
    return cg.Blocks(xp.asarray(rng.standard_normal(shapes.prod(1).sum())), shapes)


left, right = bond(7.0), bond(7.5)
sectors = {charge: i for i, charge in enumerate(right)}
allowed = [
    (i, s, sectors[charge])
    for (i, q), (s, state) in product(enumerate(left), enumerate(STATES))
    if (charge := (q[0] + state[0], q[1] + state[1])) in sectors
]
lefts, states, rights = np.array(allowed).T
heights, widths = np.array(list(left.values())), np.array(list(right.values()))
A = random_blocks(np.stack([heights[lefts], widths[rights]], 1))
L = random_blocks(np.stack([heights, heights], 1))


def grouped() -> cg.Blocks:
    """An output may stand in `out` several times, and its products are added in order."""
    grown = cg.Blocks(xp.zeros(widths @ widths), np.stack([widths, widths], 1))
    cg.grouped_gemm(A, cg.grouped_gemm(L[lefts], A), trans_a="H", out=grown[rights], beta=1)
    return grown


A_list, L_list = list(A), list(L)


def loop() -> list:
    grown = [xp.zeros((width, width)) for width in widths]
    for block, (i, _, j) in zip(A_list, allowed, strict=True):
        grown[j] += block.T @ (L_list[i] @ block)
    return grown


def dense(blocks: list, places: list, rows: np.ndarray, columns: np.ndarray) -> xp.ndarray:
    matrix, tops, starts = xp.zeros((rows.sum(), columns.sum())), rows.cumsum(), columns.cumsum()
    for block, (i, j) in zip(blocks, places, strict=True):
        matrix[tops[i] - rows[i] : tops[i], starts[j] - columns[j] : starts[j]] = block
    return matrix


def diagonal(blocks: list, sizes: np.ndarray) -> xp.ndarray:
    return dense(blocks, [(i, i) for i in range(len(sizes))], sizes, sizes)


expected = 0
for s in range(len(STATES)):
    (mine,) = np.nonzero(states == s)
    A_s = dense(A[mine], zip(lefts[mine], rights[mine], strict=True), heights, widths)
    expected += A_s.T @ diagonal(L, heights) @ A_s
for step in grouped, loop:
    assert xp.allclose(diagonal(step(), widths), expected)
print(f"{len(A)} blocks, bond dimension {heights.sum()}: both match the dense contraction")


def microseconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        step()
        if ON_GPU:
            xp.cuda.Device().synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * np.median(times)


print(f"grouped_gemm: {microseconds(grouped):,.0f} µs, the loop: {microseconds(loop):,.0f} µs")
