// Grouped GEMM for Ampere and later: any form, real type, strides and width.
//
// Persistent, with several blocks on a multiprocessor, which hide each other's starts and ends. All
// warps load, kStages - 1 blocks of k ahead, and all multiply. They divide a tile by rows, by
// columns and, if it is small, by k. Sums leave through shared memory, where the warps' shares of k
// are added and lanes are lined up with the output's own layout. Warp 0 also runs the scheduler.
//
// Defined by the build: OPERAND, RESULT, MATH (from warp_tile.cuh), FORM (from tiles.cuh), and the
// values of the constants below.
#include "launch.cuh"
#include "portable/warp_tile.cuh"
#include "problem.cuh"

constexpr u32 kTileRows = TILE_ROWS, kTileColumns = TILE_COLUMNS, kBlockK = BLOCK_K;
constexpr u32 kWarpsDown = WARPS_DOWN, kWarpsAcross = WARPS_ACROSS, kWarpsInK = WARPS_IN_K;
constexpr u32 kStages = STAGES;
constexpr u32 kThreads = kWarpsDown * kWarpsAcross * kWarpsInK * kWarp;
constexpr u32 kWarpRows = kTileRows / kWarpsDown, kWarpColumns = kTileColumns / kWarpsAcross;

using Operand = OPERAND;
using Sum = SumOf<Operand>;
using Form = FORM<kTileRows>;
using PanelA = Panel<Operand, kTileRows, kBlockK, A_K_MAJOR>;
using PanelB = Panel<Operand, kTileColumns, kBlockK, B_K_MAJOR>;
using WarpTile = MATH<PanelA, PanelB, kWarpRows, kWarpColumns>;

struct Shared {
  union {
    struct {
      PanelA a;
      PanelB b;
    } stages[kStages];
    alignas(32) Sum sums[kWarpsInK][kTileRows][kTileColumns + 8];
  };
  Tile tile;
  TileScheduler<Form>::Storage scheduler;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(kThreads >= kTileRows && kThreads >= kTileColumns && kThreads >= kBlockK);

// Leaves the tile's sums in shared memory. `while_waiting` is run once the first loads are issued.
template <class Task>
__device__ void multiply(Shared& shared, const Matrices& a, const Matrices& b, const Tile& tile,
                         u32 columns, u32 warp, Task while_waiting) {
  PanelLoader<PanelA, A_LOAD_BYTES, kThreads> left(a, tile.group, tile.row, tile.rows,
                                                   tile.k_start);
  PanelLoader<PanelB, B_LOAD_BYTES, kThreads> right(b, tile.group, tile.column, columns,
                                                    tile.k_start);
  int k_unloaded = tile.k_length;
  const auto load = [&](u32 stage) {
    if (k_unloaded > 0) {
      left.load_next(shared.stages[stage].a, k_unloaded);
      right.load_next(shared.stages[stage].b, k_unloaded);
    }
    k_unloaded -= kBlockK;
    commit_copies();
  };
#pragma unroll 1
  for (u32 stage = 0; stage < kStages - 1; ++stage) load(stage);
  while_waiting();

  const u32 column = warp % kWarpsAcross * kWarpColumns;
  const u32 row = warp / kWarpsAcross % kWarpsDown * kWarpRows;
  const u32 share = kWarpsInK > 1 ? warp / (kWarpsAcross * kWarpsDown) : 0;
  const bool has_work = row < tile.rows && column < columns;
  WarpTile mine;
#pragma unroll 1
  for (u32 stage = 0; k_unloaded > -int((kStages - 1) * kBlockK);) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    load(stage == 0 ? kStages - 1 : stage - 1);
    if (has_work) {
      const u32 first_k = share * mine.kStepK;
#pragma unroll
      for (u32 k = 0; k < kBlockK; k += kWarpsInK * mine.kStepK) {
        mine.multiply(shared.stages[stage].a, {row, first_k}, shared.stages[stage].b,
                      {column, first_k}, k);
      }
    }
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }

