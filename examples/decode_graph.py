"""A decode step in a CUDA graph. Each replay routes new tokens to other experts."""

import sys

import torch
from moe_torch import MixtureOfExperts

if not torch.cuda.is_available():
    print("A CUDA graph needs a GPU, and PyTorch sees none.")
    sys.exit()

torch.set_grad_enabled(False)
layer = MixtureOfExperts(width=1024, hidden=512, experts=64, top=4).to("cuda", torch.bfloat16)
tokens = torch.randn(8, 1024, dtype=torch.bfloat16, device="cuda")

layer(tokens)  # one call beforehand builds the kernels
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output = layer(tokens)

for step in range(5):
    tokens.normal_()  # addresses are frozen, so new values go into the same memory
    graph.replay()
    assert torch.equal(output, layer(tokens))
    print(f"replay {step} matches the eager layer")
