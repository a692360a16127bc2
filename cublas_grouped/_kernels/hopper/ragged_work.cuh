// What the `Work` of every ragged kernel has. All tiles share two operands, and the sizes say where
// they lie.
#pragma once
#include "bad_sizes.cuh"
#include "formats.cuh"
#include "hopper/low_rank.cuh"
#include "hopper/roles.cuh"
#include "problem.cuh"

// Dense weights are not fetched early.
__device__ inline void prefetch_start(const TensorMap&, const Tile&) {}

// By a warp. Asks L2 for the start of each of the tile's slices. More of them gains nothing.
template <class Format>
__device__ void prefetch_start(const QuantizedWeights<Format>& b, const Tile& tile) {
  constexpr u32 kMostBytes = 16 * 1024;
  const u32 column = lane_id() * kUnitColumns;
  if (kIsTransposed || tile.k_length == 0 || column >= tile.columns) return;
  prefetch_to_l2(b.header(tile.group, tile.column + column), min(b.slice_bytes(), u64(kMostBytes)));
}

template <class Form, class Weights>
struct RaggedWork {
  template <class Layout>
  using StageOf = Stage<Operand, Layout, Form::kRaggedK>;
  using Storage = typename TileScheduler<Form>::Storage;

  const TensorMap& a;
  const Weights& b;
  const Problem& problem;

  __device__ TileScheduler<Form> scheduler(Storage& storage, u32 worker, u32 workers) const {
    const bool is_early = has_settled_sizes();
    return {storage, problem.sizes, problem.tiling, problem.counters, worker, workers, is_early};
  }

  __device__ Gatherer<Form::kRaggedK> gatherer(const Tile& tile, u32 warp) const {
    return {problem.tokens, tile, warp};
  }

  __device__ void check_sizes() const { report_bad_sizes(problem.sizes); }
  __device__ bool has_settled_sizes() const { return problem.tiling.has_settled_sizes; }
  __device__ void prefetch_weights(const Tile& tile) const { prefetch_start(b, tile); }
  __device__ InOrder columns() const { return {}; }  // which of b's each of a tile's stands for
  __device__ u32 row_step() const { return problem.tiling.row_step; }
  __device__ const Output& out(const Tile&) const { return problem.out; }
  __device__ const Problem& epilogue_arguments() const { return problem; }

  __device__ Sources<Weights> sources(const Tile& tile) const {
    return {a, b, Form::kRowsByGroup ? u32(tile.group) : 0, u32(tile.group)};
  }
};
