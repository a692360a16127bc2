"""Trains a small model whose experts are spread over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL with a GPU for each rank, and otherwise gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if the optimizer imported it later, it would keep the group alive
from torch import nn

from cublas_grouped import distributed

WIDTH, INNER, EXPERTS, TOP_K, LAYERS = 32, 32, 24, 2, 2
TOKENS, STEPS, BALANCE = 256, 100, 0.01


class Layer(nn.Module):
    """Has a share of the routed experts, and its own copy of the router and the shared expert."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, EXPERTS, bias=False)
        self.shared = nn.Sequential(nn.Linear(WIDTH, INNER), nn.SiLU(), nn.Linear(INNER, WIDTH))

        def own_share(k: int, n: int) -> nn.Parameter:
            shares = (torch.randn(EXPERTS, k, n) / k**0.5).chunk(dist.get_world_size())
            return nn.Parameter(shares[dist.get_rank()].clone())

        self.w_in, self.w_out = own_share(WIDTH, 2 * INNER), own_share(INNER, WIDTH)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the result, and a loss that is 1 if this rank's tokens are routed evenly."""
        normal = self.norm(x)
        probabilities = self.router(normal).softmax(-1)
        weights, ids = probabilities.topk(TOP_K)
        routed = distributed.moe(normal, self.w_in, self.w_out, ids, weights)

        load = nn.functional.one_hot(ids, EXPERTS).float().mean((0, 1))
        return x + routed + self.shared(normal), EXPERTS * load @ probabilities.mean(0)


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), "cuda" if on_gpu else "cpu"

    torch.manual_seed(0)  # so that the copies start alike
    layers = nn.ModuleList(Layer() for _ in range(LAYERS)).to(device)
    copies = [x for name, x in layers.named_parameters() if not name.endswith(("w_in", "w_out"))]
    optimizer = torch.optim.Adam(layers.parameters(), lr=1e-2)

    torch.manual_seed(1 + rank)  # each rank has its own tokens
    for step in range(STEPS + 1):
        x = tokens = torch.randn(TOKENS, WIDTH, device=device)
        balance = 0
        for layer in layers:
            x, own_balance = layer(x)
            balance += own_balance / LAYERS
        error = (x - tokens.abs()).square().mean()

        # An expert's gradient comes from all ranks' tokens. Those of the copies have to be added.
        optimizer.zero_grad()
        ((error + BALANCE * balance) / ranks).backward()
        for parameter in copies:
            dist.all_reduce(parameter.grad)
        optimizer.step()
        if step % 25 == 0 and rank == 0:
            print(f"step {step:3}: loss {error:.4f} balance {balance:.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
