"""Compares another library's layers with and without us."""

import pytest

torch = pytest.importorskip("torch")


def step(module, *inputs, **options):
    """The outputs, and the gradients of the parameters and inputs."""
    tree = torch.utils._pytree
    output = module(*inputs, **options)
    outputs = tree.tree_leaves(getattr(output, "logits", output))
    leaves = [
        *module.parameters(),
        *(x for x in tree.tree_leaves(inputs) if x is not None and x.requires_grad),
    ]
    loss = sum(
        (y * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sum() for y in outputs
    )
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return getattr(output, "logits", output), gradients


def assert_close(got, expected, tolerance=1e-9):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
