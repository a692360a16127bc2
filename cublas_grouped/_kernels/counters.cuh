// The counters from which the workers of a persistent kernel claim tiles.
#pragma once
#include "common.cuh"

// Zero before a launch, and again after it.
struct TileCounters {
  u32 claimed[2];
  u32 finished_workers;

  // By one warp of each worker, after its last claim. The last of them zeroes the counters.
  __device__ void finish(u32 workers) {
    if (lane_id() != 0) return;
    __threadfence();
    if (atomicInc(&finished_workers, workers - 1) == workers - 1) {
      __threadfence();
      claimed[0] = claimed[1] = 0;
    }
  }
};
