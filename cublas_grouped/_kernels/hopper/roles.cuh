// GEMM on Hopper's TMA and wgmma, in 16 bits, TF32 or FP8.
//
// Persistent, in clusters of two blocks. The product is computed transposed, so that the rows are
// wgmma's n, which comes in steps of 8: a tile does next to no work on padding. A cluster's tile is
// up to 256 rows by four slices of 64 columns, one for each of its consumer warpgroups.
// FP8 alone differs: see row_tile.cuh.
//
//   Role       Threads            Waits for                  Signals
//   scheduler  warp 1 of block 0  tiles.wanted, tiles.empty  tiles.full
//   producer   warp 0             tiles.full, stages.empty   stages.full, tiles.wanted, tiles.empty
//   gatherers  warps 2 and 3      tiles.full, stages.empty   stages.full, tiles.empty
//   consumers  other warpgroups   tiles.full, stages.full    stages.empty, tiles.empty
//
// A kernel's `Work` says how a tile finds its problem, and what its stages are: see hopper_gemm.cu
// and hopper_list.cu. Defined by the build: OPERAND (a type), LAYOUTS (for with_layout), EPILOGUE
// (a class), and what shape.cuh needs.
#pragma once
#include "hopper/gather.cuh"
#include "launch.cuh"

using Operand = OPERAND;
using Epilogue = EPILOGUE;
using TileAffine = Affine<Operand, Epilogue::Result>;

// The next tile is claimed this many stages before the producer needs it: early enough to hide the
// trip to the counter, and late enough that the cluster which will be free first gets it.
constexpr u32 kClaimLead = 8;

// For what does not depend on the layout.
template <class Work>
using AnyStage = typename Work::template StageOf<Layout<0>>;

template <class Work>
struct Shared {
  alignas(1024) char ring[StageRing::kBytes];
  char staging[kConsumers][kStagingBytes];
  StageRing stages;
  TileQueue<Tile> tiles;
  typename Work::Storage scheduler;
};

template <class Work>
__device__ Shared<Work>& shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared<Work>) <= kSharedBytes);
  // Left to itself, ptxas asks the hardware for this address again within the loops.
  return *static_cast<Shared<Work>*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
}

template <class Work>
__device__ void schedule(Shared<Work>& shared, const Work& work) {
  auto scheduler =
      work.scheduler(shared.scheduler, blockIdx.x / kClusterBlocks, gridDim.x / kClusterBlocks);
  u32 number = 0;
  for (;; ++number) {
    const Tile tile = scheduler.claimed_tile();
    shared.tiles.push(number, tile);
    if (tile.rows == 0) break;
    if (number == 0 && work.has_settled_sizes()) work.prefetch_weights(tile);
    shared.tiles.wanted.wait(number);
    scheduler.claim();
  }
  scheduler.finish();
  shared.tiles.drain(number);
}

template <class Work>
__device__ void produce(Shared<Work>& shared, const Work& work) {
  typename AnyStage<Work>::Writer stages(shared.stages, shared_address(shared.ring), 0);
  const bool elected = elect_one();

  for (u32 number = 0;; ++number) {
    const Tile tile = shared.tiles.pop(number);
    if (tile.rows == 0) break;
    if (!elected) continue;

    const auto sources = work.sources(tile);
    with_layout<LAYOUTS>(tile.layout, [&](auto layout) {
      using Block = typename Work::template StageOf<decltype(layout)>;
      const u32 block_k = Block::block_k(tile, work.row_step());
      const u32 blocks = ceil_div(tile.k_length, block_k);
      if (blocks <= kClaimLead) shared.tiles.want_next();
      auto load = Block::loader(sources, tile, work.row_step());
#pragma unroll 1
      for (u32 block = 0; block < blocks; ++block) {
        const auto [address, full] = stages.acquire(Block::bytes(tile, work.row_step()));
        load(address, full, block * block_k);
        if (blocks - 1 - block == kClaimLead) shared.tiles.want_next();
      }
    });
  }
  if (elected) stages.drain();
}

