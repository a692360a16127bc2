// The scheduler that hands out the tiles of a list.
//
// The host has put the longest jobs first, so one queue balances the load. The worker that claims a
// tile of a job does that tile of each link in turn. So sums keep their order, without atomics or
// waits.
//
// Where that, or a long k, would leave most workers idle, each link is a job that writes partial
// sums, and reduce_list.cu adds them up in the same order.
#pragma once
#include "table.cuh"
#include "tiles.cuh"

// Where a worker is in its job. It lies in shared memory, since the tiles leave no register free.
struct JobProgress {
  u32 in_pair;  // which tile of each pair the worker does
  u32 link, end_link;
};

// Has the interface of TileScheduler, and is likewise run by one warp of each worker.
template <u32 kTileRows, u32 kRowStep, bool kHasPartials = false>
class ListScheduler {
 public:
  __device__ ListScheduler(const List& list, JobProgress& progress, u32 worker, u32 workers)
      : list_(list), progress_(progress), workers_(workers), ticket_(worker - workers) {}

  // A worker's first tile is its own by number, and needs only the table. That may be read before
  // the wait for earlier grids, since no grid that writes one is overlapped: see _cuda/program.py.
  __device__ Tile claimed_tile() {
    i64 word;
    return claimed_tile(word);
  }

  // Lane i also gets word i of the tile's pair.
  __device__ Tile claimed_tile(i64& word) {
    // Each lane has a column of the pair. As a constant, those would be read one after another.
    const Column column = pinned(&list_)->column(min(lane_id(), kPairWords - 1));
    JobProgress now;
    if (has_links_left_) {
      now = progress_;
    } else {
      const u32 number = workers_ + uniform(ticket_);
      if (number >= list_.tiles) return {};
      const u32 job = list_.job_of(number);
      now.in_pair = number - list_.entry(kFirstTiles, job);
      now.link = list_.entry(kFirstLinks, job);
      now.end_link = list_.entry(kFirstLinks, job + 1);
    }
    const u32 index = list_.entry(kOrder, now.link++);
    has_links_left_ = now.link < now.end_link;
    __syncwarp();
    if (lane_id() == 0) progress_ = now;
    __syncwarp();

    word = list_.entry(column, index);
    const auto field = [&](u32 number) { return __shfl_sync(kAllLanes, u32(word), number); };
    const u32 rows = field(kRowsWord), columns = field(kColumnsWord), k = field(kKWord);
    const u32 across = ceil_div(columns, list_.tile_columns);
    const Tiling tiling{list_.tile_columns, across, kRowStep, 0, 0, columns, k};
    const u32 tiles = MatrixTiles<kTileRows>::count(tiling, rows);
    const u32 split = kHasPartials ? now.in_pair / tiles : 0;
    Tile tile = MatrixTiles<kTileRows>::at(tiling, index, rows, now.in_pair - split * tiles);
    tile.layout = field(kLayoutWord);
    if (const u32 k_splits = kHasPartials ? field(kKSplitsWord) : 0) {
      KSplits::narrow(tile, split, k_splits);
      tile.partial = split;
    }
    return tile;
  }

  __device__ void claim() {
    if (has_links_left_ || lane_id() != 0) return;
    ticket_ = list_.tiles > workers_ ? atomicInc(&list_.counters->claimed[0], ~0u) : 0;
  }

  __device__ void finish() {
    if (list_.tiles > workers_) list_.counters->finish(workers_);
  }

 private:
  const List& list_;
  JobProgress& progress_;
  const u32 workers_;
  u32 ticket_;  // in lane 0: the latest tile, less the workers
  bool has_links_left_ = false;
};
