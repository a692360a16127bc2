"""Solves a block-sparse system by conjugate gradients, with one plan for all of its products.

The matrix couples each cell of a square grid to its neighbours, as finite elements do. Cells have
from 2 to 6 unknowns, so its blocks have many shapes.
"""

import numpy as np

import cublas_grouped as cg

if "cublas" in cg.capabilities().backends:
    import cupy as xp
else:
    print("No usable GPU, so running on the CPU. `python -m cublas_grouped doctor` says why.")
    xp = np

SIDE = 24  # of the grid
rng = np.random.default_rng(0)
unknowns = rng.integers(2, 7, SIDE * SIDE)

# Couple each cell to the next in its row and in its column. The matrix is to be symmetric, and a
# heavy diagonal makes it positive definite.
cells = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
edges = [*zip(cells[:, :-1].flat, cells[:, 1:].flat, strict=True)]
edges += zip(cells[:-1].flat, cells[1:].flat, strict=True)
blocks = {(i, i): 15 * np.eye(n) for i, n in enumerate(unknowns)}
for i, j in edges:
    blocks[i, j] = rng.standard_normal((unknowns[i], unknowns[j]))
    blocks[j, i] = blocks[i, j].T
rows, columns = np.array(list(blocks)).T
packed = cg.Blocks.pack(blocks.values())
matrix = cg.Blocks(xp.asarray(packed.buffer), packed.shapes)

# Block (i, j) multiplies piece j of a vector, and its product is added into piece i of the result.
right_side = xp.asarray(rng.standard_normal(unknowns.sum()))
pieces = cg.Blocks(right_side, [(n, 1) for n in unknowns])
plan = cg.plan(matrix, pieces[columns], sum_into=rows)

# Each step makes a new direction, on which the same plan runs.
solution, residual, direction = xp.zeros_like(right_side), right_side, right_side
squared = first_squared = residual @ residual
steps = 0
while squared > 1e-20 * first_squared:
    image = plan.run(B=direction).buffer
    length = squared / (direction @ image)
    solution = solution + length * direction
    residual = residual - length * image
    squared, earlier = residual @ residual, squared
    direction = residual + squared / earlier * direction
    steps += 1

# Check the solution block by block, without the plan.
found, product = (
    cg.Blocks(solution, pieces.shapes),
    cg.Blocks(xp.zeros_like(solution), pieces.shapes),
)
for block, i, j in zip(matrix, rows, columns, strict=True):
    product[i][...] += block @ found[j]
error = float(abs(product.buffer - right_side).max())
print(f"{len(solution)} unknowns in {len(matrix)} blocks: {steps} steps, error {error:.1e}")
