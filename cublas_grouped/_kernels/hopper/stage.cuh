// What a stage holds, how the producer fills it and how a consumer multiplies it.
//
// A stage has one block of k: the block's two slices of b, then the tile's rows of a, of which each
// block of the cluster loads half for both. A wide block's has all four slices, of which each loads
// two, and then its own rows. All of it is in lines of 128 bytes.
#pragma once
#include "hopper/epilogue.cuh"
#include "hopper/pipeline.cuh"
#include "stacks.cuh"
#include "tiles.cuh"

constexpr u32 kLineBytes = 128;
constexpr u32 kSliceBytes = kSliceColumns * kLineBytes;
constexpr u32 kSlicesBytes = kConsumers * kParts * kSliceBytes;
static_assert(kSlicesBytes >= StageRing::kMinStageBytes);

// Half of a tile's rows, up to the next place at which a wide block can start.
__device__ inline u32 half_of_rows(const Tile& tile) {
  constexpr bool kRowsAreLines = LAYOUTS != 1;  // as they are unless k is ragged
  return round_up(ceil_div(tile.rows, 2), kRowsAreLines ? 8 : kSliceColumns);
}

// Slices alternate between the blocks, so that a half-wide tile takes both half the time.
__device__ inline Slice slice_of(const Tile& tile, u32 consumer) {
  u32 row = tile.row, rows = tile.rows, first = tile.column, end = first + tile.columns;
  u32 index = kIsWide ? consumer : consumer * kClusterBlocks + block_rank();
#if TRANSPOSED  // whose two slices in a block are then one copy
  index = block_rank() * kConsumers + consumer;
#endif
  if constexpr (kHasHalves) {  // each consumer has one
    first = tile.column / 2 + consumer * tile.half, end = first + tile.columns / 2;
    index = kIsWide ? 0 : block_rank();
  }
  const u32 column = first + index * kSliceColumns;
  if constexpr (kIsWide) {
    const u32 half = min(half_of_rows(tile), rows);
    row += block_rank() * half, rows = block_rank() ? rows - half : half;
  }
  return column < end ? Slice{row, rows, column, end - column} : Slice{};
}

// Dense weights in two stacks.
struct TwoMaps : TensorMap {
  TensorMap second;
};

// Where a place in b lies: in which tensor map, and at which column and k of that.
template <class Map>
struct PlaceInMap {
  const Map& map;
  u32 column, k;
};

template <class Map>
__device__ PlaceInMap<Map> find_place(const Map& b, const Tile&, u32 column, u32 k) {
  return {b, column, k};
}

__device__ inline PlaceInMap<TensorMap> find_place(const TwoMaps& b, const Tile& tile, u32 column,
                                                   u32 k) {
  u32& halved = kHasHalves ? column : k;
  const u32 half = kHasHalves ? tile.half : tile.k_length / 2;
  const bool is_second = halved >= half;
  halved -= is_second ? half : 0;
  return {is_second ? b.second : static_cast<const TensorMap&>(b), column, k};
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
  static constexpr bool kHasRaggedK = kRaggedK, kIsQuantized = false;
  using Writer = StageWriter;
  using Reader = StageReader;
  static constexpr u32 kBlockK = kLineBytes / sizeof(T);

  __device__ static u32 block_k(const Tile&, u32) { return kBlockK; }
  __device__ static u32 box_rows(u32 row_step) { return kAKMajor ? row_step : kBlockK; }

  __device__ static u32 bytes(const Tile& tile, u32 row_step) {
    if (kIsWide) return kSlicesBytes + half_of_rows(tile) * kLineBytes;
    return kSlicesBytes + (tile.rows + box_rows(row_step) - 1 & -box_rows(row_step)) * kLineBytes;
  }

  // With a ragged k, the results streaming through L2 would push out a b that other tiles need.
  __device__ static u64 policy_for_b(const Tile& tile) {
    if constexpr (kRaggedK) return tile.owns_weights ? evict_normally() : evict_last();
    return tile.owns_weights ? evict_first() : evict_normally();
  }

  // What one thread calls for each of a tile's stages in turn, with a k that counts from its start.
  template <class Map>
  __device__ static auto loader(const Sources<Map>& sources, const Tile& tile, u32 row_step) {
    return [&, row_step](u32 stage, Barrier& full, u32 k) {
      load(stage, full, sources, tile, row_step, k);
    };
  }

  template <class Map>
  __device__ static void load(u32 stage, Barrier& full, const Sources<Map>& sources,
                              const Tile& tile, u32 row_step, u32 k) {
    const auto& [a, b, a_group, b_group] = sources;
    const int place = min(int(tile.k_length - k - kBlockK), 0);
    const u64 policy = policy_for_b(tile);
    u32 expected = kIsWide ? 0 : bytes(tile, row_step) - kSlicesBytes;
#pragma unroll
    for (u32 i = 0; i < kConsumers * kParts; ++i) {
      const Slice slice = slice_of(tile, i / kParts).part(i % kParts);
      if (slice.columns == 0 || kGathered == Gathered::b) continue;
      expected += kSliceBytes;
      if (kIsWide && i / kParts != block_rank()) continue;
      const auto from = find_place(b, tile, slice.column, k);
      const auto load_weights = [&](u32 offset, u32 x, u32 y, u32 z) {
        const u32 to = stage + i * kSliceBytes + offset;
        if constexpr (kIsWide) {
          multicast_box(to, from.map, x, y, z, full, kAllBlocks, policy);
        } else {
          load_box(to, from.map, x, y, z, full, policy);
        }
      };
      if constexpr (kRaggedK) {
        load_weights(0, from.column, place, tile.k_start + k);
      } else if constexpr (kBKMajor) {
        load_weights(0, from.k, from.column, b_group);
      } else {
#pragma unroll
        for (u32 column = 0; column < kSliceColumns; column += kBlockK) {
          load_weights(column * kLineBytes, from.column + column, from.k, b_group);
        }
      }
    }
    const u32 box = box_rows(row_step);
#pragma unroll 1
    for (u32 row = block_rank() * box; !kIsWide && row < tile.rows; row += kClusterBlocks * box) {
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

  // By a consumer. Starts the product, and returns when all earlier ones are complete.
  __device__ static void multiply(Accumulator& sum, u32 stage, u32 consumer, const Tile& tile,
                                  const Slice& own, u32 k) {
#pragma unroll
    for (u32 part = 0; part < kParts; ++part) {
      const u32 slice = stage + (consumer * kParts + part) * kSliceBytes;
      multiply_part(sum.part(part), slice, stage + kSlicesBytes, tile, own.part(part).rows, k);
    }
    wgmma_wait<kFromRegisters ? 0 : kParts>();
  }

  __device__ static void finish(Accumulator&, const TensorMap&, const Tile&, const Slice&) {}

 private:
  // Commits one group or more.
  __device__ static void multiply_part(float* sum, u32 slice, u32 a, const Tile& tile, u32 rows,
                                       u32 k) {
    if (kIsWide && rows == 0) {
      wgmma_commit();
    } else if constexpr (kFromRegisters) {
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
    } else if (kRaggedK && tile.k_length - k <= kBlockK * 3 / 4) {
      const u32 zeros = (k + kBlockK - tile.k_length) / (kBlockK / 4);  // quarters to skip
#pragma unroll 1
      for (u32 quarter = zeros; quarter < 4; ++quarter) {
        multiply_block<T, false, false, 1>(sum, slice, a, rows, quarter, k > 0 || quarter > zeros);
      }
    } else {
      multiply_block<T, kBKMajor, kAKMajor, 4>(sum, slice, a, rows, 0, k > 0);
    }
  }
};
