// Ragged products on Hopper.
//
// Defined by the build: FORM (from tiles.cuh), what roles.cuh needs, FORMAT (from formats.cuh)
// and perhaps TRANSPOSED if b is quantized, LOW_RANK if it has an adapter, and what stacks.cuh
// needs.
#include "hopper/activating_epilogue.cuh"
#include "hopper/ragged_work.cuh"

using Form = FORM<kTileRows>;

#ifdef FORMAT
#include "hopper/quantized_stage.cuh"
using Weights = QuantizedWeights<FORMAT>;
#else
using Weights = Choose<kHasTwoStacks, TwoMaps, TensorMap>;
#endif

struct Work : RaggedWork<Form, Weights> {
#ifdef FORMAT
  template <class Layout>
  using StageOf = QuantizedStage<Operand, FORMAT>;
#endif

  __device__ void finish(const Tile& tile, const Slice& slice, Accumulator& sum,
                         const TileAffine& affine, Epilogue& epilogue) const {
    StageOf<Layout<0>>::finish(sum, b, tile, slice);
#ifdef LOW_RANK
    add_low_rank<Operand>(sum, problem.low_rank, tile.group, slice, columns());
#endif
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
  run(Work{{a, b, problem}});
}
