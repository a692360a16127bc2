// The arrays of a product, and how sums become results. Mirrored in structs.py.
//
// Strides are in bytes. Those of an axis that an array lacks are zero.
#pragma once
#include "stacks.cuh"
#include "types.cuh"

// An operand has k and an outer axis: the rows of a, or the columns of b.
struct Matrices {
  const char* data;
  i64 group_stride, outer_stride, k_stride;
};

struct DenseWeights : Matrices {
  const char* second;  // see stacks.cuh
};

// Which arrays stand for their complex conjugates.
struct Conjugated {
  bool a, b, out, bias;
};

struct Output {
  char* data;
  const char* bias;  // null if there is none
  Scalar alpha, beta;
  i64 group_stride, row_stride, column_stride;
  i64 bias_group_stride, bias_column_stride;
  u16 bias_has_result_type;  // and otherwise the operands'
  u16 has_vectors;           // it suits the kernel's widest stores
  Conjugated conjugated;

  __device__ char* at(int group, u32 row, u32 column) const {
    return data + group * group_stride + row * row_stride + column * column_stride;
  }

  __device__ const char* bias_at(int group, u32 column) const {
    return bias + group * bias_group_stride + column * bias_column_stride;
  }
};

// Where a row or a column is stored, for a kernel that loads them as they are.
struct InOrder {
  __device__ u32 operator()(u32 index) const { return index; }
};

// `alpha * sums + bias`, for consecutive columns.
template <class Operand, class Result, class Sum, u32 kCount>
__device__ Vector<Sum, kCount> affine(const Output& out, int group, u32 column, Sum alpha,
                                      Vector<Sum, kCount> sums) {
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) sums[i] = rounded_product(alpha, sums[i]);
  if (out.bias && group >= 0) {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      const char* at = out.bias_at(group, column + i);
      const Sum bias = out.bias_has_result_type ? Sum(*reinterpret_cast<const Result*>(at))
                                                : Sum(*reinterpret_cast<const Operand*>(at));
      sums[i] += conjugate_if(out.conjugated.bias, bias);
    }
  }
  return sums;
}

template <class Sum, class Result>
__device__ Sum plus_old(Sum sum, const Scalar& beta, Result old, bool conjugated) {
  sum += beta.as<Sum>() * conjugate_if(conjugated, Sum(old));
  return sum;
}

// Writes `alpha * sums + beta * out + bias` to consecutive columns.
template <class Operand, class Result, class Sum, u32 kCount>
__device__ void write_result(const Output& out, int group, u32 row, u32 column, Sum alpha,
                             Vector<Sum, kCount> sums) {
  auto& target = *reinterpret_cast<Vector<Result, kCount>*>(out.at(group, row, column));
  sums = affine<Operand, Result>(out, group, column, alpha, sums);
  Vector<Result, kCount> results;
  if (!out.beta.is_zero<Sum>()) {
    results = target;
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      sums[i] = plus_old(sums[i], out.beta, results[i], out.conjugated.out);
    }
  }
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) results[i] = Result(conjugate_if(out.conjugated.out, sums[i]));
  target = results;
}
