// Hands out the output tiles of a product whose groups cut the rows. Run by one warp a cluster.
//
// A group is cut into nearly equal parts of at most kTileRows rows, and each part into column
// tiles. Tiles are numbered in two queues. Heavy groups, of several parts, are bound by arithmetic,
// and the others by reading their weights, so clusters start on different queues to keep the tensor
// cores and the memory busy at once. A cluster whose queue is empty moves to the other.
#pragma once
#include "groups.cuh"

constexpr u32 kTileRows = 256;
constexpr u32 kBandParts = 8;  // the tiles in flight form a square, and share their operands in L2

struct alignas(16) Tile {
  int group;  // negative for rows that belong to no group
  u32 row;
  u16 rows;          // 0 once there is no tile left
  u16 owns_weights;  // no other tile reads them
  u32 column;
};

// Mirrored by `_TILING_FORMAT` in _backends/hopper.py.
struct Tiling {
  u32 columns;       // of the output
  u32 tile_columns;  // of one tile
  u32 column_tiles;  // across the output
  u32 box_rows;      // rows are loaded in boxes of this many, so parts start at its multiples
};

// Zero before a launch, and again after it.
struct TileCounters {
  u32 claimed[2];
  u32 finished_clusters;
};

class TileScheduler {
 public:
  struct Storage {
    SegmentWindow window;
    u32 first_tiles[SegmentWindow::kSegments];  // where each segment starts in this queue
  };

  __device__ TileScheduler(Storage& storage, const GroupSizes& sizes, const Tiling& tiling,
                           TileCounters* counters, u32 cluster, u32 clusters)
      : storage_(storage),
        sizes_(sizes),
        tiling_(tiling),
        counters_(counters),
        clusters_(clusters),
        heavy_(cluster < starters(true)),
        on_last_queue_(sizes.length <= kTileRows),
        index_(cluster - (heavy_ ? 0 : starters(true))) {}

  // The tile last claimed. A cluster's first is its own by number, without a trip to the counter.
  // Claims only rise within a queue, so the window only moves forward.
  __device__ Tile claimed_tile() {
    while (index_ >= tiles_end_) {
      if (on_last_window()) {
        if (on_last_queue_) return Tile{};
        on_last_queue_ = true;
        heavy_ = !heavy_;
        segments_end_ = tiles_end_ = 0;
        claim();
      }
      advance_window();
    }
    u32 slot = 0;
#pragma unroll
    for (u32 step = kSegments / 2; step > 0; step /= 2) {
      if (index_ >= storage_.first_tiles[slot + step]) slot += step;
    }
    return cut(slot, index_ - storage_.first_tiles[slot]);
  }

  __device__ void claim() {
    if (on_last_window() && tiles_end_ <= starters(heavy_)) {
      index_ = tiles_end_;  // each tile was some cluster's first
      return;
    }
    const u32 claimed = lane_id() == 0 ? atomicAdd(&counters_->claimed[heavy_], 1) : 0;
    index_ = starters(heavy_) + __shfl_sync(kAllLanes, claimed, 0);
  }

  // Called once a cluster, after its last claim. The last caller zeroes the counters.
  __device__ void finish() {
    if (lane_id() != 0) return;
    __threadfence();
    if (atomicInc(&counters_->finished_clusters, clusters_ - 1) == clusters_ - 1) {
      __threadfence();
      counters_->claimed[0] = counters_->claimed[1] = 0;
    }
  }

 private:
  static constexpr u32 kSegments = SegmentWindow::kSegments;
  static constexpr u32 kPerLane = SegmentWindow::kPerLane;

  __device__ bool on_last_window() const { return segments_end_ >= sizes_.segments(); }

  // How many clusters start on a queue.
  __device__ u32 starters(bool heavy) const {
    const u32 on_heavy = sizes_.length > kTileRows ? clusters_ / 2 : 0;
    return heavy ? on_heavy : clusters_ - on_heavy;
  }

  __device__ void advance_window() {
    storage_.window.load(sizes_, segments_end_);
    const u32 mine = lane_id() * kPerLane;
    u32 first_tiles[kPerLane];
    u32 tiles = 0;
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      const u32 parts = ceil_div(length(mine + i), kTileRows);
      first_tiles[i] = tiles;
      if ((parts > 1) == heavy_) tiles += parts * tiling_.column_tiles;
    }
    const u32 end = tiles_end_ + warp_scan(tiles, [](u32 a, u32 b) { return a + b; });
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i)
      storage_.first_tiles[mine + i] = end - tiles + first_tiles[i];
    __syncwarp();
    tiles_end_ = __shfl_sync(kAllLanes, end, kWarp - 1);
    segments_end_ += kSegments;
  }

  __device__ u32 length(u32 slot) const {
    return storage_.window.bounds[slot + 1] - storage_.window.bounds[slot];
  }

  // Tile `index` of one segment: band by band, then column by column, then part by part.
  __device__ Tile cut(u32 slot, u32 index) const {
    const u32 rows = length(slot);
    const u32 parts = ceil_div(rows, kTileRows);
    const u32 part_rows = round_up(ceil_div(rows, parts), tiling_.box_rows);
    const u32 band_parts = ceil_div(parts, ceil_div(parts, kBandParts));

    const u32 band_start = index / (band_parts * tiling_.column_tiles) * band_parts;
    const u32 in_band = index - band_start * tiling_.column_tiles;
    const u32 parts_here = min(band_parts, parts - band_start);
    const u32 row = (band_start + in_band % parts_here) * part_rows;

    const u32 group = segments_end_ - kSegments + slot - 1;
    return Tile{group < sizes_.groups ? int(group) : -1, storage_.window.bounds[slot] + row,
                u16(min(part_rows, rows - row)), parts == 1,
                in_band / parts_here * tiling_.tile_columns};
  }

  Storage& storage_;
  const GroupSizes& sizes_;
  const Tiling& tiling_;
  TileCounters* const counters_;
  const u32 clusters_;
  bool heavy_, on_last_queue_;
  u32 index_;                             // of the latest tile, in its queue
  u32 segments_end_ = 0, tiles_end_ = 0;  // of the window
};
