// Dependent launch, where the GPU has it: a grid starts before the one ahead of it has finished.
#pragma once

// Before this wait, memory that an unfinished grid may use must not be touched.
__device__ inline void wait_for_earlier_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_grid_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
