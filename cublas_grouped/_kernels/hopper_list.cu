// A list of products on Hopper. Each pair has two tensor maps, which end the list's table.
//
// Defined by the build: what roles.cuh needs.
#include "hopper/roles.cuh"
#include "list.cuh"

constexpr u32 kRowStep = 32;

struct ListWork {
  template <class Layout>
  using StageOf = Stage<Operand, Layout, false>;
  using Storage = JobProgress;

  const List& list;
  const Output unknown = {};  // a tile's own is read only in `finish`

  __device__ ListScheduler<kTileRows, kRowStep> scheduler(Storage& progress, u32 worker,
                                                          u32 workers) const {
    return {list, progress, worker, workers};
  }

  __device__ void check_sizes() const {}  // the host has
  __device__ bool has_settled_sizes() const { return false; }
  __device__ void prefetch_weights(const Tile&) const {}
  __device__ u32 row_step() const { return kRowStep; }
  __device__ const Output& out(const Tile&) const { return unknown; }
  __device__ const Output& epilogue_arguments() const { return unknown; }

  // The producer calls this some stages before the consumers start on the tile.
  __device__ Sources<TensorMap> sources(const Tile& tile) const {
    const auto* maps =
        reinterpret_cast<const TensorMap*>(list.table() + list.maps) + 2 * tile.group;
    if (list.uploaded) {
      constexpr u32 kFirst = 2 * sizeof(Matrices) / sizeof(i64);
#pragma unroll
      for (u32 number = kFirst; number < kFirst + sizeof(Output) / sizeof(i64); ++number) {
        const Column column = list.column(number);
        const i64* word = list.stored(column, tile.group);
        if (column.is_stored()) prefetch(reinterpret_cast<const char*>(word));
      }
      acquire(maps[0]);
      acquire(maps[1]);
    }
    return {maps[0], maps[1], 0, 0};
  }

  // The bias is loaded only now: with each tile's own strides, no register is left to hold it.
  __device__ void finish(const Tile& tile, const Slice& slice, Accumulator& sum, const TileAffine&,
                         Epilogue& epilogue) const {
    using Result = Epilogue::Result;
    const Output to = list.pair(tile.group).out;
    const bool suits = sizeof(Result) == 2 && to.has_vectors && to.beta.real == 0;
    TileAffine(to, 0, slice).apply(sum, tile.k_length > 0);
    if (!suits) write_directly<Result>(to, to.beta.real, sum, 0, slice);
    if (sizeof(Result) == 2) epilogue.take(sum, to, 0, suits ? slice : Slice{});
  }
};

extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, kBlocksEach)
    hopper_list(const __grid_constant__ List list) {
  run(ListWork{list});
}
