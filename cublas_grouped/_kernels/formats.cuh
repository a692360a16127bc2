// The formats of quantized weights, and where they lie in memory. Mirrored in _quant/formats.py.
//
// A group's matrix is cut into slices of 64 columns, and a slice into units of 64 along k. A slice
// is a header and then its units, end to end, so any run of them is one copy. A unit has 32 codes
// for each thread of a warpgroup, which are the thread's part of wgmma's first operand, and then
// its scales. `Cores` alone orders its codes otherwise, and some scales lie in the header. Codes
// past the matrix's edge are zero.
#pragma once
#include "stacks.cuh"
#include "types.cuh"

[[maybe_unused]] constexpr u32 kUnitColumns = 64, kUnitK = 64, kUnitThreads = 128;
#ifndef TRANSPOSED
#define TRANSPOSED 0  // the product is `a @ b.T`: see transposing.cuh
#endif
[[maybe_unused]] constexpr bool kIsTransposed = TRANSPOSED;
[[maybe_unused]] constexpr u32 kPairs = 16;  // of codes in a thread, which are neighbours along k

__device__ inline u32 pair_column(u32 thread, u32 pair) {
  return thread / kWarp * 16 + thread % kWarp / 4 + pair % 2 * 8;
}

__device__ inline u32 pair_k(u32 thread, u32 pair) { return pair / 2 * 8 + thread % 4 * 2; }

// A thread's scales lie together, and those of its two columns in turn. It has `count` for each.
__device__ inline u32 scale_index(u32 column, u32 k, u32 count) {
  return ((column / 16 * 8 + column % 8) * count + k / (kUnitK / count)) * 2 + column / 8 % 2;
}

template <u32 kWidth>
struct Packing {
  static constexpr u32 kBits = kWidth, kCodeBytes = kUnitColumns * kUnitK * kBits / 8;
  static constexpr u32 kHeaderStep = 0;  // bytes that each unit has in the header
  static constexpr bool kHasZeros = false, kHasFactors = false, kIsKMajor = false;

  // A thread has kBits words, in vectors that lie beside those of its neighbours.
  static constexpr u32 kVectorWords = kBits % 4 ? 2 : 4;
  using Words = Vector<u32, kVectorWords>;

  __device__ static u32 word_offset(u32 thread, u32 word) {
    return (word / kVectorWords * kUnitThreads + thread) * sizeof(Words) + word % kVectorWords * 4;
  }
};

// A code is a sign, an exponent and a mantissa. It has subnormals, and no infinity.
template <u32 kExponent, u32 kMantissa>
struct Codes : Packing<1 + kExponent + kMantissa> {
  static constexpr bool kAreIntegers = false;
  static constexpr u32 kMantissaBits = kMantissa;
  static constexpr int kBias = (1 << kExponent - 1) - 1;
  static constexpr u32 kLargestCode =
      (1 << kExponent + kMantissa) - 1 - (kExponent == 4);  // or NaN
};

// A code is a count from its zero point, which is the middle one unless the format stores another.
template <u32 kWidth>
struct IntegerCodes : Packing<kWidth> {
  static constexpr bool kAreIntegers = true;
  static constexpr u32 kMiddle = 1 << kWidth - 1, kLargestCode = 2 * kMiddle - 1;
};

// e4m3 as wgmma reads it from shared memory: in cores of 8 columns, each with 16 codes along k.
struct Cores : Codes<4, 3> {
  static constexpr bool kIsKMajor = true;

  __device__ static u32 pair_offset(u32 thread, u32 pair) {
    const u32 column = pair_column(thread, pair), k = pair_k(thread, pair);
    return (column / 8 * kUnitK / 16 + k / 16) * 128 + column % 8 * 16 + k % 16;
  }
};

constexpr u32 kAllK = 1u << 31;

// A scale covers kScaleColumns by kScaleK weights. `scale_offset` takes a place within the unit,
// and counts from where `QuantizedWeights::scales` says. A thread reads kScaleWords there.

constexpr u32 kBlockScaleBytes = 16;  // for each unit: a float, and zeros up to the least copy

// Its scales lie in the header, so that its units start on 64-byte boundaries. Copies from any
// others slow FP8 arithmetic by a fifth.
struct fp8_e4m3_blocks : Cores {
  using Scale = float;
  static constexpr u32 kScaleColumns = 128, kScaleK = 128, kScaleWords = 1;
  static constexpr u32 kHeaderBytes = 0, kHeaderStep = kBlockScaleBytes, kUnitBytes = kCodeBytes;

  __device__ static u32 scale_offset(u32, u32) { return 0; }
};

struct fp6_e3m2 : Codes<3, 2> {
  using Scale = float;
  static constexpr u32 kScaleColumns = 1, kScaleK = kAllK, kScaleWords = 0;
  static constexpr u32 kHeaderBytes = kUnitColumns * 4, kUnitBytes = kCodeBytes;

  __device__ static u32 scale_offset(u32 column, u32) { return column * 4; }
};

// 2^(bits - 127)
struct PowerOfTwo {
  u8 bits;

  PowerOfTwo() = default;
  __device__ explicit PowerOfTwo(float value) : bits(__float_as_uint(value) >> 23) {}
  __device__ operator float() const { return __uint_as_float(max(bits << 23, 1 << 22)); }
};

struct mxfp4 : Codes<2, 1> {
  using Scale = PowerOfTwo;
  static constexpr u32 kScaleColumns = 1, kScaleK = 32, kScaleWords = 1;
  static constexpr u32 kHeaderBytes = 0, kUnitBytes = kCodeBytes + 128;

