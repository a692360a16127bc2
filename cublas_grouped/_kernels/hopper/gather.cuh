// Fills an operand's part of each stage with rows of the tokens, in the order of the sorted slots.
//
// TMA takes too long over single rows, so two warps of each block copy up to 64 lines each. They
// have no multicast, and so a gathered operand is the one that the blocks divide: see shape.cuh.
//
// A copy holds on to its address until it is under way. Each line of a lane therefore has a
// register of its own, and only four lanes share a line.
//
// cp.async writes through PTX's generic proxy and wgmma reads through the async one, so a proxy
// fence has to stand between them. A gatherer never waits for its copies, and so each consumer
// fences once a stage is full.
#pragma once
#include "hopper/stage.cuh"
#include "portable/ptx.cuh"

template <bool kRaggedK>
class Gatherer {
 public:
  __device__ Gatherer(const Tokens& tokens, const Tile& tile, u32 warp)
      : tokens_(tokens), k_length_(tile.k_length) {
    const Slice slice = slice_of(tile, warp), own = slice_of(tile, 0);
    if constexpr (!kRaggedK) {  // the warps take turns, with 8 rows each
      offset_ = kSlicesBytes + warp * 8 * kLineBytes, order_ = tokens.order + own.row;
      lines_ = own.rows - warp * 8;
      if (own.rows == 0) return;
      const auto slot = [&](u32 i) {
        return order_[min(i / 8 * 16 + warp * 8 + i % 8, own.rows - 1)];
      };
      point_at({slot(lane_id()), slot(kWarp + lane_id())});
    } else {  // each has 64 columns
      offset_ = warp * kSliceBytes + kIsWide * kSlicesBytes, order_ = tokens.order + tile.k_start;
      column_ = kIsWide ? own.row + warp * kSliceColumns : slice.column;
      lines_ = (kIsWide ? warp * kSliceColumns < own.rows : slice.columns > 0) * kLines;
      slots_[0] = look_up(0), slots_[1] = look_up(kLines);
    }
  }

  // Prepares the block at `k`. Slots come two blocks ahead, since a load waits for all earlier
  // copies.
  __device__ void prepare(u32 k, u32 parity) {
    if constexpr (kRaggedK) {
      point_at(slots_[parity]);
      slots_[parity] = look_up(k + 2 * kLines);
    }
  }

  __device__ void load(u32 stage, Barrier& full, u32 k) {
    const int columns = tokens_.columns - (kRaggedK ? column_ : k) - piece() * 8;
    const int zeros = kRaggedK ? k + kLines - k_length_ - line() : 0;
    const u32 to = stage + offset_ + line() * kLineBytes + (piece() ^ line()) * 16;
    const auto copy = [&](int i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        copy_async<16>((to ^ half * 64) + i * kStep * kLineBytes, from_[i] + half * 64,
                       half * 32 >= columns || i * 8 < zeros);
      }
    };
    if (lines_ > 7 * kStep) {  // without a branch between them
#pragma unroll
      for (int i = 0; i < 8; ++i) copy(i);
    } else if (!kRaggedK) {
#pragma unroll
      for (int i = 0; i < 7; ++i) {
        if (i * kStep < lines_) copy(i);
      }
    }
    full.arrive_after_copies();
#pragma unroll
    for (auto& from : from_) {
      if (!kRaggedK) from = pinned(from + kLineBytes);
    }
  }

 private:
  using Slots = Vector<u32, 2>;  // of the lines `lane` and `32 + lane`
  static constexpr int kLines = 64, kStep = kRaggedK ? 8 : 16;  // between a lane's lines

  __device__ static u32 piece() { return lane_id() % 4; }
  __device__ static u32 line() { return lane_id() / 4; }

  // A short block of k starts with zeros, as that of the other operand does.
  __device__ Slots look_up(u32 k) const {
    const int first = min(int(k), int(k_length_) - kLines) + lane_id();
    return {order_[max(first, 0)], order_[max(first + int(kWarp), 0)]};
  }

  __device__ void point_at(Slots slots) {
    const u32 rows[2] = {tokens_.of_slot(slots[0]), tokens_.of_slot(slots[1])};
    const char* first = pinned(tokens_.data + 2 * column_ + 16 * piece());
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 row = __shfl_sync(kAllLanes, rows[i / 4], i % 4 * 8 + line());
      from_[i] = pinned(first + u64(row) * tokens_.row_bytes);
    }
  }

  const Tokens& tokens_;
  const u32* order_;
  const u32 k_length_;
  u32 offset_, column_ = 0;
  int lines_;
  Slots slots_[2];
  const char* from_[8];
};
