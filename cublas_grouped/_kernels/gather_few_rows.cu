// Multiplies each row by the matrix that it picks. A few rows share little, so nothing is sorted.
//
// A block has one row and some of its columns. Up to 32 lanes read along the contiguous axis
// of b, 16 bytes each, and the other threads divide the other axis. Rows of a are contiguous.
//
// Defined by the build: ID, OPERAND and RESULT (types), and K_MAJOR (about b).
#include "launch.cuh"
#include "problem.cuh"

constexpr u32 kThreads = 512, kWarps = kThreads / kWarp;  // mirrored in portable/few_rows.py
constexpr u32 kCount = 16 / sizeof(OPERAND);
constexpr u32 kBatch = 8;      // loads in flight
using Piece = Vector<u32, 4>;  // in words, or each load would wait to be taken apart

template <class T = OPERAND>
__device__ float element(Piece piece, u32 i) {
  if constexpr (sizeof(T) == 2) {
    return unpack<T>(piece[i / 2], i % 2);
  } else {
    return __uint_as_float(piece[i]);
  }
}

// Calls `add(left(i), right(i))` for every `step`th i from `first` to below `end`.
template <class Left, class Right, class Add>
__device__ void each_term(u32 first, u32 end, u32 step, Left left, Right right, Add add) {
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    decltype(left(0)) lefts[kBatch] = {};
    Piece rights[kBatch] = {};
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      if (first + i * step < end)
        lefts[i] = left(first + i * step), rights[i] = right(first + i * step);
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) add(lefts[i], rights[i]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gather_few_rows(const __grid_constant__ Matrices a, const __grid_constant__ Matrices b,
                    const __grid_constant__ Problem problem) {
  const Tiling& tiling = problem.tiling;
  const u32 row = blockIdx.x / tiling.column_tiles;
  const u32 start = blockIdx.x % tiling.column_tiles * tiling.tile_columns;
  const u32 lanes = K_MAJOR ? kThreads / tiling.tile_columns : tiling.tile_columns / kCount;
  const u32 lane = threadIdx.x & lanes - 1, line = threadIdx.x / lanes;
  wait_for_earlier_grids();
  let_next_grid_start();

  const i64 id = reinterpret_cast<const ID*>(problem.sizes.entries.data)[row];
  const int group = u64(id) < problem.sizes.groups ? id : -1;
  u32 column = start + (K_MAJOR ? line : lane * kCount);
  const u32 k = group >= 0 && column < tiling.columns ? tiling.k : 0;
  const char* left = a.data + row * a.outer_stride;
  const char* right = b.data + group * b.group_stride + column * b.outer_stride;

  float sum = 0;
  if constexpr (K_MAJOR) {
    each_term(
        lane, k / kCount, lanes, [&](u32 i) { return reinterpret_cast<const Piece*>(left)[i]; },
        [&](u32 i) { return reinterpret_cast<const Piece*>(right)[i]; },
        [&](Piece x, Piece y) {
#pragma unroll
          for (u32 i = 0; i < kCount; ++i) sum = fmaf(element(x, i), element(y, i), sum);
        });
    sum = warp_sum(sum, 1, lanes);
    if (lane != 0) return;
  } else {
    __shared__ float of_warps[kWarps][kWarp * kCount];
    float sums[kCount] = {};
    each_term(
        line, k, kThreads / lanes, [&](u32 i) { return reinterpret_cast<const OPERAND*>(left)[i]; },
        [&](u32 i) { return *reinterpret_cast<const Piece*>(right + i * b.k_stride); },
        [&](float x, Piece y) {
#pragma unroll
          for (u32 i = 0; i < kCount; ++i) sums[i] = fmaf(x, element(y, i), sums[i]);
        });
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      sums[i] = warp_sum(sums[i], lanes);
      if (lane_id() < lanes) of_warps[threadIdx.x / kWarp][lane * kCount + i] = sums[i];
    }
    __syncthreads();
    if (threadIdx.x >= tiling.tile_columns) return;
#pragma unroll
    for (u32 warp = 0; warp < kWarps; ++warp) sum += of_warps[warp][threadIdx.x];
    column = start + threadIdx.x;
  }
  if (column >= tiling.columns) return;
  const float alpha = group >= 0 ? problem.out.alpha.real : 0;
  write_result<OPERAND, RESULT>(problem.out, group, row, column, alpha, Vector<float, 1>{sum});
}
