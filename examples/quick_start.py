"""A list of products of different sizes, then a mixture-of-experts layer."""

import numpy as np

import cublas_grouped as cg

if "cublas" in cg.capabilities().backends:
    import cupy as xp
else:
    print("No usable GPU, so running on the CPU. `python -m cublas_grouped doctor` says why.")
    xp = np

rng = np.random.default_rng(0)


def random(*shape: int, dtype: str = "float32") -> xp.ndarray:
    return xp.asarray(rng.standard_normal(shape).astype(dtype))


# Each pair has its own m, n and k.
shapes = [(64, 32, 128), (7, 100, 3), (0, 16, 16), (200, 8, 50), (33, 33, 33)]
A_list = [random(m, k) for m, _, k in shapes]
B_list = [random(k, n) for _, n, k in shapes]
C_list = cg.grouped_gemm(A_list, B_list)

assert all(xp.allclose(c, a @ b, atol=1e-3) for a, b, c in zip(A_list, B_list, C_list, strict=True))
print("grouped_gemm matches a loop:", [c.shape for c in C_list])

# Tokens sorted by expert, and one weight matrix for each. An expert may get no tokens.
sizes = [100, 0, 37, 163]
tokens = random(300, 256, dtype="float16")
weights = random(4, 256, 512, dtype="float16")
group_sizes = xp.asarray(sizes)
y = cg.ragged_matmul(tokens, weights, group_sizes)

groups = xp.split(tokens, np.cumsum(sizes)[:-1].tolist())
expected = xp.concatenate([x @ w for x, w in zip(groups, weights, strict=True)])
assert xp.allclose(y, expected, rtol=1e-2, atol=1e-1)
print("ragged_matmul matches a loop:", y.shape)
print(cg.explain(cg.ragged_matmul, tokens, weights, group_sizes))
