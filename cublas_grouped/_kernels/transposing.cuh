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

// The scales of a thread's two columns, in the form that `T` is multiplied by. float16 may not have
// room for them, and takes them in float32.
template <class T>
struct ColumnScales {
  u32 words[2];

  template <class Format>
  __device__ static ColumnScales load(u32 header, u32 thread) {
    const float first = load_column_scale<Format>(header, pair_column(thread, 0));
    const float second = load_column_scale<Format>(header, pair_column(thread, 1));
    if constexpr (kSame<T, float16>) return {{__float_as_uint(first), __float_as_uint(second)}};
    const auto [high, rest] = SplitScales<T>::of(first, second);
    return {{high, rest}};
  }

  // Those that the `lane`th of this thread's four neighbouring lanes has.
  __device__ ColumnScales of_neighbour(u32 lane) const {
    return {{__shfl_sync(~0u, words[0], lane, 4), __shfl_sync(~0u, words[1], lane, 4)}};
  }

  __device__ u32 times(u32 values, u32 which) const {
    if constexpr (kSame<T, bfloat16>)
      return SplitScales<T>{words[0], words[1]}.times(values, which);
    const float scale = __uint_as_float(words[which]);
    return pack<T>(unpack<T>(values, 0) * scale, unpack<T>(values, 1) * scale);
  }
};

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

    // A scale that holds for a whole column now lies along the sum, and cannot wait for its end.
    // Four neighbouring lanes have the same columns, so each prepares those of one warp.
    constexpr bool kScalesColumns = QuantizedWeights<Format>::kScalesSums;
    ColumnScales<T> prepared;
    if constexpr (kScalesColumns) {
      prepared =
          ColumnScales<T>::template load<Format>(header, thread % 4 * kWarp + thread % kWarp);
    }
#pragma unroll
    for (u32 warp = 0; warp < 4; ++warp) {
      const u32 source = warp * kWarp + thread % kWarp;
      u32 decoded[kPairs];
      decode<T>(load_quarter<Format>(unit, scales, source, quarter), decoded);
      ColumnScales<T> of_columns;
      if constexpr (kScalesColumns) of_columns = prepared.of_neighbour(warp);
#pragma unroll
      for (u32 i = 0; i < kQuarterPairs; ++i) {
        u32 values = Format::kBits == 6 && quarter % 2 ? decoded[kQuarterPairs + i] : decoded[i];
        if constexpr (kScalesColumns) values = of_columns.times(values, i % 2);
        pairs[warp * kQuarterPairs + i % 2 * 2 + i / 2] = transposed_in_warp(values);
      }
    }
  }
};
