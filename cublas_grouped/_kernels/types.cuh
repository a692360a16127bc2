// The element types, under their NumPy names, and vectors of them. Conversions round to even.
#pragma once
#include "common.cuh"

using float32 = float;
using float64 = double;

struct float16 {
  u16 bits;

  float16() = default;
  __device__ explicit float16(float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct bfloat16 {
  u16 bits;

  bfloat16() = default;
  __device__ explicit bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const u32 wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// Two 16-bit values in one register, `low` first in memory.
template <class T>
__device__ u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ float unpack(u32 pair, u32 half) {
  T value;
  value.bits = pair >> 16 * half;
  return value;
}

// The compiler never fuses it with an addition, so it rounds alike in every kernel.
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real real, imaginary;

  Complex() = default;
  __device__ Complex(Real real, Real imaginary = 0) : real(real), imaginary(imaginary) {}
  template <class Other>
  __device__ Complex(Complex<Other> other) : real(other.real), imaginary(other.imaginary) {}

  __device__ void operator+=(Complex other) { real += other.real, imaginary += other.imaginary; }
  __device__ Complex operator*(Complex other) const {
    return {fma(real, other.real, -rounded_product(imaginary, other.imaginary)),
            fma(real, other.imaginary, rounded_product(imaginary, other.real))};
  }
};

using complex64 = Complex<float>;
using complex128 = Complex<double>;

template <class Real>
__device__ Complex<Real> rounded_product(Complex<Real> a, Complex<Real> b) {
  return a * b;
}

template <class T>
constexpr bool kIsComplex = kSame<T, complex64> || kSame<T, complex128>;

template <class T>
__device__ T conjugate_if(bool condition, T value) {
  if constexpr (kIsComplex<T>) value.imaginary = condition ? -value.imaginary : value.imaginary;
  return value;
}

// What products of T are accumulated in.
template <class T>
using SumOf = Choose<sizeof(T) == 2, float, T>;

// A number from the host.
struct Scalar {
  double real, imaginary;

  template <class T>
  __device__ T as() const {
    if constexpr (kIsComplex<T>) {
      return T(real, imaginary);
    } else {
      return real;
    }
  }

  // Whether it is zero once it is a T.
  template <class T>
  __device__ bool is_zero() const {
    if constexpr (kIsComplex<T>) {
      return as<T>().real == 0 && as<T>().imaginary == 0;
    } else {
      return as<T>() == 0;
    }
  }
};

// Moved with the widest loads and stores that there are.
template <class T, u32 kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];

  __device__ T& operator[](u32 i) { return values[i]; }
  __device__ void operator+=(const Vector other) {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) values[i] += other.values[i];
  }
};

// PTX addresses shared memory by 32-bit offsets.
__device__ inline u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <u32 kCount>
__device__ void load_shared_words(u32 address, u32* words) {
  if constexpr (kCount == 1) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[0]) : "r"(address) : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

__device__ inline u16 load_shared_half(u32 address) {
  u16 half;
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(half) : "r"(address) : "memory");
  return half;
}
