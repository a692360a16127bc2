// The first product of a layer of experts, with its gated activation as the epilogue.
//
// The problem's columns are those of h, and its `out` takes the activated rows. h itself is `kept`
// rounded, unless that has no data. Defined by the build: what roles.cuh and activation.cuh need.
#include "hopper/gated_epilogue.cuh"
#include "hopper/roles.cuh"
#include "problem.cuh"

using Form = RaggedRows<kTileRows>;

struct GatedWork {
  template <class Layout>
  using StageOf = Stage<Operand, Layout, false>;
  using Storage = TileScheduler<Form>::Storage;

  const TensorMap& a;
  const AlternatingMap& b;
  const Problem& problem;
  const Output& kept;
  const Activation& activation;

  __device__ TileScheduler<Form> scheduler(Storage& storage, u32 worker, u32 workers) const {
    return {storage, problem.sizes, problem.tiling, problem.counters, worker, workers};
  }

  __device__ u32 row_step() const { return problem.tiling.row_step; }
  __device__ const Output& out(const Tile&) const { return kept; }

  __device__ Sources<AlternatingMap> sources(const Tile& tile) const {
    return {a, b, 0, u32(tile.group)};
  }

  __device__ void finish(const Tile& tile, const Slice& slice, Accumulator& sum, const TileAffine&,
                         Epilogue& epilogue) const {
    const Alternating columns{problem.tiling.columns / 2};
    TileAffine(problem.out, tile.group, slice, columns).apply(sum, tile.k_length > 0);
    epilogue.write_activated(sum, activation, problem.out, slice);
    if (kept.data) epilogue.take(sum, kept, 0, slice, columns);
  }
};

extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, kBlocksEach)
    hopper_gated(const __grid_constant__ TensorMap a, const __grid_constant__ AlternatingMap b,
                 const __grid_constant__ Problem problem, const __grid_constant__ Output kept,
                 const __grid_constant__ Activation activation) {
  if (threadIdx.x == 0) prefetch(a), prefetch(b);
  run(GatedWork{a, b, problem, kept, activation});
}
