// The first product of a layer of experts, with its gated activation as the epilogue.
//
// The problem's columns are those of h, and its `out` takes the activated rows. Defined by the
// build: what roles.cuh and activation.cuh need.
#include "hopper/gated_epilogue.cuh"
#include "hopper/ragged_work.cuh"

struct Work : RaggedWork<RaggedRows<kTileRows>, AlternatingMap> {
  __device__ Alternating columns() const { return {problem.tiling.columns / 2}; }

  __device__ void finish(const Tile& tile, const Slice& slice, Accumulator& sum, const TileAffine&,
                         Epilogue& epilogue) const {
#ifdef LOW_RANK
    add_low_rank<Operand>(sum, problem.low_rank, tile.group, slice, columns());
#endif
    TileAffine(problem.out, tile.group, slice, columns()).apply(sum, tile.k_length > 0);
#pragma unroll
    for (u32 i = 0; i < kParts; ++i) {
      epilogue.write_activated(sum.part(i), problem.activation, problem.out, slice.part(i));
    }
    if (problem.kept) epilogue.take(sum, kept_sums<Operand>(problem), 0, slice, columns());
  }
};

extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, kBlocksEach)
    hopper_gated(const __grid_constant__ TensorMap a, const __grid_constant__ AlternatingMap b,
                 const __grid_constant__ Problem problem) {
  if (threadIdx.x == 0) prefetch(a), prefetch(b);
  run(Work{{a, b, problem}});
}
