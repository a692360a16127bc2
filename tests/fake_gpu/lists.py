"""As `kernels`, for lists of products."""

import ctypes
import struct
from itertools import accumulate, pairwise

import numpy as np
from checker import wide

from cublas_grouped._backends.common import structs
from cublas_grouped._core.dtypes import BY_NAME
from cublas_grouped._core.problem import ceil_div, contiguous_strides

from .base import Kernel, conjugate_if, scalar
from .tensor_maps import TensorMap

STORED = 1 << 62
PAIR_WORDS = ctypes.sizeof(structs.Pair) // 8
ORDER, FIRST_LINKS, FIRST_TILES, REDUCED_FIRST_LINKS, REDUCED_LINKS, REDUCED_FIRST_BLOCKS = range(
    PAIR_WORDS, PAIR_WORDS + 6
)


class Lists(Kernel):
    def table_bytes(self, listing, start, length):
        if listing.uploaded:
            return self.array(listing.uploaded + start, (length,), (1,), np.uint8).tobytes()
        assert start + length <= structs.LISTED_BYTES
        return bytes(listing)[structs.List.listed.offset + start :][:length]

    def column(self, listing, number, count):
        """The first entries of one, as `List::entry` in table.cuh gives them."""
        first, step = listing.firsts[number], listing.steps[number]
        if step >= STORED:
            data = self.table_bytes(listing, 8 * (step - STORED), 8 * count)
            return (first + np.frombuffer(data, np.int64)).tolist()
        return [first + step * i for i in range(count)]

    def jobs(self, listing):
        """Each job's links, as their pairs' places and those pairs."""
        bounds = self.column(listing, FIRST_LINKS, listing.jobs + 1)
        order = self.column(listing, ORDER, count := bounds[-1])
        assert bounds[0] == 0 and sorted(order) == list(range(count))
        words = zip(*(self.column(listing, i, count) for i in range(PAIR_WORDS)), strict=True)
        pairs = [structs.Pair.from_buffer_copy(struct.pack(f"{PAIR_WORDS}q", *x)) for x in words]
        jobs = [[(i, pairs[i]) for i in order[a:b]] for a, b in pairwise(bounds)]
        for (_, head), *links in jobs:
            for _, pair in links:
                assert (pair.rows, pair.columns, pair.k_splits) == (head.rows, head.columns, 0)
                assert pair.out.data == head.out.data and scalar(pair.out.beta) == 1
        return jobs

    def expect_tiles(self, listing, tiles):
        firsts = self.column(listing, FIRST_TILES, listing.jobs)
        assert all(tiles) and [*firsts, listing.tiles] == list(accumulate(tiles, initial=0))

    def pairs(self, listing, tile_rows, workers):
        """With their places, in an order in which the kernel may do them."""
        jobs = self.jobs(listing)
        heads = [job[0][1] for job in jobs]
        tiles = [
            ceil_div(pair.rows, tile_rows)
            * ceil_div(pair.columns, listing.tile_columns)
            * max(pair.k_splits, 1)
            for pair in heads
        ]
        self.expect_tiles(listing, tiles)
        assert self.macros.get("HAS_PARTIALS") or not any(pair.k_splits for pair in heads)
        if listing.tiles > workers:
            self.expect_zeros(listing.counters)
        return [link for job in reversed(jobs) for link in job]

    def partial_sums(self, listing, pair):
        shape = pair.k_splits, pair.rows, pair.columns
        pointer = listing.partials + pair.partials * self.sum.itemsize
        return self.array(pointer, shape, contiguous_strides(shape, self.sum.itemsize), self.sum)

    def product(self, pair, left, right):
        if not (k := range(pair.k)):
            return np.zeros((pair.rows, pair.columns))
        a, b = left(0, range(pair.rows), k), right(0, range(pair.columns), k)
        flags = pair.out.conjugated
        sums = conjugate_if(flags.a, wide(a)) @ conjugate_if(flags.b, wide(b)).T
        return wide(sums.astype(self.sum))

    def portable_list(self, listing):
        workers, *block = self.portable_block()
        self.expect(min(listing.tiles, workers), *block)
        assert listing.tile_columns == self.macros["TILE_COLUMNS"]
        for _, pair in self.pairs(listing, self.macros["TILE_ROWS"], workers):
            known = self.macros["LAYOUTS"]
            assert known & known - 1 == 0 or known >> pair.layout & 1
            sums = self.product(pair, self.panel(pair.a), self.panel(pair.b))
            if pair.k_splits:
                assert pair.rows * pair.columns < 1 << 32
                slots = self.partial_sums(listing, pair)
                slots[0], slots[1:] = sums, 0
            else:
                self.write(pair.out, 0, 0, sums, bool(pair.k), 1)

    def small_list(self, listing):
        sizes = listing.team, listing.k_lanes, listing.link_lanes
        assert all(size.bit_count() == 1 for size in sizes)
        assert listing.k_lanes * listing.link_lanes <= min(listing.team, 32)
        assert listing.jobs * listing.team <= 1 << 32
        self.expect(ceil_div(listing.jobs * listing.team, 128), 128)
        jobs = self.jobs(listing)
        assert self.macros["HAS_CHAINS"] or [job[0][0] for job in jobs] == list(
            range(sum(map(len, jobs)))
        )
        for job in reversed(jobs):
            assert len(job) == 1 or self.result == self.sum, "this stand-in would round each link"
            for _, pair in job:
                sums = self.product(pair, self.panel(pair.a), self.panel(pair.b))
                self.write(pair.out, 0, 0, sums, bool(pair.k), 1)

    def reduce_list(self, listing):
        links = [pair for job in self.jobs(listing) for _, pair in job]
        firsts, counts, first_blocks = (
            self.column(listing, number, listing.reductions)
            for number in (REDUCED_FIRST_LINKS, REDUCED_LINKS, REDUCED_FIRST_BLOCKS)
        )
        blocks = [ceil_div(links[i].rows * links[i].columns, 32) for i in firsts]
        assert first_blocks == list(accumulate(blocks[:-1], initial=0))
        self.expect(sum(blocks), 256)
        chains = [range(first, first + count) for first, count in zip(firsts, counts, strict=True)]
        summed = [i for chain in chains for i in chain]
        assert sorted(summed) == [i for i, pair in enumerate(links) if pair.k_splits]
        for chain in chains:
            for i in chain:
                pair = links[i]
                assert pair.out.data == links[chain[0]].out.data
                assert i == chain[0] or scalar(pair.out.beta) == 1
                sums = wide(self.partial_sums(listing, pair)).sum(0)
                self.write(pair.out, 0, 0, sums, bool(pair.k), 1)

    def hopper_list(self, listing):
        blocks, *block = self.hopper_block()
        self.expect(min(2 * listing.tiles, blocks), *block)
        assert listing.tile_columns in (128, 256) and (listing.uploaded + listing.maps) % 64 == 0
        pairs = self.pairs(listing, 256, blocks // 2)
        kind = TensorMap * 2 * len(pairs)
        maps = kind.from_buffer_copy(self.table_bytes(listing, listing.maps, ctypes.sizeof(kind)))
        for index, pair in pairs:
            layout, (a, b) = pair.layout, maps[index]
            assert self.macros["LAYOUTS"] >> layout & 1
            sums = self.product(pair, self.boxes(a, layout & 1, 32), self.boxes(b, layout & 2, 64))
            self.write(pair.out, 0, 0, sums, bool(pair.k), 8)

    def blend_list(self, listing):
        self.expect(listing.tiles, 256)
        pairs = [pair for ((_, pair),) in self.jobs(listing)]
        self.expect_tiles(listing, [ceil_div(pair.rows * pair.columns, 2048) for pair in pairs])
        target_type, source_type = (BY_NAME[self.macros[x]].numpy for x in ("TARGET", "SOURCE"))
        for pair in pairs:
            shape, a, out = (pair.rows, pair.columns), pair.a, pair.out
            target = self.array(
                out.data, shape, (out.row_stride, out.column_stride), target_type, 1
            )
            total = scalar(out.beta) * wide(target) if scalar(out.beta) else 0
            if a.data:
                source = self.array(a.data, shape, (a.outer_stride, a.k_stride), source_type, 1)
                total = total + conjugate_if(out.conjugated.a != out.conjugated.out, wide(source))
            target[...] = total
