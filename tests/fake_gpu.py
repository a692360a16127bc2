"""Prints which CUDA functions each kind of call uses, when it is cold and when it is warm.

It stands in for the driver and the runtime, so it needs no GPU, and needs a process of its own. The
arrays are real CuPy arrays over addresses that nothing reads.
"""

import ctypes
import itertools
import json
from types import SimpleNamespace

import cupy
import numpy as np
from cuda.bindings import driver as real_driver
from cuda.bindings import runtime as real_runtime

import cublas_grouped as cg
from cublas_grouped import _quantized
from cublas_grouped._arrays.cupy import CuPy
from cublas_grouped._cuda import device, driver, install, launch
from cublas_grouped._formats import Quantization

LOG, PINNED = [], ctypes.create_string_buffer(1 << 20)
ATTRIBUTES = {"Major": 9, "Minor": 0, "Count": 132, "Multiprocessor": 228 * 1024}
ANSWERS = {
    "cuMemHostAlloc": lambda *_: ctypes.addressof(PINNED),
    "cuDeviceGetName": lambda *_: b"NVIDIA H100",
    "cudaDeviceGetAttribute": lambda attribute, _: next(
        value for end, value in ATTRIBUTES.items() if attribute.name.endswith(end)
    ),
}


class Recorded:
    """A module of cuda.bindings, with its constants but not its functions."""

    def __init__(self, module):
        self.module = module

    def __getattr__(self, name):
        real = getattr(self.module, name)
        if not name.startswith("cu") or isinstance(real, type):
            return real
        return lambda *args: LOG.append(name) or (0, ANSWERS.get(name, lambda *_: 4096)(*args))


def entry_point(name, may_block=False):
    def function(*arguments):
        LOG.append(name)
        if name == "cuCtxGetCurrent":
            arguments[0][0] = 4096
        return 0

    return function


MEMORY = cupy.cuda.UnownedMemory(1 << 30, 1 << 60, None, 0)
ADDRESSES = itertools.count(0, 1 << 32)


def allocate(nbytes):
    return cupy.cuda.MemoryPointer(MEMORY, next(ADDRESSES))


def array(*shape, dtype="float16"):
    return cupy.ndarray(shape, dtype, allocate(0))


driver.bindings, driver.entry_point = lambda: Recorded(real_driver), entry_point
device._runtime = lambda: Recorded(real_runtime)
install.cublas = install.nvrtc = lambda: install.Component((13, 1))
launch.cubin = lambda *_: LOG.append("build") or b""
cupy.cuda.alloc = allocate
cupy.cuda.get_current_stream = lambda _: SimpleNamespace(ptr=8192)
CuPy.empty = lambda _, shape, dtype, __: (y := array(*shape, dtype=dtype.numpy), y.data.ptr)


def layer(rows, dtype="float16", groups=8):
    return array(rows, 256, dtype=dtype), array(groups, 256, 4096, dtype=dtype)


def sizes():
    return array(8, dtype="int32")


def quantized():
    layout = Quantization("mxfp4", 256, 4096)
    return _quantized._made(layout, "float16", array(8, *layout.shape, dtype="uint8"))


def pairs(count):
    return [array(40 + i, 64) for i in range(count)], [array(64, 72) for _ in range(count)]


CALLS = {
    "hopper": lambda m: cg.ragged_matmul(*layer(m), sizes()),
    "portable": lambda m: cg.ragged_matmul(*layer(m, "float32"), sizes()),
    "gradient": lambda m: cg.ragged_matmul(array(m, 256).T, array(m, 256), sizes()),
    "host sizes": lambda m: cg.ragged_matmul(*layer(m, groups=99), np.full(99, m // 99)),
    "out": lambda m: cg.ragged_matmul(*layer(m), sizes(), out=array(m, 4096), beta=1),
    "copied": lambda m: cg.ragged_matmul(array(m, 256), layer(m, "float32")[1], sizes()),
    "quantized": lambda m: cg.ragged_matmul(array(m, 256), quantized(), sizes()),
    "dequantized": lambda m: cg.ragged_matmul(
        layer(m)[0], quantized(), sizes(), backend="portable"
    ),
    "short list": lambda m: cg.grouped_gemm(*pairs(3)),
    "long list": lambda m: cg.grouped_gemm(*pairs(50), backend="hopper"),
    "plan": lambda m, plans=[]: (plans or plans.append(cg.plan(*pairs(50))) or plans)[0].run(),
}

used = {}
for name, call in CALLS.items():
    for phase, lengths in ("cold", [5000, 5001, 5002]), ("warm", [7, 300, 5003, 100_000]):
        LOG.clear()
        for length in lengths:
            call(length)
        used[f"{phase} {name}"] = sorted(set(LOG))
print(json.dumps(used))
