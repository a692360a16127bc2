// Adds up the sorted rows of each token's slots, in their order, each times its weight if there are
// `weights`. Rows that came sorted have no `places`. A thread has one piece of one token.
//
// Defined by the build: ROW, WEIGHT, RESULT and WIDE (types), COUNT (the elements of a piece) and
// BATCH (the rows that a thread loads at a time).
#include "routing.cuh"

using Piece = Vector<ROW, COUNT>;
using ResultPiece = Vector<RESULT, COUNT>;

// Left to itself, the compiler takes so many registers that too few loads are in flight.
constexpr u32 kBlocksEach = sizeof(WIDE) == 8 ? 2 : 4;

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksEach)
    sum_slots(const Piece* sorted, const WEIGHT* weights, const u32* places, const u32* offsets,
              u32 groups, u32 tokens, u32 top_k, u32 width, ResultPiece* sums) {
  const u64 thread = begin_pass();
  const u32 token = thread / width, piece = thread % width, end = (token + 1) * top_k;
  if (token >= tokens) return;
  const InGroups in_groups(offsets, groups);

  WIDE sum[COUNT] = {};
#pragma unroll 1
  for (u32 first = token * top_k; first < end; first += BATCH) {
    u32 rows[BATCH];
    WIDE factors[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      const u32 slot = min(first + i, end - 1);
      rows[i] = places ? places[slot] : slot;
      factors[i] = weights ? WIDE(weights[slot]) : 1;
    }
    __syncwarp();  // or the compiler waits for the first rows before it asks for the last places

    // A slot that adds nothing loads the first row, which is cheaper than a branch for each load.
    bool counts[BATCH];
    Piece terms[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      counts[i] = first + i < end && in_groups.has(rows[i]);
      terms[i] = sorted[u64(counts[i] ? rows[i] : 0) * width + piece];
    }
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < BATCH * COUNT; ++i) {
      const u32 term = i / COUNT, element = i % COUNT;
      const WIDE more = fma(factors[term], WIDE(terms[term][element]), sum[element]);
      sum[element] = counts[term] ? more : sum[element];
    }
  }
  ResultPiece result;
#pragma unroll
  for (u32 i = 0; i < COUNT; ++i) result[i] = RESULT(sum[i]);
  sums[thread] = result;
}
