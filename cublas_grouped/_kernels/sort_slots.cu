// A stable counting sort of the slots by their group, in two launches of the same grid.
//
// Each warp has a run of consecutive slots. The first launch, which has no `order`, writes how many
// of each key each block has. From that table the second finds where each warp's slots of each key
// start, and places them. Defined by the build: ID (a type).
#include "routing.cuh"

constexpr u32 kWarps = kThreads / kWarp;
constexpr u32 kMostKeys = 1024 + 2;  // mirrored in passes.py
constexpr u32 kNoKey = ~0u;

// All lanes call `visit` together, on 32 slots in a row.
template <class Visit>
__device__ void each_key(const ID* ids, u32 first, u32 groups, u32 slots, Visit visit) {
  constexpr u32 kBatch = 4;  // loads in flight
  const u32 run = round_up(ceil_div(slots, gridDim.x * kWarps), kWarp);
  const u32 start = (blockIdx.x * kWarps + threadIdx.x / kWarp) * run;
  const u32 end = min(start + run, slots);
  for (u32 batch = start; batch < end; batch += kBatch * kWarp) {
    u32 keys[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const u32 slot = batch + i * kWarp + lane_id();
      const u32 key = key_of(ids[min(slot, end - 1)], first, groups);
      keys[i] = slot < end ? key : kNoKey;
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) visit(batch + i * kWarp + lane_id(), keys[i]);
  }
}

// By one warp: replaces each count with the sum of those before it.
__device__ void sum_earlier(u32* counts, u32 length) {
  u32 carried = 0;
  for (u32 first = 0; first < length; first += kWarp) {
    const u32 i = first + lane_id(), count = i < length ? counts[i] : 0;
    const u32 end = carried + warp_scan(count, [](u32 a, u32 b) { return a + b; });
    if (i < length) counts[i] = end - count;
    carried = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    sort_slots(const ID* ids, u32 first, u32 groups, u32 slots, u32* table, u32* order, u32* places,
               i64* offsets) {
  __shared__ u32 of_warps[kWarps][kMostKeys];  // counts, and then the next place
  __shared__ u32 of_all[kMostKeys], of_earlier_blocks[kMostKeys];
  const u32 keys = groups + 2;
  u32* const own = of_warps[threadIdx.x / kWarp];

  for (u32 key = lane_id(); key < keys; key += kWarp) own[key] = 0;
  __syncwarp();
  begin_pass();
  each_key(ids, first, groups, slots, [&](u32, u32 key) {
    if (key != kNoKey) atomicAdd(&own[key], 1);
  });
  __syncthreads();

  if (!order) {
    for (u32 key = threadIdx.x; key < keys; key += kThreads) {
      u32 count = 0;
      for (u32 warp = 0; warp < kWarps; ++warp) count += of_warps[warp][key];
      table[blockIdx.x * keys + key] = count;
    }
    return;
  }

  for (u32 key = threadIdx.x; key < keys; key += kThreads) {
    u32 all = 0, earlier = 0;
#pragma unroll 16
    for (u32 block = 0; block < gridDim.x; ++block) {
      const u32 count = table[block * keys + key];
      all += count;
      earlier += block < blockIdx.x ? count : 0;
    }
    of_all[key] = all, of_earlier_blocks[key] = earlier;
  }
  __syncthreads();
  if (threadIdx.x < kWarp) sum_earlier(of_all, keys);
  __syncthreads();
  for (u32 key = threadIdx.x; key < keys; key += kThreads) {
    if (blockIdx.x == 0 && key > 0) offsets[key - 1] = of_all[key];
    u32 place = of_all[key] + of_earlier_blocks[key];
    for (u32 warp = 0; warp < kWarps; ++warp) {
      const u32 count = of_warps[warp][key];
      of_warps[warp][key] = place;
      place += count;
    }
  }
  __syncthreads();

  each_key(ids, first, groups, slots, [&](u32 slot, u32 key) {
    const u32 alike = __match_any_sync(kAllLanes, key);
    const u32 ahead = __popc(alike & (1u << lane_id()) - 1);
    const u32 place = key == kNoKey ? 0 : own[key] + ahead;
    __syncwarp();
    if (key != kNoKey) {
      order[place] = slot, places[slot] = place;
      if (ahead == 0) own[key] += __popc(alike);
    }
    __syncwarp();
  });
}
