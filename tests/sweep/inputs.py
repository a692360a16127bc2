"""Random inputs on the GPU. Each function gives the same ones for the same arguments."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

import cublas_grouped as cg


class Setting(NamedTuple):
    """All of a call of `moe` but its sizes."""

    dtype: torch.dtype = torch.bfloat16
    format: str | None = None
    precision: str | None = None
    backend: str = "auto"
    has_biases: bool = False
    rank: int = 0  # of adapters on both projections
    has_float32_factors: bool = False
    is_apart: bool = False  # the gate from its up
    is_sorted: bool = False  # so that `cg.experts` runs it
    accumulates: bool = False


class Experts(NamedTuple):
    """A layer's weights and biases. Dense weights are transposed views of `nn.Linear`'s layout."""

    w_in: Any
    w_out: Any
    bias_in: Any
    bias_out: Any
    a_in: Any = None
    b_in: Any = None
    a_out: Any = None
    b_out: Any = None


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    gates: torch.Tensor
    dy: torch.Tensor


def _generator(seed):
    return torch.Generator("cuda").manual_seed(seed)


def _normal(generator, dtype, *shape):
    return torch.randn(shape, generator=generator, dtype=dtype, device="cuda")


def small_integers(seed, *shape):
    """Returns random integers so small that float32 sums their products exactly, in any order."""
    options = {"generator": _generator(seed), "dtype": torch.bfloat16, "device": "cuda"}
    return torch.randint(-2, 3, shape, **options)


@lru_cache(1)
def integer_weights(layer):
    return small_integers(2, layer.experts, layer.hidden, 2 * layer.inner)


@lru_cache(1)
def experts(layer, setting):
    generator, weights, biases, factors = _generator(2), [], [], []
    for k, n in (layer.hidden, 2 * layer.inner), (layer.inner, layer.hidden):
        w = _normal(generator, setting.dtype, layer.experts, n, k).mul_(k**-0.5).mT
        weights.append(cg.quantize(w, setting.format) if setting.format else w)
        bias = _normal(generator, setting.dtype, layer.experts, n)
        biases.append(bias if setting.has_biases else None)
        for rows, columns in [(k, setting.rank), (setting.rank, n)] * bool(setting.rank):
            factor = _normal(generator, setting.dtype, layer.experts, rows, columns)
            factor = factor.float() if setting.has_float32_factors else factor
            factors.append(factor.mul_(0.7 * rows**-0.5))
    return Experts(*weights, *biases, *factors)


@lru_cache(1)
def halves(layer, setting):
    """Returns the gate and the up of quantized weights whose columns have their own scales."""
    dense = experts.__wrapped__(layer, setting._replace(format=None)).w_in
    return tuple(cg.quantize(half, setting.format) for half in dense.chunk(2, 2))


def expert_ids(case, seed):
    """Returns (tokens, top_k) ids. A skewed router's popularity follows Zipf's law."""
    generator, (_, _, _, groups, top_k) = _generator(seed), case.layer
    ranks = torch.randperm(groups, generator=generator, device="cuda")
    if case.routing == "one_expert":
        return ranks[0].repeat(case.tokens, top_k)
    popularity = (ranks + 1.0) ** (-1.5 if case.routing == "skewed" else 0)
    return torch.multinomial(popularity.expand(case.tokens, -1), top_k, generator=generator)


def batch(case, dtype, seed):
    generator, ids = _generator(seed + 10), expert_ids(case, seed)
    x, dy = (_normal(generator, dtype, case.tokens, case.layer.hidden) for _ in range(2))
    return Batch(x, ids, _normal(generator, torch.float32, *ids.shape).softmax(1), dy)
