// Tells the host about sizes that groups.cuh has to clamp. _cuda/bad_sizes.py raises the error.
//
// One warp of one block does this, apart from the schedulers, so a launch reports at most once.
#pragma once
#include "groups.cuh"

enum class Fault { none, negative, past_the_axis, falls, total_past_the_axis };

// It lies in the host's memory, and is written by one store. Mirrored in _cuda/bad_sizes.py.
struct alignas(16) BadSizes {
  u64 value;       // the entry at fault, or the total
  u32 limit;       // the axis's length, or the entry before one that falls
  u32 index : 24;  // of the entry, in its batch
  u32 fault : 8;
};

// Returns this lane's first bad entry in a batch, or else a total past the axis, or else no fault.
template <class Load>
__device__ BadSizes find_bad_sizes(const GroupSizes& sizes, u32 batch, Load load) {
  constexpr u32 kInFlight = 4;
  const Integers& entries = sizes.entries;
  const u32 length = sizes.length / sizes.batches();
  const auto entry = [&](u32 index) -> u64 {
    const u32 within = min(index, sizes.count - 1);
    return load(entries.data + batch * entries.batch_stride + within * entries.stride);
  };

  BadSizes found = {};
  u64 total = 0;
#pragma unroll 1
  for (u32 first = lane_id(); first < sizes.count; first += kInFlight * kWarp) {
    u64 values[kInFlight], earlier[kInFlight];
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      const u32 index = first + i * kWarp;
      values[i] = entry(index), earlier[i] = entry(max(index, 1u) - 1);
    }
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      const u32 index = first + i * kWarp;
      if (index >= sizes.count || found.fault) continue;
      total += values[i];
      if (values[i] > entries.max_positive) {  // its sign is extended
        found = {values[i] | ~entries.max_positive, length, index, u32(Fault::negative)};
      } else if (values[i] > length) {
        found = {values[i], length, index, u32(Fault::past_the_axis)};
      } else if (sizes.are_sums && values[i] < earlier[i]) {
        found = {values[i], u32(earlier[i]), index, u32(Fault::falls)};
      }
    }
  }
  total = warp_sum(total);
  if (!found.fault && !sizes.are_sums && total > length) {
    found = {total, length, sizes.count, u32(Fault::total_past_the_axis)};
  }
  return found;
}

// By a whole warp, after the wait for earlier grids. Of several faults it reports the first.
__device__ inline void report_bad_sizes(const GroupSizes& sizes) {
  if (!sizes.report_to) return;
#pragma unroll 1
  for (u32 batch = 0; batch < sizes.batches(); ++batch) {
    BadSizes found;
    sizes.entries.with_load([&](auto load) { found = find_bad_sizes(sizes, batch, load); });
    if (!__any_sync(kAllLanes, found.fault)) continue;

    const u32 rank = found.fault ? found.index * kWarp + lane_id() : ~0u;
    u32 least = rank;
    for (u32 distance = 1; distance < kWarp; distance *= 2) {
      least = min(least, __shfl_xor_sync(kAllLanes, least, distance));
    }
    if (rank == least) *reinterpret_cast<uint4*>(sizes.report_to) = reinterpret_cast<uint4&>(found);
    return;
  }
}
