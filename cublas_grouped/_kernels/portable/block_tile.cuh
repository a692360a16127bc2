// One tile of a product, by one block, on Ampere and later: any type, strides and width.
//
// All warps load, kStages - 1 blocks of k ahead, and all multiply. They divide a tile by rows, by
// columns and, if it is small, by k. Any sums can leave through shared memory, where the warps'
// shares of k are added and lanes are lined up with the output's own layout.
//
// Defined by the build: OPERAND, RESULT, MATH (from warp_tile.cuh), the constants below, and
// FORMAT (from formats.cuh) if b is quantized.
#pragma once
#include "portable/warp_tile.cuh"
#include "tiles.cuh"
#ifdef FORMAT
#include "portable/decoding.cuh"
#endif

constexpr u32 kTileRows = TILE_ROWS, kTileColumns = TILE_COLUMNS, kBlockK = BLOCK_K;
constexpr u32 kWarpsDown = WARPS_DOWN, kWarpsAcross = WARPS_ACROSS, kWarpsInK = WARPS_IN_K;
constexpr u32 kStages = STAGES;
constexpr u32 kThreads = kWarpsDown * kWarpsAcross * kWarpsInK * kWarp;
constexpr u32 kWarpRows = kTileRows / kWarpsDown, kWarpColumns = kTileColumns / kWarpsAcross;
static_assert(kThreads >= kTileRows && kThreads >= kTileColumns);

using Operand = OPERAND;
using Sum = SumOf<Operand>;

template <bool kKMajor>
using PanelA = Panel<Operand, kTileRows, kBlockK, kKMajor>;

// With HALVES, a tile has the same columns of both halves of b, each in a panel of its own.
constexpr u32 kPanels = 1 + kHasHalves, kPanelColumns = kTileColumns / kPanels;
static_assert(kWarpsAcross >= kPanels);

#ifdef FORMAT
[[maybe_unused]] constexpr bool kIsQuantized = true;
template <bool>
using PanelB = Units<FORMAT, kPanelColumns, kBlockK>;
#else
[[maybe_unused]] constexpr bool kIsQuantized = false;
template <bool kKMajor>
using PanelB = Panel<Operand, kPanelColumns, kBlockK, kKMajor>;
#endif

union Workspace {
  alignas(128) char stages[kStages][sizeof(PanelA<true>) + kPanels * sizeof(PanelB<true>)];
  alignas(32) Sum sums[kWarpsInK][kTileRows][kTileColumns + 8];
};

// Where a warp's sums start in its tile, and which share of k they are of.
struct WarpPart {
  u32 row, column, share;
};

// `right_of` gives each panel's loader, and `claim` is called once, to ask for the next tile. A
// warp that has sums calls `take(sums, part)`, by when the workspace is free.
template <class Left, class RightOf, class Claim, class Take>
__device__ void multiply(Workspace& shared, Left left, RightOf right_of, Conjugated conjugated,
                         const Tile& tile, u32 warp, Claim claim, Take take) {
  using Right = decltype(right_of(0));
  Right rights[2] = {right_of(0), right_of(kPanels - 1)};
  struct Stage {
    typename Left::Target a;
    typename Right::Target b[kPanels];
  }* const stages = reinterpret_cast<Stage*>(shared.stages);

  int k_unloaded = FETCHES_AHEAD ? uniform(tile.k_length) : tile.k_length;
  const auto load = [&](u32 stage, Share share = {}) {
    if (k_unloaded > 0) {
      left.load_next(stages[stage].a, k_unloaded, share);
#pragma unroll
      for (u32 i = 0; i < kPanels; ++i) rights[i].load_next(stages[stage].b[i], k_unloaded, share);
    }
    if (share.index + 1 < share.count) return;
    k_unloaded -= kBlockK;
    commit_copies();
  };
  const auto has_more = [&] { return k_unloaded > -int((kStages - 1) * kBlockK); };
  const auto after = [](u32 stage) { return stage == kStages - 1 ? 0 : stage + 1; };
#pragma unroll 1
  for (u32 stage = 0; stage < kStages - 1; ++stage) load(stage);

  // Claiming early hides the trip to the counter, and claiming late balances the load.
  const bool is_short = uniform(tile.k_length) <= 8 * kBlockK;
  if (warp == 0 && is_short) claim();

  const u32 across = warp % kWarpsAcross * kWarpColumns;
  const u32 panel = across / kPanelColumns, column = across % kPanelColumns;
  const u32 row = warp / kWarpsAcross % kWarpsDown * kWarpRows;
  const u32 share = kWarpsInK > 1 ? warp / (kWarpsAcross * kWarpsDown) : 0;
  const bool has_work = row < tile.rows && column < tile.columns / kPanels;
  MATH<typename Left::Target, typename Right::Target, kWarpRows, kWarpColumns> mine(conjugated);
  constexpr u32 kStepK = kWarpsInK * mine.kStepK, kSteps = kBlockK / kStepK;
  const Place a_corner{row, share * mine.kStepK}, b_corner{column, a_corner.k};

#if FETCHES_AHEAD
  // With few warps to hide it, each fetches its next step's fragments before it multiplies these,
  // and the copies are spread over the steps.
  typename decltype(mine)::Step steps[2];
  const auto fetch = [&](u32 stage, u32 step) {
    mine.fetch(steps[step % 2], stages[stage].a, a_corner, stages[stage].b[panel], b_corner,
               step * kStepK);
  };
  wait_for_copies<kStages - 2>();
  __syncthreads();
  fetch(0, 0);
  const auto run = [&](auto works) {  // a branch within the loop would keep its parts apart
#pragma unroll 1
    for (u32 stage = 0, spent = kStages - 1; has_more();) {
#pragma unroll
      for (u32 step = 0; step < kSteps; ++step) {
        if (step + 1 == kSteps) {
          wait_for_copies<kStages - 2>();
          sync_block();
          spent = stage, stage = after(stage);
        }
        if (works) fetch(stage, (step + 1) % kSteps), mine.add(steps[step % 2]);
        if (step + 1 < kSteps) load(spent, {step, kSteps - 1});
      }
    }
  };
  has_work ? run(true) : run(false);
#else
#pragma unroll 1
  for (u32 stage = 0; has_more(); stage = after(stage)) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    load(stage == 0 ? kStages - 1 : stage - 1);
    if (!has_work) continue;
#pragma unroll
    for (u32 step = 0; step < kSteps; ++step) {
      mine.multiply(stages[stage].a, a_corner, stages[stage].b[panel], b_corner, step * kStepK);
    }
  }