  __syncthreads();
  if (!has_work) return;
#pragma unroll
  for (u32 i = 0; i < kWarpRows / 8; ++i) {
#pragma unroll
    for (u32 j = 0; j < kWarpColumns / 4; ++j) {
      shared.sums[share][row + mine.row(i)][column + mine.column(j)] = mine.sums[i][j];
    }
  }
}

// Calls `write(row, column, sums)` for each run of kCount columns of the tile.
template <u32 kCount, bool kByColumn, class Write>
__device__ void each_run(Shared& shared, u32 rows, u32 columns, Write write) {
  constexpr u32 kSide = kByColumn ? kTileRows : kTileColumns / kCount;
  const u32 along = threadIdx.x % kSide * kCount;
  if (along >= (kByColumn ? rows : columns)) return;
#pragma unroll 4
  for (u32 line = threadIdx.x / kSide; line < (kByColumn ? columns : rows);
       line += kThreads / kSide) {
    const u32 row = kByColumn ? along : line, column = kByColumn ? line : along;
    auto sums = reinterpret_cast<Vector<Sum, kCount>&>(shared.sums[0][row][column]);
#pragma unroll
    for (u32 share = 1; share < kWarpsInK; ++share) {
      sums += reinterpret_cast<Vector<Sum, kCount>&>(shared.sums[share][row][column]);
    }
    write(row, column, sums);
  }
}

constexpr u32 kRun = 16 / sizeof(Sum);

__device__ __forceinline__ void write_out(Shared& shared, const Output& out, const Tile& tile,
                                          u32 columns) {
  const Sum alpha = tile.k_length ? out.alpha : 0;  // an empty sum is zero whatever alpha is
  const auto write = [&](u32 row, u32 column, auto sums) {
    write_result<Operand, RESULT>(out, tile.group, tile.row + row, tile.column + column, alpha,
                                  sums);
  };
  if (out.has_vectors) {
    each_run<kRun, false>(shared, tile.rows, columns, write);
  } else if (out.row_stride == sizeof(RESULT)) {
    each_run<1, true>(shared, tile.rows, columns, write);
  } else {
    each_run<1, false>(shared, tile.rows, columns, write);
  }
}

__device__ inline void write(Shared& shared, const Problem& problem, u32 columns) {
  const Tile tile = shared.tile;
  if (Form::kRaggedK && tile.partial >= 0) {
    each_run<kRun, false>(shared, tile.rows, columns, [&](u32 row, u32 column, auto sums) {
      char* to = problem.partials.at(tile.partial, tile.row + row, tile.column + column);
      *reinterpret_cast<decltype(sums)*>(to) = sums;
    });
  } else if (problem.out.bias || problem.out.beta != 0) {
    write_out(shared, problem.out, tile, columns);
  } else {  // the same, compiled without the branches that would keep stores from overlapping
    Output plain = problem.out;
    plain.bias = nullptr;
    plain.beta = 0;
    write_out(shared, plain, tile, columns);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    portable_gemm(const __grid_constant__ Matrices a, const __grid_constant__ Matrices b,
                  const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const u32 warp = uniform(threadIdx.x / kWarp);
  TileScheduler<Form> scheduler(shared.scheduler, problem.sizes, problem.tiling, problem.counters,
                                blockIdx.x, gridDim.x);
  wait_for_earlier_grids();
  let_next_grid_start();

  while (true) {
    const Tile next = warp == 0 ? scheduler.claimed_tile() : Tile{};
    __syncthreads();
    if (threadIdx.x == 0) shared.tile = next;
    __syncthreads();
    const Tile tile = shared.tile;
    if (uniform(tile.rows) == 0) break;

    // Claiming early hides the trip to the counter, and claiming late balances the load.
    const bool is_short = uniform(tile.k_length) <= 8 * kBlockK;
    const u32 columns = min(kTileColumns, problem.tiling.columns - tile.column);
    multiply(shared, a, b, tile, columns, warp, [&] {
      if (warp == 0 && is_short) scheduler.claim();
    });
    if (warp == 0 && !is_short) scheduler.claim();
    __syncthreads();
    write(shared, problem, columns);
  }
  if (warp == 0) scheduler.finish();
}
