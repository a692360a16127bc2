"""Moves values between NumPy and each array library."""

import pickle

import numpy as np
import pytest
from checker import BF16, F32

TORCH_GPU = "cuda"  # the fake GPU has PyTorch use "cpu"


class Foreign:
    """A producer that the package knows nothing about."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def convert(values, library, on_gpu):
    if library == "torch":
        torch = pytest.importorskip("torch")
        wide = torch.from_numpy(values.astype(F32) if values.dtype == BF16 else values)
        return wide.to(TORCH_GPU if on_gpu else "cpu", getattr(torch, values.dtype.name))
    if library == "jax":
        jax = pytest.importorskip("jax")
        return jax.device_put(values, jax.devices("gpu" if on_gpu else "cpu")[0])
    if library == "foreign":
        return Foreign(convert(values, "torch", on_gpu))
    return pytest.importorskip("cupy").asarray(values) if on_gpu else values


def through_pickle(value, library, on_gpu):
    """Returns a copy on the same device. JAX would open its arrays on its default one."""
    copy = pickle.loads(pickle.dumps(value))
    if library != "jax":
        return copy
    jax = pytest.importorskip("jax")
    return jax.device_put(copy, jax.devices("gpu" if on_gpu else "cpu")[0])


def to_numpy(array, real_type=F32):
    if hasattr(array, "cpu"):
        array = (array.resolve_conj() if array.is_complex() else array.double()).cpu().numpy()
    array = np.asarray(array.get() if hasattr(array, "get") else array)
    return array if array.dtype.kind == "c" else array.astype(real_type)
