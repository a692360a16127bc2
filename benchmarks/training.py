"""Times training steps beside each framework's own. Run `python -m benchmarks.training`.

Needs a GPU and PyTorch, and for their sections JAX, PyG and transformers.
"""

import argparse
import json
import os
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cublas_grouped as cg
from cublas_grouped import compat, integrations

from . import timing, workloads
from .case import Case

Row = dict[str, Any]
Step = Callable[[], tuple[torch.Tensor, ...]]  # gives the output and the gradients


def _peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def _compare(
    name: str, ours: Callable[[], Any], theirs: Callable[[], Any], leaves: list[Any]
) -> Row:
    dy = torch.randn_like(ours())

    def step(forward: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, ...]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    steps = {"ours": partial(step, ours), "theirs": partial(step, theirs)}
    for got, expected in zip(steps["ours"](), steps["theirs"](), strict=True):
        tolerance = 2**-6 if got.dtype.itemsize == 2 else 2**-14
        assert (got - expected).abs().max() <= tolerance * expected.abs().max(), f"{name} differs"
    times = timing.measure({who: [step] for who, step in steps.items()})
    peaks = {who: _peak_bytes(step) for who, step in steps.items()}
    return _row(name, times) | {"peak_bytes": peaks}


def _row(name: str, times: dict[str, float]) -> Row:
    ratio = round(times["theirs"] / times["ours"], 2)
    return {
        "work": name,
        "ratio": ratio,
        "microseconds": {k: round(t, 1) for k, t in times.items()},
    }


def pytorch() -> Iterator[Row]:
    """Forward and backward, against torch._grouped_mm."""
    for workload in workloads.load("train/.*/n[nt]"):
        if workload.dtype == "bf16":
            case, (sizes,) = Case(workload), workload.draws()
            sizes = torch.tensor(sizes, dtype=torch.int32, device="cuda")
            x, w, ends = case.a.requires_grad_(), case.b.requires_grad_(), sizes.cumsum(0).int()
            ours, theirs = (
                partial(cg.ragged_matmul, x, w, sizes),
                partial(torch._grouped_mm, x, w, ends),
            )
            yield _compare(workload.label, ours, theirs, [x, w])


def pyg() -> Iterator[Row]:
    """A HeteroLinear's forward and backward, against the same layer before it is patched."""
    from torch_geometric.nn import HeteroLinear

    (workload,), original = workloads.load("am-32/nn"), HeteroLinear.forward
    integrations.patch_pyg()
    types = torch.repeat_interleave(torch.tensor(workload.draws()[0], device="cuda"))
    x = torch.randn(len(types), 32, device="cuda", requires_grad=True)
    for is_sorted, ids in (True, types), (False, types[torch.randperm(len(types), device="cuda")]):
        layer = HeteroLinear(32, 32, workload.groups, is_sorted).cuda()
        name = f"HeteroLinear, {'sorted' if is_sorted else 'shuffled'} types"
        yield _compare(
            name, partial(layer, x, ids), partial(original, layer, x, ids), [x, *layer.parameters()]
        )


def transformers() -> Iterator[Row]:
    """An experts module of Qwen3-30B's size on 8,192 tokens, against transformers' grouped_mm."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    integrations.register_transformers()
    config = Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=128)
    with torch.device("cuda"):
        experts = Qwen3MoeExperts(config).bfloat16()
        x = torch.randn(8192, 2048).bfloat16().requires_grad_()
        weights, ids = torch.randn(8192, 128).softmax(-1).bfloat16().topk(8)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.02)

    def forward(implementation: str) -> torch.Tensor:
        config._experts_implementation = implementation
        return experts(x, ids, weights)

    leaves = [x, weights.requires_grad_(), *experts.parameters()]
    yield _compare(
        "Qwen3-30B experts",
        partial(forward, "cublas_grouped"),
        partial(forward, "grouped_mm"),
        leaves,
    )


def jax() -> Iterator[Row]:
    """The jitted forward pass, against jax.lax.ragged_dot."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    functions = {"ours": jax.jit(compat.ragged_dot), "theirs": jax.jit(jax.lax.ragged_dot)}
    latest = []

    def call(function: Callable[..., Any], *arguments: Any) -> None:
        latest[:] = [function(*arguments)]

    for workload in workloads.load(r"(ragged-dot-\d+x\d+|mixtral-up|qwen3-30b-up)/nn"):
        case, (sizes,) = Case(workload), workload.draws()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        arguments = *map(jax.numpy.from_dlpack, (case.a, case.b)), jax.numpy.asarray(sizes, "int32")
        for name, function in functions.items():
            y = torch.from_dlpack(function(*arguments).block_until_ready())
            case.check(name, y, sizes, slack=0 if name == "ours" else 0.25)
        calls = {name: [partial(call, f, *arguments)] for name, f in functions.items()}
        yield _row(
            workload.label, timing.measure(calls, wait=partial(jax.block_until_ready, latest))
        )


SECTIONS = {section.__name__: section for section in (pytorch, pyg, transformers, jax)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="sections to run"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    report: dict[str, Any] = {"gpu": torch.cuda.get_device_name()}
    for name in arguments.only:
        print(f"\n{SECTIONS[name].__doc__}")
        report[name] = rows = []
        for row in SECTIONS[name]():
            print(*row.values(), flush=True)
            rows.append(row)
        ratios = [row["ratio"] for row in rows]
        print(f"mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
