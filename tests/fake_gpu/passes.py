"""As `kernels`, for those around a routed product. Their parameters are plain values."""

from types import SimpleNamespace

import fp8
import numpy as np
from checker import wide
from experts import activated

import cublas_grouped as cg
from cublas_grouped._arrays.namespaces.numpy import NAMESPACE
from cublas_grouped._core.dtypes import BY_NAME
from cublas_grouped._core.problem import contiguous_strides
from cublas_grouped._ops.activation import activate as with_gradient

from . import memory

_PIECES = {"uint4": 16, "u64": 8, "u32": 4, "u16": 2}


def activation_of(macros, numbers):
    gate, limit = macros["GATE"], macros["LIMIT"]
    fields = macros["FUNCTION"], gate != "none", gate == "interleaved", numbers.alpha
    bound = None if limit == "none" else numbers.limit
    return cg.Activation(*fields, bound, limit == "after", numbers.shift)


def activate(h, activation):
    return np.array([activated(row, activation) for row in h])


class Passes:
    def __init__(self, launch):
        self.launch, self.macros = launch, launch.macros
        assert launch[4:6] == (256, 0)

    def expect(self, threads):
        assert self.launch.blocks == -(-threads // 256)

    def array(self, pointer, shape, dtype, count=1):
        dtype = np.dtype(BY_NAME[dtype].numpy if dtype in BY_NAME else dtype)
        assert pointer % min(count * dtype.itemsize, 16) == 0
        strides = contiguous_strides(shape, dtype.itemsize)
        return memory.array(pointer, shape, strides, dtype, self.launch.device)

    def rows(self, pointer, rows, width, macro):
        count = self.macros["COUNT"]
        return self.array(pointer, (rows, width * count), self.macros.get(macro, macro), count)

    def indices(self, pointer, slots):
        """An order or its inverse, which rows that came sorted lack."""
        return self.array(pointer, (slots,), "u4") if pointer else np.arange(slots)

    def keys(self, ids, first, groups, slots):
        kind = self.macros["ID"]
        values = self.array(ids, (slots,), f"{kind[0]}{int(kind[1:]) // 8}").astype(np.int64)
        return np.clip(values - first, -1, groups) + 1

    def place(self, keys, groups, order, places, offsets):
        ranked = np.argsort(keys, kind="stable")
        self.array(order, keys.shape, "u4")[:] = ranked
        self.array(places, keys.shape, "u4")[ranked] = np.arange(len(keys))
        starts = np.searchsorted(keys[ranked], np.arange(groups + 1) + 1)
        self.array(offsets, (groups + 1,), "u4")[:] = starts

    def copy(self, tokens, places, slots, top_k, width, to):
        piece = _PIECES[self.macros["PIECE"]]
        rows = self.array(tokens, (slots // top_k, width * piece), "u1", piece).repeat(top_k, 0)
        self.array(to, rows.shape, "u1", piece)[self.array(places, (slots,), "u4")] = rows

    def sort_slots(self, ids, by_low_digit, first, groups, slots, digits, table, order, *rest):
        has_two = self.macros["TWO_DIGITS"]
        assert digits <= 1026 and digits ** (1 + has_two) >= groups + 2
        counts = self.array(table, (self.launch.blocks, digits), "u4")
        keys = self.keys(ids, first, groups, slots)
        given = self.array(by_low_digit, (slots,), "u4") if by_low_digit else np.arange(slots)
        own = keys[given] // digits if by_low_digit else keys % digits
        if not order:
            counts[0], counts[1:] = np.bincount(own, minlength=digits), 0
            return
        assert (counts.sum(0) == np.bincount(own, minlength=digits)).all()
        if not has_two:
            return self.place(keys, groups, order, *rest)
        assert order != by_low_digit
        self.array(order, (slots,), "u4")[:] = ranked = given[np.argsort(own, kind="stable")]
        self.array(rest[0], (slots,), "u4")[ranked] = np.arange(slots)

    def find_offsets(self, ids, order, first, groups, slots, offsets):
        self.expect(groups + 1)
        keys = self.keys(ids, first, groups, slots)[self.array(order, (slots,), "u4")]
        self.array(offsets, (groups + 1,), "u4")[:] = np.searchsorted(
            keys, np.arange(groups + 1) + 1
        )

    def sort_few_rows(self, ids, first, groups, slots, order, places, offsets, tokens, *rest):
        self.expect(32 * (slots + groups + 1))
        self.place(self.keys(ids, first, groups, slots), groups, order, places, offsets)
        if rest[1]:
            self.copy(tokens, places, slots, *rest)

    def spread_rows(self, tokens, places, slots, top_k, width, lane_bits, to):
        self.expect(slots << lane_bits)
        assert lane_bits <= 8
        self.copy(tokens, places, slots, top_k, width, to)

    def spread_weighted_rows(self, tokens, weights, places, slots, top_k, width, to):
        self.expect(slots * width)
        rows = wide(self.rows(tokens, slots // top_k, width, "ROW")).repeat(top_k, 0)
        rows *= wide(self.array(weights, (slots, 1), self.macros["WEIGHT"]))
        self.rows(to, slots, width, "ROW")[self.array(places, (slots,), "u4")] = rows

    def narrow_factors(self, *arguments):
        factors, ends, to = arguments[:4], arguments[4:8], arguments[8]
        self.expect(ends[-1])
        result = self.array(to, (ends[-1], 4), self.macros["RESULT"], 4)
        for factor, start, end in zip(factors, (0, *ends), ends, strict=False):
            if start < end:
                result[start:end] = self.array(factor, (end - start, 4), "f4", 4)

    def strided(self, pointer, shape, strides, dtype):
        return memory.array(pointer, shape, strides, np.dtype(dtype), self.launch.device)

    def convert_rows(self, source, target, places, top_k, rows, columns):
        blocks, is_coded = (
            -(-columns // 128),
            {x: self.macros[x] == "u8" for x in ("SOURCE", "TARGET")},
        )
        self.expect(-(-rows // 32) * blocks * 256)

        def arrays(described, role, count):
            dtype = np.dtype("u1") if is_coded[role] else BY_NAME[self.macros[role]].numpy
            size, scales = dtype.itemsize, described.scales
            strides = described.row_stride, described.column_stride
            if described.has_vectors:
                assert (described.data | strides[0]) % min(8 * size, 16) == columns % 8 == 0
            assert strides[1] == size or not (described.has_vectors or role == "TARGET")
            yield self.strided(described.data, (count, columns), strides, dtype)
            if is_coded[role]:
                yield self.strided(
                    scales.data, (count, blocks), (scales.row_stride, scales.block_stride), "f4"
                )

        given = [*arrays(source, "SOURCE", rows)]
        coded = given if is_coded["SOURCE"] else fp8.quantized(*given)
        places = self.array(places, (rows * top_k,), "u4") if places else slice(None)
        results = coded if is_coded["TARGET"] else [fp8.values(*coded)]
        for to, values in zip(arrays(target, "TARGET", rows * top_k), results, strict=True):
            to[places] = values.repeat(top_k, 0)

    def sum_slots(self, rows, weights, places, offsets, groups, tokens, top_k, width, sums):
        self.expect(tokens * width)
        places = self.indices(places, tokens * top_k).reshape(tokens, top_k)
        ends = self.array(offsets, (groups + 1,), "u4")
        terms = wide(self.rows(rows, tokens * top_k, width, "ROW"))[places]
        if weights:
            terms *= wide(self.array(weights, (tokens, top_k, 1), self.macros["WEIGHT"]))
        terms[(places < ends[0]) | (places >= ends[-1])] = 0
        self.rows(sums, tokens, width, "RESULT")[:] = terms.sum(1)

    def bias_gradient(self, rows, weights, bias, order, offsets, groups, slots, top_k, *rest):
        width, lane_bits, sums, dots = rest
        tiles, columns = -(-width >> lane_bits), self.macros["COUNT"] << lane_bits
        assert self.launch.blocks == groups * tiles and lane_bits <= 4
        terms = wide(self.rows(rows, slots // top_k, width, "ROW"))
        factors, ends = np.ones((slots, 1)), self.array(offsets, (groups + 1,), "u4")
        if self.macros["OF_TOKENS"]:
            order = self.array(order, (slots,), "u4")
            terms = terms[order // top_k]
            factors = wide(self.array(weights, (slots, 1), self.macros["WEIGHT"]))[order]
        for group, own in enumerate(map(slice, ends, ends[1:])):
            if sums:
                self.rows(sums, groups, width, "RESULT")[group] = (factors * terms)[own].sum(0)
            if dots and own.stop > own.start:
                products = terms[own] * wide(self.rows(bias, groups, width, "BIAS")[group])
                parts = np.add.reduceat(products, np.arange(tiles) * columns, 1)
                self.array(dots, (tiles, slots), self.macros["WIDE"])[:, own] = parts.T

    def activation_gradient(self, h, t, weights, order, offsets, bias_dots, *rest):
        alpha, limit, shift, groups, slots, width, bias_tiles, *results = rest
        activation = activation_of(
            self.macros, SimpleNamespace(alpha=alpha, limit=limit, shift=shift)
        )
        self.expect(32 * slots)
        order, ends = self.indices(order, slots), self.array(offsets, (groups + 1,), "u4")
        counts = (np.arange(slots) >= ends[0]) & (np.arange(slots) < ends[-1])
        weights = (
            wide(self.array(weights, (slots,), self.macros["WEIGHT"]))[order] if weights else 1
        )
        weights, pieces = np.where(counts, weights, 0)[:, None], width * (1 + activation.gated)
        a, gradient = with_gradient(NAMESPACE, activation, wide(self.rows(h, slots, pieces, "ROW")))
        lacks_range = self.macros["ROW"] == "float16"
        type_of_t = "float32" if lacks_range else "ROW"
        t = wide(self.rows(t, slots, width, type_of_t)) if t else np.zeros_like(a)
        if results[0]:
            self.rows(results[0], slots, width, "ROW")[:] = a if lacks_range else weights * a
        if results[1]:
            self.rows(results[1], slots, pieces, "ROW")[:] = gradient(weights * t)
        if results[2]:
            of_bias = self.array(bias_dots, (bias_tiles, slots), self.macros["WIDE"]).sum(0)
            dots = np.where(counts, (t * a).sum(1) + of_bias, 0)
            self.array(results[2], (slots,), self.macros["DOT"])[order] = dots

    def activate_rows(self, h, alpha, limit, shift, rows, width, to, kept):
        self.expect(rows * width)
        activation = activation_of(
            self.macros, SimpleNamespace(alpha=alpha, limit=limit, shift=shift)
        )
        sum_type = "float64" if self.macros["RESULT"] == "float64" else "float32"
        sums = self.rows(h, rows, width * (1 + activation.gated), sum_type)
        self.rows(to, rows, width, "RESULT")[:] = activate(wide(sums), activation)
        if kept:
            self.rows(kept, rows, width * (1 + activation.gated), "RESULT")[:] = sums
