// Ragged products on Ampere and later.
//
// Persistent, with several blocks on a multiprocessor, which hide each other's starts and ends.
// Warp 0 also runs the scheduler.
//
// Defined by the build: FORM (from tiles.cuh), how each operand lies and is loaded, and what
// block_tile.cuh needs. With a FUNCTION, `out` takes the activated sums. Otherwise, with a GATHERED
// `a`, each row's result goes to where the row came from.
#include "bad_sizes.cuh"
#include "launch.cuh"
#include "portable/activating_epilogue.cuh"
#include "portable/direct_epilogue.cuh"

using Form = FORM<kTileRows>;
constexpr bool kGathers = kGathered == Gathered::a;
using LoaderA = PanelLoader<PanelA<A_K_MAJOR>, A_LOAD_BYTES, A_LOAD_BYTES, kThreads, kGathers>;
#ifdef FORMAT
using Right = QuantizedWeights<FORMAT>;
using LoaderB = UnitLoader<PanelB<true>, kThreads>;
#else
using Right = DenseWeights;
using LoaderB = PanelLoader<PanelB<B_K_MAJOR>, B_LOAD_BYTES, B_LOAD_BYTES, kThreads>;
#endif
using Direct = DirectEpilogue<RESULT>;
constexpr bool kMayBeDirect = Direct::kSuitsTile && !kActivates;

struct Shared {
  Workspace workspace;
  Tile tile;
  u32 rows[kGathers ? kTileRows : 1];
  TileScheduler<Form>::Storage scheduler;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The row of `out` that each row of the tile's product goes to.
__device__ inline auto stored_rows(const Shared& shared) {
  const u32 first = shared.tile.row;
  return [&, first](u32 row) { return kGathers ? shared.rows[row - first] : row; };
}

// By each warp that has sums. Unless the tile `is_direct`, they are left for `finish_tile`.
template <class Sums>
__device__ void take_sums(Shared& shared, const Output& out, const Sums& sums, WarpPart part,
                          bool is_direct) {
  if constexpr (kMayBeDirect) {
    if (is_direct) return Direct::write(sums, part, out, shared.tile, stored_rows(shared));
  }
  share_sums(shared.workspace, sums, part);
}

template <class T>
__device__ void finish_tile(Shared& shared, const Problem& problem) {
  const Tile tile = shared.tile;
  __syncthreads();
  if constexpr (kActivates && sizeof(T) <= 4) {
    write_activated<T>(shared.workspace, problem, tile);
  } else if (Form::kRaggedK && tile.partial >= 0) {
    each_run<kRun, false>(shared.workspace, tile, [&](u32 row, u32 column, auto sums) {
      *reinterpret_cast<decltype(sums)*>(problem.partials.at(tile.partial, row, column)) = sums;
    });
  } else {
    write(shared.workspace, problem.out, tile, stored_rows(shared));
  }
}

// The block's share of them.
__device__ inline void fetch_early(const char* data, u32 bytes) {
  const u32 share = round_up(ceil_div(bytes, gridDim.x), 128), start = blockIdx.x * share;
  if (start < bytes) prefetch_to_l2(data + start, min(share, bytes - start));
}

// By one warp. A small product would wait longer for the scheduler than for its operands. So each
// segment has blocks for all the rows that it might have, and those that get none leave.
__device__ inline Tile own_tile(SegmentWindow& window, const GroupSizes& sizes,
                                const Tiling& tiling) {
  const u32 part = blockIdx.x / tiling.column_tiles, row = part / sizes.segments() * kTileRows;
  const u32 column = blockIdx.x % tiling.column_tiles * kTileColumns;
  window.load(sizes, 0);
  const auto [group, start, length] = window.segment(sizes, 0, part % sizes.segments());
  const u32 rows = row < length ? min(length - row, kTileRows) : 0;
  const u32 columns = min(tiling.columns - column, kTileColumns);
  return {group, start + row, rows, column, 0, group < 0 ? 0 : tiling.k, -1, columns};
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    portable_gemm(const __grid_constant__ Matrices a, const __grid_constant__ Right b,
                  const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const u32 warp = uniform(threadIdx.x / kWarp);
  const bool has_own = FEW_GROUPS && problem.tiling.has_block_for_each;
  TileScheduler<Form> scheduler(shared.scheduler, problem.sizes, problem.tiling,
                                has_own ? nullptr : problem.counters, blockIdx.x, gridDim.x);
  const bool may_be_direct =
      kMayBeDirect && uniform(Direct::takes(problem.out, problem.tiling.columns));
  if (threadIdx.x == kThreads - 1) fetch_early(b.data, problem.tiling.early_bytes);
  wait_for_earlier_grids();
  let_next_grid_start();
  // This warp would be idle until warp 0 has found the first tile.
  if (blockIdx.x == gridDim.x - 1 && warp == kThreads / kWarp - 1) report_bad_sizes(problem.sizes);

  while (true) {
    Tile next{};
    if (warp == 0) {
      next = has_own ? own_tile(shared.scheduler.window, problem.sizes, problem.tiling)
                     : scheduler.claimed_tile();
    }
    __syncthreads();
    if (threadIdx.x == 0) shared.tile = next;
    __syncthreads();
    const Tile tile = shared.tile;
    if (uniform(tile.rows) == 0) break;
    if constexpr (kGathers) {
      const u32* order = problem.tokens.order + tile.row;
      if (threadIdx.x < kTileRows) {
        shared.rows[threadIdx.x] = problem.tokens.of_slot(order[min(threadIdx.x, tile.rows - 1)]);
      }
      __syncthreads();
    }

    const bool is_direct = may_be_direct && (!Form::kRaggedK || uniform(tile.partial < 0));
    const auto right = [&](u32 panel) {
      const u32 half = problem.tiling.columns / 2, first = tile.column / kPanels + panel * half;
      LoaderB loader(b, B_LOAD_BYTES, tile.group, first, tile.columns / kPanels, tile.k_start);
#ifndef FORMAT
      if (kHasTwoStacks && panel) loader.move_by(b.second - (b.data + half * b.outer_stride));
#endif
      return loader;
    };
    multiply(
        shared.workspace,
        LoaderA(a, A_LOAD_BYTES, tile.group, tile.row, tile.rows, tile.k_start, shared.rows), right,
        problem.out.conjugated, tile, warp, [&] { scheduler.claim(); },
        [&](auto& sums, WarpPart part) { take_sums(shared, problem.out, sums, part, is_direct); });
    if (!is_direct) finish_tile<Operand>(shared, problem);
    if (has_own) break;
  }
  if (warp == 0) scheduler.finish();
}
