"""The gradients of a float16 layer keep their range, whether a loss is scaled or small."""

import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import F16, F32, F64
from experts import error, inputs

import cublas_grouped as cg

NAMES = "x", "w_in", "w_out", "expert_weights"


@pytest.fixture(params=["torch", "compiled", "jax"])
def gradients(request, device):
    """Gives a function from a layer's arrays and dy to its gradients, by name."""
    library = "jax" if request.param == "jax" else "torch"
    framework = pytest.importorskip(library)

    def run(arrays, dy, **options):
        given = {name: convert(x, library, device == "cuda") for name, x in arrays.items()}
        leaves, dy = [given.pop(name) for name in NAMES], convert(dy, library, device == "cuda")

        def layer(*leaves):
            return cg.moe(**dict(zip(NAMES, leaves, strict=True)), **given, **options)

        if library == "jax":
            found = framework.vjp(layer, *leaves)[1](dy)
        else:
            if request.param == "compiled":
                framework.compiler.reset()
                layer = framework.compile(layer, backend="aot_eager")
            y = layer(*(x.requires_grad_() for x in leaves))
            found = framework.autograd.grad(y, leaves, dy)
        return dict(zip(NAMES, map(to_numpy, found), strict=True))

    return run


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_scaled_loss(gradients, has_bias):
    """`dy @ w_out.T` is 2^17, which fits float16 only once it is weighted."""
    arrays = {
        "x": np.full((1, 64), 2.0**-8, F16),
        "w_in": np.full((1, 64, 64), 2.0**-6, F16),
        "w_out": np.full((1, 64, 64), 1, F16),
        "expert_weights": np.full((1, 1), 1 / 8, F32),
        "expert_ids": np.zeros((1, 1), "int32"),
    } | ({"bias_in": np.zeros((1, 64), F16)} if has_bias else {})
    got = gradients(arrays, np.full((1, 64), 2048, F16), activation="relu")
    expected = {"x": 16384, "w_in": 64, "w_out": 1, "expert_weights": 32768}
    assert {name: {*x.flat} for name, x in got.items()} == {k: {x} for k, x in expected.items()}


@pytest.mark.parametrize("tokens", [40, 900])
@pytest.mark.slow
def test_small_routing_weights_and_activations(gradients, tokens):
    """A weight times an activation is subnormal, while a weight times a scaled dy is not."""
    torch, arrays = pytest.importorskip("torch"), inputs(F16, (tokens,), 64, 32, biases=False)
    dy = arrays["x"][::-1] * F16.type(1024)
    arrays["x"] = arrays["x"] / F16.type(64)
    arrays["expert_weights"] = (1 + arrays["expert_weights"].astype(F32) / 10) / 256
    wide = {k: torch.from_numpy(x.astype(F64) if k in NAMES else x) for k, x in arrays.items()}
    w_out = wide["w_out"].requires_grad_()
    (exact,) = torch.autograd.grad(cg.moe(**wide), w_out, torch.from_numpy(dy.astype(F64)))
    assert error(gradients(arrays, dy)["w_out"], exact.numpy()) < 0.001
