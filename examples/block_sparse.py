"""The product of two block-sparse matrices in one call, checked against the dense one."""

from itertools import pairwise, product

import numpy as np

import cublas_grouped as cg

if "cublas" in cg.capabilities().backends:
    import cupy as xp
else:
    print("No usable GPU, so running on the CPU. `python -m cublas_grouped doctor` says why.")
    xp = np

Blocks = dict[tuple[int, int], xp.ndarray]  # by block row and block column

rng = np.random.default_rng(0)
widths = rng.integers(5, 60, 24).tolist()  # of the blocks, along each axis
spans = [slice(*span) for span in pairwise(np.cumsum([0, *widths]).tolist())]
size = sum(widths)


def random_blocks(density: float) -> Blocks:
    places = product(range(len(widths)), repeat=2)
    return {
        (i, j): xp.asarray(rng.standard_normal((widths[i], widths[j])))
        for i, j in places
        if rng.random() < density
    }


def dense(blocks: Blocks) -> xp.ndarray:
    matrix = xp.zeros((size, size))
    for (i, j), block in blocks.items():
        matrix[spans[i], spans[j]] = block
    return matrix


A, B = random_blocks(0.25), random_blocks(0.25)

# Block (i, j) of the result is the sum over k of A[i, k] @ B[k, j]. With beta=1 an output may stand
# in the list several times, and its products are added in order.
terms = [(i, k, j) for i, k in A for j in range(len(widths)) if (k, j) in B]
C = xp.zeros((size, size))
A_list = [A[i, k] for i, k, _ in terms]
B_list = [B[k, j] for _, k, j in terms]
out = [C[spans[i], spans[j]] for i, _, j in terms]
cg.grouped_gemm(A_list, B_list, out=out, beta=1)

assert xp.allclose(C, dense(A) @ dense(B))
print(f"{len(terms)} block products match the dense {size} × {size} product")

# While the pattern stays and only the values change, a plan saves the host's work.
plan = cg.plan(A_list, B_list, out=out, beta=1)
for block in A.values():
    block *= 2
C.fill(0)
plan.run()

assert xp.allclose(C, dense(A) @ dense(B))
print("and they match again from a plan, with new values")
