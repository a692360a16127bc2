// One named wrapper for each PTX instruction of the portable kernel. All need only Ampere.
#pragma once
#include "types.cuh"

// Starts to copy `kBytes`, or else to fill them with zeros.
template <u32 kBytes>
__device__ void copy_async(u32 to, const char* from, bool zeros) {
#define COPY(cache)                                                                   \
  asm volatile(                                                                       \
      "{ .reg .pred zeros; setp.ne.u32 zeros, %3, 0;\n"                               \
      "cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, zeros; }" ::"r"(to), \
      "l"(from), "n"(kBytes), "r"(u32(zeros)))
  if constexpr (kBytes == 16) {
    COPY("cg");
  } else if constexpr (kBytes >= 4) {
    COPY("ca");
  } else {  // too small to be asynchronous
    *static_cast<u16*>(__cvta_shared_to_generic(to)) =
        zeros ? 0 : __ldca(reinterpret_cast<const u16*>(from));
  }
#undef COPY
}

// Without a branch, which would keep a run of them apart.
__device__ inline void store_if(bool condition, char* to, Vector<u32, 4> words) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0;\n"
      "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(condition)),
      "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// Only a hint, which GPUs before Hopper do without. Both arguments are multiples of 16.
__device__ inline void prefetch_to_l2(const char* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Unlike __syncthreads, it lets warps come from different places in the code.
__device__ inline void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <u32 kPending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane 8i + r addresses row r of matrix i.
template <bool kTranspose>
__device__ void load_matrices(u32 (&to)[4], const void* row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)));
  }
}

__device__ inline u32 round_to_tf32(float value) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// Adds a product of 16 rows and 8 columns. Lane 4g + t has columns 2t and 2t + 1 of row g in
// `upper`, and of row g + 8 in `lower`. float32 stands for TF32.
template <class T>
__device__ void mma(float* upper, float* lower, const u32* a, u32 b0, u32 b1) {
#define MMA(shape, type)                                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, float16>) MMA("m16n8k16", "f16");
  if constexpr (kSame<T, bfloat16>) MMA("m16n8k16", "bf16");
  if constexpr (kSame<T, float32>) MMA("m16n8k8", "tf32");
#undef MMA
}

template <class T>
__device__ void mma(double* upper, double* lower, const double (&a)[4], double b0, double b1) {
#if __CUDA_ARCH__ >= 900  // Hopper reaches its full rate only with the larger shape
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(upper[0]), "+d"(upper[1]), "+d"(lower[0]), "+d"(lower[1])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#else
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    double* sums = i % 2 ? lower : upper;
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[0]), "+d"(sums[1])
        : "d"(a[i]), "d"(i < 2 ? b0 : b1));
  }
#endif
}
