// Applies a gated activation to the unrounded sums.
//
// A thread's two columns lie 8 apart. So the columns of b are loaded in another order, in which 8
// of the gate alternate with their 8 of up, and tiles and slices count columns in that order.
#pragma once
#include "hopper/epilogue.cuh"
#include "problem.cuh"

// Where a column in that order is stored.
struct Alternating {
  u32 half;  // of the columns

  __device__ u32 operator()(u32 column) const {
    return column / 16 * 8 + column % 8 + (column & 8 ? half : 0);
  }
};

// Its axes are k, 8 columns, gate or up, the next 8 columns, and the groups.
struct AlternatingMap : TensorMap {};

__device__ inline void load_box(u32 to, const AlternatingMap& map, u32 k, u32 column, u32 group,
                                Barrier& full, u64 cache_policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(k), "r"(0), "r"(column / 16), "r"(group), "r"(full.address()),
      "l"(cache_policy)
      : "memory");
}

__device__ inline void multicast_box(u32 to, const AlternatingMap& map, u32 k, u32 column,
                                     u32 group, Barrier& full, u16 blocks, u64 cache_policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %3, %4, %5}], [%6], %7, %8;" ::"r"(
          to),
      "l"(&map), "r"(k), "r"(0), "r"(column / 16), "r"(group), "r"(full.address()), "h"(blocks),
      "l"(cache_policy)
      : "memory");
}

// The spare registers are left for h, which `take` may be given as well. The activated rows are
// therefore written at once, and their trips through shared memory hide behind the activation.
template <class T>
class GatedEpilogue : public OverlappedEpilogue<T> {
 public:
  using Result = float;  // which a bias may be too

  __device__ GatedEpilogue(const Problem& problem, u32 staging, u32 barrier)
      : OverlappedEpilogue<T>(kept_sums<T>(problem), staging, barrier) {}

  // A row has half a line, so each staged line holds two that are kChunkRows apart.
  __device__ void write_activated(const float* sums, const Activation& activation,
                                  const Output& out, const Slice& slice) {
    const u32 thread = thread_in_warpgroup(), line = thread / 8, piece = thread % 8;
    const u32 row = line + piece / 4 * kChunkRows, column = piece % 4 * 8;
    char* to = out.at(0, slice.row + row, slice.column / 2 + column);
    const int rows = 2 * column < slice.columns ? int(slice.rows - row) : 0;

#pragma unroll
    for (u32 first = 0; first < kPartRows; first += 2 * kChunkRows) {
      if (first >= slice.rows) break;
#pragma unroll
      for (u32 side = 0; side < 2; ++side) {
        u32 pairs[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
          const float* h = &sums[(first + side * kChunkRows) / 2 + 4 * i];
          pairs[i] = pack<T>(activation(h[0], h[2]).value, activation(h[1], h[3]).value);
        }
        store_transposed(this->staged(lane_id(), 4 * side + thread / kWarp), pairs);
      }
      sync_warpgroup(this->barrier_);
#pragma unroll
      for (u32 down = 0; down < kChunkRows; down += 16) {
        const uint4 values = load_shared(this->staged(line, piece) + down * 128);
        if (int(first + down) < rows) store_global(to + (first + down) * out.row_stride, values);
      }
      this->switch_buffers();
    }
  }
};
