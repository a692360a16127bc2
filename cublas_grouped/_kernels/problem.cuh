// What each GEMM kernel is told besides its operands, and how sums become results.
#pragma once
#include "scheduler.cuh"
#include "types.cuh"

// Strides are in bytes. Those of an axis that an array lacks are zero.
struct Output {
  char* data;
  const char* bias;  // null if there is none
  double alpha, beta;
  i64 group_stride, row_stride, column_stride;
  i64 bias_group_stride, bias_column_stride;
  u32 bias_has_result_type;  // and otherwise the operands'
  u32 has_vectors;           // rows consist of aligned runs of four elements

  __device__ char* at(int group, u32 row, u32 column) const {
    return data + group * group_stride + row * row_stride + column * column_stride;
  }

  __device__ const char* bias_at(int group, u32 column) const {
    return bias + group * bias_group_stride + column * bias_column_stride;
  }
};

// Mirrored in _backends/own_launch.py. In each part, what changes between calls comes first.
struct Problem {
  TileCounters* counters;
  Output out;
  Output partials;  // with slots for groups
  Tiling tiling;
  GroupSizes sizes;
};

// Writes `alpha * sums + beta * out + bias` to consecutive columns.
template <class Operand, class Result, class Sum, u32 kCount>
__device__ void write_result(const Output& out, int group, u32 row, u32 column, Sum alpha,
                             Vector<Sum, kCount> sums) {
  auto& target = *reinterpret_cast<Vector<Result, kCount>*>(out.at(group, row, column));
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) sums[i] *= alpha;
  if (out.bias && group >= 0) {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      const char* bias = out.bias_at(group, column + i);
      sums[i] += out.bias_has_result_type ? Sum(*reinterpret_cast<const Result*>(bias))
                                          : Sum(*reinterpret_cast<const Operand*>(bias));
    }
  }
  Vector<Result, kCount> results;
  if (const Sum beta = out.beta; beta != 0) {
    results = target;
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) sums[i] += beta * Sum(results[i]);
  }
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) results[i] = Result(sums[i]);
  target = results;
}
