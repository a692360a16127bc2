"""Times a layer's training step through each route and option, beside the plain eager step.

Run `python -m benchmarks.layer_routes`. It needs a GPU, PyTorch, and JAX with llvmlite.
"""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import checkpoint

import cublas_grouped as cg
from cublas_grouped import distributed

from . import report, timing
from .layers import Layer, in_graphs, load, peak_mebibytes
from .report import Job, Row
from .training import result_and_gradients

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

Step = Callable[[], Sequence[Any]]  # gives the result, and the gradients of its first four arrays


def _layer(x: Any, gates: Any, w_in: Any, w_out: Any, ids: Any, *biases: Any) -> Any:
    named = dict(zip(("bias_in", "bias_out"), biases, strict=False))
    return cg.moe(x, w_in, w_out, ids, gates, trans_b=True, **named)


def _step(forward: Callable[..., Any], arrays: Sequence[Any], dy: Any) -> Sequence[Any]:
    leaves = [x for x in arrays if x.requires_grad]
    return result_and_gradients(partial(forward, *arrays), leaves, dy)


def _compiled(arrays: Sequence[Any], dy: Any) -> Step:
    torch.compiler.reset()
    return partial(_step, torch.compile(_layer, fullgraph=True), arrays, dy)


def _jitted(arrays: Sequence[Any], dy: Any) -> Step:
    import jax

    @jax.jit
    def step(floats: Any, ids: Any, dy: Any) -> Any:
        y, pullback = jax.vjp(lambda *floats: _layer(*floats, ids), *floats)
        return y, *pullback(dy)

    *floats, ids = (x.detach() for x in arrays)
    given = jax.tree.map(jax.numpy.from_dlpack, (floats, ids.int(), dy))
    torch.cuda.synchronize()
    return partial(step, *given)


def _with_biases(arrays: Sequence[Any], dy: Any) -> Step:
    """They are zeros, so that the step can be checked against the plain one."""
    biases = [w.new_zeros(w.shape[:2]).requires_grad_() for w in arrays[2:4]]
    return partial(_step, _layer, [*arrays, *biases], dy)


def _under_autocast(arrays: Sequence[Any], dy: Any) -> Step:
    x, gates, w_in, w_out, ids = arrays
    wide = [w.detach().float().requires_grad_() for w in (w_in, w_out)]
    forward = torch.autocast("cuda", torch.bfloat16)(_layer)
    return partial(_step, forward, [x, gates, *wide, ids], dy)


def _checkpointed(arrays: Sequence[Any], dy: Any, **options: Any) -> Step:
    forward = partial(checkpoint.checkpoint, _layer, use_reentrant=False, **options)
    return partial(_step, forward, arrays, dy)


def _selectively_checkpointed(arrays: Sequence[Any], dy: Any) -> Step:
    """The policy is the usual one, which saves dense products and recomputes all else."""
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return _checkpointed(arrays, dy, context_fn=contexts)


def _accumulating(arrays: Sequence[Any], dy: Any) -> Step:
    """Its sums are zeros at first, so that the first step can be checked against the plain one."""
    x, gates, w_in, w_out, ids = arrays
    sums = [torch.zeros_like(w, dtype=torch.float32) for w in (w_in, w_out)]
    forward = partial(cg.moe, x, w_in, w_out, ids, gates, trans_b=True, accumulate_into=sums)
    return lambda: (*_step(lambda *_: forward(), (x, gates), dy), *sums)


def _sorted_and_apart(arrays: Sequence[Any], dy: Any) -> Step:
    """It gets each slot's row, as an all-to-all would bring them, and has no routing weights."""
    x, gates, w_in, w_out, ids = (each.detach() for each in arrays)
    order = ids.flatten().argsort(stable=True)
    tokens, sizes = order // ids.shape[1], ids.flatten().bincount(minlength=len(w_in))
    gate, up = (w.contiguous() for w in w_in.chunk(2, 1))

    def forward(rows: Any, gate: Any, up: Any, w_out: Any) -> Any:
        return cg.experts(rows, (gate, up), w_out, sizes, trans_b=True)

    leaves, slots_dy = [each.requires_grad_() for each in (x[tokens], gate, up, w_out)], dy[tokens]
    weighted = forward(*leaves).detach().float() * gates.flatten()[order, None]
    y_to_check = torch.zeros_like(x, dtype=torch.float32).index_add_(0, tokens, weighted)

    def step() -> Sequence[Any]:
        _step(forward, leaves, slots_dy)
        return (y_to_check,)

    return step


