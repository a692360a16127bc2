// What a ragged GEMM kernel is told besides its operands.
#pragma once
#include "activation.cuh"
#include "product.cuh"
#include "scheduler.cuh"
#include "tokens.cuh"

// Mirrored in structs.py.
struct Problem {
  TileCounters* counters;
  Output out;
  Output partials;  // with slots for groups
  Tokens tokens;
  char* kept;  // for an epilogue that activates the sums: where they go rounded, if anywhere
  Activation activation;
  Tiling tiling;
  GroupSizes sizes;

  __device__ operator const Output&() const { return out; }  // all that most epilogues need
};

template <class T>
__device__ Output kept_sums(const Problem& problem) {
  Output h{problem.kept};
  h.row_stride = problem.tiling.columns * sizeof(T), h.column_stride = sizeof(T);
  return h;
}
