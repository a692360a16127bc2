"""Times whole layers beside their products alone. Run `python -m benchmarks.layers`.

Needs a GPU and PyTorch, and for their sections transformers and PyG.
"""

import csv
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import cublas_grouped as cg
from cublas_grouped import integrations

from . import report, timing, workloads
from .report import Job, Row
from .training import SPLIT_K_BYTES, compare_steps

_CHECKED_TOKENS = 16
_NEW_TOKENS = 32  # of a `generate`
_OURS = "cublas_grouped"


class Layer(NamedTuple):
    """In bfloat16, with SwiGLU, and with its weights as nn.Linear stores them."""

    name: str
    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int

    def weights(self) -> list[torch.Tensor]:
        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        return [_random(self.experts, n, k).mul_(k**-0.5) for n, k in shapes]

    def inputs(self) -> list[torch.Tensor]:
        """The tokens, their experts and their weights."""
        logits, ids = torch.randn(self.tokens, self.experts, device="cuda").topk(self.top_k)
        return [_random(self.tokens, self.hidden), ids, logits.softmax(-1).bfloat16()]

    def sorted_rows(self, ids: torch.Tensor) -> list[torch.Tensor]:
        """What the two products take, and the groups' sizes."""
        sizes = ids.flatten().bincount(minlength=self.experts)
        return [_random(ids.numel(), self.hidden), _random(ids.numel(), self.inner), sizes]


def load(suite: str) -> list[Layer]:
    with Path(__file__).with_name("workloads_layers.csv").open() as file:
        rows = list(csv.reader(file))
    return [Layer(name, *map(int, extents)) for kind, name, *extents in rows if kind == suite]


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def run_layer(matrices: Sequence[Any], x: Any, ids: Any, weights: Any, **options: Any) -> Any:
    return cg.moe(x, *matrices, ids, weights, trans_b=True, **options)


