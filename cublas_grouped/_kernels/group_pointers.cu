// Builds the pointer arrays of cuBLAS's grouped call from group sizes on the GPU. One warp.
#include "bad_sizes.cuh"

// Mirrored in structs.py.
struct PointerJob {
  struct {
    i64 base, group_stride, step;  // in bytes; a step is along the ragged axis
  } matrices[3];                   // cuBLAS's A, B and C
  i64* pointers;                   // 3 x groups
  u32* offsets;                    // groups + 1, clamped
  GroupSizes sizes;
};

extern "C" __global__ void group_pointers(const __grid_constant__ PointerJob args) {
  __shared__ SegmentWindow window;
  const u32 groups = args.sizes.groups;
  report_bad_sizes(args.sizes);

  for (u32 first = 0; first < args.sizes.segments(); first += window.kSegments) {
    window.load(args.sizes, first);
    for (u32 slot = lane_id(); slot < window.kSegments; slot += kWarp) {
      const u32 group = first + slot - 1, start = window.bounds[slot];
      if (group <= groups) args.offsets[group] = start;
      if (group >= groups) continue;
#pragma unroll
      for (u32 i = 0; i < 3; ++i) {
        const auto& matrix = args.matrices[i];
        args.pointers[i * groups + group] =
            matrix.base + group * matrix.group_stride + start * matrix.step;
      }
    }
  }
}
