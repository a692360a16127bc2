// Ragged products on Hopper. All tiles share two tensor maps, and the sizes say where they lie.
//
// Defined by the build: FORM (from tiles.cuh), and what roles.cuh needs.
#include "hopper/roles.cuh"
#include "problem.cuh"

using Form = FORM<kTileRows>;

struct RaggedWork {
  static constexpr bool kRaggedK = Form::kRaggedK;
  using Storage = TileScheduler<Form>::Storage;

  const TensorMap &a, &b;
  const Problem& problem;

  __device__ TileScheduler<Form> scheduler(Storage& storage, u32 worker, u32 workers) const {
    return {storage, problem.sizes, problem.tiling, problem.counters, worker, workers};
  }

  __device__ u32 row_step() const { return problem.tiling.row_step; }
  __device__ const Output& out(const Tile&) const { return problem.out; }

  __device__ Sources sources(const Tile& tile) const {
    return {a, b, Form::kRowsByGroup ? u32(tile.group) : 0, u32(tile.group)};
  }

  __device__ void finish(const Tile& tile, const Slice& slice, Accumulator& sum,
                         const TileAffine& affine, Epilogue& epilogue) const {
    if (kRaggedK && tile.partial >= 0) {
      write_directly<float>(problem.partials, 0, sum, tile.partial, slice);
      epilogue.take(sum, problem.out, 0, Slice{});
    } else {
      affine.apply(sum, tile.k_length > 0);
      epilogue.take(sum, problem.out, tile.group, slice);
    }
  }
};

extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(384, 1)
    hopper_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                const __grid_constant__ Problem problem) {
  if (threadIdx.x == 0) {
    prefetch(a);
    prefetch(b);
  }
  run(RaggedWork{a, b, problem});
}
