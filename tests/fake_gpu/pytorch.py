"""Has the package take PyTorch's CPU tensors for tensors on the fake GPU.

PyTorch itself goes on computing with them on the host, so each launch has to finish at once.
"""

import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from cublas_grouped._arrays import torch as adapter
from cublas_grouped._arrays import torch_private as private
from cublas_grouped._runtime import cache

from . import memory
from .driver import Driver


def _adopt(tensor):
    """Lets kernels touch the tensor's storage for as long as it lives, and returns the tensor."""
    storage = tensor.untyped_storage()
    if release := memory.adopt(storage.data_ptr(), storage.nbytes(), 0):
        weakref.finalize(storage, release)
    return tensor


def _empty(shape, strides, dtype):
    """Returns a tensor of NaN, so that an element which no kernel writes is noticed."""
    tensor = _adopt(private.empty_on_cpu(shape, strides, dtype))
    tensor.untyped_storage().fill_(0xFF)
    return tensor


def _scratch(library, nbytes, stream):
    """Returns scratch memory that is aligned as a GPU's is."""
    owner = _empty((nbytes + 512,), (1,), torch.uint8)
    return owner, owner.data_ptr() + -owner.data_ptr() % 512


def _run_at_once(gpu, work):
    with np.errstate(all="ignore"):
        work()


@contextmanager
def tensors_on(gpu):
    """Within it all tensors are on GPU 0. No plan that is made for them outlives it."""
    view = adapter.PyTorch.view

    def view_and_adopt(library, tensor):
        _adopt((found := view(library, tensor)).array)
        return found

    gpu.synchronize()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "entries", {})
        patch.setattr(Driver, "enqueue", _run_at_once)
        patch.setattr(torch.Tensor, "get_device", lambda _: 0)
        patch.setattr(adapter.PyTorch, "view", view_and_adopt)
        patch.setattr(adapter.PyTorch, "scratch", _scratch)
        patch.setattr(adapter, "_pointer", lambda tensor: _adopt(tensor).data_ptr())
        patch.setattr(private, "empty_on_current_gpu", _empty)
        patch.setattr(private, "current_gpu", lambda: 0)
        patch.setattr(private, "current_stream", lambda device: gpu.stream)
        patch.setattr("arrays.TORCH_GPU", "cpu")
        yield
