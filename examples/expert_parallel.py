"""Experts sharded over ranks, checked against one process that holds them all.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL with a GPU for each rank, and otherwise gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist

import cublas_grouped as cg

WIDTH, TOKENS, EXPERTS_EACH = 16, 40, 3


class AllToAll(torch.autograd.Function):
    """Sends consecutive rows to each rank. Their gradients come back the same way."""

    @staticmethod
    def forward(
        ctx: object, rows: torch.Tensor, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        ctx.counts = received, sent
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
        return arrived

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return AllToAll.apply(gradient, *ctx.counts), None, None


def local_experts(tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """With no tokens the result is empty but has a gradient, so this rank still joins backward."""
    order = ids.argsort(stable=True)
    sizes = ids.bincount(minlength=len(weights))
    return cg.ragged_matmul(tokens[order], weights, sizes)[order.argsort()]


def sharded_experts(tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    owners = ids // len(weights)
    order = owners.argsort(stable=True)
    counts = owners.bincount(minlength=dist.get_world_size())
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts)
    sent, received = counts.tolist(), arriving.tolist()

    local_ids = AllToAll.apply(ids[order] % len(weights), sent, received)
    print(f"rank {dist.get_rank()} receives {len(local_ids)} tokens")
    results = local_experts(AllToAll.apply(tokens[order], sent, received), local_ids, weights)
    return AllToAll.apply(results, received, sent)[order.argsort()]


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), "cuda" if on_gpu else "cpu"

    torch.manual_seed(0)  # so that every rank can compute the whole result to compare with
    all_tokens = torch.randn(ranks * TOKENS, WIDTH).to(device).requires_grad_()
    all_weights = torch.randn(ranks * EXPERTS_EACH, WIDTH, WIDTH).to(device).requires_grad_()
    for chosen in len(all_weights), EXPERTS_EACH:  # the second time, only rank 0's experts are
        all_ids = torch.randint(chosen, (len(all_tokens),)).to(device)
        whole = local_experts(all_tokens, all_ids, all_weights)
        expected = whole, *torch.autograd.grad(whole.square().sum(), (all_tokens, all_weights))

        tokens, ids, weights = (x.chunk(ranks)[rank] for x in (all_tokens, all_ids, all_weights))
        mine = sharded_experts(tokens, ids, weights)
        got = mine, *torch.autograd.grad(mine.square().sum(), (tokens, weights))
        torch.testing.assert_close(
            got, [x.chunk(ranks)[rank] for x in expected], rtol=1e-4, atol=1e-3
        )
        print(f"rank {rank} matches one process, gradients too")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
