"""A mixture-of-experts layer that trains in PyTorch, on the GPU if there is one."""

import torch

import cublas_grouped as cg


class MixtureOfExperts(torch.nn.Module):
    def __init__(self, width: int, hidden: int, experts: int, top: int) -> None:
        super().__init__()
        self.top = top
        self.router = torch.nn.Linear(width, experts, bias=False)
        self.up = torch.nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = torch.nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        weights, choices = self.router(tokens).softmax(-1).topk(self.top)
        return cg.moe(tokens, self.up, self.down, choices, weights, activation="relu")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    layer = MixtureOfExperts(width=32, hidden=128, experts=8, top=2).to(device)
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.01)
    for step in range(101):
        tokens = torch.randn(512, 32, device=device)
        with torch.autocast(device, torch.bfloat16):
            loss = (layer(tokens) - tokens.abs()).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 25 == 0:
            print(f"step {step:3}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
