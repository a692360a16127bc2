"""Jitted functions that cover what a program may store, and their arguments."""

import harness
import jax
import numpy as np
from checker import BF16, C64, F32

import cublas_grouped as cg


def loss(x, w, sizes):
    return cg.ragged_matmul(x, w, sizes).astype(F32).sum()


def _list(x, w):
    return cg.grouped_gemm([x[: 4 * i] for i in range(50)], [w[i % 3] for i in range(50)])


def _quantized(x, w, sizes):
    y, pull = jax.vjp(lambda x: cg.ragged_matmul(x, w, sizes), x)
    return y, pull(y * 0 + 1), w.dequantize()


def _fp8(x, w, sizes):
    rows = cg.quantize_rows(x * 7)
    rounded = cg.ragged_matmul(x * 7, w, sizes, precision="fp8")
    return cg.ragged_matmul(rows, w, sizes), rows.dequantize(), rounded


def _layer(x, w, sizes):
    ids = (x[:, :2].astype("int32") + 3) % 4
    return cg.moe(x, w, w[:, :36], ids, x[:, :2], activation="reglu")


def _layer_step(x, w, sizes):
    def total(x, w, bias):
        ids, gates = (x[:, :2].astype("int32") + 3) % 4, x[:, 2:4]
        biases = {"bias_in": bias, "bias_out": bias}
        return (
            cg.moe(x, w, w[:, :36], ids, gates, activation="reglu", **biases)[:2].astype(F32).sum()
        )

    return jax.grad(total, (0, 1, 2))(x, w, w[:, 0])


def _adapter_step(x, w, sizes):
    def total(w_in, w_out):
        ids, gates = (x[:, :2].astype("int32") + 3) % 4, x[:, 2:4]
        return cg.moe(x, w_in, w_out, ids, gates, activation="reglu")[:1].astype(F32).sum()

    def with_adapters(a, b):
        return total(cg.LoRA(w, a, b), cg.LoRA(w[:, :36], a[:, :36], b, 2.0))

    few = jax.numpy.arange(72) % 36 == 0  # so that every sum is small, and so exact
    x = x * few
    return jax.grad(with_adapters, (0, 1))(w[:, :, :1] * few[:, None], w[:, :1] * few)


def _sorted_step(x, w, sizes):
    def total(x, gate, up):
        return cg.experts(x, (gate, up), w, sizes, activation="reglu")[:2].astype(F32).sum()

    few = jax.numpy.arange(72) % 36 == 0  # so that every sum is small, and so exact
    return jax.grad(total, (0, 1, 2))(x * few, w, w[::-1])


def _gather_step(x, w, sizes):
    ids = x[:, 0].astype("int32") + 1
    y, pull = jax.vjp(lambda x, w: cg.gather_matmul(x, w, ids, bias=w[:, 0]), x, w)
    return y, pull(x)[0], jax.numpy.sign(pull(x)[1])


FUNCTIONS = {
    "product": lambda x, w, sizes: cg.ragged_matmul(x, w, sizes, bias=w[:, 0], alpha=-2),
    "gradient": jax.grad(loss, (0, 1)),
    "complex": lambda x, w, sizes: cg.ragged_matmul(x.astype(F32), w.astype(C64), sizes, alpha=1j),
    "vmap": lambda x, w, sizes: jax.vmap(cg.ragged_matmul, (0, None, 0))(
        jax.numpy.stack([x, -x]), w, jax.numpy.stack([sizes, sizes[::-1]])
    ),
    "list": lambda x, w, sizes: _list(x, w),
    "hopper list": lambda x, w, sizes: cg.grouped_gemm([x, x], [w[0], w[1]], backend="hopper"),
    "sums": lambda x, w, sizes: cg.grouped_gemm([x, -x, x], list(w), sum_into=[0, 1, 0]),
    "quantized": _quantized,
    "fp8": _fp8,
    "layer": _layer,
    "layer step": _layer_step,
    "adapter step": _adapter_step,
    "sorted step": _sorted_step,
    "gather step": _gather_step,
}


def arguments(name, rows=2100):
    """Small integers, so that every backend gives the same bits."""
    x, w = (np.sign(each) for each in harness.integers([(rows, 72), (3, 72, 72)], BF16))
    w = jax.numpy.asarray(w)
    sizes = np.array([3, 0, rows - 5], "int32")
    if name == "fp8":  # whose scales are then powers of two
        return x, cg.quantize(w * 7, "fp8_e4m3"), sizes
    return x, cg.quantize(w, "mxfp4") if name == "quantized" else w, sizes


def assert_same(got, expected):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(x).astype(C64), np.asarray(y).astype(C64))


def on_the_cpu(name, rows=2100):
    with jax.default_device(jax.devices("cpu")[0]):
        if name == "hopper list":
            x, w, _ = arguments(name, rows)
            return cg.grouped_gemm([x, x], [w[0], w[1]])
        return jax.block_until_ready(jax.jit(FUNCTIONS[name])(*arguments(name, rows)))
