// Reports bad sizes where no product does, and writes the clamped `offsets` unless those are null.
// One warp does it all.
#include "bad_sizes.cuh"

extern "C" __global__ void check_sizes(const __grid_constant__ GroupSizes sizes, u32* offsets) {
  __shared__ SegmentWindow window;
  report_bad_sizes(sizes);
  for (u32 first = 0; offsets && first <= sizes.groups; first += window.kSegments) {
    window.load(sizes, first);
    const u32 slots = min(window.kSegments, sizes.groups + 1 - first);
    for (u32 slot = lane_id(); slot < slots; slot += kWarp) {
      offsets[first + slot] = window.bounds[slot + 1];
    }
  }
}
