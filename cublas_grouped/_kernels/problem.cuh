// What a ragged GEMM kernel is told besides its operands.
#pragma once
#include "product.cuh"
#include "scheduler.cuh"

// Mirrored in structs.py.
struct Problem {
  TileCounters* counters;
  Output out;
  Output partials;  // with slots for groups
  Tiling tiling;
  GroupSizes sizes;
};
