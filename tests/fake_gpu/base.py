"""How a kernel of any family reads its operands and writes its results."""

import re

import emulation
import numpy as np
from checker import wide

from cublas_grouped._core.dtypes import BY_NAME, UINT8
from cublas_grouped._core.problem import HOST, View, contiguous_strides
from cublas_grouped._quant.forms import Repacked

from . import memory


def scalar(number):
    return complex(number.real, number.imaginary) if number.imaginary else number.real


def conjugate_if(condition, values):
    return values.conj() if condition else values


def view_of(array):
    dtype = BY_NAME.get(array.dtype.name, UINT8)
    return View(array, array.ctypes.data, array.shape, array.strides, dtype, HOST)


class Kernel:
    def __init__(self, launch):
        self.launch, self.macros = launch, launch.macros
        self.form = self.macros.get("FORM", "RaggedRows").replace("Halves", "Rows")
        if "OPERAND" in self.macros:
            result = self.macros.get("RESULT") or re.search("<(.*)>", self.macros["EPILOGUE"])[1]
            self.operand, self.result = BY_NAME[self.macros["OPERAND"]].numpy, BY_NAME[result].numpy
            self.sum = np.dtype("float32") if self.operand.itemsize == 2 else self.operand

    def array(self, pointer, shape, strides, dtype, alignment=None):
        """The start of each row, along the last axis, has to have that `alignment`."""
        array = memory.array(pointer, shape, strides, dtype, self.launch.device)
        steps = [step for extent, step in zip(shape, strides, strict=True) if extent > 1]
        if array.size and alignment != 1:
            assert all(x % array.itemsize == 0 for x in (pointer, *steps))
        if array.size and alignment and alignment > array.itemsize:
            outer = (x for extent, x in zip(shape[:-1], strides, strict=False) if extent > 1)
            assert all(x % alignment == 0 for x in (pointer, *outer, shape[-1] * array.itemsize))
            assert strides[-1] == array.itemsize
        return array

    def expect(self, blocks, threads, shared_bytes=0):
        assert self.launch[3:6] == (blocks, threads, shared_bytes), self.launch

    def expect_zeros(self, counters):
        assert not self.array(counters, (3,), (4,), np.uint32).any()

    def write(self, out, group, row, sums, has_sums, vector):
        """`write_result` in product.cuh. `vector` is the elements of the kernel's widest store."""
        pointer = out.data + group * out.group_stride + row * out.row_stride
        alignment = min(vector * self.result.itemsize, 16) if out.has_vectors else None
        strides, flags = (out.row_stride, out.column_stride), out.conjugated
        target = self.array(pointer, sums.shape, strides, self.result, alignment)
        total = scalar(out.alpha) * sums if has_sums else np.zeros_like(sums)
        if out.bias and group >= 0:
            dtype = self.result if out.bias_has_result_type else self.operand
            pointer = out.bias + group * out.bias_group_stride
            bias = self.array(pointer, sums.shape[1:], (out.bias_column_stride,), dtype)
            total = total + conjugate_if(flags.bias, wide(bias))
        if beta := scalar(out.beta):
            total = total + beta * conjugate_if(flags.out, wide(target))
        target[...] = conjugate_if(flags.out, total).astype(self.sum)

    def panel(self, matrices, is_k_major=True, load_bytes=None):
        def read(group, outer, k):
            strides = matrices.outer_stride, matrices.k_stride
            pointer = matrices.data + group * matrices.group_stride
            pointer += outer.start * strides[0] + k.start * strides[1]
            order = 1 if is_k_major else -1
            shape = len(outer), len(k)
            lines = self.array(pointer, shape[::order], strides[::order], self.operand, load_bytes)
            return lines if is_k_major else lines.T

        return read

    def portable_block(self):
        warps = self.macros["WARPS_DOWN"] * self.macros["WARPS_ACROSS"] * self.macros["WARPS_IN_K"]
        each, shared_bytes = self.macros["BLOCKS"], self.macros["SHARED_BYTES"]
        assert emulation.fits(shared_bytes, each)
        return emulation.card.multiprocessors * each, 32 * warps, shared_bytes

    def boxes(self, tensor, is_k_major, lines, has_groups=True):
        """As `Stage::load` reads an operand with a fixed k."""
        block_k = 128 // self.operand.itemsize

        def read(group, outer, k):
            box = block_k, lines if is_k_major else block_k, 1
            matrix = tensor.read(box, self.operand, self.launch.device)[group * has_groups]
            matrix = matrix if is_k_major else matrix.T
            assert matrix.shape[1] == len(k), "more of k would be summed, or less"
            return matrix[outer.start : outer.stop]

        return read

    def hopper_block(self):
        each = 2 if self.macros["TILE_ROWS"] == 96 else 1
        threads = 512 if self.macros["TILE_ROWS"] == 192 else 384
        return emulation.card.multiprocessors * each, threads, (228 // each - 1) * 1024

    def units(self, pointer, layout, groups):
        shape = groups, *layout.shape
        return Repacked(
            view_of(self.array(pointer, shape, contiguous_strides(shape, 1), np.uint8, 16))
        )
