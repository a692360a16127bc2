// Adds an adapter's term to a tile's sums, while they are still in registers.
//
// Its k is so short that a stage would mostly be padding. The accumulators of wgmma are also those
// of mma, so each warp multiplies its own 16 columns, straight from global memory. The order of k
// does not matter, and a lane takes four neighbours.
#pragma once
#include "hopper/epilogue.cuh"
#include "portable/ptx.cuh"
#include "problem.cuh"

// The address of one of the right factor's elements, by a slice's own numbers of its columns.
template <class Columns>
__device__ const char* factor_at(const LowRank& term, int group, const Slice& slice, Columns stored,
                                 u32 k, u32 column) {
  const i64 across = stored(slice.column + column) * term.column_stride;
  return term.right + group * term.group_stride + k * term.rank_stride + across;
}

// The thread has two columns of each part.
__device__ inline u32 own_column(u32 i) {
  return thread_column() + i % 2 * 8 + i / 2 * Slice::kPartStep;
}

// Asks for the factors before the tile's product, which then hides the wait for them.
template <class Columns>
__device__ void prefetch_low_rank(const LowRank& term, int group, const Slice& slice,
                                  Columns stored) {
  if (group < 0) return;
  const u32 offset = thread_in_warpgroup() * 128, row_bytes = 2 * term.rank;
  if (offset < slice.rows * row_bytes) prefetch(term.rows + u64(slice.row) * row_bytes + offset);
  const u32 k = min(lane_id() % 16, term.rank - 1);
#pragma unroll
  for (u32 i = 0; i < 2 * kParts; ++i) {
    if (own_column(i) < slice.columns) {
      prefetch(factor_at(term, group, slice, stored, k, own_column(i)));
    }
  }
}

template <class T, class Columns>
__device__ void add_low_rank(Accumulator& sum, const LowRank& term, int group, const Slice& slice,
                             Columns stored) {
  constexpr u32 kEights = kPartRows / 8;
  if (group < 0 || slice.rows == 0) return;
#pragma unroll 1
  for (u32 first = 0; first < term.rank; first += 16) {
    const u32 k = first + lane_id() % 4 * 4, row = lane_id() / 4;
    const u32 rows = k < term.rank ? slice.rows : 0, columns = k < term.rank ? slice.columns : 0;

    u32 right[kParts][4] = {};
#pragma unroll
    for (u32 i = 0; i < 2 * kParts; ++i) {
      const char* from = factor_at(term, group, slice, stored, k, own_column(i));
#pragma unroll
      for (u32 j = 0; j < 4; ++j) {
        const auto element = reinterpret_cast<const u16*>(from + j * term.rank_stride);
        const u32 bits = own_column(i) < columns ? __ldca(element) : 0;
        right[i / 2][j / 2 * 2 + i % 2] |= bits << j % 2 * 16;
      }
    }

    const char* from = term.rows + 2 * (u64(slice.row + row) * term.rank + k);
#pragma unroll
    for (u32 eight = 0; eight < kEights; ++eight) {
      const auto four = reinterpret_cast<const uint2*>(from + eight * 16 * term.rank);
      const uint2 left = 8 * eight + row < rows ? __ldca(four) : uint2{};
#pragma unroll
      for (u32 part = 0; part < kParts; ++part) {
        float* sums = sum.part(part) + 4 * eight;
        mma<T>(sums, sums + 2, right[part], left.x, left.y);
      }
    }
  }
}
