// What a ragged GEMM kernel is told besides its operands.
#pragma once
#include "activation.cuh"
#include "product.cuh"
#include "scheduler.cuh"
#include "tokens.cuh"

// A term `rows @ right[group]` that is added to the sums. See hopper/low_rank.cuh.
struct LowRank {
  const char* rows;  // contiguous, with `rank` 16-bit elements each
  const char* right;
  i64 group_stride, rank_stride, column_stride;
  u32 rank;  // a multiple of 4
};

// Mirrored in structs.py.
struct Problem {
  TileCounters* counters;
  Output out;
  Output partials;  // with slots for groups
  Tokens tokens;
  char* kept;  // for an epilogue that activates the sums: where they go rounded, if anywhere
  LowRank low_rank;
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
