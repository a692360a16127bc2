"""cuBLAS's two calls, column-major as in its manual."""

from collections import deque
from functools import partial

import numpy as np
from checker import BF16, C64, C128, F16, F32, F64, wide

from . import memory
from .driver import value

_TYPES = {0: F32, 1: F64, 2: F16, 4: C64, 5: C128, 14: BF16}


class Cublas:
    def __init__(self, gpu):
        self.gpu, self.handles = gpu, {}
        self.calls = deque(maxlen=100)  # the stream and the workspace of each

    def call(self, name, *arguments):
        self.gpu.log.append(name)
        getattr(self, name)(*arguments)

    def cublasCreate_v2(self, handle):
        handle._obj.value = number = self.gpu.number()
        self.handles[number] = {"device": self.gpu.device}

    def cublasSetMathMode(self, handle, mode):
        assert mode == 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION

    def cublasSetStream_v2(self, handle, stream):
        self.handles[handle.value] |= {"stream": value(stream), "workspace": None}

    def cublasSetWorkspace_v2(self, handle, pointer, nbytes):
        assert pointer.value % 256 == 0
        self.handles[handle.value]["workspace"] = pointer.value
        self.gpu.enqueue(partial(memory.raw, pointer.value, nbytes.value, self.gpu.device))

    def _begin(self, handle):
        state = self.handles[handle.value]
        assert state["device"] == self.gpu.device
        self.calls.append((state["stream"], state["workspace"] or handle.value))
        return state["device"]

    def cublasGemmEx(
        self, handle, op_a, op_b, m, n, k, alpha, a, kind, lda, b, _, ldb, beta, c, result, ldc, *__
    ):
        shape = op_a, op_b, m, n, k, lda, ldb, ldc, complex(*alpha), complex(*beta)
        pointers = map(value, (a, b, c))
        self.gpu.enqueue(partial(_gemm, self._begin(handle), kind, result, *pointers, *shape))

    def cublasGemmGroupedBatchedEx(
        self, handle, op_a, op_b, m, n, k, alpha, a, kind, lda, b, _, ldb, beta, c, result, ldc,
        groups, counts, compute,
    ):  # fmt: skip
        shapes = list(zip(op_a, op_b, m, n, k, lda, ldb, ldc, alpha, beta, strict=True))
        shapes = [shape for shape, count in zip(shapes, counts, strict=True) for _ in range(count)]
        assert len(counts) == groups
        device = self._begin(handle)

        def run():
            tables = (memory.raw(x.value, 8 * len(shapes), device).view("q") for x in (a, b, c))
            for *pointers, shape in zip(*(x.tolist() for x in tables), shapes, strict=True):
                _gemm(device, kind, result, *pointers, *shape)

        self.gpu.enqueue(run)


def _gemm(device, kind, result, a, b, c, op_a, op_b, m, n, k, lda, ldb, ldc, alpha, beta):
    def matrix(pointer, dtype, rows, columns, leading, op=0):
        shape = (columns, rows) if op else (rows, columns)
        assert leading >= shape[0] and pointer % dtype.itemsize == 0
        x = memory.array(pointer, shape, (dtype.itemsize, leading * dtype.itemsize), dtype, device)
        return x if not op else x.T.conj() if op == 2 else x.T

    if m and n:
        a, b = matrix(a, _TYPES[kind], m, k, lda, op_a), matrix(b, _TYPES[kind], k, n, ldb, op_b)
        out = matrix(c, _TYPES[result], m, n, ldc)
        if not np.iscomplexobj(out):
            alpha, beta = alpha.real, beta.real
        out[...] = alpha * (wide(a) @ wide(b)) + (beta * wide(out) if beta else 0)
