// Runs the real tile scheduler on the CPU, each lane of a warp as a coroutine.
//
// Built with FORM and NESTED defined. Reads: workers, the numbers in Tiling and GroupSizes, then
// the entries. Prints the fields of each tile, and last the three counters.
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <random>
#include <vector>

#define __device__
using std::max;
using std::min;

struct {
  unsigned x;
} threadIdx;
ucontext_t host, lanes[32];

// Lanes run in turn, so when control returns all of them have come this far.
void __syncwarp() {
  const unsigned lane = threadIdx.x;
  swapcontext(&lanes[lane], &host);
}

unsigned __shfl_sync(unsigned, unsigned value, unsigned source) {
  static unsigned values[32];
  values[threadIdx.x] = value;
  __syncwarp();
  value = values[source];
  __syncwarp();
  return value;
}

unsigned __shfl_up_sync(unsigned mask, unsigned value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x >= distance ? distance : 0));
}

unsigned atomicInc(unsigned* at, unsigned last) {
  const unsigned old = *at;
  *at = old >= last ? 0 : old + 1;
  return old;
}
void __threadfence() {}

#include "scheduler.cuh"

void run_warp(std::function<void()> body) {
  static std::function<void()> running;
  static char stacks[kWarp][1 << 16];
  static unsigned finished;
  running = body;
  finished = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    getcontext(&lanes[lane]);
    lanes[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
    lanes[lane].uc_link = &host;
    makecontext(&lanes[lane], [] { running(), ++finished; }, 0);
  }
  while (finished == 0) {
    for (threadIdx.x = 0; threadIdx.x < kWarp; ++threadIdx.x)
      swapcontext(&host, &lanes[threadIdx.x]);
  }
  if (finished != kWarp) std::abort();  // the lanes took different paths
}

using Scheduler = TileScheduler<FORM<256>>;

struct Worker {
  Scheduler::Storage storage;
  std::vector<Scheduler> lanes;
};

int main() {
  u32 count;
  Tiling tiling;
  GroupSizes sizes{{nullptr, sizeof(i64), 0, ~0ull >> 1, sizeof(i64), sizeof(i64)}};
  Nesting& nesting = sizes.nesting;
  std::cin >> count >> tiling.tile_columns >> tiling.column_tiles >> tiling.row_step >>
      tiling.split_length >> tiling.rows >> tiling.columns >> tiling.k >> tiling.heavy_length >>
      tiling.heavy_workers >> sizes.length >> sizes.groups >> sizes.count >> sizes.are_sums >>
      sizes.has_start >> nesting.host_group_offset >> nesting.batches >> nesting.share >>
      nesting.held >> nesting.batch_step >> nesting.group_step;
  std::vector<i64> entries(nesting.batches * sizes.count);
  for (i64& entry : entries) std::cin >> entry;
  if (entries.empty()) sizes.entries.width = sizes.entries.load_bytes = 0;
  sizes.entries.data = reinterpret_cast<const char*>(entries.data());
  sizes.entries.batch_stride = sizes.count * sizeof(i64);

  TileCounters counters{}, *const shared = std::getenv("NO_COUNTERS") ? nullptr : &counters;
  std::vector<Worker> workers(count);
  std::vector<Worker*> busy;
  for (u32 i = 0; i < count; ++i) {
    for (u32 lane = 0; lane < kWarp; ++lane) {
      workers[i].lanes.emplace_back(workers[i].storage, sizes, tiling, shared, i, count);
    }
    busy.push_back(&workers[i]);
  }

  for (std::mt19937 random; !busy.empty();) {
    const auto turn = busy.begin() + random() % busy.size();
    Worker& worker = **turn;
    Tile tile;
    run_warp([&] { tile = worker.lanes[threadIdx.x].claimed_tile(); });
    if (tile.rows > 0) {
      std::cout << tile.group << ' ' << tile.row << ' ' << tile.rows << ' ' << tile.column << ' '
                << tile.k_start << ' ' << tile.k_length << ' ' << tile.partial << '\n';
      run_warp([&] { worker.lanes[threadIdx.x].claim(); });
    } else {
      run_warp([&] { worker.lanes[threadIdx.x].finish(); });
      busy.erase(turn);
    }
  }
  std::cout << counters.claimed[0] << ' ' << counters.claimed[1] << ' ' << counters.finished_workers
            << '\n';
}
