// Copies each token's row to the places of its slots. Neighbours read the same row, so it comes
// from memory once. `1 << lane_bits` threads have a slot. Defined by the build: PIECE (a type).
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    spread_rows(const PIECE* tokens, const u32* places, u32 slots, u32 top_k, u32 width,
                u32 lane_bits, PIECE* sorted) {
  const u32 slot = begin_pass() >> lane_bits, lanes = 1 << lane_bits;
  if (slot >= slots) return;
  const PIECE* token = tokens + u64(slot / top_k) * width;
  copy_row(sorted + u64(places[slot]) * width, token, width, threadIdx.x % lanes, lanes);
}
