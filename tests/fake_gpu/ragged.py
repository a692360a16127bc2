"""As `kernels`, for ragged products."""

from functools import partial

import emulation
import fp8
import numpy as np
from checker import wide

from cublas_grouped._backends.common import convert_cpu
from cublas_grouped._core.problem import ceil_div
from cublas_grouped._cuda.bad_sizes import Fault, Record
from cublas_grouped._quant.formats import Quantization
from cublas_grouped._quant.forms import Plain

from . import memory
from .base import Kernel, conjugate_if, scalar, view_of
from .passes import activate, activation_of


def _faults(values, length, are_sums):
    for index, value in enumerate(values):
        if not 0 <= value <= length:
            yield value, length, index, Fault.NEGATIVE if value < 0 else Fault.PAST_THE_AXIS
        elif are_sums and index and value < values[index - 1]:
            yield value, values[index - 1], index, Fault.FALLS
    if not are_sums and sum(values) > length:
        yield sum(values), length, len(values), Fault.TOTAL_PAST_THE_AXIS


class Ragged(Kernel):
    def integers(self, described, batch, count, most, listed=b""):
        width, values = described.width, []
        for index in range(count):
            offset = batch * described.batch_stride + index * described.stride
            if described.data:
                assert (described.data + offset) % described.load_bytes == 0
                stored = memory.raw(described.data + offset, width, self.launch.device)
            else:
                stored = listed[offset : offset + width]
                assert len(stored) == width
            bits = int.from_bytes(bytes(stored), "little")
            values.append(0 if bits > described.max_positive else min(bits, most))
        return values

    def check_sizes(self, sizes, offsets):
        self.report_bad_sizes(sizes)
        if offsets.value:
            _, starts, _ = zip(*self.segments(sizes), strict=True)
            self.array(offsets.value, (sizes.groups + 1,), (4,), np.uint32)[:] = starts[1:]

    def report_bad_sizes(self, sizes):
        """As `report_bad_sizes` in bad_sizes.cuh."""
        entries, batches = sizes.entries, sizes.nesting.batches if "NESTED" in self.macros else 1
        length = sizes.length // batches
        for batch in range(batches if sizes.report_to and sizes.count else 0):
            kind = f"{'u' if entries.max_positive >> 8 * entries.width - 1 else 'i'}{entries.width}"
            pointer = entries.data + batch * entries.batch_stride
            values = self.array(pointer, (sizes.count,), (entries.stride,), kind, 1).tolist()
            if found := next(_faults(values, length, sizes.are_sums), None):
                memory.raw(sizes.report_to, 16)[:] = list(bytes(Record(*found)))
                return

    def segments(self, sizes):
        """Each one's matrix or -1, start and end, as in groups.cuh."""
        is_nested, nesting = "NESTED" in self.macros, sizes.nesting
        batches = nesting.batches if is_nested else 1
        length = sizes.length // batches
        for batch in range(batches):
            ends = self.integers(sizes.entries, batch, sizes.count, length, bytes(sizes.listed))
            ends = [0, *([] if sizes.has_start else [0]), *ends] + [0] * sizes.groups
            ends = np.maximum.accumulate(ends) if sizes.are_sums else np.cumsum(ends)
            ends = [*np.minimum(ends[: sizes.groups + 2], length).tolist(), length]
            (first,) = self.integers(nesting.group_offset, batch, 1, sizes.count - sizes.has_start)
            for segment in range(sizes.groups + 2):
                matrix = segment - 1 if segment <= sizes.groups else -1
                if is_nested and matrix >= 0:
                    held = matrix - first - nesting.host_group_offset
                    matrix = batch // nesting.share * nesting.batch_step + held * nesting.group_step
                    matrix = matrix if 0 <= held < nesting.held else -1
                if "GROUP_RANGE" in self.macros and (matrix >= 0 or sizes.range_start):
                    matrix -= sizes.range_start
                    if not 0 <= matrix < sizes.range_length:
                        continue
                yield matrix, batch * length + ends[segment], batch * length + ends[segment + 1]

    def partials(self, problem, start, stop):
        """The slots of a group whose k is split."""
        tiling, partials = problem.tiling, problem.partials
        count = ceil_div(stop - start, tiling.split_length)
        pointer = partials.data + start // (tiling.split_length // 2) * partials.group_stride
        assert tiling.split_length % 128 == 0 and (pointer | partials.row_stride) % 16 == 0
        strides = partials.group_stride, partials.row_stride, partials.column_stride
        return self.array(pointer, (count, tiling.rows, tiling.columns), strides, self.sum)

    def ragged(self, problem, workers, left, right, vector):
        """`left` and `right` take a group, a span of the outer axis and one of k."""
        tiling, form, flags = problem.tiling, self.form, problem.out.conjugated
        self.report_bad_sizes(problem.sizes)
        if problem.counters:
            self.expect_zeros(problem.counters)
        assert tiling.column_tiles == ceil_div(tiling.columns, tiling.tile_columns)
        assert self.macros["TILE_ROWS"] % tiling.row_step == 0 and tiling.heavy_workers <= workers
        for group, start, stop in self.segments(problem.sizes):
            rows = range(start, stop) if form == "RaggedRows" else range(tiling.rows)
            k = range(start, stop) if form == "RaggedK" else range(tiling.k * (group >= 0))
            if not rows or (group < 0 and form != "RaggedRows"):
                continue
            sums = np.zeros((len(rows), tiling.columns))
            if k:
                a, b = left(group, rows, k), right(group, range(tiling.columns), k)
                sums = conjugate_if(flags.a, wide(a)) @ conjugate_if(flags.b, wide(b)).T
                if "LOW_RANK" in self.macros:
                    sums += self.low_rank(problem.low_rank, group, rows, tiling.columns)
            if form == "RaggedK" and len(k) > tiling.split_length:
                slots = self.partials(problem, start, stop)
                slots[0], slots[1:] = sums, 0
            elif "FUNCTION" in self.macros:
                self.write_activated(problem, group, rows.start, sums)
            elif "GATHERED" in self.macros and self.launch.name == "portable_gemm":
                for row, values in zip(self.order(problem, rows).tolist(), sums, strict=True):
                    self.write(problem.out, group, row, values[None], bool(k), vector)
            else:
                self.write(problem.out, group, rows.start, sums, bool(k), vector)

    def low_rank(self, term, group, rows, columns):
        """As hopper/low_rank.cuh."""
        assert self.launch.name in ("hopper_gemm", "hopper_gated") and term.rank % 4 == 0
        pitch, strides = 2 * term.rank, (term.rank_stride, term.column_stride)
        first, matrix = term.rows + rows.start * pitch, term.right + group * term.group_stride
        left = self.array(first, (len(rows), term.rank), (pitch, 2), self.operand, 8)
        return wide(left) @ wide(self.array(matrix, (term.rank, columns), strides, self.operand))

    def order(self, problem, rows):
        pointer = problem.tokens.order + 4 * rows.start
        return self.array(pointer, (len(rows),), (4,), np.uint32).astype(np.int64)

    def sum_k_splits(self, problem):
        self.expect(3 * emulation.card.multiprocessors, 256)
        for group, start, stop in self.segments(problem.sizes):
            if group >= 0 and stop - start > problem.tiling.split_length:
                sums = wide(self.partials(problem, start, stop)).sum(0)
                self.write(problem.out, group, 0, sums, True, 4)

    def portable_gemm(self, a, b, problem):
        macros = self.macros
        workers, *block = self.portable_block()
        self.expect(
            min(self.launch.blocks, workers) if self.form == "RaggedRows" else workers, *block
        )
        if problem.tiling.has_block_for_each:
            parts = ceil_div(problem.sizes.length, macros["TILE_ROWS"]) * (problem.sizes.groups + 2)
            assert macros["FEW_GROUPS"] and problem.sizes.groups <= 30 and "NESTED" not in macros
            assert self.launch.blocks == parts * problem.tiling.column_tiles
        self.array(b.data, (problem.tiling.early_bytes,), (1,), np.uint8, 16)
        assert problem.tiling.tile_columns == macros["TILE_COLUMNS"]
        left = self.panel(a, macros["A_K_MAJOR"], macros["A_LOAD_BYTES"])
        right = self.panel(b, macros["B_K_MAJOR"], macros["B_LOAD_BYTES"])
        if "FORMAT" in macros:
            right = self.decoded(b, problem.tiling)
        elif "TWO_STACKS" in macros:
            second = type(b).from_buffer_copy(b)
            second.data = b.second
            right = self.joined(
                right, self.panel(second, macros["B_K_MAJOR"], macros["B_LOAD_BYTES"])
            )
        assert "TWO_STACKS" not in macros or "HALVES" in macros
        assert ("HALVES" in macros) == (macros.get("GATE") == "halves")
        assert (
            "HALVES" not in macros
            or problem.tiling.columns % (128 if "FORMAT" in macros else 16) == 0
        )

        def gathered(group, rows, k):
            assert macros["A_K_MAJOR"]
            picked = self.order(problem, rows) * problem.tokens.multiplier >> problem.tokens.shift
            return left(group, range(int(picked.max()) + 1), k)[picked]

        rows = gathered if "GATHERED" in macros else left
        self.ragged(problem, self.launch.blocks, rows, right, 16 // self.sum.itemsize)

    def gather_few_rows(self, a, b, problem):
        tiling, sizes, count = problem.tiling, problem.sizes, 16 // self.operand.itemsize
        self.expect(sizes.length * ceil_div(tiling.columns, tiling.tile_columns), 512)
        assert tiling.column_tiles * sizes.length == self.launch.blocks
        is_k_major, kind, k = self.macros["K_MAJOR"], self.macros["ID"], range(tiling.k)
        lanes = 512 / tiling.tile_columns if is_k_major else tiling.tile_columns / count
        assert lanes in (1, 2, 4, 8, 16, 32) and a.k_stride == self.operand.itemsize
        dtype = np.dtype(f"{kind[0]}{int(kind[1:]) // 8}")
        ids = self.array(sizes.entries.data, (sizes.length,), (dtype.itemsize,), dtype)
        left, right = self.panel(a, True, 16 if is_k_major else None), self.panel(b, is_k_major, 16)
        for row, group in enumerate(ids.tolist()):
            sums, has_sums = np.zeros((1, tiling.columns)), 0 <= group < sizes.groups
            if has_sums:
                matrix = right(group, range(tiling.columns), k)
                sums = wide(left(0, range(row, row + 1), k)) @ wide(matrix).T
            self.write(problem.out, group if has_sums else -1, row, sums, has_sums, 1)

    def ragged_boxes(self, tensor):
        def read(group, outer, k):
            assert tuple(tensor.box) == (64, 64, 1, 0, 0) and tensor.shape[1] == 64
            assert tensor.strides[0] == tensor.strides[1] and tensor.shape[2] >= k.stop
            pointer, pitch = tensor.pointer + k.start * tensor.strides[0], tensor.strides[0]
            assert tensor.shape[0] >= len(outer)
            return self.array(pointer, (len(k), len(outer)), (pitch, 2), self.operand).T

        return read

    def joined(self, *stacks):
        """Reads two stacks as stacks.cuh has them, given what reads each."""

        def read(group, outer, k):
            if "HALVES" in self.macros:
                return np.vstack([x(group, range(len(outer) // 2), k) for x in stacks])
            assert len(k) % 128 == 0, "a stage would have the k of both"
            return np.hstack([x(group, outer, range(len(k) // 2)) for x in stacks])

        return read

    def decoded(self, weights, tiling, is_exact=False):
        is_transposed = "TRANSPOSED" in self.macros
        if is_transposed and self.launch.name == "hopper_gemm":
            assert self.macros["TILE_ROWS"] == tiling.tile_columns == 256
        is_exact = is_exact or (
            self.macros["FORMAT"] in ("fp6_e3m2", "nvfp4") and not is_transposed
        )

        def read(data, group, outer, k):
            extents = (len(outer), len(k)) if is_transposed else (len(k), len(outer))
            layout = Quantization(self.macros["FORMAT"], *extents)
            assert (weights.slices, weights.units) == (layout.slices, layout.units)
            assert "TWO_STACKS" not in self.macros or layout.n % 64 == 0
            values = np.empty((1, *extents), np.float32)
            units = self.units(data + group * np.prod(layout.shape), layout, 1)
            convert_cpu.convert(layout, units, Plain(view_of(values)))
            matrix = values[0] if is_transposed else values[0].T
            return matrix if is_exact else matrix.astype(self.operand)

        if "TWO_STACKS" in self.macros:
            return self.joined(partial(read, weights.data), partial(read, weights.second))
        return partial(read, weights.data)

    def hopper_gemm(self, a, b, problem):
        tiling, form, out = problem.tiling, self.form, problem.out
        self.expect(*self.hopper_block())
        assert tiling.tile_columns in (128, 256) and tiling.row_step % 8 == 0
        is_overlapped = self.macros["EPILOGUE"].startswith("Overlapped")
        assert not (is_overlapped and scalar(out.beta))
        out.has_vectors = is_overlapped
        if form == "RaggedK":
            assert self.macros["LAYOUTS"] == 1
            left, right = self.ragged_boxes(a), self.ragged_boxes(b)
        else:
            left = self.boxes(a, True, tiling.row_step, form == "Batch")
            is_k_major = {1 << 1: False, 1 << 3: True}[self.macros["LAYOUTS"]]
            if "FORMAT" in self.macros:
                right = self.decoded(b, tiling)
            elif "TWO_STACKS" in self.macros:
                right = self.joined(*(self.boxes(each, is_k_major, 64) for each in b))
            else:
                right = self.boxes(b, is_k_major, 64)
        if self.macros.get("GATE") == "halves":
            assert self.macros["FORM"] == "RaggedHalves" and self.macros["HALVES"]
            assert tiling.tile_columns == 256
            assert "FORMAT" not in self.macros or tiling.columns % 128 == 0
        self.hopper_ragged(problem, left, right)

    def row_scales(self, scales, rows, columns):
        strides, pointer = (
            (scales.row_stride, scales.block_stride),
            scales.data + rows.start * scales.row_stride,
        )
        return self.array(pointer, (len(rows), ceil_div(columns, 128)), strides, np.float32)

    def hopper_fp8(self, a, b, problem, of_a, of_out):
        tiling, epilogue, self.of_out = problem.tiling, self.macros["EPILOGUE"], of_out
        self.expect(*self.hopper_block())
        assert self.macros["FORMAT"] in ("fp8_e4m3_blocks", "fp8_e4m3_columns")
        assert 64 % tiling.row_step == 0 and tiling.tile_columns == 256
        assert not (epilogue.startswith("Staged") and scalar(problem.out.beta))
        problem.out.has_vectors = epilogue.startswith("Staged")
        if "FUNCTION" in self.macros:
            assert self.macros["GATE"] != "none"
            assert (
                ("HALVES" in self.macros)
                == (self.macros["GATE"] == "halves")
                == ("Halves" in self.macros["FORM"])
            )
        (codes,) = a.read((128, tiling.row_step, 1), np.dtype("u1"), self.launch.device)
        assert codes.shape == (problem.sizes.length, tiling.k)

        def left(group, rows, k):
            return fp8.values(codes[rows.start : rows.stop], self.row_scales(of_a, rows, len(k)))

        self.ragged(problem, self.launch.blocks // 2, left, self.decoded(b, tiling, True), 8)

    def hopper_gated(self, a, b, problem):
        tiling, out = problem.tiling, problem.out
        self.expect(*self.hopper_block())
        assert self.macros["LAYOUTS"] == 1 << 3 and self.macros["GATE"] == "halves"
        assert (out.row_stride, out.column_stride) == (tiling.columns, 2)
        weights = b.read((64, 8, 2, 4, 1), self.operand, self.launch.device).swapaxes(1, 2)
        weights = weights.reshape(-1, tiling.columns, tiling.k)
        left = self.boxes(a, True, tiling.row_step, False)
        self.hopper_ragged(problem, left, lambda group, *_: weights[group])

    def hopper_ragged(self, problem, left, right):
        """With the operand that hopper/gather.cuh reads in the place of its tensor map."""
        tokens, role, is_k = problem.tokens, self.macros.get("GATHERED"), self.form == "RaggedK"

        def gathered(group, outer, k):
            rows, columns = (k, outer) if is_k else (outer, k)
            assert tokens.columns == len(columns)
            picked = self.order(problem, rows) * tokens.multiplier >> tokens.shift
            shape, strides = (int(picked.max()) + 1, tokens.columns), (tokens.row_bytes, 2)
            values = self.array(tokens.data, shape, strides, self.operand, 16)[picked]
            return values.T if is_k else values

        operands = {1: left, 2: right, role: gathered}
        self.ragged(problem, self.launch.blocks // 2, operands[1], operands[2], 8)

    def write_activated(self, problem, group, row, h):
        out = problem.out
        if group >= 0 and out.bias:
            dtype = self.sum if out.bias_has_result_type else self.operand
            pointer = out.bias + group * out.bias_group_stride
            h = h + wide(self.array(pointer, h.shape[1:], (out.bias_column_stride,), dtype))
        rows = activate(h, activation_of(self.macros, problem.activation))
        rows = rows.astype(self.operand)
        if self.launch.name == "hopper_fp8":
            rows, scales = fp8.quantized(rows)
            self.row_scales(self.of_out, range(row, row + len(rows)), rows.shape[1])[:] = scales
        for to, values in (out.data, rows), (problem.kept, h.astype(self.operand)):
            if to:
                strides = values.shape[1] * values.itemsize, values.itemsize
                self.array(to + row * strides[0], values.shape, strides, values.dtype, 16)[:] = (
                    values
                )

    def group_pointers(self, job):
        self.expect(1, 32)
        self.report_bad_sizes(job.sizes)
        _, starts, stops = np.array(list(self.segments(job.sizes))).T
        pointers = self.array(job.tables, (3, job.pitch), (8 * job.pitch, 8), np.int64, 16)
        after = job.tables + pointers.nbytes
        extents = self.array(after, (6, job.pitch), (4 * job.pitch, 4), np.uint32, 16)
        offsets = self.array(after + extents.nbytes, (job.sizes.groups + 1,), (4,), np.uint32)
        offsets[:] = starts[1:]

        groups = np.arange(job.groups)
        segments = 1 + job.first_group + groups
        if job.has_gaps:
            groups, segments = np.append(groups, [0, 0]), np.append(segments, [0, -1])
        pointers[:, : len(groups)] = [
            x.base + groups * x.group_stride + starts[segments] * x.step for x in job.matrices
        ]
        for i, extent in enumerate(job.extents):
            extents[i, : len(groups)] = (stops - starts)[segments] if i == job.ragged else extent
        extents[2, job.groups : len(groups)] = 0
        if job.skips_empty_sums:
            extents[1, extents[2] == 0] = 0
