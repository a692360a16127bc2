// A list of products on Ampere and later.
//
// It runs like portable_gemm.cu, but each tile brings its pair along, and picks its loops for that
// pair's layout and alignment. So an odd pair slows only its own tiles.
//
// Defined by the build: LAYOUTS (for with_layout), HAS_PARTIALS, and what block_tile.cuh needs.
#include "launch.cuh"
#include "list.cuh"
#include "portable/block_tile.cuh"

struct Shared {
  Workspace workspace;
  Tile tile;
  Pair pair;
  JobProgress progress;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// With the widest loads that the operand allows, whose outer axis is `outer` long.
template <class Panel>
__device__ auto loader(const Matrices& matrices, u32 outer, u32 k, u32 first, u32 extent,
                       u32 k_start) {
  constexpr u32 kSize = sizeof(Operand);
  const i64 step = Panel::kKMajor ? matrices.k_stride : matrices.outer_stride;
  const i64 pitch = Panel::kKMajor ? matrices.outer_stride : matrices.k_stride;
  const u32 bits = u64(matrices.data) | pitch | (Panel::kKMajor ? k : outer) * kSize;
  const u32 bytes = step != kSize ? kSize : bits % 16 == 0 ? 16 : bits % 4 ? kSize : max(kSize, 4u);
  return PanelLoader<Panel, 16, kSize, kThreads>(matrices, uniform(bytes), 0, first, extent,
                                                 k_start);
}

__device__ __forceinline__ void finish_tile(Shared& shared, const List& list) {
  const Pair& pair = shared.pair;
  const Tile tile = shared.tile;
  if (HAS_PARTIALS && tile.partial >= 0) {
    const u32 columns = pair.columns;
    Sum* const slot = reinterpret_cast<Sum*>(list.partials) + pair.partials +
                      u64(tile.partial) * u32(pair.rows) * columns;
    return each_run<1, false>(shared.workspace, tile, [&](u32 row, u32 column, auto sums) {
      slot[row * columns + column] = sums[0];
    });
  }
  Output out = pair.out;
  const u32 row_starts = u64(out.data) | out.row_stride;
  out.has_vectors = row_starts % (kRun * sizeof(RESULT)) == 0 && u32(pair.columns) % kRun == 0 &&
                    out.column_stride == sizeof(RESULT);
  write(shared.workspace, out, tile);
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    portable_list(const __grid_constant__ List list) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Pair& pair = shared.pair;
  const u32 warp = uniform(threadIdx.x / kWarp);
  const bool is_mover = threadIdx.x < kPairWords;
  ListScheduler<kTileRows, kTileRows, HAS_PARTIALS> scheduler(list, shared.progress, blockIdx.x,
                                                              gridDim.x);

  while (true) {
    i64 word = 0;
    const Tile next = warp == 0 ? scheduler.claimed_tile(word) : Tile{};
    wait_for_earlier_grids();
    let_next_grid_start();
    __syncthreads();
    if (threadIdx.x == 0) shared.tile = next;
    if (is_mover) reinterpret_cast<i64*>(&shared.pair)[threadIdx.x] = word;
    __syncthreads();
    const Tile tile = shared.tile;
    if (uniform(tile.rows) == 0) break;
    const bool is_above_diagonal = tile.column >= tile.row + tile.rows;
    if (HAS_PARTIALS && uniform(is_above_diagonal && pair.is_mirrored())) {
      if (warp == 0) scheduler.claim();
      continue;
    }

    with_layout<LAYOUTS>(uniform(tile.layout), [&](auto layout) {
      using A = PanelA<layout.kAKMajor>;
      using B = PanelB<layout.kBKMajor>;
      const u32 k_start = HAS_PARTIALS ? tile.k_start : 0;
      const auto right = [&](u32) {
        return loader<B>(pair.b, pair.columns, pair.k, tile.column, tile.columns, k_start);
      };
      multiply(
          shared.workspace, loader<A>(pair.a, pair.rows, pair.k, tile.row, tile.rows, k_start),
          right, pair.out.conjugated, tile, warp, [&] { scheduler.claim(); },
          [&](auto& sums, WarpPart part) { share_sums(shared.workspace, sums, part); });
    });
    __syncthreads();
    finish_tile(shared, list);
  }
  if (warp == 0) scheduler.finish();
}
