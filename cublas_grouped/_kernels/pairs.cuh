// Arithmetic on two values in one register, on Ampere and later. Subnormals are kept.
#pragma once
#include "types.cuh"

__device__ constexpr u32 twice(u32 half) { return half << 16 | half; }

template <class T>
__device__ u32 multiply_add_pairs(u32 first, u32 second, u32 addend) {
  u32 sum;
  if constexpr (kSame<T, float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(first), "r"(second), "r"(addend));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(first), "r"(second), "r"(addend));
  }
  return sum;
}

template <class T>
__device__ u32 multiply_pairs(u32 first, u32 second) {
  u32 product;
  if constexpr (kSame<T, float16>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(first), "r"(second));
  } else if constexpr (__CUDA_ARCH__ >= 900) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(first), "r"(second));
  } else {
    product = multiply_add_pairs<T>(first, second, twice(0x8000));
  }
  return product;
}

template <class T>
__device__ u32 max_pairs(u32 first, u32 second) {
  static_assert(kSame<T, bfloat16>);
  u32 larger;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(first), "r"(second));
  return larger;
}

// Spelled like this, these two are done for free by the instruction that uses them.
__device__ inline u16 half_of(u32 pair, u32 half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  return halves[half];
}

__device__ inline u32 broadcast(u32 pair, u32 half) {
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half_of(pair, half)));
  return pair;
}

// Neither code may be NaN.
__device__ inline u32 e4m3_to_float16(u16 codes) {
  u32 pair;
  if constexpr (__CUDA_ARCH__ >= 890) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  } else {
    const u32 placed = __byte_perm(codes, 0, 0x4140) << 7;
    const u32 small = placed + (placed & twice(0x4000));  // the sign moves up one more
    pair = multiply_pairs<float16>(small, twice(15 + 8 << 10));
  }
  return pair;
}
