// Ragged rows times weights, both in e4m3.
//
// Defined by the build: FORM (from tiles.cuh), FORMAT (from formats.cuh) and what roles.cuh needs.
// OPERAND is the type that the rows stand for. With an activation, `of_out` takes its scales.
#include "hopper/quantizing_epilogue.cuh"
#include "hopper/ragged_work.cuh"
#include "hopper/scaled_stage.cuh"

using Weights = QuantizedWeights<FORMAT>;
static_assert(kIsScaled && kActivates == (kGate != Gate::none));

struct Work : RaggedWork<FORM<kTileRows>, Weights> {
  template <class Layout>
  using StageOf = ScaledStage<FORMAT>;

  const RowScales &of_a, &of_out;

  __device__ ScaleGatherer<FORMAT> gatherer(const Tile& tile, u32 warp) const {
    return {of_a, b, tile, warp};
  }

  template <class Epilogue>
  __device__ void finish(const Tile& tile, const Slice&, Accumulator& sum, const TileAffine&,
                         Epilogue& epilogue) const {
    ScaledStage<FORMAT>::finish(sum, b, tile);
    apply_affine<Operand, typename Epilogue::Result>(sum, tile, problem.out);
    if constexpr (kActivates) {
      epilogue.take(sum, tile, problem, of_out);
    } else {
      epilogue.take(sum, tile, problem.out);
    }
    sum = {};
  }
};

extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, kBlocksEach)
    hopper_fp8(const __grid_constant__ TensorMap a, const __grid_constant__ Weights b,
               const __grid_constant__ Problem problem, const __grid_constant__ RowScales of_a,
               const __grid_constant__ RowScales of_out) {
  auto& shared = shared_memory<Work>();
  if (threadIdx.x == 0) {
    prefetch(a);
    if (kActivates) Mailbox::init_all(shared.staging[0]);
  }
  run(Work{{a, b, problem}, of_a, of_out});
}
