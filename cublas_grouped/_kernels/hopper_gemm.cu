// Grouped GEMM on Hopper's TMA and wgmma, in 16 bits or TF32.
//
// Persistent, in clusters of two blocks. The product is computed transposed, so that the rows are
// wgmma's n, which comes in steps of 8: a tile does next to no work on padding. A cluster's tile is
// up to 256 rows by four slices of 64 columns, one for each of its consumer warpgroups.
//
//   Role       Threads              Waits for                     Signals
//   scheduler  warp 1 of block 0    tiles.wanted, tiles.empty     tiles.full
//   producer   warp 0               tiles.full, stages.empty      stages.full, tiles.wanted
//   consumers  warpgroups 1 and 2   tiles.full, stages.full       stages.empty, tiles.empty
//
// Defined by the build: OPERAND (a type), FORM (from tiles.cuh), B_K_MAJOR and EPILOGUE (a class).
#include "hopper/stage.cuh"
#include "launch.cuh"

using Operand = OPERAND;
using Form = FORM<256>;
using Epilogue = EPILOGUE;
using Block = Stage<Operand, Form, B_K_MAJOR>;

// The next tile is claimed this many stages before the producer needs it: early enough to hide the
// trip to the counter, and late enough that the cluster which will be free first gets it.
constexpr u32 kClaimLead = 8;

struct Shared {
  alignas(1024) char ring[StageRing::kBytes];
  char staging[kConsumers][kStagingBytes];
  StageRing stages;
  TileQueue<Tile> tiles;
  TileScheduler<Form>::Storage scheduler;
};
static_assert(sizeof(Shared) <= 227 * 1024);

__device__ inline void schedule(Shared& shared, const Problem& problem) {
  TileScheduler<Form> scheduler(shared.scheduler, problem.sizes, problem.tiling, problem.counters,
                                blockIdx.x / kClusterBlocks, gridDim.x / kClusterBlocks);
  u32 number = 0;
  for (;; ++number) {
    const Tile tile = scheduler.claimed_tile();
    shared.tiles.push(number, tile);
    if (tile.rows == 0) break;
    shared.tiles.wanted.wait(number);
    scheduler.claim();
  }
  scheduler.finish();
  shared.tiles.drain(number + 1);
}

__device__ inline void produce(Shared& shared, const Tiling& tiling, const TensorMap& a,
                               const TensorMap& b) {
  StageWriter stages(shared.stages, shared_address(shared.ring));
  const bool elected = elect_one();

  for (u32 number = 0;; ++number) {
    __syncwarp();
    const Tile tile = shared.tiles.pop(number);
    if (tile.rows == 0) break;
    if (!elected) continue;

    const u32 blocks = ceil_div(tile.k_length, Block::kBlockK);
    if (blocks <= kClaimLead) shared.tiles.wanted.arrive();
    for (u32 block = 0; block < blocks; ++block) {
      const auto stage = stages.acquire(Block::bytes(tile, tiling));
      Block::load(stage.address, stage.full, a, b, tile, tiling, block * Block::kBlockK);
      if (blocks - 1 - block == kClaimLead) shared.tiles.wanted.arrive();
    }
  }
  stages.drain();
}

__device__ inline void consume(Shared& shared, const Problem& problem, u32 consumer) {
  StageReader stages(shared.stages, shared_address(shared.ring));
  Epilogue epilogue(problem.out, shared_address(shared.staging[consumer]), 1 + consumer);
  Accumulator sum = {};  // left undefined, it spills

  for (u32 number = 0;; ++number) {
    const Tile tile = shared.tiles.pop(number);
    if (tile.rows == 0) break;
    const u32 bytes = Block::bytes(tile, problem.tiling);
    const Slice slice = slice_of(tile, problem.tiling, consumer);
    const Affine<Operand, Epilogue::Result> affine(problem.out, tile.group, slice);

#pragma unroll 1
    for (u32 k = 0; k < tile.k_length; k += Block::kBlockK) {
      Block::multiply(sum, stages.acquire(bytes), consumer, tile, slice.rows, k);
      if (Block::kFromRegisters || k > 0) stages.release(!Block::kFromRegisters);
      epilogue.step();
    }
    epilogue.flush();
    wgmma_finish(sum);
    if (!Block::kFromRegisters && tile.k_length > 0) stages.release(0);

    if (Form::kRaggedK && tile.partial >= 0) {
      write_directly<float>(problem.partials, 0, sum, tile.partial, slice);
      epilogue.take(sum, 0, Slice{});
    } else {
      affine.apply(sum, tile.k_length > 0);
      epilogue.take(sum, tile.group, slice);
    }
  }
  epilogue.flush();
}

extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(384, 1)
    hopper_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const u32 warp = uniform(threadIdx.x / kWarp);

  if (threadIdx.x == 0) {
    prefetch(a);
    prefetch(b);
    shared.stages.init();
    shared.tiles.init();
    publish_barrier_inits();
  }
  sync_cluster();
  wait_for_earlier_grids();
  let_next_grid_start();

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) {
      produce(shared, problem.tiling, a, b);
    } else if (warp == 1 && block_rank() == 0) {
      schedule(shared, problem);
    }
  } else {
    grow_registers<232>();
    consume(shared, problem, warp / 4 - 1);
  }
}
