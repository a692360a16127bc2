// A stage whose b is quantized. See stage.cuh for the ordinary one.
//
// It has `kUnits` units of each of the block's two slices, and then the tile's rows of a for each
// unit. A consumer decodes its own part into registers, from where wgmma takes it.
#pragma once
#include "hopper/decoders.cuh"
#include "hopper/stage.cuh"

static_assert(kUnitColumns == kSliceColumns && kUnitK * 2 == kLineBytes);

template <class T, class Format>
struct QuantizedStage {
  // A short tile's stage costs the producer more time than one unit of MXFP4 takes to arrive.
  static constexpr u32 kUnits = kIsShort ? 4 : 1, kBlockK = kUnits * kUnitK;
  static constexpr u32 kSliceBytes = kUnits * Format::kUnitBytes;
  static constexpr u32 kSlicesBytes = round_up(kConsumers * kSliceBytes, 1024);
  static constexpr bool kFromRegisters = true;
  // racecheck follows a bulk copy, and accepts no other lane's release of what a lane has read.
  static constexpr bool kAllLanesRelease = true;

  __device__ static u32 rows_bytes(const Tile& tile, u32 row_step) {
    return (tile.rows + row_step - 1 & -row_step) * kLineBytes;
  }

  __device__ static u32 bytes(const Tile& tile, u32 row_step) {
    constexpr u32 kLeast = round_up(StageRing::kMinStageBytes, 1024);
    const u32 needed = kSlicesBytes + kUnits * rows_bytes(tile, row_step);
    return kSlicesBytes >= kLeast ? needed : max(needed, kLeast);
  }

  __device__ static void load(u32 stage, Barrier& full,
                              const Sources<QuantizedWeights<Format>>& sources, const Tile& tile,
                              u32 row_step, u32 k) {
    const auto& [a, b, a_group, b_group] = sources;
    const u32 units = min(kUnits, ceil_div(tile.k_length - k, kUnitK));
    const u64 policy = tile.owns_weights ? evict_first() : evict_normally();
    u32 expected = units * rows_bytes(tile, row_step);
#pragma unroll
    for (u32 consumer = 0; consumer < kConsumers; ++consumer) {
      const Slice slice = slice_of(tile, consumer);
      if (slice.rows == 0) continue;
      load_bytes(stage + consumer * kSliceBytes, b.unit(b_group, slice.column, k),
                 units * Format::kUnitBytes, full, policy);
      expected += units * Format::kUnitBytes;
    }
#pragma unroll 1
    for (u32 unit = 0; unit < units; ++unit) {
      const u32 lines = stage + kSlicesBytes + unit * rows_bytes(tile, row_step);
      const u32 share = (block_rank() + unit) % kClusterBlocks;
#pragma unroll 1
      for (u32 row = share * row_step; row < tile.rows; row += kClusterBlocks * row_step) {
        multicast_box(lines + row * kLineBytes, a, k + unit * kUnitK, tile.row + row, a_group, full,
                      kAllBlocks);
      }
    }
    full.arrive_expecting(expected);
  }

  // Other warpgroups keep the tensor cores busy while this one decodes.
  __device__ static void multiply(Accumulator& sum, u32 stage, u32 consumer, const Tile& tile,
                                  const Slice& slice, u32 row_step, u32 k) {
    if (slice.rows == 0) return;
#pragma unroll
    for (u32 unit = 0; unit < kUnits; ++unit) {
      if (unit > 0 && k + unit * kUnitK >= tile.k_length) break;
      u32 pairs[kPairs];
      decode_unit<T, Format>(stage + consumer * kSliceBytes + unit * Format::kUnitBytes,
                             thread_in_warpgroup(), pairs);
      const u32 a = stage + kSlicesBytes + unit * rows_bytes(tile, row_step);
      multiply_block<T>(sum.values, pairs, a, slice.rows, k + unit > 0);
      wgmma_wait<0>();
    }
  }

  // Applies the scales that hold for all k, if the format has such.
  __device__ static void finish(Accumulator& sum, const QuantizedWeights<Format>& b,
                                const Tile& tile, const Slice& slice) {
    if (Format::kHeaderBytes == 0 || slice.rows == 0 || tile.k_length == 0) return;
    const auto of_column = [&](u32 column) {
      const float* factors = b.factors(tile.group, slice.column + column);
      const char* scale = b.header(tile.group, slice.column) + Format::scale_offset(column, 0);
      return Format::kHasFactors ? factors[0] / factors[1] : *reinterpret_cast<const float*>(scale);
    };
    const float scales[2] = {of_column(thread_column()), of_column(thread_column() + 8)};
#pragma unroll
    for (u32 i = 0; i < sum.kValues; ++i) sum.values[i] *= scales[i / 2 % 2];
  }
};
