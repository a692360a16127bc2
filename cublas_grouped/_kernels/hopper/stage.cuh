// What a stage holds, how the producer fills it and how a consumer multiplies it.
//
// A stage has one block of k: the block's two slices of b, then the tile's rows of a, of which each
// block of the cluster loads half for both. All of it is in lines of 128 bytes.
#pragma once
#include "hopper/epilogue.cuh"
#include "hopper/pipeline.cuh"
#include "tiles.cuh"

constexpr u32 kLineBytes = 128;
constexpr u32 kSliceBytes = kSliceColumns * kLineBytes;
constexpr u32 kSlicesBytes = kConsumers * kSliceBytes;
static_assert(kSlicesBytes >= StageRing::kMinStageBytes);

// Slices alternate between the blocks, so that a half-wide tile takes both half the time.
__device__ inline Slice slice_of(const Tile& tile, u32 consumer) {
  const u32 column = tile.column + (consumer * kClusterBlocks + block_rank()) * kSliceColumns;
  const u32 end = tile.column + tile.columns;
  return column < end ? Slice{tile.row, tile.rows, column, end - column} : Slice{};
}

// Where a tile's operands come from.
template <class Weights>
struct Sources {
  const TensorMap& a;
  const Weights& b;
  u32 a_group, b_group;
};

// The tensor maps have three axes, the contiguous one first.
//
// With a fixed k, each operand is (k, outer, groups) or (outer, k, groups).
// Boxes of rows may run into the next group, since those results are never stored.
//
// A ragged k must not run on, for 0 x NaN is NaN. Both maps are then (outer, 64, k), where the
// middle axis has the stride of k too. A short block starts at a negative place on that axis, so
// it arrives as zeros followed by its own k, alike in both operands.
template <class T, class Layout, bool kRaggedK>
struct Stage {
  static constexpr bool kAKMajor = Layout::kAKMajor, kBKMajor = Layout::kBKMajor;
  static constexpr u32 kBlockK = kLineBytes / sizeof(T);

  __device__ static u32 box_rows(u32 row_step) { return kAKMajor ? row_step : kBlockK; }

  __device__ static u32 bytes(const Tile& tile, u32 row_step) {
    return kSlicesBytes + (tile.rows + box_rows(row_step) - 1 & -box_rows(row_step)) * kLineBytes;
  }

  // With a ragged k, the results streaming through L2 would push out a b that other tiles need.
  __device__ static u64 policy_for_b(const Tile& tile) {
    if constexpr (kRaggedK) return tile.owns_weights ? evict_normally() : evict_last();
    return tile.owns_weights ? evict_first() : evict_normally();
  }

  // By one thread. `k` counts from the tile's start.
  template <class Map>
  __device__ static void load(u32 stage, Barrier& full, const Sources<Map>& sources,
                              const Tile& tile, u32 row_step, u32 k) {
    const auto& [a, b, a_group, b_group] = sources;
    const int place = min(int(tile.k_length - k - kBlockK), 0);
    const u64 policy = policy_for_b(tile);
    u32 expected = bytes(tile, row_step) - kSlicesBytes;
#pragma unroll
    for (u32 consumer = 0; consumer < kConsumers; ++consumer) {
      const Slice slice = slice_of(tile, consumer);
      if (slice.rows == 0) continue;
      const u32 to = stage + consumer * kSliceBytes;
      if constexpr (kRaggedK) {
        load_box(to, b, slice.column, place, tile.k_start + k, full, policy);
      } else if constexpr (kBKMajor) {
        load_box(to, b, k, slice.column, b_group, full, policy);
      } else {
#pragma unroll
        for (u32 column = 0; column < kSliceColumns; column += kBlockK) {
          load_box(to + column * kLineBytes, b, slice.column + column, k, b_group, full, policy);
        }
      }
      expected += kSliceBytes;
    }
    const u32 box = box_rows(row_step);
#pragma unroll 1
    for (u32 row = block_rank() * box; row < tile.rows; row += kClusterBlocks * box) {
      const u32 to = stage + kSlicesBytes + row * kLineBytes;
      if constexpr (kRaggedK) {
        multicast_box(to, a, tile.row + row, place, tile.k_start + k, full, kAllBlocks);
      } else if constexpr (kAKMajor) {
        multicast_box(to, a, k, tile.row + row, a_group, full, kAllBlocks);
      } else {
        multicast_box(to, a, tile.row + row, k, a_group, full, kAllBlocks);
      }
    }
    full.arrive_expecting(expected);
  }

  // TF32 has no transposing wgmma, so a slice that is not k-major goes through registers. The next
  // block's cannot be loaded while a product runs: ptxas gives them the same registers, unwarned.
  static constexpr bool kFromRegisters = sizeof(T) == 4 && !kBKMajor;
  static constexpr bool kAllLanesRelease = false;

  // By a consumer. Starts the product, and returns when all earlier ones are complete.
  __device__ static void multiply(Accumulator& sum, u32 stage, u32 consumer, const Tile& tile,
                                  u32 rows, u32, u32 k) {
    const u32 slice = stage + consumer * kSliceBytes, a = stage + kSlicesBytes;
    if constexpr (kFromRegisters) {
      u32 fragments[16];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 column = thread_column() + i % 2 * 8, line = i / 2 * 4 + lane_id() % 4;
        const u32 first = slice + (column / kBlockK * kBlockK + line) * kLineBytes +
                          (column % kBlockK ^ line * 4) * sizeof(T);
#pragma unroll
        for (u32 quarter = 0; quarter < 4; ++quarter) {
          load_shared_words<1>(first + quarter * 8 * kLineBytes, &fragments[4 * quarter + i]);
        }
      }
      multiply_block<T>(sum, fragments, a, rows, k > 0);
      wgmma_wait<0>();
    } else if (kRaggedK && tile.k_length - k <= kBlockK * 3 / 4) {
      const u32 zeros = (k + kBlockK - tile.k_length) / (kBlockK / 4);  // quarters to skip
#pragma unroll 1
      for (u32 quarter = zeros; quarter < 4; ++quarter) {
        multiply_block<T, false, false, 1>(sum, slice, a, rows, quarter, k > 0 || quarter > zeros);
      }
      wgmma_wait<1>();
    } else {
      multiply_block<T, kBKMajor, kAKMajor, 4>(sum, slice, a, rows, 0, k > 0);
      wgmma_wait<1>();
    }
  }

  __device__ static void finish(Accumulator&, const TensorMap&, const Tile&, const Slice&) {}
};
