// Applies any activation to a tile's unrounded sums. The problem's `out` takes the activated rows.
#pragma once
#include "portable/block_tile.cuh"
#include "problem.cuh"

// A thread takes 8 activated columns at a time.
template <class T>
__device__ void write_activated(Workspace& shared, const Problem& problem, const Tile& tile) {
  using Sums = GateAndUp<float, 8>;
  constexpr u32 kRun = 8 * Sums::kPieces, kRuns = kTileColumns / kRun;
  const u32 run = threadIdx.x % kRuns, piece = tile.column / kRun + run;
  if (run * kRun >= tile.columns) return;
  for (u32 row = threadIdx.x / kRuns; row < tile.rows; row += kThreads / kRuns) {
    Sums sums;
#pragma unroll
    for (u32 i = 0; i < Sums::kPieces; ++i) {
      const u32 column = kHasHalves ? i * kPanelColumns + 8 * run : run * kRun + 8 * i;
      const u32 stored =
          kHasHalves ? i * problem.tiling.columns / 2 + 8 * piece : tile.column + column;
      sums.pieces[i] =
          affine<T, float>(problem.out, tile.group, stored, 1.f, sums_at<8>(shared, row, column));
    }
    write_activated(problem.activation, sums, tile.row + row, problem.tiling.columns / kRun, piece,
                    reinterpret_cast<Vector<T, 8>*>(problem.out.data),
                    reinterpret_cast<Vector<T, 8>*>(problem.kept));
  }
}
