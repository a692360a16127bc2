// Rounds the float32 factors of a layer's two adapters to its 16-bit type, and lays them end to
// end. A thread has one piece of four elements.
//
// Defined by the build: RESULT (a type).
#include "routing.cuh"

constexpr u32 kCount = 4;
using Wide = Vector<float, kCount>;
using Narrow = Vector<RESULT, kCount>;

// Each `end` counts the pieces of that factor and of those before it. An absent one adds none.
extern "C" __global__ void __launch_bounds__(kThreads)
    narrow_factors(const Wide* a_in, const Wide* b_in, const Wide* a_out, const Wide* b_out,
                   u64 a_in_end, u64 b_in_end, u64 a_out_end, u64 b_out_end, Narrow* result) {
  const u64 piece = begin_pass();
  if (piece >= b_out_end) return;

  Wide wide = piece < a_in_end    ? a_in[piece]
              : piece < b_in_end  ? b_in[piece - a_in_end]
              : piece < a_out_end ? a_out[piece - b_in_end]
                                  : b_out[piece - a_out_end];
  Narrow narrow;
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) narrow[i] = RESULT(wide[i]);
  result[piece] = narrow;
}
