// Turns a thread's codes of one unit into 16 registers of two 16-bit weights each.
//
// Bits that are moved to their places in a wider type make a number that is too small by the
// difference of the two biases, subnormals included. So the codes are stored such that a shift and
// a mask place two at once, and one product mends the bias. _quant/formats.py has the same moves.
#pragma once
#include "formats.cuh"
#include "pairs.cuh"

// The bits of `first` that are in `mask`, and the others of `second`. It is one instruction.
__device__ inline u32 select(u32 mask, u32 first, u32 second) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(first), "r"(second), "r"(mask));
  return bits;
}

__device__ inline u32 rotate_left(u32 bits, u32 by) { return __funnelshift_l(bits, bits, by); }

// A thread's part of a unit, as it is read from shared memory.
template <class Format>
struct Encoded {
  u32 words[Format::kIsKMajor ? kPairs : Format::kBits];  // if so, each pair has one to itself
  Vector<u32, Format::kScaleWords ? Format::kScaleWords : 1> scales;
  u32 zeros;

  __device__ void load(u32 unit, u32 of_scales, u32 thread) {
    if constexpr (Format::kIsKMajor) {
#pragma unroll
      for (u32 i = 0; i < kPairs; ++i) {
        words[i] =
            load_shared_half(unit + Format::pair_offset(thread, 0) + Format::pair_offset(0, i));
      }
    } else {
#pragma unroll
      for (u32 word = 0; word < Format::kBits; word += Format::kVectorWords) {
        load_shared_words<Format::kVectorWords>(unit + Format::word_offset(thread, word),
                                                words + word);
      }
    }
    const u32 column = pair_column(thread, 0);
    if constexpr (Format::kScaleWords > 0) {
      load_shared_words<Format::kScaleWords>(of_scales + Format::scale_offset(column, 0),
                                             scales.values);
    }
    if constexpr (Format::kHasZeros) {
      const u32 offset = Format::zero_offset(column, 0);
      load_shared_words<1>(unit + (offset & ~3), &zeros);
      zeros >>= offset % 4 * 8;
    }
  }
};

// A float32 scale is more than 16 bits can hold.
template <class T, class Elements>
__device__ u32 scaled_e4m3(const u32* words, u32 pair, u32 scale) {
  const u32 halves =
      e4m3_to_float16(Elements::kIsKMajor ? words[pair] : half_of(words[pair / 2], pair % 2));
  return pack<T>(unpack<float16>(halves, 0) * __uint_as_float(scale),
                 unpack<float16>(halves, 1) * __uint_as_float(scale));
}

template <class T>
__device__ void decode(Encoded<fp8_e4m3_blocks> encoded, u32* pairs) {
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    pairs[i] = scaled_e4m3<T, Cores>(encoded.words, i, encoded.scales[0]);
  }
}

// An integer that is laid into the mantissa of a power of two is that much more than it.
template <class T>
__device__ u32 scaled_int8(const u32* words, u32 pair, u32 zero, u32 scale) {
  constexpr u32 kPower = 0x4b000000;
  const auto value = [&](u32 byte) {
    const u32 placed = __byte_perm(words[pair / 2], kPower, 0x7440 + pair % 2 * 2 + byte);
    return (__uint_as_float(placed) - __uint_as_float(kPower | zero)) * __uint_as_float(scale);
  };
  return pack<T>(value(0), value(1));
}

// Two float32 scales, each as the sum of two numbers in 16 bits.
template <class T>
struct SplitScales {
  u32 high, rest;

  __device__ static SplitScales of(float first, float second) {
    const u32 high = pack<T>(first, second);
    return {high, pack<T>(first - unpack<T>(high, 0), second - unpack<T>(high, 1))};
  }

  // Multiplies a pair by the `which`th of them.
  __device__ u32 times(u32 values, u32 which) const {
    return multiply_add_pairs<T>(values, broadcast(high, which),
                                 multiply_pairs<T>(values, broadcast(rest, which)));
  }
};

// As `scaled_int8`, but in 16 bits. `scales` are those of both columns.
template <class T>
__device__ u32 scaled_int4(const u32* words, u32 pair, u32 zero, const u32* scales) {
  constexpr u32 kPower = kSame<T, float16> ? 0x6400 : 0x4300;
  const u32 placed = select(twice(0xf), words[pair / 4] >> pair % 4 * 4, twice(kPower));
  const u32 counts = multiply_add_pairs<T>(placed, pack<T>(1, 1), twice(0x8000 | kPower | zero));
  const auto split = SplitScales<T>::of(__uint_as_float(scales[0]), __uint_as_float(scales[1]));
  return split.times(counts, pair % 2);
}

template <class T, class Elements, u32 kK, bool kZeros>
__device__ void decode(Encoded<ByColumn<Elements, kK, kZeros>> encoded, u32* pairs) {
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    const u32 block = i / (kK / 4), which = 2 * block + i % 2;
    if constexpr (Elements::kAreIntegers) {
      const u32 zero = kZeros ? encoded.zeros >> 8 * which & 0xff : Elements::kMiddle;
      pairs[i] = Elements::kBits == 8
                     ? scaled_int8<T>(encoded.words, i, zero, encoded.scales[which])
                     : scaled_int4<T>(encoded.words, i, zero, &encoded.scales[2 * block]);
    } else {
      pairs[i] = scaled_e4m3<T, Elements>(encoded.words, i, encoded.scales[which]);
    }
  }
}

