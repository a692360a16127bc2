// Adds up the sorted rows of each token's slots, in their order, each times its weight if there are
// `weights`. Rows that came sorted have no `places`. A thread has one piece of one token.
//
// Defined by the build: ROW, WEIGHT, RESULT and WIDE (types), and COUNT (the elements of a piece).
#include "routing.cuh"

using Piece = Vector<ROW, COUNT>;
using ResultPiece = Vector<RESULT, COUNT>;

extern "C" __global__ void __launch_bounds__(kThreads)
    sum_slots(const Piece* sorted, const WEIGHT* weights, const u32* places, const u32* offsets,
              u32 groups, u32 tokens, u32 top_k, u32 width, ResultPiece* sums) {
  constexpr u32 kBatch = 8;  // loads in flight
  const u64 thread = begin_pass();
  const u32 token = thread / width, piece = thread % width, end = (token + 1) * top_k;
  if (token >= tokens) return;
  const InGroups in_groups(offsets, groups);

  WIDE sum[COUNT] = {};
#pragma unroll 1
  for (u32 first = token * top_k; first < end; first += kBatch) {
    u32 rows[kBatch];
    WIDE factors[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const u32 slot = min(first + i, end - 1);
      rows[i] = places ? places[slot] : slot;
      factors[i] = weights ? WIDE(weights[slot]) : 1;
    }
    Piece terms[kBatch] = {};
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const bool counts = first + i < end && in_groups.has(rows[i]);
      if (counts) terms[i] = sorted[u64(rows[i]) * width + piece];
      factors[i] = counts ? factors[i] : 0;
    }
#pragma unroll
    for (u32 i = 0; i < kBatch * COUNT; ++i) {
      sum[i % COUNT] = fma(factors[i / COUNT], WIDE(terms[i / COUNT][i % COUNT]), sum[i % COUNT]);
    }
  }
  ResultPiece result;
#pragma unroll
  for (u32 i = 0; i < COUNT; ++i) result[i] = RESULT(sum[i]);
  sums[thread] = result;
}
