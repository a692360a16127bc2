// Hands out tiles to the workers of a persistent kernel. Run by one warp of each worker.
//
// Tiles are numbered in two queues, of heavy and of light segments, and a worker whose queue is
// empty moves to the other. Long segments are bound by arithmetic and short ones by memory, so
// starting on both keeps both busy. Starting on the heavy one leaves short tiles to fill the end.
//
// Without counters there is one queue, whose tiles the workers take in turn.
#pragma once
#include "counters.cuh"
#include "launch.cuh"
#include "tiles.cuh"

template <class Form>
class TileScheduler {
 public:
  struct Storage {
    SegmentWindow window;
    u32 first_tiles[SegmentWindow::kSegments];  // where each segment starts in this queue
  };

  // One that `is_early` has not yet waited for the grid ahead, which has the same counters.
  __device__ TileScheduler(Storage& storage, const GroupSizes& sizes, const Tiling& tiling,
                           TileCounters* counters, u32 worker, u32 workers, bool is_early = false)
      : storage_(storage),
        sizes_(sizes),
        tiling_(tiling),
        counters_(counters),
        workers_(workers),
        is_early_(is_early),
        heavy_(worker < starters(true)),
        on_last_queue_(sizes.length <= heavy_length()),
        ticket_(worker - (heavy_ ? starters(true) : workers)) {}

  // The tile last claimed. A worker's first is its own by number, without a trip to the counter.
  // Claims only rise within a queue, so the window only moves forward.
  __device__ Tile claimed_tile() {
    u32 index;
    while ((index = starters(heavy_) + uniform(ticket_)) >= tiles_end_) {
      if (on_last_window()) {
        if (on_last_queue_ || last_lane(running_sum(passed_over_)) <= starters(!heavy_)) return {};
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
      if (index >= storage_.first_tiles[slot + step]) slot += step;
    }
    const Segment segment = storage_.window.segment(sizes_, segments_end_ - kSegments, slot);
    return Form::at(tiling_, segment, index - storage_.first_tiles[slot]);
  }

  // Does not wait for the counter's answer.
  __device__ void claim() {
    wait_if_early();
    if (!counters_) {
      ticket_ += workers_;
    } else if (on_last_window() && tiles_end_ <= starters(heavy_)) {
      ticket_ = 0;  // each tile was some worker's first
    } else if (lane_id() == 0) {
      ticket_ = atomicInc(&counters_->claimed[heavy_], ~0u);
    }
  }

  // Called once a worker, after its last claim.
  __device__ void finish() {
    wait_if_early();
    if (counters_) counters_->finish(workers_);
  }

 private:
  static constexpr u32 kSegments = SegmentWindow::kSegments;
  static constexpr u32 kPerLane = SegmentWindow::kPerLane;

  __device__ static u32 last_lane(u32 value) { return __shfl_sync(kAllLanes, value, kWarp - 1); }

  __device__ static u32 running_sum(u32 value) {
    return warp_scan(value, [](u32 a, u32 b) { return a + b; });
  }

  __device__ void wait_if_early() {
    if (is_early_) wait_for_earlier_grids();
    is_early_ = false;
  }

  __device__ bool on_last_window() const { return segments_end_ >= sizes_.segments(); }

  __device__ u32 heavy_length() const { return counters_ ? tiling_.heavy_length : ~0u; }

  // How many workers start on a queue.
  __device__ u32 starters(bool heavy) const {
    const u32 on_heavy = sizes_.length > heavy_length() ? tiling_.heavy_workers : 0;
    return heavy ? on_heavy : workers_ - on_heavy;
  }

  __device__ void advance_window() {
    storage_.window.load(sizes_, segments_end_);
    const u32 mine = lane_id() * kPerLane;
    u32 first_tiles[kPerLane];
    u32 tiles = 0;
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      const Segment segment = storage_.window.segment(sizes_, segments_end_, mine + i);
      const u32 count = Form::count(tiling_, segment);
      first_tiles[i] = tiles;
      const bool is_here = (segment.length > heavy_length()) == heavy_;
      tiles += is_here ? count : 0;
      passed_over_ += is_here ? 0 : count;
    }
    const u32 end = tiles_end_ + running_sum(tiles);
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      storage_.first_tiles[mine + i] = end - tiles + first_tiles[i];
    }
    __syncwarp();
    tiles_end_ = last_lane(end);
    segments_end_ += kSegments;
  }

  Storage& storage_;
  const GroupSizes& sizes_;
  const Tiling& tiling_;
  TileCounters* const counters_;
  const u32 workers_;
  bool is_early_, heavy_, on_last_queue_;
  u32 ticket_;                            // in lane 0: the latest tile, less the queue's starters
  u32 passed_over_ = 0;                   // this lane's count of the other queue's tiles
  u32 segments_end_ = 0, tiles_end_ = 0;  // of the window
};