@torch.no_grad()
def layer_error(
    y: Any, matrices: Sequence[Any], x: Any, ids: Any, weights: Any, most: float = 0.004
) -> float:
    """Returns the error against float64 on some of the tokens, which has to be below `most`."""
    some = slice(None, None, max(len(x) // _CHECKED_TOKENS, 1))
    y, x, ids, weights = y[some], x[some].double(), ids[some], weights[some].double()
    exact = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        gate, up = (x @ matrices[0][expert].double().T).chunk(2, 1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        exact += share * ((gate * gate.sigmoid() * up) @ matrices[1][expert].double().T)
    error = ((y - exact).norm() / exact.norm()).item()
    assert error < most, f"the layer is wrong by {error}"
    return round(error, 5)


def _products(matrices: Sequence[Any], rows: Any, activated: Any, sizes: Any) -> None:
    for a, b in zip((rows, activated), matrices, strict=True):
        cg.ragged_matmul(a, b, sizes, trans_b=isinstance(b, torch.Tensor))


def _kept_bytes(forward: Callable[[], Any], weights: Sequence[Any]) -> int:
    kept = {}

    def pack(x: torch.Tensor) -> torch.Tensor:
        kept[x.data_ptr()] = x.nbytes
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        forward()
    return sum(kept.values()) - sum(w.nbytes for w in weights)


def peak_mebibytes(step: Callable[[], Any]) -> int:
    """Returns how much more memory than before PyTorch has handed out at the step's peak."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def run_step(forward: Callable[[], Any], leaves: Sequence[Any], dy: Any) -> Sequence[Any]:
    return torch.autograd.grad(forward(), leaves, dy)


def _row(times: dict[str, float], peer: str = "products") -> Row:
    return report.against(times, peer, 3)


def _training(layer: Layer, has_backward: bool) -> Row:
    matrices, (x, ids, weights) = layer.weights(), layer.inputs()
    rows, activated, sizes = layer.sorted_rows(ids)
    frozen, dh = [w.detach() for w in matrices], _random(len(rows), 2 * layer.inner)
    leaves = [each.requires_grad_(has_backward) for each in (x, weights, *matrices)]
    forward = partial(run_layer, matrices, x, ids, weights)
    facts = {"error": layer_error(forward(), matrices, x, ids, weights)}

    def products() -> None:
        _products(frozen, rows, activated, sizes)
        for dy, a, b in [(rows, activated, frozen[1]), (dh, rows, frozen[0])] * has_backward:
            cg.ragged_matmul(dy, b, sizes)
            cg.ragged_matmul(dy.T, a, sizes)

    ours = partial(run_step, forward, leaves, torch.randn_like(x)) if has_backward else forward
    if has_backward:
        facts["kept_mebibytes"] = round(_kept_bytes(forward, matrices) / 2**20, 1)
    return _row(timing.measure({"ours": [ours], "products": [products]})) | facts


def forward() -> Iterator[Job]:
    return ((layer.name, partial(_training, layer, False)) for layer in load("train"))


def with_backward() -> Iterator[Job]:
    return ((layer.name, partial(_training, layer, True)) for layer in load("train"))


def in_graphs(contenders: dict[str, timing.Calls]) -> dict[str, float]:
    """A graph has several calls, as a model's has, so that its own launch does not count."""
    replays, count = {}, len(contenders["ours"])
    for name, calls in contenders.items():
        calls[0]()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for call in calls:
                call()
        replays[name] = [graph.replay]
    return {name: time / count for name, time in timing.measure(replays).items()}


def _decoding(layer: Layer, format: str | None) -> Row:
    matrices = dense = layer.weights()
    if format:
        matrices = [cg.quantize(w.mT, format) for w in dense]
        dense = [w.dequantize().mT for w in matrices]
    draws = [layer.inputs() for _ in range(4)]
    ours = [partial(run_layer, matrices, *draw) for draw in draws]
    products = [partial(_products, matrices, *layer.sorted_rows(draw[1])) for draw in draws]
    error = layer_error(ours[0](), dense, *draws[0])
    times = in_graphs({"ours": ours * 2, "products": products * 2})
    return _row(times | timing.host_time({"host": ours * 2})) | {"error": error}


def decoding() -> Iterator[Job]:
    for format in None, "mxfp4":
        for layer in load("decode"):
            yield f"{layer.name}/{format or 'bf16'}", partial(_decoding, layer, format)


def _unsorted_rows() -> Row:
    a, b = _random(10**6, 64, dtype=torch.float32), _random(100, 64, 64, dtype=torch.float32)
    ids = torch.randint(100, (len(a),), device="cuda")
    ours = partial(cg.gather_matmul, a, b, ids)
    torch.testing.assert_close(
        ours()[::999], (a[::999, None] @ b[ids[::999]])[:, 0], rtol=0, atol=1e-4
    )
    sizes = ids.bincount(minlength=len(b))
    return _row(
        timing.measure({"ours": [ours], "theirs": [partial(cg.ragged_matmul, a, b, sizes)]}),
        "theirs",
    )


def _adapters(rows: int) -> Row:
    a, b, ids = (
        _random(rows, 4096),
        _random(32, 4096, 16),
        torch.randint(32, (rows,), device="cuda"),
    )
    calls = {
        "ours": lambda: cg.gather_matmul(a, b, ids),
        "theirs": lambda: torch.bmm(a[:, None], b[ids])[:, 0],
    }
    torch.testing.assert_close(*(call() for call in calls.values()), rtol=0.02, atol=1)
    return _row(in_graphs({name: [call] * 8 for name, call in calls.items()}), "theirs")


def gather() -> Iterator[Job]:
    yield "a million rows, against the same rows sorted", _unsorted_rows
    for rows in 8, 64:
        yield f"{rows} rows over 32 adapters, against torch.bmm", partial(_adapters, rows)


def _qwen3(layer: Layer, **more: Any) -> Any:
    from transformers import Qwen3MoeConfig

    integrations.register_transformers()
    sizes = {"hidden_size": layer.hidden, "moe_intermediate_size": layer.inner}
    return Qwen3MoeConfig(
        num_experts=layer.experts, num_experts_per_tok=layer.top_k, **sizes, **more
    )


def _experts(layer: Layer) -> Row:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    with torch.device("meta"):
        experts = Qwen3MoeExperts(config := _qwen3(layer))
    experts.gate_up_proj, experts.down_proj = map(torch.nn.Parameter, layer.weights())
    x, ids, weights = layer.inputs()
    leaves = [x.requires_grad_(), weights.requires_grad_(), *experts.parameters()]

    def run(implementation: str) -> torch.Tensor:
        config._experts_implementation = implementation
        return experts(x, ids, weights)

    return compare_steps(partial(run, _OURS), partial(run, "grouped_mm"), leaves, SPLIT_K_BYTES)


def experts() -> Iterator[Job]:
    """An experts module's forward and backward, against transformers' grouped_mm."""
    return ((layer.name, partial(_experts, layer)) for layer in load("train"))


def _generate(layer: Layer, **options: Any) -> Row:
    from transformers import AutoModelForCausalLM

    options |= {"do_sample": False, "min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    prompt, calls = torch.randint(1024, (1, 8), device="cuda"), {}
    for who, name in {
        "ours": _OURS,
        "grouped_mm": "grouped_mm",
        "batched_mm": "batched_mm",
    }.items():
        config = _qwen3(layer, num_hidden_layers=4, vocab_size=1024)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.set_experts_implementation(name)
        calls[who] = [partial(model.generate, prompt, **options)]
    times = timing.measure(calls)
    times["theirs"] = min(times["grouped_mm"], times["batched_mm"])
    return _row({who: time / _NEW_TOKENS for who, time in times.items()}, "theirs")


def generate() -> Iterator[Job]:
    """For each token, against the faster of transformers' own two. A static cache compiles it."""
    run = partial(_generate, load("decode")[0])
    yield "generate, four layers, eager", run
    yield "generate, four layers, compiled", partial(run, cache_implementation="static")


@cache
def _unpatched_forward() -> Callable[..., Any]:
    from torch_geometric.nn import HeteroLinear

    original = HeteroLinear.forward
    integrations.patch_pyg()
    return original


def _hetero_linear(is_sorted: bool) -> Row:
    from torch_geometric.nn import HeteroLinear

    (workload,), original = workloads.load("am-32/nn"), _unpatched_forward()
    ids = torch.repeat_interleave(torch.tensor(workload.draws()[0], device="cuda"))
    ids = ids if is_sorted else ids[torch.randperm(len(ids), device="cuda")]
    x = torch.randn(len(ids), 32, device="cuda", requires_grad=True)
    layer = HeteroLinear(32, 32, workload.groups, is_sorted).cuda()
    leaves = [x, *layer.parameters()]
    return compare_steps(partial(layer, x, ids), partial(original, layer, x, ids), leaves)


def pyg() -> Iterator[Job]:
    """A HeteroLinear's forward and backward, against the same layer before it is patched."""
    yield "HeteroLinear, sorted types", partial(_hetero_linear, True)
    yield "HeteroLinear, shuffled types", partial(_hetero_linear, False)


if __name__ == "__main__":
    report.main("layers", __doc__, forward, with_backward, decoding, gather, experts, generate, pyg)
