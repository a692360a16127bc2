"""As `kernels`, for those that copy or convert."""

import numpy as np
from checker import wide

from cublas_grouped._backends.common import convert_cpu
from cublas_grouped._core.dtypes import BY_NAME, UINT8
from cublas_grouped._core.problem import ceil_div, contiguous_strides
from cublas_grouped._quant.formats import Quantization
from cublas_grouped._quant.forms import Checkpoint, Coded, Codes, Plain

from .base import Kernel, conjugate_if, scalar, view_of


class Copies(Kernel):
    def strided(self, described, shape, dtype, is_aligned=False):
        strides = described.plane_stride, described.row_stride, described.column_stride
        return self.array(described.data, shape, strides, dtype, None if is_aligned else 1)

    def blend(self, job):
        target, source = self.blended(job, self.planes(job))
        self.apply(job, target, source)

    def fill_groups(self, job):
        blend, planes = job.blend, self.planes(job.blend)
        offsets = self.array(job.offsets, (job.groups + 1,), (4,), np.uint32).tolist()
        target, source = self.blended(blend, planes, job.matrices)
        if job.cut == 0:
            assert planes == job.groups
            for group in range(planes):
                if offsets[group] == offsets[group + 1] or not job.is_only_gaps:
                    self.apply(blend, target[group], None if source is None else source[group])
            return
        assert planes == 1
        lines = target[0] if job.cut == 1 else target[0].T
        if job.first_matrix == 0:
            self.apply(blend, lines[: offsets[0]], None)
            self.apply(blend, lines[offsets[-1] :], None)
        for matrix in range(0 if job.is_only_gaps else job.matrices):
            cut = slice(*offsets[job.first_matrix + matrix :][:2])
            bias = None if source is None else source[matrix] if job.cut == 1 else source[matrix].T
            self.apply(blend, lines[cut], None if bias is None else bias[cut])

    def planes(self, job):
        assert self.launch[4:6] == (256, 0) and 2048 % job.tile_columns == 0
        down = ceil_div(job.rows, 2048 // job.tile_columns)
        planes, rest = divmod(self.launch.blocks, down * ceil_div(job.columns, job.tile_columns))
        assert planes and not rest
        return planes

    def blended(self, job, planes, source_planes=None):
        """Returns a blend's target, and its source or None."""
        types, shape = self.macros, (job.rows, job.columns)
        dtype, source = BY_NAME[types["TARGET"]].numpy, None
        target = self.strided(job.target, (planes, *shape), dtype, job.aligned)
        if job.source.data:
            shape, dtype = (source_planes or planes, *shape), BY_NAME[types["SOURCE"]].numpy
            source = self.strided(job.source, shape, dtype, job.aligned)
        return target, source

    def apply(self, job, target, source):
        total = scalar(job.scale) * wide(target) if scalar(job.scale) else 0
        if source is not None:
            total = total + conjugate_if(job.conjugates, wide(source))
        target[...] = total

    def write_table(self, chunk, to, count):
        self.expect(1, 248)
        nbytes = ceil_div(count.value, 16) * 16
        self.array(to.value, (nbytes,), (1,), np.uint8, 16)[:] = chunk[:nbytes]

    def weights(self, role, described, layout, groups):
        form, _, element = self.macros[role].rstrip(">").partition("<")
        if form == "Repacked":
            assert (described.slices, described.units) == (layout.slices, layout.units)
            return self.units(described.data, layout, groups)
        dtype = BY_NAME.get(element, UINT8).numpy
        if form == "Plain":
            values = self.strided(described.array, (groups, layout.k, layout.n), dtype)
            assert not values.size or described.array.data % described.alignment == 0
            return Plain(view_of(values))
        data, shape = described.data, (groups, *layout.data_shape)
        assert described.bits == layout.stored_bits
        assert len(shape) == 4 or data.column_stride == 16 * described.byte_stride
        strides = (data.plane_stride, data.row_stride, data.column_stride)[: len(shape) - 1]
        data = self.array(data.data, shape, (*strides, described.byte_stride), np.uint8)
        scales = self.strided(described.scales, (groups, *layout.scales_shape, 1)[:3], dtype)
        return Checkpoint(
            view_of(data), view_of(scales[..., 0] if layout.name == "fp6_e3m2" else scales)
        )

    def coded(self, source, layout):
        def dense(pointer, shape, dtype):
            return self.array(
                pointer, shape, contiguous_strides(shape, np.dtype(dtype).itemsize), dtype
            )

        lines, length = layout[1:] if source.is_awq else layout[:0:-1]
        shape = lines, ceil_div(length * source.bits, 8 * source.word_bytes), source.word_bytes
        return Coded(
            Codes(
                self.strided(source.data, shape, np.uint8), source.bits, source.flip, source.is_awq
            ),
            dense(source.scales, layout.grid, np.float32),
            dense(source.zeros, layout.grid, np.uint8) if layout.format.has_zeros else None,
            dense(source.factors, (layout.n, 2), np.float32) if layout.format.has_factors else None,
        )

    def convert(self, source, target, job):
        layout = Quantization(self.macros["FORMAT"], job.k, job.columns)
        groups, rest = divmod(self.launch.blocks, layout.slices * ceil_div(layout.units, job.run))
        assert not rest and self.launch[4:6] == (128, 0)
        to, block = self.weights("TARGET", target, layout, groups), None
        if self.macros["SOURCE"].startswith("Plain"):
            assert job.block_k <= 64 * job.run and 64 * job.run % job.block_k == 0
            assert job.largest or not layout.format.has_factors
            is_whole = job.largest and not layout.format.has_factors
            block = (
                -1 if job.block_k == 1 << 31 else job.block_k,
                -1 if is_whole else layout.format.scale_columns,
            )
            self.array(job.largest, (groups * bool(job.largest),), (4,), np.uint32)
        if self.macros["SOURCE"] == "Coded":
            group = None if convert_cpu.pack(layout, self.coded(source, layout), to.memory) else 0
        else:
            group = convert_cpu.convert(
                layout, self.weights("SOURCE", source, layout, groups), to, None, block
            )
        if group is not None:
            self.array(job.bad_group, (1,), (4,), np.uint32)[0] = group
