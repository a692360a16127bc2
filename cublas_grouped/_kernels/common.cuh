// Integer and warp helpers. No kernel includes a CUDA header, so NVRTC alone builds them all.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

constexpr u32 kWarp = 32;
constexpr u32 kAllLanes = 0xffffffff;

__device__ inline u32 lane_id() { return threadIdx.x % kWarp; }
__device__ constexpr u32 ceil_div(u32 value, u32 step) { return (value + step - 1) / step; }
__device__ constexpr u32 round_up(u32 value, u32 step) { return ceil_div(value, step) * step; }

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Choose = typename Choice<kFirst, A, B>::Type;

// Tells the compiler that all lanes hold the same value, so that it may use uniform registers.
__device__ inline u32 uniform(u32 value) { return __shfl_sync(kAllLanes, value, 0); }

// Keeps the compiler from working it out again wherever it is needed.
template <class T>
__device__ T pinned(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

__device__ inline void prefetch(const char* address) {
#ifdef __CUDA_ARCH__  // the scheduler's tests build this file for the CPU
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

// Over the lanes whose numbers differ only in the bits from `first` to below `end`.
template <class T>
__device__ T warp_sum(T value, u32 first = 1, u32 end = kWarp) {
  for (u32 distance = first; distance < end; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Inclusive scan over the lanes of a warp.
template <class Combine>
__device__ u32 warp_scan(u32 value, Combine combine) {
#pragma unroll
  for (u32 distance = 1; distance < kWarp; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value = combine(earlier, value);
  }
  return value;
}
