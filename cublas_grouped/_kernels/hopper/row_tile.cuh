// What a block has of a tile in a product that is not transposed, and its plain epilogues.
//
// It has two slices of 64 columns, and each consumer 64 rows of both. Thread t holds in value
// 32s + 4j + 2h + e the row 16 (t / 32) + 8h + t % 32 / 4, and of slice s the column
// 8j + 2 (t % 4) + e. So each warp has whole rows, and writes them by itself.
#pragma once
#include "hopper/stage.cuh"
#include "problem.cuh"

struct RowTile {
  static constexpr u32 kSlices = 2, kSliceValues = Accumulator::kValues / kSlices;
  static constexpr u32 kConsumerRows = kTileRows / kConsumers, kWarpRows = kConsumerRows / 4;
  static constexpr u32 kWarpStagingBytes = kStagingBytes / 4;

  // With halves, a gate's and then its up's.
  __device__ static Slice slice(const Tile& tile, u32 i) {
    const u32 before = (kHasHalves ? block_rank() : block_rank() * kSlices + i) * kSliceColumns;
    const u32 first = kHasHalves ? tile.column / 2 + i * tile.half : tile.column;
    const u32 columns = tile.columns >> kHasHalves;
    return {tile.row, tile.rows, first + before, columns - min(before, columns)};
  }

  // The warp's rows of it.
  __device__ static Slice part(const Tile& tile, u32 i) {
    const u32 before = (uniform(threadIdx.x / kWarp) - 4) * kWarpRows;
    const auto [row, rows, column, columns] = slice(tile, i);
    return {row + before, rows - min(before, rows), column, columns};
  }

  // Of a value within its part.
  __device__ static u32 row_of(u32 value) { return value / 2 % 2 * 8 + lane_id() / 4; }
  __device__ static u32 column_of(u32 value) {
    return value / 4 * 8 + lane_id() % 4 * 2 + value % 2;
  }

  // `change_for(column)` gives the function that the column's sums go through.
  template <class ChangeFor>
  __device__ static void each_column(Accumulator& sum, const Tile& tile, ChangeFor change_for) {
#pragma unroll
    for (u32 i = 0; i < sum.kValues / 2; ++i) {
      const u32 value = i / 2 * 4 + i % 2, column = column_of(value % kSliceValues);
      const Slice own = slice(tile, value / kSliceValues);
      const auto change = change_for(column < own.columns ? own.column + column : 0);
      sum.values[value] = change(sum.values[value]);
      sum.values[value + 2] = change(sum.values[value + 2]);
    }
  }
};

// `alpha * sum + bias`
template <class T, class Result>
__device__ void apply_affine(Accumulator& sum, const Tile& tile, const Output& out) {
  if (tile.group < 0 || (out.alpha.real == 1 && !out.bias)) return;
  RowTile::each_column(sum, tile, [&](u32 column) {
    const float bias = affine<T, Result>(out, tile.group, column, 0.f, Vector<float, 1>{})[0];
    return [bias, alpha = float(out.alpha.real)](float sum) { return fmaf(alpha, sum, bias); };
  });
}

// For 16-bit rows on 16-byte boundaries, without beta. Each leaves in lines of 128 bytes.
template <class T>
class StagedEpilogue {
 public:
  using Result = T;

  __device__ StagedEpilogue(const Problem&, u32 staging, u32)
      : staging_(staging + uniform(thread_in_warpgroup() / kWarp) * RowTile::kWarpStagingBytes) {}

  __device__ void take(const Accumulator& sum, const Tile& tile, const Output& out) const {
#pragma unroll
    for (u32 i = 0; i < RowTile::kSlices; ++i) {
      const Slice part = RowTile::part(tile, i);
      if (part.rows > 0) write_part(sum.values + i * RowTile::kSliceValues, part, out);
    }
  }
  __device__ void flush() {}

 protected:
  const u32 staging_;

 private:
  // The 16-byte piece `piece` of a row, swizzled against bank conflicts.
  __device__ u32 staged(u32 row, u32 piece) const {
    return staging_ + row * 128 + (piece ^ row % 8) * 16;
  }

  __device__ void write_part(const float* sums, const Slice& part, const Output& out) const {
    const u32 lane = lane_id();
    __syncwarp();
#pragma unroll
    for (u32 piece = 0; piece < 8; piece += 2, sums += 8) {
      u32 pairs[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) pairs[i] = pack<T>(sums[2 * i], sums[2 * i + 1]);
      store_matrices(staged(lane % 16, piece + lane / 16), pairs);
    }
    __syncwarp();
    uint4 pieces[4];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) pieces[i] = load_shared(staged(4 * i + lane / 8, lane % 8));
    const int rows = lane % 8 * 8 < part.columns ? part.rows - lane / 8 : 0;
    char* to = out.at(0, part.row + lane / 8, part.column + lane % 8 * 8);
#pragma unroll
    for (int i = 0; i < 4; ++i, to += 4 * out.row_stride)
      store_global_if(4 * i < rows, to, pieces[i]);
  }
};

// For any type, strides and beta.
template <class T>
class ElementEpilogue {
 public:
  using Result = T;

  __device__ ElementEpilogue(const Problem&, u32, u32) {}

  __device__ void take(const Accumulator& sum, const Tile& tile, const Output& out) const {
    const Slice parts[RowTile::kSlices] = {RowTile::part(tile, 0), RowTile::part(tile, 1)};
    const float beta = out.beta.real;
#pragma unroll
    for (u32 i = 0; i < sum.kValues; ++i) {
      const Slice& part = parts[i / RowTile::kSliceValues];
      const u32 row = RowTile::row_of(i), column = RowTile::column_of(i % RowTile::kSliceValues);
      if (row >= part.rows || column >= part.columns) continue;
      T& element = *reinterpret_cast<T*>(out.at(0, part.row + row, part.column + column));
      element = T(beta == 0 ? sum.values[i] : fmaf(beta, element, sum.values[i]));
    }
  }
  __device__ void flush() {}
};