  // A thread's four are one word.
  __device__ static u32 scale_offset(u32 column, u32 k) {
    return kCodeBytes + (column / 16 * 8 + column % 8) * 4 + column / 8 % 2 * 2 + k / kScaleK;
  }
};

// The same weights, where every scale is known to be below 2, as nearly all of a model's are.
struct mxfp4_below_2 : mxfp4 {};

// Each column has its own scales. One that covers several units is repeated in each.
template <class Elements, u32 kK, bool kZeros = false>
struct ByColumn : Elements {
  using Scale = float;
  static constexpr bool kHasZeros = kZeros;
  static constexpr u32 kScaleColumns = 1, kScaleK = kK, kScales = kUnitK / kK,
                       kScaleWords = 2 * kScales;
  static constexpr u32 kZerosStart = Elements::kCodeBytes + kUnitColumns * kScales * 4;
  static constexpr u32 kHeaderBytes = 0, kUnitBytes = kZerosStart + kZeros * kUnitColumns * kScales;

  __device__ static u32 scale_offset(u32 column, u32 k) {
    return Elements::kCodeBytes + scale_index(column, k, kScales) * 4;
  }
  __device__ static u32 zero_offset(u32 column, u32 k) {
    return kZerosStart + scale_index(column, k, kScales);
  }
};

using fp8_e4m3_32 = ByColumn<Codes<4, 3>, 32>;
using fp8_e4m3_64 = ByColumn<Codes<4, 3>, 64>;
using fp8_e4m3_columns = ByColumn<Cores, 64>;  // whose scales are the same in every unit
using int8_32 = ByColumn<IntegerCodes<8>, 32>;
using int8_64 = ByColumn<IntegerCodes<8>, 64>;
using int4_32 = ByColumn<IntegerCodes<4>, 32>;
using int4_64 = ByColumn<IntegerCodes<4>, 64>;
using int8_32_zeros = ByColumn<IntegerCodes<8>, 32, true>;
using int8_64_zeros = ByColumn<IntegerCodes<8>, 64, true>;
using int4_32_zeros = ByColumn<IntegerCodes<4>, 32, true>;
using int4_64_zeros = ByColumn<IntegerCodes<4>, 64, true>;

// It is made only of values that it holds.
struct E4M3 {
  u8 bits;

  E4M3() = default;
  __device__ explicit E4M3(float value) {
    const u32 placed = __float_as_uint(value * 0x1p-120f);
    bits = placed >> 24 & 0x80 | placed >> 20 & 0x7f;
  }
  __device__ operator float() const {
    return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120f;
  }
};

// The header has two factors for each column, which its scales are multiplied and then divided by.
// Checkpoints have one or the other, and a reciprocal would round differently.
struct nvfp4 : Codes<2, 1> {
  using Scale = E4M3;
  static constexpr bool kHasFactors = true;
  static constexpr u32 kScaleColumns = 1, kScaleK = 16, kScaleWords = 2;
  static constexpr u32 kBiasLeft = 8;  // the decoder's weights are 2^8 times too small
  static constexpr u32 kHeaderBytes = kUnitColumns * 8, kUnitBytes = kCodeBytes + 256;

  __device__ static u32 scale_offset(u32 column, u32 k) {
    return kCodeBytes + scale_index(column, k, 4);
  }
};

template <class Format>
struct QuantizedWeights {
  static constexpr bool kScalesSums = Format::kHasFactors || Format::kScaleK == kAllK;

  char* data;
  u32 slices, units;  // in a group of one stack, and in a slice
  char* second;       // see stacks.cuh

  // One with steps always has padding, by which _quant/first_leaf.py tells it from an old one.
  __device__ u32 header_bytes() const {
    return Format::kHeaderStep ? round_up(units * Format::kHeaderStep + 1, 64)
                               : Format::kHeaderBytes;
  }

  __device__ u64 slice_bytes() const { return header_bytes() + u64(units) * Format::kUnitBytes; }

  __device__ char* header(u32 group, u32 column) const {
    const u32 slice = column / kUnitColumns;
    const bool is_second = kHasTwoStacks && slice >= slices;
    const u64 index = u64(group) * slices + (is_second ? slice - slices : slice);
    return (is_second ? second : data) + index * slice_bytes();
  }

  __device__ float* factors(u32 group, u32 column) const {
    return reinterpret_cast<float*>(header(group, column)) + column % kUnitColumns * 2;
  }

  // What a column's sums have yet to be multiplied by, if it `kScalesSums`.
  __device__ float scale_of_sums(u32 group, u32 column) const {
    if constexpr (Format::kHasFactors) {
      return factors(group, column)[0] / factors(group, column)[1] * (1 << Format::kBiasLeft);
    } else {
      const char* scale = scales(group, column, 0) + Format::scale_offset(column % kUnitColumns, 0);
      return *reinterpret_cast<const float*>(scale);
    }
  }

  __device__ char* unit(u32 group, u32 column, u32 k) const {
    return header(group, column) + header_bytes() + u64(k / kUnitK) * Format::kUnitBytes;
  }

  __device__ char* scales(u32 group, u32 column, u32 k) const {
    if (!Format::kHeaderStep && Format::kScaleK != kAllK) return unit(group, column, k);
    return header(group, column) + k / kUnitK * Format::kHeaderStep;
  }
};
