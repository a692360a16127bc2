// A list of products, and the scheduler that hands out its tiles. Mirrored in
// _backends/structs.py.
//
// The host has put the longest tiles first, so one queue balances the load. Pairs that add to the
// same matrix form a chain. Only its head has tiles in the queue, and the worker that claims one
// does the same tile of each follower in turn. So sums keep their order, without atomics or waits.
#pragma once
#include "counters.cuh"
#include "product.cuh"
#include "tiles.cuh"

struct alignas(16) Pair {
  Matrices a, b;
  Output out;
  u32 rows, columns, k;
  u32 follower_and_layout;

  __device__ u32 follower() const { return follower_and_layout % (1 << 30); }  // 0 ends a chain
  __device__ u32 layout() const { return follower_and_layout >> 30; }
};

// The table has the pairs, with the heads first, and then the number of each head's first tile.
struct alignas(64) List {
  TileCounters* counters;
  const char* uploaded;  // the table, or null if it is small enough to be `listed`
  u32 pairs, heads, tiles;
  u32 tile_columns;
  alignas(64) char listed[4032];

  __device__ const char* table() const { return uploaded ? uploaded : listed; }
  __device__ const Pair& pair(u32 i) const { return reinterpret_cast<const Pair*>(table())[i]; }
  __device__ const u32* first_tiles() const { return reinterpret_cast<const u32*>(&pair(pairs)); }
};

// Has the interface of TileScheduler, and is likewise run by one warp of each worker.
template <u32 kTileRows, u32 kRowStep>
class ListScheduler {
 public:
  __device__ ListScheduler(const List& list, u32 worker, u32 workers)
      : list_(list), workers_(workers), ticket_(worker - workers) {}

  // A worker's first tile is its own by number, and needs nothing that an earlier grid writes.
  __device__ Tile claimed_tile() {
    u32 index = follower_;
    if (index == 0) {
      const u32 number = workers_ + uniform(ticket_);
      if (number >= list_.tiles) return {};
      index = head_of(number);
      in_pair_ = number - list_.first_tiles()[index];
    }
    const Pair& pair = list_.pair(index);
    follower_ = pair.follower();
    const u32 across = ceil_div(pair.columns, list_.tile_columns);
    const Tiling tiling{list_.tile_columns, across, kRowStep, 0, 0, pair.columns, pair.k};
    Tile tile = MatrixTiles<kTileRows>::at(tiling, index, pair.rows, in_pair_);
    tile.layout = pair.layout();
    return tile;
  }

  __device__ void claim() {
    if (follower_ || lane_id() != 0) return;
    ticket_ = list_.tiles > workers_ ? atomicInc(&list_.counters->claimed[0], ~0u) : 0;
  }

  __device__ void finish() {
    if (list_.tiles > workers_) list_.counters->finish(workers_);
  }

 private:
  // Each step narrows the range 32 times. Every head has a tile, which bounds it from the start.
  __device__ u32 head_of(u32 number) const {
    u32 first = number - min(number, list_.tiles - list_.heads), end = min(number + 1, list_.heads);
    while (end - first > 1) {
      const u32 step = ceil_div(end - first, kWarp), mine = first + lane_id() * step;
      const bool has_begun = mine < end && list_.first_tiles()[mine] <= number;
      first += (__popc(__ballot_sync(kAllLanes, has_begun)) - 1) * step;
      end = min(first + step, end);
    }
    return first;
  }

  const List& list_;
  const u32 workers_;
  u32 ticket_;  // in lane 0: the latest tile, less the workers
  u32 in_pair_ = 0, follower_ = 0;
};
