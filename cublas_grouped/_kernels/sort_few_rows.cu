// For a few slots, does the work of sort_slots and of spread_rows in one launch.
//
// A slot's place is the number of slots that come before it, which one warp counts by itself.
// Further warps count those before each group. Defined by the build: ID and PIECE (types).
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    sort_few_rows(const ID* ids, u32 first, u32 groups, u32 slots, u32* order, u32* places,
                  u32* offsets, const PIECE* tokens, u32 top_k, u32 width, PIECE* sorted) {
  const u32 warp = begin_pass() / kWarp;
  if (warp > slots + groups) return;
  const bool has_slot = warp < slots;
  const u32 slot = has_slot ? warp : 0;
  const u32 key = has_slot ? key_of(ids[slot], first, groups) : warp - slots + 1;

  u32 before = 0;
#pragma unroll 8
  for (u32 other = lane_id(); other < slots; other += kWarp) {
    before += key_of(ids[other], first, groups) < key + (other < slot);
  }
  const u32 place = warp_sum(before);

  if (has_slot) {
    if (lane_id() == 0) order[place] = slot, places[slot] = place;
    const PIECE* token = tokens + u64(slot / top_k) * width;
    copy_row(sorted + u64(place) * width, token, width, lane_id(), kWarp);
  } else if (lane_id() == 0) {
    offsets[key - 1] = place;
  }
}
