// Ragged products on Hopper. All tiles share two operands, and the sizes say where they lie.
//
// Defined by the build: FORM (from tiles.cuh), what roles.cuh needs, and FORMAT (from formats.cuh)
// if b is quantized.
#include "hopper/roles.cuh"
#include "problem.cuh"

using Form = FORM<kTileRows>;

#ifdef FORMAT
#include "hopper/quantized_stage.cuh"
using Weights = QuantizedWeights<FORMAT>;
template <class Layout>
using RaggedStage = QuantizedStage<Operand, FORMAT>;
#else
using Weights = TensorMap;
template <class Layout>
using RaggedStage = Stage<Operand, Layout, Form::kRaggedK>;
#endif

struct RaggedWork {
  template <class Layout>
  using StageOf = RaggedStage<Layout>;
  using Storage = TileScheduler<Form>::Storage;

  const TensorMap& a;
  const Weights& b;
  const Problem& problem;

  __device__ TileScheduler<Form> scheduler(Storage& storage, u32 worker, u32 workers) const {
    return {storage, problem.sizes, problem.tiling, problem.counters, worker, workers};
  }

  __device__ u32 row_step() const { return problem.tiling.row_step; }
  __device__ const Output& out(const Tile&) const { return problem.out; }

  __device__ Sources<Weights> sources(const Tile& tile) const {
    return {a, b, Form::kRowsByGroup ? u32(tile.group) : 0, u32(tile.group)};
  }

  __device__ void finish(const Tile& tile, const Slice& slice, Accumulator& sum,
                         const TileAffine& affine, Epilogue& epilogue) const {
    StageOf<Layout<0>>::finish(sum, b, tile, slice);
    if (Form::kRaggedK && tile.partial >= 0) {
      write_directly<float>(problem.partials, 0, sum, tile.partial, slice);
      epilogue.take(sum, problem.out, 0, Slice{});
    } else {
      affine.apply(sum, tile.k_length > 0);
      epilogue.take(sum, problem.out, tile.group, slice);
    }
  }
};

extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, kBlocksEach)
    hopper_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ Weights b,
                const __grid_constant__ Problem problem) {
  if (threadIdx.x == 0) {
    prefetch(a);
#ifndef FORMAT
    prefetch(b);
#endif
  }
  run(RaggedWork{a, b, problem});
}
