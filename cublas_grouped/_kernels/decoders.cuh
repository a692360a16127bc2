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

// What a thread reads of a unit in shared memory, besides its codes.
struct Scales {
  u32 unit, column;

  template <class Format, u32 kWords>
  __device__ Vector<u32, kWords> load() const {
    Vector<u32, kWords> words;
    load_shared_words<kWords>(unit + Format::scale_offset(column, 0), words.values);
    return words;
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

template <class T, class Elements, u32 kHeader>
__device__ void decode(ByBlock<Elements, kHeader> format, const u32* words, Scales scales,
                       u32* pairs) {
  const u32 scale = scales.load<decltype(format), 1>()[0];
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) pairs[i] = scaled_e4m3<T, Elements>(words, i, scale);
}

// An integer that is laid into the mantissa of a power of two is that much more than it.
template <class T, class Elements, u32 kK, bool kZeros>
__device__ void decode(ByColumn<Elements, kK, kZeros>, const u32* words, Scales given, u32* pairs) {
  using Format = ByColumn<Elements, kK, kZeros>;
  auto scales = given.load<Format, 2 * Format::kScales>();
  u32 zeros = 0;
  if constexpr (kZeros) {
    const u32 offset = Format::zero_offset(given.column, 0);
    load_shared_words<1>(given.unit + (offset & ~3), &zeros);
    zeros >>= offset % 4 * 8;
  }
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    const u32 which = i / (kK / 4) * 2 + i % 2;
    if constexpr (!Elements::kAreIntegers) {
      pairs[i] = scaled_e4m3<T, Elements>(words, i, scales[which]);
    } else {
      const u32 zero = kZeros ? zeros >> 8 * which & 0xff : Elements::kMiddle;
      const float scale = __uint_as_float(scales[which]);
      if constexpr (Elements::kBits == 8) {
        constexpr u32 kPower = 0x4b000000;
        const auto value = [&](u32 byte) {
          const u32 placed = __byte_perm(words[i / 2], kPower, 0x7440 + i % 2 * 2 + byte);
          return (__uint_as_float(placed) - __uint_as_float(kPower | zero)) * scale;
        };
        pairs[i] = pack<T>(value(0), value(1));
      } else {  // in 16 bits, with the scale as the sum of two
        constexpr u32 kPower = kSame<T, float16> ? 0x6400 : 0x4300;
        const u32 placed = select(twice(0xf), words[i / 4] >> i % 4 * 4, twice(kPower));
        const u32 counts =
            multiply_add_pairs<T>(placed, pack<T>(1, 1), twice(0x8000 | kPower | zero));
        const u32 high = pack<T>(scale, scale);
        const float rest = scale - unpack<T>(high, 0);
        pairs[i] =
            multiply_add_pairs<T>(counts, high, multiply_pairs<T>(counts, pack<T>(rest, rest)));
      }
    }
  }
}

// The columns' scales are left to the epilogue.
template <class T>
__device__ void decode(fp6_e3m2, const u32* words, Scales, u32* pairs) {
  constexpr u32 kSigns = twice(0x8000), kMagnitudes = twice(0x03e0);
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    const u32* three = words + i / 8 * 3;  // each has two pairs, and a third of two more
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

// In bfloat16, which holds each product exactly, and whose range is that of the scales.
template <class T>
__device__ u32 scaled_e2m1(const u32* words, u32 pair, u32 of_both_columns) {
  const u32 word = words[pair / 4];
  const u32 placed[4] = {word << 6, word << 2, rotate_left(word, 28),
                         select(twice(0x0040), word >> 8, word)};
  const u32 values = multiply_pairs<bfloat16>(placed[pair % 4] & twice(0x81c0), twice(253 << 7));
  const u32 scaled = multiply_pairs<bfloat16>(values, broadcast(of_both_columns, pair % 2));
  return kSame<T, bfloat16> ? scaled
                            : pack<T>(unpack<bfloat16>(scaled, 0), unpack<bfloat16>(scaled, 1));
}

template <class T>
__device__ void decode(mxfp4, const u32* words, Scales given, u32* pairs) {
  const auto both_columns = [](u32 exponents) {  // a zero stands for 2^-127, which is subnormal
    return max_pairs<bfloat16>(exponents & twice(0x7f80), twice(0x0040));
  };
  const u32 scales = given.load<mxfp4, 1>()[0];
  const u32 blocks[2] = {both_columns(scales << 7), both_columns(scales >> 1)};
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) pairs[i] = scaled_e2m1<T>(words, i, blocks[i / 8]);
}

// The columns' factors are left to the epilogue.
template <class T>
__device__ void decode(nvfp4, const u32* words, Scales given, u32* pairs) {
  auto scales = given.load<nvfp4, 2>();
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    const u32 halves = e4m3_to_float16(half_of(scales[i / 8], i / 4 % 2));
    const u32 both = pack<bfloat16>(unpack<float16>(halves, 0), unpack<float16>(halves, 1));
    pairs[i] = scaled_e2m1<T>(words, i, both);
  }
}

// `unit` is in shared memory.
template <class T, class Format>
__device__ void decode_unit(u32 unit, u32 thread, u32 (&pairs)[kPairs]) {
  u32 words[kPairs];
  if constexpr (Format::kIsKMajor) {  // each pair then has a word to itself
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
  decode<T>(Format{}, words, {unit, pair_column(thread, 0)}, pairs);
}
