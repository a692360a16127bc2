// Applies a gated activation to the unrounded sums, and rounds its rows to e4m3.
//
// A block has 64 activated columns of the 128 that share a scale. So each warp trades its rows'
// largest magnitudes with the same warp of the other block.
#pragma once
#include "hopper/row_tile.cuh"
#include "scaled_rows.cuh"

// It follows a warp's staged rows. With two of each part, the other warp may be one trade ahead.
struct Mailbox {
  static constexpr u32 kStart = RowTile::kWarpRows * 128;

  uint4 letters[2][8];
  Barrier full[2];

  __device__ static Mailbox& after(u32 staging) {
    static_assert(kStart + sizeof(Mailbox) <= RowTile::kWarpStagingBytes);
    return *static_cast<Mailbox*>(__cvta_shared_to_generic(staging + kStart));
  }

  // Before the blocks of a cluster first meet.
  __device__ static void init_all(char* staging) {
    for (u32 warp = 0; warp < kConsumerWarps; ++warp) {
      Mailbox& box = after(shared_address(staging) + warp * RowTile::kWarpStagingBytes);
      for (Barrier& barrier : box.full) barrier.init(1);
    }
  }
};

template <class T>
class QuantizingEpilogue : public StagedEpilogue<T> {
 public:
  using Result = float;  // which a bias may be too
  using StagedEpilogue<T>::StagedEpilogue;

  // The codes go to the problem's `out`.
  __device__ void take(const Accumulator& sum, const Tile& tile, const Problem& problem,
                       const RowScales& scales) {
    if (problem.kept) StagedEpilogue<T>::take(sum, tile, kept_sums<T>(problem));
    const Slice part = RowTile::part(tile, 0);
    if (part.rows == 0) return;
    const u32 before = block_rank() * kSliceColumns, column = tile.column / 2 + before;
    const int columns = tile.columns / 2 - before;

    Row rows[2];
    Vector<u32, 2> most;
#pragma unroll
    for (u32 i = 0; i < 2; ++i)
      most[i] = activate(rows[i], sum.values + 2 * i, problem.activation, columns);
    trade(most);

    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const Rounder rounder(most[i]);
      const u32 row = RowTile::row_of(2 * i);
      stage(rows[i], rounder, this->staging_ + row * kPitch);
      if (before + lane_id() % 4 == 0 && row < part.rows) {
        *scales.at(part.row + row, column / kScaledColumns) = rounder.scale();
      }
    }
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const u32 row = RowTile::row_of(2 * i), start = lane_id() % 4 * 16;
      char* line = problem.out.data + u64(part.row + row) * (problem.tiling.columns / 2);
      store_global_if(row < part.rows && int(start) < columns, line + column + start,
                      load_shared(this->staging_ + row * kPitch + start));
    }
  }

 private:
  static constexpr u32 kValues = kSliceColumns / 4;  // of a thread in a row
  static constexpr u32 kPitch = kSliceColumns + 16;  // against bank conflicts
  using Row = float[kValues];

  __device__ static u32 column_of(u32 value) {
    return kHasHalves ? value / 2 * 8 + lane_id() % 4 * 2 + value % 2 : value * 4 + lane_id() % 4;
  }

  // Rounds them to T, as an unfused layer would. Returns the largest magnitude.
  __device__ static u32 activate(Row& row, const float* sums, const Activation& activation,
                                 int columns) {
    const auto activated = [&](u32 value) {
      const float* gate = sums + (kHasHalves ? value / 2 * 4 + value % 2 : value * 4);
      return activation(gate[0], gate[kHasHalves ? RowTile::kSliceValues : 1]).value;
    };
    u32 most = 0;
#pragma unroll
    for (u32 i = 0; i < kValues; i += 2) {
      const u32 pair = pack<T>(activated(i), activated(i + 1)) & -u32(int(column_of(i)) < columns);
      row[i] = unpack<T>(pair, 0), row[i + 1] = unpack<T>(pair, 1);
      most = max(most, max(magnitude(row[i]), magnitude(row[i + 1])));
    }
    return most;
  }

  // From the largest of a thread's columns to those of all 128.
  __device__ void trade(Vector<u32, 2>& most) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i)
      most[i % 2] = max(most[i % 2], __shfl_xor_sync(kAllLanes, most[i % 2], 1 + i / 2));
    Mailbox& box = Mailbox::after(this->staging_);
    Barrier& full = box.full[trades_ % 2];
    const u32 letter = shared_address(&box.letters[trades_ % 2][lane_id() / 4]);
    if (lane_id() == 0) full.arrive_expecting(sizeof(box.letters[0]));
    if (lane_id() % 4 == 0) store_in_block(1 - block_rank(), letter, {most[0], most[1]}, full);
    __syncwarp();
    full.wait(trades_++ / 2);
    const uint4 theirs = load_shared(letter);
    most = {max(most[0], theirs.x), max(most[1], theirs.y)};
  }

  __device__ static void stage(const Row& row, const Rounder& rounder, u32 line) {
#pragma unroll
    for (u32 i = 0; i < kValues; i += 2) {
      const u16 codes = rounder.codes(row[i], row[i + 1]);
      if constexpr (kHasHalves) {
        store_shared(line + column_of(i), codes);
      } else {
        store_shared(line + column_of(i), u8(codes));
        store_shared(line + column_of(i + 1), u8(codes >> 8));
      }
    }
  }

  u32 trades_ = 0;
};