def _in_a_group_of_one(arrays: Sequence[Any], dy: Any) -> Step:
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)

    def forward(x: Any, gates: Any, w_in: Any, w_out: Any, ids: Any) -> Any:
        return distributed.moe(x, w_in, w_out, ids, gates, trans_b=True)

    return partial(_step, forward, arrays, dy)


def _plain(arrays: Sequence[Any], dy: Any) -> Step:
    return partial(_step, _layer, arrays, dy)


def _compare(layer: Layer, ours: Callable[..., Step], theirs: Callable[..., Step]) -> Row:
    torch.cuda.empty_cache()
    x, ids, gates = layer.inputs()
    arrays = [*(each.requires_grad_() for each in (x, gates, *layer.weights())), ids]
    dy = torch.randn_like(x)
    steps = {"ours": ours(arrays, dy), "theirs": theirs(arrays, dy)}
    latest: list[Any] = []

    def call(step: Step) -> None:
        latest[:] = step()[:1]

    def wait() -> None:
        getattr(latest[0], "block_until_ready", torch.cuda.synchronize)()

    for got, expected in zip(steps["ours"](), steps["theirs"](), strict=False):
        got = torch.from_dlpack(got).bfloat16()
        assert (got - expected).abs().max() <= 2**-6 * expected.abs().max(), "they differ"
    calls = {name: [partial(call, step)] for name, step in steps.items()}
    return report.against(timing.measure(calls, wait=wait))


def _rows(ours: Callable[..., Step], theirs: Callable[..., Step] = _plain) -> Iterator[Job]:
    return ((layer.name, partial(_compare, layer, ours, theirs)) for layer in load("train"))


def compiled() -> Iterator[Job]:
    return _rows(_compiled)


def jitted() -> Iterator[Job]:
    return _rows(_jitted)


def biases() -> Iterator[Job]:
    return _rows(_with_biases)


def autocast() -> Iterator[Job]:
    return _rows(_under_autocast)


def selective_checkpoint() -> Iterator[Job]:
    """Its peer is a checkpoint that recomputes everything."""
    return _rows(_selectively_checkpointed, _checkpointed)


def accumulating() -> Iterator[Job]:
    return _rows(_accumulating)


def sorted_and_apart() -> Iterator[Job]:
    return _rows(_sorted_and_apart)


def one_rank() -> Iterator[Job]:
    return _rows(_in_a_group_of_one)


def _with_an_eighth_of_the_experts(layer: Layer) -> Row:
    """The other ids stand for other ranks' experts. Its peer is `moe` on the same arrays."""
    x, ids, gates = layer.inputs()
    own = layer._replace(experts=layer.experts // 8).weights()
    arrays, dy = [*(each.requires_grad_() for each in (x, gates, *own)), ids], torch.randn_like(x)
    steps = {"ours": _in_a_group_of_one(arrays, dy), "theirs": _plain(arrays, dy)}
    memory = {f"{name}_mebibytes": peak_mebibytes(step) for name, step in steps.items()}
    return report.against(timing.measure({name: [step] for name, step in steps.items()})) | memory


def share_of_experts() -> Iterator[Job]:
    return ((layer.name, partial(_with_an_eighth_of_the_experts, layer)) for layer in load("train"))


def _decoding_with_more_experts(layer: Layer, experts: int) -> Row:
    """Its peer has the first 1,024 of the same experts."""
    matrices, calls = layer._replace(experts=experts).weights(), {}
    for name, count in ("ours", experts), ("theirs", 1024):
        draws = [layer._replace(experts=count).inputs() for _ in range(4)]
        own = [w[:count] for w in matrices]
        calls[name] = [partial(_layer, x, gates, *own, ids) for x, ids, gates in draws]
    return report.against(in_graphs(calls))


def many_experts() -> Iterator[Job]:
    (layer,) = (each for each in load("decode") if each.tokens == 16)
    for experts in 1025, 2048:
        yield f"{experts} experts", partial(_decoding_with_more_experts, layer, experts)


if __name__ == "__main__":
    routes = compiled, jitted, biases, autocast, selective_checkpoint
    scaling_out = accumulating, sorted_and_apart, one_rank, share_of_experts
    report.main("layer_routes", __doc__, *routes, many_experts, *scaling_out)
