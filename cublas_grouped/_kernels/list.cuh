// A list of products, and the scheduler that hands out its tiles. Mirrored in structs.py.
//
// The host has put the longest tiles first, so one queue balances the load. Pairs that add to the
// same matrix form a chain. Only its head has tiles in the queue, and the worker that claims one
// does the same tile of each follower next. So sums keep their order, without atomics or waits.
//
// Where that, or a long k, would leave most workers idle, pairs write partial sums side by side,
// and reduce_list.cu adds them up in the same order.
#pragma once
#include "counters.cuh"
#include "product.cuh"
#include "tiles.cuh"

struct alignas(16) Pair {
  Matrices a, b;
  Output out;
  u32 rows, columns, k;
  u32 follower;  // 0 at the end of a chain
  u64 partials;  // the list's partial sums before this pair's (k_splits, rows, columns)
  u32 k_splits;  // 0 if it writes `out` itself
  u32 layout;

  // The partial sums of x.T @ x are symmetric, so tiles above the diagonal are left out.
  __device__ bool is_mirrored() const {
    return k_splits > 1 && a.data == b.data && a.outer_stride == b.outer_stride &&
           a.k_stride == b.k_stride && rows == columns && out.conjugated.a == out.conjugated.b;
  }
};

// The `links` pairs from `pair` on have partial sums for one matrix.
struct Reduction {
  u32 pair, links;
  u32 first_block;
};

// The table has the pairs, with the heads first, then the number of each head's first tile, and
// then the reductions.
struct alignas(64) List {
  TileCounters* counters;
  const char* uploaded;  // the table, or null if it is small enough to be `listed`
  char* partials;
  u32 pairs, heads, reductions, tiles;
  u32 tile_columns;
  alignas(64) char listed[4032];

  __device__ const char* table() const { return uploaded ? uploaded : listed; }
  __device__ const Pair& pair(u32 i) const { return reinterpret_cast<const Pair*>(table())[i]; }
  __device__ const u32* first_tiles() const { return reinterpret_cast<const u32*>(&pair(pairs)); }
  __device__ const Reduction& reduction(u32 i) const {
    return reinterpret_cast<const Reduction*>(first_tiles() + heads)[i];
  }
};

// Has the interface of TileScheduler, and is likewise run by one warp of each worker.
template <u32 kTileRows, u32 kRowStep, bool kHasPartials = false>
class ListScheduler {
 public:
  __device__ ListScheduler(const List& list, u32 worker, u32 workers)
      : list_(list), workers_(workers), ticket_(worker - workers) {}

  // A worker's first tile is its own by number, and needs only the table. That may be read before
  // the wait for earlier grids, since no grid that writes one is overlapped: see _cuda/program.py.
  __device__ Tile claimed_tile() {
    u32 index = follower_;
    if (index == 0) {
      const u32 number = workers_ + uniform(ticket_);
      if (number >= list_.tiles) return {};
      index = head_of(number);
      in_pair_ = number - list_.first_tiles()[index];
    }
    const Pair& pair = list_.pair(index);
    follower_ = pair.follower;
    const u32 across = ceil_div(pair.columns, list_.tile_columns);
    const Tiling tiling{list_.tile_columns, across, kRowStep, 0, 0, pair.columns, pair.k};
    const u32 tiles = MatrixTiles<kTileRows>::count(tiling, pair.rows);
    const u32 split = kHasPartials ? in_pair_ / tiles : 0;
    Tile tile = MatrixTiles<kTileRows>::at(tiling, index, pair.rows, in_pair_ - split * tiles);
    tile.layout = pair.layout;
    if (kHasPartials && pair.k_splits) {
      KSplits::narrow(tile, split, pair.k_splits);
      tile.partial = split;
      if (tile.column >= tile.row + tile.rows && pair.is_mirrored())
        tile.k_length = tile.columns = 0;
    }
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
