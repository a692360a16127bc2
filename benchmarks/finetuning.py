"""Times a fine-tuning step of a layer, beside one with frozen bfloat16 experts and no adapter.

Run `python -m benchmarks.finetuning`. It needs a GPU, PyTorch, transformers and PEFT.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import cublas_grouped as cg
from cublas_grouped import integrations

from . import report, timing
from .layers import Layer, load, peak_mebibytes
from .report import Job, Row
from .training import result_and_gradients

RANK = 16

Step = Callable[[], Sequence[Any]]  # gives the result and the gradient of x, and then any others


def _layers() -> Iterator[tuple[str, Layer]]:
    first, *others = load("train")
    for layer in *(first._replace(tokens=count) for count in (512, 2048, 8192)), *others:
        yield f"{layer.name}, {layer.tokens} tokens", layer


def _compared(steps: dict[str, Step]) -> Row:
    """Checks that two steps agree, as they do while each `b` is zero, and times them."""
    for got, expected in zip(steps["ours"]()[:2], steps["theirs"]()[:2], strict=True):
        assert (got - expected).float().norm() <= 0.02 * expected.float().norm(), "they differ"
    memory = {f"{name}_mebibytes": peak_mebibytes(step) for name, step in steps.items()}
    return report.against(timing.measure({name: [step] for name, step in steps.items()})) | memory


def _against_frozen(layer: Layer, format: str | None, has_adapters: bool) -> Row:
    """The factors are float32, as PEFT has them, and all weights lie as `nn.Linear`'s do."""
    torch.cuda.empty_cache()
    x, ids, gates = layer.inputs()
    dense, leaves = layer.weights(), [x.requires_grad_(), gates.requires_grad_()]
    weights, own_leaves = list(dense), list(leaves)
    for i, w in enumerate(dense):
        if format:
            weights[i] = cg.quantize(w.mT, format)
            w.copy_(weights[i].dequantize().mT)
        if has_adapters:
            groups, n, k = w.shape
            a, b = torch.randn(groups, RANK, k) / k**0.5, torch.zeros(groups, n, RANK)
            own_leaves += (factors := [each.cuda().requires_grad_() for each in (a, b)])
            weights[i] = cg.LoRA(weights[i], *factors, 2.0)

    def step(matrices: Sequence[Any], leaves: Sequence[Any]) -> Step:
        forward = partial(cg.moe, x, *matrices, ids, gates, trans_b=True)
        return partial(result_and_gradients, forward, leaves, dy)

    dy = torch.randn_like(x)
    return _compared({"ours": step(weights, own_leaves), "theirs": step(dense, leaves)})


def frozen() -> Iterator[Job]:
    for format in "int4", "nvfp4", "mxfp4":
        for name, layer in _layers():
            yield f"{name}, {format}", partial(_against_frozen, layer, format, False)


def adapters() -> Iterator[Job]:
    for format in None, "int4":
        for name, layer in _layers():
            yield f"{name}, {format or 'bfloat16'}", partial(_against_frozen, layer, format, True)


def _against_stock_peft(layer: Layer) -> Row:
    """Stock PEFT runs on transformers' `grouped_mm`."""
    import peft
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    torch.cuda.empty_cache()
    integrations.register_transformers()
    (x, ids, gates), steps = layer.inputs(), {}
    w_in, w_out, dy = *layer.weights(), torch.randn_like(x)
    for name, implementation in ("ours", "cublas_grouped"), ("theirs", "grouped_mm"):
        sizes = {"hidden_size": layer.hidden, "moe_intermediate_size": layer.inner}
        config = Qwen3MoeConfig(**sizes, num_experts=layer.experts)
        config._experts_implementation = implementation
        with torch.device("meta"):
            holder = torch.nn.ModuleDict({"experts": Qwen3MoeExperts(config)})
        holder.experts.load_state_dict({"gate_up_proj": w_in, "down_proj": w_out}, assign=True)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        adapter = peft.LoraConfig(r=RANK, target_modules=[], target_parameters=targets)
        trained = [
            each for each in peft.get_peft_model(holder, adapter).parameters() if each.requires_grad
        ]
        leaves = [x.requires_grad_(), gates.requires_grad_(), *trained]
        steps[name] = partial(
            result_and_gradients, partial(holder.experts, x, ids, gates), leaves, dy
        )
    return _compared(steps)


def through_peft() -> Iterator[Job]:
    return ((name, partial(_against_stock_peft, layer)) for name, layer in _layers())


if __name__ == "__main__":
    report.main("finetuning", __doc__, frozen, adapters, through_peft)
