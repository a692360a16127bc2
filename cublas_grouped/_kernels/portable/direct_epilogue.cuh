// Writes 16-bit results that need no more than `alpha`, from each warp's own registers.
//
// The way through shared memory is a tenth of a tile's time where k is a few hundred.
#pragma once
#include "portable/block_tile.cuh"

template <class Result>
class DirectEpilogue {
  // Four lanes share a row. Each has a pair of columns of every piece, and stores every fourth.
  static constexpr int kPiece = 8, kLanes = 4;
  using Pairs = Vector<u32, kLanes>;

 public:
  static constexpr bool kSuitsTile = sizeof(Operand) == 2 && sizeof(Result) == 2 && !kIsQuantized &&
                                     kWarpsInK == 1 && kWarpColumns % (kLanes * kPiece) == 0;

  __device__ static bool takes(const Output& out, u32 columns) {
    const u32 row_starts = u64(out.data) | out.group_stride | out.row_stride;
    const bool has_pieces = out.has_vectors && row_starts % 16 == 0 && columns % kPiece == 0;
    return has_pieces && !out.bias && out.beta.is_zero<float>();
  }

  // `stored` gives the row of `out` that a row of the product goes to.
  template <class Sums, class Rows>
  __device__ static void write(const Sums& mine, WarpPart part, const Output& out, const Tile tile,
                               Rows stored) {
    const float alpha = tile.k_length ? out.alpha.as<float>() : 0;  // an empty sum stays zero
    const u32 row = part.row + mine.row(0), column = part.column + lane_id() % kLanes * kPiece;
    const int rows = tile.rows - row, columns = tile.columns - column;
    char* const top = out.at(tile.group, 0, tile.column + column);
#pragma unroll
    for (int i = 0; i < mine.kLaneRows; ++i) {
      char* const line = top + stored(tile.row + row + 8 * i) * out.row_stride;
#pragma unroll
      for (int across = 0; across < kWarpColumns; across += kLanes * kPiece) {
        Pairs pairs;
#pragma unroll
        for (u32 piece = 0; piece < kLanes; ++piece) {
          const u32 j = 2 * (across / kPiece + piece);
          pairs[piece] = pack<Result>(alpha * mine.sum(i, j), alpha * mine.sum(i, j + 1));
        }
        store_if(8 * i < rows && across < columns, line + across * sizeof(Result),
                 transposed(pairs));
      }
    }
  }

 private:
  // Lane i's pair j becomes lane j's pair i.
  __device__ static Pairs transposed(Pairs pairs) {
    const auto swap = [&](u32 low, u32 distance) {
      const bool is_upper = lane_id() & distance;
      u32 &first = pairs[low], &second = pairs[low + distance];
      const u32 theirs = __shfl_xor_sync(kAllLanes, is_upper ? first : second, distance);
      first = is_upper ? theirs : first, second = is_upper ? second : theirs;
    };
    swap(0, 1), swap(2, 1), swap(0, 2), swap(1, 2);
    return pairs;
  }
};
