// As spread_rows.cu, but each copy is multiplied by its slot's weight. A thread has one piece of
// one slot. activation_gradient.cu says why float16 needs it.
//
// Defined by the build: ROW and WEIGHT (types), and COUNT (the elements of a piece).
#include "routing.cuh"

using Piece = Vector<ROW, COUNT>;

extern "C" __global__ void __launch_bounds__(kThreads)
    spread_weighted_rows(const Piece* tokens, const WEIGHT* weights, const u32* places, u32 slots,
                         u32 top_k, u32 width, Piece* sorted) {
  const u64 thread = begin_pass();
  const u32 slot = thread / width, piece = thread % width;
  if (slot >= slots) return;

  const float weight = float(weights[slot]);
  Piece values = tokens[u64(slot / top_k) * width + piece];
#pragma unroll
  for (u32 i = 0; i < COUNT; ++i) values[i] = ROW(weight * values[i]);
  sorted[u64(places[slot]) * width + piece] = values;
}
