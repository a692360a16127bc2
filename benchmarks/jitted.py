"""Times jitted JAX programs beside jax.lax.ragged_dot. Run `python -m benchmarks.jitted`.

Needs a GPU, PyTorch, JAX with llvmlite, and for its training step Flax and Optax.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from cublas_grouped import compat

from . import report, timing, workloads
from .case import Case
from .report import Job, Row
from .workloads import Workload

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

Product = Callable[[Any, Any, Any], Any]
Program = Callable[[], Any]

_ROUND_SECONDS = 0.15  # a host's speed wanders over hundredths of a second
_PRODUCTS: dict[str, Product] = {"ours": compat.ragged_dot, "theirs": jax.lax.ragged_dot}


class Chain(NamedTuple):
    """Of products in bfloat16."""

    layers: int
    groups: int
    rows: int
    k: int
    n: int

    def inputs(self) -> tuple[Any, list[Any], Any]:
        rng, shape = np.random.default_rng(0), (self.groups, self.k, self.n)
        sizes = rng.multinomial(self.rows, [1 / self.groups] * self.groups)
        x = jnp.asarray(rng.standard_normal((self.rows, self.k), "float32"), "bfloat16")
        weights = [rng.standard_normal(shape, "float32") / self.k**0.5 for _ in range(self.layers)]
        return x, [jnp.asarray(w, "bfloat16") for w in weights], jnp.asarray(sizes, "int32")


_SMALL, _LARGE = Chain(24, 8, 32, 512, 512), Chain(1, 16, 4096, 1024, 4096)


def _forward(chain: Chain, product: Product) -> Program:
    def run(x: Any, weights: list[Any], sizes: Any) -> Any:
        for w in weights:
            x = product(x, w, sizes)
        return x

    return partial(jax.jit(run), *chain.inputs())


def _training(chain: Chain, product: Product) -> Program:
    """A step of gradient descent, which returns the loss and the new weights."""
    import optax
    from flax import linen

    x, weights, sizes = chain.inputs()

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x: Any, sizes: Any) -> Any:
            for i, w in enumerate(weights):
                x = x + linen.gelu(product(x, self.param(f"w{i}", lambda _, w=w: w), sizes)) / 8
            return jnp.square(x.astype("float32")).mean()

    model, optimizer = Model(), optax.sgd(0.01)
    parameters = {"params": {f"w{i}": w for i, w in enumerate(weights)}}

    def step(parameters: Any, state: Any, x: Any, sizes: Any) -> Any:
        loss, gradients = jax.value_and_grad(model.apply)(parameters, x, sizes)
        updates, state = optimizer.update(gradients, state)
        return loss, optax.apply_updates(parameters, updates), state

    return partial(jax.jit(step), parameters, optimizer.init(parameters), x, sizes)


def measure_programs(
    programs: dict[str, Program], round_seconds: float = timing.ROUND_SECONDS
) -> dict[str, float]:
    latest: list[Any] = []

    def call(program: Program) -> None:
        latest[:] = [program()]

    calls = {name: [partial(call, program)] for name, program in programs.items()}
    return timing.measure(calls, round_seconds, partial(jax.block_until_ready, latest))


def _no_product(x: Any, w: Any, sizes: Any) -> Any:
    """One trivial kernel of XLA's own, on a layer's arguments."""
    return jax.lax.optimization_barrier(x + w[0, 0] + sizes[0].astype(x.dtype))


def _compare(make: Callable[[Chain, Product], Program], chain: Chain, **others: Product) -> Row:
    programs = {name: make(chain, product) for name, product in _PRODUCTS.items()}
    for got, expected in zip(*(jax.tree.leaves(run()) for run in programs.values()), strict=True):
        got, expected = np.asarray(got, "float32"), np.asarray(expected, "float32")
        assert np.linalg.norm(got - expected) <= 0.02 * np.linalg.norm(expected), "they differ"
    programs |= {name: make(chain, product) for name, product in others.items()}
    return report.against(measure_programs(programs, _ROUND_SECONDS))


@contextmanager
def _busy_thread() -> Iterator[None]:
    def spin() -> None:
        while not stop.is_set():
            pass

    stop = threading.Event()
    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _beside_a_thread() -> Row:
    """Each step is waited for. So is a program that does nothing but negate the same arrays."""
    programs = {name: _training(_SMALL, product) for name, product in _PRODUCTS.items()}
    programs["nothing"] = partial(jax.jit(partial(jax.tree.map, jnp.negative)), programs["ours"]())
    steps = {name: lambda run=run: run()[0].block_until_ready() for name, run in programs.items()}
    alone = measure_programs({"alone": steps["ours"]})
    steps["theirs"](), steps["nothing"]()
    with _busy_thread():
        return report.against(measure_programs(steps) | alone)


def programs() -> Iterator[Job]:
    yield "24 small layers", partial(_compare, _forward, _SMALL, nothing=_no_product)
    yield "a Flax training step of those", partial(_compare, _training, _SMALL)
    yield "a training step beside a busy Python thread", _beside_a_thread
    yield "one large layer", partial(_compare, _forward, _LARGE)


def _one_product(workload: Workload) -> Row:
    case, (sizes,) = Case(workload), workload.draws()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    arguments = *map(jnp.from_dlpack, (case.a, case.b)), jnp.asarray(sizes, "int32")
    programs: dict[str, Program] = {}
    for name, product in _PRODUCTS.items():
        programs[name] = run = partial(jax.jit(product), *arguments)
        y = torch.from_dlpack(run().block_until_ready())
        case.check(name, y, sizes, slack=0 if name == "ours" else 0.25)
    return report.against(measure_programs(programs))


def products() -> Iterator[Job]:
    for workload in workloads.load(r"(ragged-dot-\d+x\d+|mixtral-up|qwen3-30b-up)/nn"):
        yield workload.label, partial(_one_product, workload)


if __name__ == "__main__":
    report.main("jitted", __doc__, programs, products)
