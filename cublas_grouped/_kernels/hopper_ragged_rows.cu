// out[rows of g] = alpha * a[rows of g] @ b[g] + beta * out + bias[g], in 16 bits on Hopper.
//
// Persistent, in clusters of two blocks. The product is computed transposed, so that the ragged
// rows are wgmma's n, which comes in steps of 8: a tile does next to no work on padding. A
// cluster's tile is up to 256 rows by four slices of 64 columns, one for each of its consumer
// warpgroups.
//
//   Role       Threads              Waits for                     Signals
//   scheduler  warp 1 of block 0    tiles.wanted, tiles.empty     tiles.full
//   producer   warp 0               tiles.full, stages.empty      stages.full, tiles.wanted
//   consumers  warpgroups 1 and 2   tiles.full, stages.full       stages.empty, tiles.empty
//
// A stage holds the block's two slices of weights, then the rows, of which each block loads half
// for both. Boxes may run into the next group: those rows' results are never stored.
//
// Defined by the build: OPERAND (a type), WEIGHTS_K_MAJOR (a bool) and EPILOGUE (a class).
#include "epilogue.cuh"
#include "pipeline.cuh"
#include "scheduler.cuh"

using Operand = OPERAND;
using Epilogue = EPILOGUE;
constexpr bool kWeightsKMajor = WEIGHTS_K_MAJOR;

constexpr u32 kLineBytes = kBlockK * sizeof(Operand);
constexpr u32 kSliceBytes = kSliceColumns * kLineBytes;
constexpr u32 kWeightBytes = kConsumers * kSliceBytes;
static_assert(kWeightBytes >= StageRing::kMinStageBytes);

// The next tile is claimed this many stages before the producer needs it: early enough to hide the
// trip to the counter, and late enough that the cluster which will be free first gets it.
constexpr u32 kClaimLead = 8;

// Mirrored by `_ARGUMENTS` in _backends/hopper.py.
struct Arguments {
  GroupSizes sizes;
  Output out;
  TileCounters* counters;
  Tiling tiling;
  u32 k_blocks;
};

struct Shared {
  alignas(1024) char ring[StageRing::kBytes];
  char staging[kConsumers][kStagingBytes];
  StageRing stages;
  TileQueue<Tile> tiles;
  TileScheduler::Storage scheduler;
};
static_assert(sizeof(Shared) <= 227 * 1024);

__device__ inline u32 block_rank() { return blockIdx.x % kClusterBlocks; }

// Slices alternate between the blocks, so that a half-wide tile takes both half the time.
__device__ inline Slice slice_of(const Tile& tile, const Tiling& tiling, u32 consumer) {
  const u32 column = tile.column + (consumer * kClusterBlocks + block_rank()) * kSliceColumns;
  const u32 end = min(tile.column + tiling.tile_columns, tiling.columns);
  return column < end ? Slice{tile.row, tile.rows, column, end - column} : Slice{};
}

__device__ inline u32 row_bytes(const Tile& tile, const Tiling& tiling) {
  return ((tile.rows + tiling.box_rows - 1) & -tiling.box_rows) * kLineBytes;
}

__device__ inline void schedule(Shared& shared, const Arguments& args) {
  TileScheduler scheduler(shared.scheduler, args.sizes, args.tiling, args.counters,
                          blockIdx.x / kClusterBlocks, gridDim.x / kClusterBlocks);
  for (u32 number = 0;; ++number) {
    const Tile tile = scheduler.claimed_tile();
    shared.tiles.push(number, tile);
    if (tile.rows == 0) break;
    shared.tiles.wanted.wait(number);
    scheduler.claim();
  }
  scheduler.finish();
}

__device__ inline void produce(Shared& shared, const Arguments& args, const TensorMap& a,
                               const TensorMap& b) {
  StageWriter stages(shared.stages, shared_address(shared.ring));
  const u32 box_rows = args.tiling.box_rows;
  const bool elected = elect_one();

  for (u32 number = 0;; ++number) {
    __syncwarp();
    const Tile tile = shared.tiles.pop(number);
    if (tile.rows == 0) break;
    if (!elected) continue;
    const u32 k_blocks = tile.group < 0 ? 0 : args.k_blocks;
    const u32 bytes = row_bytes(tile, args.tiling);
    const u64 cache_policy = tile.owns_weights ? evict_first() : evict_normally();

    if (k_blocks <= kClaimLead) shared.tiles.wanted.arrive();
    for (u32 block = 0; block < k_blocks; ++block) {
      const auto stage = stages.acquire(kWeightBytes + bytes);
      const u32 k = block * kBlockK;
      u32 expected = bytes;
#pragma unroll
      for (u32 consumer = 0; consumer < kConsumers; ++consumer) {
        const Slice slice = slice_of(tile, args.tiling, consumer);
        if (slice.rows == 0) continue;
        load_box(stage.address + consumer * kSliceBytes, b, kWeightsKMajor ? k : slice.column,
                 kWeightsKMajor ? slice.column : k, tile.group, stage.full, cache_policy);
        expected += kSliceBytes;
      }
#pragma unroll 1
      for (u32 row = block_rank() * box_rows; row < tile.rows; row += kClusterBlocks * box_rows) {
        multicast_box(stage.address + kWeightBytes + row * kLineBytes, a, k, tile.row + row,
                      stage.full, (1 << kClusterBlocks) - 1);
      }
      stage.full.arrive_expecting(expected);
      if (k_blocks - 1 - block == kClaimLead) shared.tiles.wanted.arrive();
    }
  }
}

__device__ inline void consume(Shared& shared, const Arguments& args, u32 consumer) {
  StageReader stages(shared.stages, shared_address(shared.ring));
  Epilogue epilogue(args.out, shared_address(shared.staging[consumer]), 1 + consumer);
  Accumulator sum = {};  // left undefined, it spills

  for (u32 number = 0;; ++number) {
    const Tile tile = shared.tiles.pop(number);
    if (tile.rows == 0) break;
    const u32 k_blocks = tile.group < 0 ? 0 : args.k_blocks;
    const u32 bytes = kWeightBytes + row_bytes(tile, args.tiling);
    const Slice slice = slice_of(tile, args.tiling, consumer);
    const Affine<Operand> affine(args.out, tile.group, slice);

#pragma unroll 1
    for (u32 block = 0; block < k_blocks; ++block) {
      const u32 stage = stages.acquire(bytes);
      multiply_block<Operand, kWeightsKMajor>(sum, stage + consumer * kSliceBytes,
                                              stage + kWeightBytes, slice.rows, block > 0);
      wgmma_wait<1>();
      if (block > 0) stages.release(1);
      epilogue.step();
    }
    epilogue.flush();
    wgmma_finish(sum);
    if (k_blocks > 0) stages.release(0);
    affine.apply(sum, k_blocks > 0);
    epilogue.take(sum, slice);
  }
  epilogue.flush();
}

extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(384, 1)
    hopper_ragged_rows(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                       const __grid_constant__ Arguments args) {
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
      produce(shared, args, a, b);
    } else if (warp == 1 && block_rank() == 0) {
      schedule(shared, args);
    }
  } else {
    grow_registers<232>();
    consume(shared, args, warp / 4 - 1);
  }
  sync_cluster();  // no block leaves while the other may still signal its barriers
}
