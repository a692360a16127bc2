// The activation of h, for a product that has no epilogue for it. h is also `kept` rounded, unless
// that is null. A thread has one piece of one row.
//
// Defined by the build: RESULT (a type), COUNT (the elements of a piece), and what activation.cuh
// needs.
#include "activation.cuh"
#include "routing.cuh"

using Real = SumOf<RESULT>;
using Sums = Vector<Real, COUNT>;
using Piece = Vector<RESULT, COUNT>;

extern "C" __global__ void __launch_bounds__(kThreads)
    activate_rows(const Sums* h, double alpha, double limit, double shift, u32 rows, u32 width,
                  Piece* activated, Piece* kept) {
  const u64 thread = begin_pass();
  const u32 row = thread / width, piece = thread % width;
  if (row >= rows) return;

  const ActivationIn<Real> activation{Real(alpha), Real(limit), Real(shift)};
  GateAndUp<Real, COUNT> sums;
  sums.load(h, row, width, piece);
  write_activated(activation, sums, row, width, piece, activated, kept);
}