#endif

  if (warp == 0 && !is_short) claim();
  __syncthreads();
  if (has_work) {
#ifdef FORMAT
    mine.scale(right_of(panel), column);
#endif
    take(mine, WarpPart{row, across, share});
  }
}

// The functions below find them in the workspace, after a barrier.
template <class Sums>
__device__ void share_sums(Workspace& shared, const Sums& mine, WarpPart part) {
#pragma unroll
  for (u32 i = 0; i < mine.kLaneRows; ++i) {
#pragma unroll
    for (u32 j = 0; j < mine.kLaneColumns; ++j) {
      shared.sums[part.share][part.row + mine.row(i)][part.column + mine.column(j)] =
          mine.sum(i, j);
    }
  }
}

// Of consecutive columns, with the warps' shares of k added up.
template <u32 kCount>
__device__ Vector<Sum, kCount> sums_at(Workspace& shared, u32 row, u32 column) {
  auto sums = reinterpret_cast<Vector<Sum, kCount>&>(shared.sums[0][row][column]);
#pragma unroll
  for (u32 share = 1; share < kWarpsInK; ++share) {
    sums += reinterpret_cast<Vector<Sum, kCount>&>(shared.sums[share][row][column]);
  }
  return sums;
}

// Calls `write(row, column, sums)` for each run of kCount columns of the tile.
template <u32 kCount, bool kByColumn, class Write>
__device__ void each_run(Workspace& shared, const Tile& tile, Write write) {
  constexpr u32 kSide = kByColumn ? kTileRows : kTileColumns / kCount;
  const u32 along = threadIdx.x % kSide * kCount, rows = tile.rows, columns = tile.columns;
  if (along >= (kByColumn ? rows : columns)) return;
#pragma unroll 4
  for (u32 line = threadIdx.x / kSide; line < (kByColumn ? columns : rows);
       line += kThreads / kSide) {
    const u32 row = kByColumn ? along : line, column = kByColumn ? line : along;
    write(tile.row + row, tile.column + column, sums_at<kCount>(shared, row, column));
  }
}

constexpr u32 kRun = 16 / sizeof(Sum);

// `stored` gives the row of `out` that a row of the product goes to.
template <class Rows>
__device__ __forceinline__ void write_runs(Workspace& shared, const Output& out, const Tile& tile,
                                           Rows stored) {
  const Sum alpha = tile.k_length ? out.alpha.as<Sum>() : 0;  // an empty sum stays zero
  const auto write = [&](u32 row, u32 column, auto sums) {
    write_result<Operand, RESULT>(out, tile.group, stored(row), column, alpha, sums);
  };
  if (out.has_vectors) {
    each_run<kRun, false>(shared, tile, write);
  } else if (out.row_stride == sizeof(RESULT)) {
    each_run<1, true>(shared, tile, write);
  } else {
    each_run<1, false>(shared, tile, write);
  }
}

template <class Rows = InOrder>
__device__ __forceinline__ void write(Workspace& shared, const Output& out, const Tile& tile,
                                      Rows stored = {}) {
  if (out.bias || !out.beta.is_zero<Sum>()) return write_runs(shared, out, tile, stored);
  Output plain = out;  // compiled without the branches that would keep stores from overlapping
  plain.bias = nullptr;
  plain.beta = {};
  write_runs(shared, plain, tile, stored);
}
