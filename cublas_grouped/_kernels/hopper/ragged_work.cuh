// What the `Work` of every ragged kernel has. All tiles share two operands, and the sizes say where
// they lie.
#pragma once
#include "bad_sizes.cuh"
#include "hopper/low_rank.cuh"
#include "hopper/roles.cuh"
#include "problem.cuh"

template <class Form, class Weights>
struct RaggedWork {
  template <class Layout>
  using StageOf = Stage<Operand, Layout, Form::kRaggedK>;
  using Storage = typename TileScheduler<Form>::Storage;

  const TensorMap& a;
  const Weights& b;
  const Problem& problem;

  __device__ TileScheduler<Form> scheduler(Storage& storage, u32 worker, u32 workers) const {
    return {storage, problem.sizes, problem.tiling, problem.counters, worker, workers};
  }

  __device__ Gatherer<Form::kRaggedK> gatherer(const Tile& tile, u32 warp) const {
    return {problem.tokens, tile, warp};
  }

  __device__ void check_sizes() const { report_bad_sizes(problem.sizes); }
  __device__ InOrder columns() const { return {}; }  // which of b's each of a tile's stands for
  __device__ u32 row_step() const { return problem.tiling.row_step; }
  __device__ const Output& out(const Tile&) const { return problem.out; }
  __device__ const Problem& epilogue_arguments() const { return problem; }

  __device__ Sources<Weights> sources(const Tile& tile) const {
    return {a, b, Form::kRowsByGroup ? u32(tile.group) : 0, u32(tile.group)};
  }
};
