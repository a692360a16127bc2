// Adds up each group's sorted rows in a fixed order, which gives the gradient of a layer's bias.
//
// A block has one tile of columns of one group, and `1 << lane_bits` threads share a row of it. The
// blocks of one tile are neighbours, so that the columns which they read stay in L2.
//
// For the second bias (OF_TOKENS), `rows` is dy. A sorted row is then its slot's token, and counts
// times the slot's weight. That weight's own gradient has the term dy . bias, of which each tile
// writes its part to `dots`, for activation_gradient.cu. `sums` and `dots` may each be null.
//
// Defined by the build: ROW, WEIGHT, BIAS, RESULT and WIDE (types), COUNT (the elements of a
// piece), and OF_TOKENS (0 or 1).
#include "routing.cuh"

constexpr u32 kMostLanes = 16;  // mirrored in passes.py

using Piece = Vector<ROW, COUNT>;
using BiasPiece = Vector<BIAS, COUNT>;
using ResultPiece = Vector<RESULT, COUNT>;

extern "C" __global__ void __launch_bounds__(kThreads)
    bias_gradient(const Piece* rows, const WEIGHT* weights, const BiasPiece* bias, const u32* order,
                  const u32* offsets, u32 groups, u32 slots, u32 top_k, u32 width, u32 lane_bits,
                  ResultPiece* sums, WIDE* dots) {
  constexpr u32 kBatch = 8;  // loads in flight
  __shared__ WIDE of_warps[kWarps][kMostLanes][COUNT];
  begin_pass();
  const u32 group = blockIdx.x % groups, tile = blockIdx.x / groups;
  const u32 lanes = 1 << lane_bits, lane = threadIdx.x % lanes, rows_at_once = kThreads / lanes;
  const bool has_piece = tile * lanes + lane < width;
  const u32 piece = min(tile * lanes + lane, width - 1);
  const u32 start = offsets[group], end = offsets[group + 1];
  BiasPiece own_bias = {};
  if (OF_TOKENS && dots) own_bias = bias[u64(group) * width + piece];

  // Add up this thread's rows.
  WIDE sum[COUNT] = {};
#pragma unroll 1
  for (u32 first = start; first < end; first += kBatch * rows_at_once) {
    const auto row_of = [&](u32 i) { return first + i * rows_at_once + threadIdx.x / lanes; };
    u32 sources[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const u32 row = min(row_of(i), end - 1);
      sources[i] = OF_TOKENS ? order[row] : row;
    }
    Piece terms[kBatch];
    WIDE factors[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      terms[i] = rows[u64(OF_TOKENS ? sources[i] / top_k : sources[i]) * width + piece];
      factors[i] = OF_TOKENS ? WIDE(weights[sources[i]]) : 1;
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const bool counts = row_of(i) < end;
      WIDE dot = 0;
#pragma unroll
      for (u32 j = 0; j < COUNT; ++j) {
        if (counts) sum[j] = fma(factors[i], WIDE(terms[i][j]), sum[j]);
        dot = fma(WIDE(own_bias[j]), WIDE(terms[i][j]), dot);
      }
      if (OF_TOKENS && dots) {
        dot = warp_sum(has_piece ? dot : 0, 1, lanes);
        if (counts && lane == 0) dots[u64(tile) * slots + row_of(i)] = dot;
      }
    }
  }
  if (!sums) return;

  // Add up the threads of each warp, and then the warps.
#pragma unroll
  for (u32 j = 0; j < COUNT; ++j) {
    const WIDE of_warp = warp_sum(sum[j], lanes);
    if (lane_id() < lanes) of_warps[threadIdx.x / kWarp][lane][j] = of_warp;
  }
  __syncthreads();
  if (threadIdx.x >= lanes || !has_piece) return;
  ResultPiece result;
#pragma unroll
  for (u32 j = 0; j < COUNT; ++j) {
    WIDE total = 0;
    for (u32 warp = 0; warp < kWarps; ++warp) total += of_warps[warp][lane][j];
    result[j] = RESULT(total);
  }
  sums[u64(group) * width + piece] = result;
}
