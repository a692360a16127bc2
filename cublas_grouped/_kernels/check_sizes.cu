// Reports bad sizes for a product that has nothing to compute, and so no kernel of its own. One
// warp.
#include "bad_sizes.cuh"

extern "C" __global__ void check_sizes(const __grid_constant__ GroupSizes sizes) {
  report_bad_sizes(sizes);
}
