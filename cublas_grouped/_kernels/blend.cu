// target = scale * target + source, for a table of strided arrays of up to three axes.
//
// A block takes one tile of one job. Defined by the build: what blend.cuh needs.
#include "blend.cuh"

// Mirrored in structs.py.
struct BlendJob {
  Strided target, source;  // a null source is zero
  Scalar scale;
  u32 rows, columns;
  u32 tile_columns;  // a power of two
  u32 first_tile;
  u32 aligned;     // whether all elements lie at multiples of their size
  u32 conjugates;  // the source
};

// Without a table of `jobs`, there is `only` one.
extern "C" __global__ void __launch_bounds__(kThreads)
    blend(const __grid_constant__ BlendJob only, const BlendJob* jobs, u32 count) {
  while (count > 1) {  // the last job that starts at or before this tile
    const u32 half = count / 2;
    const bool later = jobs[half].first_tile <= blockIdx.x;
    jobs += later ? half : 0;
    count = later ? count - half : half;
  }
  const BlendJob job = jobs ? *jobs : only;
  const u32 shift = __ffs(job.tile_columns) - 1, tile_rows = kTileElements >> shift;
  const u32 across = ceil_div(job.columns, job.tile_columns), down = ceil_div(job.rows, tile_rows);
  const u32 tile = blockIdx.x - job.first_tile, plane = tile / across / down;
  const u32 first_row = tile / across % down * tile_rows, first_column = tile % across << shift;

  for (u32 i = threadIdx.x; i < kTileElements; i += kThreads) {
    const u32 row = first_row + (i >> shift), column = first_column + (i & job.tile_columns - 1);
    if (row >= job.rows || column >= job.columns) continue;
    const char* source = job.source.data ? job.source.at(plane, row, column) : nullptr;
    blend_element(job.target.at(plane, row, column), source, job.scale, job.aligned,
                  job.conjugates);
  }
}