// The columns' scales are left to the epilogue.
template <class T>
__device__ void decode(Encoded<fp6_e3m2> encoded, u32* pairs) {
  constexpr u32 kSigns = twice(0x8000), kMagnitudes = twice(0x03e0);
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    const u32* three = encoded.words + i / 8 * 3;  // each has two pairs, and a third of two more
    const u32 rest = select(twice(0x8007), rotate_left(three[0], 4),
                            select(twice(0x0078), three[1] >> 8, three[2] >> 4));
    const u32 word = i % 8 < 6 ? three[i % 8 / 2] : rest, shift = i % 2 * 5;
    if constexpr (kSame<T, bfloat16>) {
      pairs[i] = multiply_pairs<T>(word << shift & (kSigns | kMagnitudes), twice(127 + 124 << 7));
    } else {
      const u32 placed = select(kSigns, word << shift, word << shift + 3);
      pairs[i] = multiply_pairs<T>(placed & (kSigns | kMagnitudes << 3), twice(15 + 12 << 10));
    }
  }
}

// Two codes as bfloat16, and so 2^126 times too small. That type holds each product with a scale
// exactly, and has the range of the scales.
__device__ inline u32 placed_e2m1(const u32* words, u32 pair) {
  const u32 word = words[pair / 4];
  const u32 placed[4] = {word << 6, word << 2, rotate_left(word, 28),
                         select(twice(0x0040), word >> 8, word)};
  return placed[pair % 4] & twice(0x81c0);
}

template <class T>
__device__ u32 scaled_bfloat16(u32 values, u32 pair, u32 of_both_columns) {
  const u32 scaled = multiply_pairs<bfloat16>(values, broadcast(of_both_columns, pair % 2));
  return kSame<T, bfloat16> ? scaled
                            : pack<T>(unpack<bfloat16>(scaled, 0), unpack<bfloat16>(scaled, 1));
}

__device__ inline u32 times_power_of_two(u32 values, u32 exponent) {
  return multiply_pairs<bfloat16>(values, twice(127 + exponent << 7));
}

template <class T>
__device__ void decode(Encoded<mxfp4> encoded, u32* pairs) {
  const auto both_columns = [](u32 exponents) {  // a zero stands for 2^-127, which is subnormal
    return max_pairs<bfloat16>(exponents & twice(0x7f80), twice(0x0040));
  };
  const u32 blocks[2] = {both_columns(encoded.scales[0] << 7),
                         both_columns(encoded.scales[0] >> 1)};
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    pairs[i] = scaled_bfloat16<T>(times_power_of_two(placed_e2m1(encoded.words, i), 126), i,
                                  blocks[i / 8]);
  }
}

// Such scales have room for the whole bias, which saves a product and changes no bit.
template <class T>
__device__ void decode(Encoded<mxfp4_below_2> encoded, u32* pairs) {
  const u32 exponents = encoded.scales[0] + 126 * 0x01010101;
  const u32 blocks[2] = {exponents << 7 & twice(0x7f80), exponents >> 1 & twice(0x7f80)};
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    pairs[i] = scaled_bfloat16<T>(placed_e2m1(encoded.words, i), i, blocks[i / 8]);
  }
}

// Its scales mend as much of the bias as they have room for. The rest, and the columns' factors,
// are left to the epilogue.
template <class T>
__device__ void decode(Encoded<nvfp4> encoded, u32* pairs) {
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    const u32 halves = e4m3_to_float16(half_of(encoded.scales[i / 8], i / 4 % 2));
    const u32 both = pack<bfloat16>(unpack<float16>(halves, 0), unpack<float16>(halves, 1));
    pairs[i] = scaled_bfloat16<T>(placed_e2m1(encoded.words, i), i,
                                  times_power_of_two(both, 126 - nvfp4::kBiasLeft));
  }
}

// Takes the addresses in shared memory of a unit, and of what it has in its slice's header.
template <class T, class Format>
__device__ void decode_unit(u32 unit, u32 step, u32 thread, u32 (&pairs)[kPairs]) {
  Encoded<Format> encoded;
  encoded.load(unit, Format::kHeaderStep ? step : unit, thread);
  decode<T>(encoded, pairs);
}

// The format as which most units of another can be decoded, with fewer instructions.
template <class Format>
using Usual = Choose<kSame<Format, mxfp4>, mxfp4_below_2, Format>;

// Whether a warp's parts of the units from `unit` on are all usual. By the whole warp.
template <class Format, u32 kUnits>
__device__ bool are_usual(u32 unit, u32 thread) {
  if constexpr (kSame<Format, mxfp4>) {
    const u32 first = unit + Format::scale_offset(pair_column(thread, 0), 0);
    u32 exponents, of_any = 0;
#pragma unroll
    for (u32 i = 0; i < kUnits; ++i) {
      load_shared_words<1>(first + i * Format::kUnitBytes, &exponents);
      of_any |= exponents;
    }
    return __all_sync(kAllLanes, (of_any & 0x80808080) == 0);
  } else {
    return true;
  }
}

// Consecutive units of a slice in shared memory, and after them what they have in its header.
template <class Format, u32 kUnits>
struct UnitRun {
  static constexpr u32 kSteps = kUnits * Format::kUnitBytes;  // where those start
  static constexpr u32 kBytes = round_up(kSteps + kUnits * Format::kHeaderStep, 64);

  u32 address;

  template <class T>
  __device__ void decode_unit(u32 index, u32 thread, u32 (&pairs)[kPairs]) const {
    ::decode_unit<T, Format>(address + index * Format::kUnitBytes,
                             address + kSteps + index * Format::kHeaderStep, thread, pairs);
  }
};
