// out = beta * out + a, for each pair of a list's table. It copies, casts, scales and fills.
//
// A block takes kTileElements of one matrix, counted along its rows. Defined by the build: what
// blend.cuh needs.
#include "blend.cuh"
#include "launch.cuh"
#include "table.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    blend_list(const __grid_constant__ List list) {
  const u32 job = list.job_of(blockIdx.x);
  const Pair pair = list.pair(job);
  const Matrices& from = pair.a;
  const Output& to = pair.out;
  const bool aligned = (u64(from.data) | from.outer_stride | from.k_stride) % sizeof(Source) == 0 &&
                       (u64(to.data) | to.row_stride | to.column_stride) % sizeof(Target) == 0;
  const u64 first = (blockIdx.x - list.entry(kFirstTiles, job)) * kTileElements + threadIdx.x;
  const u32 rows = pair.rows, columns = pair.columns;
  u32 row = first / columns, column = first % columns;
  wait_for_earlier_grids();
  let_next_grid_start();

  for (u32 done = 0; done < kTileElements && row < rows; done += kThreads) {
    const char* source = from.data + row * from.outer_stride + column * from.k_stride;
    blend_element(to.at(0, row, column), from.data ? source : nullptr, to.beta, aligned,
                  to.conjugated.a != to.conjugated.out);
    row += kThreads / columns, column += kThreads % columns;
    if (column >= columns) ++row, column -= columns;
  }
}