template <class Work>
__device__ void gather(Shared<Work>& shared, const Work& work, u32 warp) {
  using Block = AnyStage<Work>;
  typename Block::Writer stages(shared.stages, shared_address(shared.ring), 1 + warp);

  for (u32 number = 0;; ++number) {
    const Tile tile = shared.tiles.pop(number);
    if (tile.rows == 0) break;
    if (tile.k_length == 0) continue;

    auto gatherer = work.gatherer(tile, warp);
#pragma unroll 1
    for (u32 k = 0; k < tile.k_length;) {
#pragma unroll
      for (u32 parity = 0; parity <= Block::kHasRaggedK; ++parity, k += Block::kBlockK) {
        if (k >= tile.k_length) break;
        gatherer.prepare(k, parity);
        const auto [address, full] = stages.acquire(Block::bytes(tile, work.row_step()));
        __syncwarp();  // all lanes have the same positions
        gatherer.load(address, full, k);
      }
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

// All of a tile's ordinary stages, while the epilogue writes what it holds of the tile before.
template <class Work, class Writing>
__device__ __forceinline__ void multiply(Accumulator& sum, StageReader& stages, const Work& work,
                                         u32 consumer, const Tile& tile, const Slice& slice,
                                         Writing& epilogue) {
  bool holds_stage = false;  // whose product may still be running
#pragma unroll 1
  for (u32 k = 0; k < tile.k_length; k += AnyStage<Work>::kBlockK) {
    with_layout<LAYOUTS>(tile.layout, [&](auto layout) {
      using Block = typename Work::template StageOf<decltype(layout)>;
      const u32 stage = stages.acquire(Block::bytes(tile, work.row_step()));
      if constexpr (kGathered != Gathered::none) {
        fence_async_proxy();  // see gather.cuh. It waits for the warp's stores, so they follow it.
        if (k > 0) epilogue.step();
      }
      Block::multiply(sum, stage, consumer, tile, slice, k);
      holds_stage = !Block::kFromRegisters;
      if (Block::kFromRegisters) __syncwarp();  // one lane releases what all have read
    });
    if (!holds_stage || k > 0) stages.release(holds_stage);
    if constexpr (kGathered == Gathered::none) epilogue.step();
  }
  epilogue.flush();
  wgmma_finish(sum);
  if (holds_stage) stages.release(0);
}

template <class Work>
__device__ void consume(Shared<Work>& shared, const Work& work, u32 consumer) {
  typename AnyStage<Work>::Reader stages(shared.stages, shared_address(shared.ring));
  Epilogue epilogue(work.epilogue_arguments(), shared_address(shared.staging[consumer]),
                    1 + consumer);
  Accumulator sum = {};  // left undefined, it spills

  for (u32 number = 0;; ++number) {
    const Tile tile = shared.tiles.pop(number);
    if (tile.rows == 0) break;
    const Slice slice = slice_of(tile, consumer);
    const TileAffine affine(work.out(tile), tile.group, slice);
    if constexpr (kSame<Epilogue, DirectEpilogue<Epilogue::Result>>) {
      prefetch_old<Epilogue::Result>(work.out(tile), tile.group, slice);
    }
#ifdef LOW_RANK
    prefetch_low_rank(work.problem.low_rank, tile.group, slice, work.columns());
#endif

    if constexpr (AnyStage<Work>::kIsQuantized) {
      AnyStage<Work>::multiply(sum, stages, consumer, tile, work.row_step(), epilogue);
    } else {
      multiply(sum, stages, work, consumer, tile, slice, epilogue);
    }
    work.finish(tile, slice, sum, affine, epilogue);
    if (kIsShort) epilogue.flush();  // it has no registers in which to hold a tile back
  }
  epilogue.flush();
}

template <class Work>
__device__ __forceinline__ void run(const Work work) {
  auto& shared = shared_memory<Work>();
  const u32 warp = uniform(threadIdx.x / kWarp);

  if (threadIdx.x == 0) {
    shared.stages.init(AnyStage<Work>::kIsQuantized);
    shared.tiles.init();
    publish_barrier_inits();
  }
  sync_cluster();

  // With settled sizes, the scheduler finds the first tile while the grid ahead is still running.
  const bool is_scheduler = warp == 1 && block_rank() == 0;
  if (is_scheduler && work.has_settled_sizes()) {
    __threadfence();  // so that L1 has no older sizes
  } else {
    wait_for_earlier_grids();
    let_next_grid_start();
  }

  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp == 1 && blockIdx.x == 1) {  // it has no role there. In a later branch, this spills.
      work.check_sizes();
    } else if (warp == 0) {
      produce(shared, work);
    } else if (warp == 1) {
      if (is_scheduler) schedule(shared, work);
    } else if constexpr (kGatherers > 0) {
      gather(shared, work, warp - 2);
    }
  } else {
    grow_registers<kConsumerRegisters>();
    consume(shared, work, warp / 4 - 1);
  }
}
