// Finds where each group starts among the sorted slots, and where the last one ends. Each thread
// searches for one of those. Defined by the build: ID (a type).
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    find_offsets(const ID* ids, const u32* order, u32 first, u32 groups, u32 slots, u32* offsets) {
  const u32 group = begin_pass();
  if (group > groups) return;

  u32 low = 0, high = slots;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (key_of(ids[order[middle]], first, groups) <= group) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  offsets[group] = low;
}
