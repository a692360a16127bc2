"""The gradient of the rows through quantized weights, which our kernels decode transposed."""

import numpy as np
import pytest
from arguments.test_checkpoints import load
from arrays import convert, to_numpy
from checker import F32

import cublas_grouped as cg

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.fakeable, pytest.mark.pytorch]

KINDS = [(name, None) for name in ("fp8_e4m3", "fp6_e3m2", "mxfp4", "nvfp4", "int8", "int4")]
KINDS += [("fp8_e4m3", (-1, 1)), ("fp8_e4m3", (32, 1)), ("int4", (32, 1))]
BACKENDS = [pytest.param(name, marks=pytest.mark.gpu(name)) for name in ("hopper", "portable")]


def check(weights, sizes, backend, dtype, monkeypatch):
    """Each row of dy picks one column, so the gradient has the weights themselves, rounded once."""
    from cublas_grouped._backends.common import dequantizing

    (_, k, n), rows = weights.shape, sum(sizes) + 2
    values = to_numpy(weights.dequantize("float32"))
    monkeypatch.delattr(dequantizing.Dequantizing, "prepare")
    groups, columns = np.repeat(np.arange(len(sizes)), sizes), np.arange(rows) * 7 % n
    x = convert(np.zeros((rows, k), F32), "torch", True).to(dtype).requires_grad_()
    dy = convert(np.eye(n, dtype=F32)[columns], "torch", True).to(dtype)
    (dx,) = torch.autograd.grad(cg.ragged_matmul(x, weights, sizes, backend=backend), x, dy)

    expected = np.pad(values[groups, :, columns[:-2]], [(0, 2), (0, 0)])
    unit = torch.finfo(dtype).eps / 2
    np.testing.assert_allclose(to_numpy(dx.float()), expected, rtol=1.1 * unit, atol=2**-24)


def source(groups, k, n):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(groups, k, n)) * rng.uniform(0.1, 3, (groups, 1, n))
    return convert((values * rng.uniform(0.1, 3, (k, 1))).astype(F32), "torch", True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "block"), KINDS, ids=str)
def test_every_format(name, block, backend, monkeypatch):
    """The second half has other factors and scales than the first."""
    parts = [cg.quantize(source(3, 328, n) * n / 128, name, block=block) for n in (128, 72)]
    weights = cg.QuantizedWeights.concatenate(parts)
    check(weights, [301, 0, 207], backend, torch.bfloat16, monkeypatch)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["fp6_e3m2", "nvfp4"])
@pytest.mark.parametrize(("k", "n"), [(9, 5), (64, 600), (530, 64)])
def test_a_few_rows_in_float16(name, k, n, backend, monkeypatch):
    check(cg.quantize(source(3, k, n), name), [1, 20, 9], backend, torch.float16, monkeypatch)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ["gptq_v2 int4", "gptq int8"])
def test_zero_points(case, backend, monkeypatch):
    tensors, _, config = load(case)
    given = {name: convert(x, "torch", True) for name, x in tensors.items()}
    weights = cg.QuantizedWeights.from_checkpoint(given, config)
    check(weights, [40, 33], backend, torch.bfloat16, monkeypatch)
