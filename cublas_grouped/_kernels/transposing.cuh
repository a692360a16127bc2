// Decodes quantized weights for `a @ b.T`, which is the gradient of a product's rows.
//
// That sums over the weights' columns, and has their k as its own columns. A warp's 16 of those are
// one quarter of each thread's codes, in all four warps that decoders.cuh lays a unit out for. So
// it decodes that quarter as each of them would, and transposes every 8 x 8 block across its lanes.
#pragma once
#include "decoders.cuh"

[[maybe_unused]] constexpr u32 kQuarterK = kUnitK / 4, kQuarterPairs = kPairs / 4;

// Lane 4g + t has columns 2t and 2t + 1 of row g, before and after.
__device__ inline u32 transposed_in_warp(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The word of shared memory that has this byte, shifted down to it.
__device__ inline u32 load_shared_from_byte(u32 address) {
  u32 word;
  load_shared_words<1>(address & ~3, &word);
  return word >> address % 4 * 8;
}

// One `quarter` of a thread's part of a unit, in the places where `Encoded` has the first. The
// words of FP6 cannot be parted so finely, and it gets the half that has the quarter.
template <class Format>
__device__ Encoded<Format> load_quarter(u32 unit, u32 of_scales, u32 thread, u32 quarter) {
  Encoded<Format> encoded = {};
  if constexpr (Format::kIsKMajor) {
    const u32 first = unit + Format::pair_offset(thread, quarter * kQuarterPairs);
#pragma unroll
    for (u32 i = 0; i < kQuarterPairs; ++i) {
      encoded.words[i] = load_shared_half(first + Format::pair_offset(0, i));
    }
  } else if constexpr (Format::kBits == 6) {
#pragma unroll
    for (u32 i = 0; i < 3; ++i) {
      const u32 offset = Format::word_offset(thread, quarter / 2 * 3 + i);
      load_shared_words<1>(unit + offset, encoded.words + i);
    }
  } else {
    constexpr u32 kWords = Format::kBits / 4;
    load_shared_words<kWords>(unit + Format::word_offset(thread, quarter * kWords), encoded.words);
  }

  const u32 column = pair_column(thread, 0), k = quarter * kQuarterK;
  const u32 scales = of_scales + Format::scale_offset(column, k);
  if constexpr (sizeof(typename Format::Scale) == 1) {
    encoded.scales[0] = load_shared_from_byte(scales);
  } else if constexpr (Format::kScaleWords > 0) {
    load_shared_words<Format::kScaleColumns == 1 ? 2 : 1>(scales, encoded.scales.values);
  }
  if constexpr (Format::kHasZeros) {
    encoded.zeros = load_shared_from_byte(unit + Format::zero_offset(column, k));
  }
  return encoded;
}

// What `QuantizedWeights::scale_of_sums` gives, from a slice's header in shared memory.
template <class Format>
__device__ float load_column_scale(u32 header, u32 column) {
  u32 words[2];
  if constexpr (Format::kHasFactors) {
    load_shared_words<2>(header + column * sizeof(words), words);
    const float divisor = __uint_as_float(words[1]);  // or zero, in a slice that does not exist
    return __fdividef(__uint_as_float(words[0]), divisor ? divisor : 1) * (1 << Format::kBiasLeft);
  } else {
    load_shared_words<1>(header + Format::scale_offset(column, 0), words);
    return __uint_as_float(words[0]);
  }
}

// Multiplies a pair by the `which`th of two float32 scales, which float16 may not have room for.
template <class T>
__device__ u32 times_column_scale(u32 values, const float (&scales)[2], u32 which) {
  if constexpr (kSame<T, bfloat16>) return times_float32<T>(values, scales[0], scales[1], which);
  return pack<T>(unpack<T>(values, 0) * scales[which], unpack<T>(values, 1) * scales[which]);
}

// Consecutive units of a slice in shared memory, and after them all that they need of its header.
template <class Format, u32 kUnits>
struct TransposedRun {
  static constexpr u32 kSteps = kUnits * Format::kUnitBytes;  // where that part starts
  static constexpr u32 kHeaderBytes = kUnits * Format::kHeaderStep + Format::kHeaderBytes;
  static constexpr u32 kBytes = round_up(kSteps + kHeaderBytes, 64);

  u32 address;

  // Gives the thread what `UnitRun` would, had the unit been transposed.
  template <class T>
  __device__ void decode_unit(u32 index, u32 thread, u32 (&pairs)[kPairs]) const {
    const u32 unit = address + index * Format::kUnitBytes, header = address + kSteps;
    const u32 scales = Format::kHeaderStep ? header + index * Format::kHeaderStep : unit;
    const u32 quarter = thread / kWarp;
#pragma unroll
    for (u32 warp = 0; warp < 4; ++warp) {
      const u32 source = warp * kWarp + thread % kWarp;
      u32 decoded[kPairs];
      decode<T>(load_quarter<Format>(unit, scales, source, quarter), decoded);

      // A scale that holds for a whole column now lies along the sum, and cannot wait for its end.
      float of_columns[2];
      if constexpr (QuantizedWeights<Format>::kScalesSums) {
        of_columns[0] = load_column_scale<Format>(header, pair_column(source, 0));
        of_columns[1] = load_column_scale<Format>(header, pair_column(source, 1));
      }
#pragma unroll
      for (u32 i = 0; i < kQuarterPairs; ++i) {
        u32 values = Format::kBits == 6 && quarter % 2 ? decoded[kQuarterPairs + i] : decoded[i];
        if constexpr (QuantizedWeights<Format>::kScalesSums) {
          values = times_column_scale<T>(values, of_columns, i % 2);
        }
        pairs[warp * kQuarterPairs + i % 2 * 2 + i / 2] = transposed_in_warp(values);
      }
    }
  }
};
