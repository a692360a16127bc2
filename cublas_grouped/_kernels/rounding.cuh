// The value of a code, and the code and the scale of a value. Mirrored in convert_cpu.py.
#pragma once
#include "formats.cuh"

__device__ inline float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }

// That of an integer counts from the middle one.
template <class Elements>
__device__ float value_of(u32 code) {
  if constexpr (Elements::kAreIntegers) {
    return int(code - Elements::kMiddle);
  } else {
    constexpr u32 kSign = 1 << Elements::kBits - 1, kShift = 23 - Elements::kMantissaBits;
    const u32 bits = (code & kSign) << 32 - Elements::kBits | (code & kSign - 1) << kShift;
    return __uint_as_float(bits) * power_of_two(127 - Elements::kBias);
  }
}

template <class Elements>
__device__ float largest() {
  return value_of<Elements>(Elements::kLargestCode);
}

template <class Elements>
__device__ bool is_number(u32 code) {
  return Elements::kAreIntegers || (code & ~(1 << Elements::kBits - 1)) <= Elements::kLargestCode;
}

// The nearest, with ties to even.
template <class Elements>
__device__ u32 code_of(float value) {
  const float magnitude = fminf(fabsf(value), largest<Elements>());
  if constexpr (Elements::kAreIntegers) {
    return Elements::kMiddle + __float2int_rn(copysignf(magnitude, value));
  } else {
    constexpr int kLeast = 1 - Elements::kBias, kMantissa = Elements::kMantissaBits;
    const int exponent = max((__float_as_int(magnitude) >> 23) - 127, kLeast);
    const u32 steps = __float2uint_rn(magnitude * power_of_two(kMantissa - exponent));
    return u32(signbit(value) != 0) << Elements::kBits - 1 |
           (exponent - kLeast << kMantissa) + steps;
  }
}

// Of a matrix whose largest magnitude is `most`. It brings the largest scale to the largest E4M3.
template <class Format>
__device__ float factor_of(float most) {
  const float product = largest<Format>() * largest<Codes<4, 3>>();
  return !Format::kHasFactors || most == 0 ? 1 : fmaxf(most / product, power_of_two(-117));
}

// Of a block whose largest magnitude is `most`.
template <class Format>
__device__ float scale_of(float most, float factor) {
  if constexpr (kSame<typename Format::Scale, PowerOfTwo>) {
    const auto floor = [](float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000); };
    return fmaxf(floor(most) / floor(largest<Format>()), PowerOfTwo(0.f));
  } else if constexpr (kSame<typename Format::Scale, E4M3>) {
    const u32 code = code_of<Codes<4, 3>>(most / (largest<Format>() * factor));
    return most == 0 ? 1 : value_of<Codes<4, 3>>(max(code, 1));
  } else {
    return most == 0 ? 1 : fmaxf(most / largest<Format>(), power_of_two(-126));
  }
}
