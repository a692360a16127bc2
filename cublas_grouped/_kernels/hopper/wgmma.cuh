// Warpgroup matrix products over 128 bytes of k, 64 x width, with the width chosen at run time.
#pragma once
#include "hopper/shape.cuh"
#include "types.cuh"

constexpr u32 kSliceColumns = 64;  // wgmma's m

// Thread t of a warpgroup holds in value 4j + 2h + e of a part the element
// m = 16 (t / 32) + 8h + t % 32 / 4 and n = 8j + 2 (t % 4) + e.
struct Accumulator {
  static constexpr u32 kValues = kTileRows / kConsumers;
  float values[kValues];

  __device__ float* part(u32 i) { return values + i * kPartRows / 2; }
  __device__ const float* part(u32 i) const { return values + i * kPartRows / 2; }
};

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <u32 kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Waits for all products, and keeps the compiler from reading `sum` any earlier.
__device__ inline void wgmma_finish(Accumulator& sum) {
  wgmma_wait<0>();
#pragma unroll
  for (float& value : sum.values) asm volatile("" : "+f"(value)::"memory");
}

// An operand stored as 128-byte lines with the 128-byte swizzle, whose pattern spans 1024 bytes.
// If its lines run along m or n, each further 64 of those come 64 lines later.
__device__ inline u64 operand_descriptor(u32 address) {
  constexpr u64 kSwizzle128 = 1ull << 62, kStride = 1024ull / 16 << 32, kLeading = 8192 / 16 << 16;
  return kSwizzle128 | kStride | kLeading | (address & 0x3ffff) / 16;
}

// The instruction names its width and each of its registers, so these lists have to be text.
// clang-format off
#define REGISTERS_8 "%0, %1, %2, %3"
#define REGISTERS_16 REGISTERS_8 ", %4, %5, %6, %7"
#define REGISTERS_24 REGISTERS_16 ", %8, %9, %10, %11"
#define REGISTERS_32 REGISTERS_24 ", %12, %13, %14, %15"
#define REGISTERS_40 REGISTERS_32 ", %16, %17, %18, %19"
#define REGISTERS_48 REGISTERS_40 ", %20, %21, %22, %23"
#define REGISTERS_56 REGISTERS_48 ", %24, %25, %26, %27"
#define REGISTERS_64 REGISTERS_56 ", %28, %29, %30, %31"
#define REGISTERS_72 REGISTERS_64 ", %32, %33, %34, %35"
#define REGISTERS_80 REGISTERS_72 ", %36, %37, %38, %39"
#define REGISTERS_88 REGISTERS_80 ", %40, %41, %42, %43"
#define REGISTERS_96 REGISTERS_88 ", %44, %45, %46, %47"
#define REGISTERS_104 REGISTERS_96 ", %48, %49, %50, %51"
#define REGISTERS_112 REGISTERS_104 ", %52, %53, %54, %55"
#define REGISTERS_120 REGISTERS_112 ", %56, %57, %58, %59"
#define REGISTERS_128 REGISTERS_120 ", %60, %61, %62, %63"
#define REGISTERS_136 REGISTERS_128 ", %64, %65, %66, %67"
#define REGISTERS_144 REGISTERS_136 ", %68, %69, %70, %71"
#define REGISTERS_152 REGISTERS_144 ", %72, %73, %74, %75"
#define REGISTERS_160 REGISTERS_152 ", %76, %77, %78, %79"
#define REGISTERS_168 REGISTERS_160 ", %80, %81, %82, %83"
#define REGISTERS_176 REGISTERS_168 ", %84, %85, %86, %87"
#define REGISTERS_184 REGISTERS_176 ", %88, %89, %90, %91"
#define REGISTERS_192 REGISTERS_184 ", %92, %93, %94, %95"
#define REGISTERS_200 REGISTERS_192 ", %96, %97, %98, %99"
#define REGISTERS_208 REGISTERS_200 ", %100, %101, %102, %103"
#define REGISTERS_216 REGISTERS_208 ", %104, %105, %106, %107"
#define REGISTERS_224 REGISTERS_216 ", %108, %109, %110, %111"
#define REGISTERS_232 REGISTERS_224 ", %112, %113, %114, %115"
#define REGISTERS_240 REGISTERS_232 ", %116, %117, %118, %119"
#define REGISTERS_248 REGISTERS_240 ", %120, %121, %122, %123"
#define REGISTERS_256 REGISTERS_248 ", %124, %125, %126, %127"
#define OPERANDS_4(v, i) "+f"(v[i]), "+f"(v[i + 1]), "+f"(v[i + 2]), "+f"(v[i + 3])
#define OPERANDS_16(v, i) OPERANDS_4(v, i), OPERANDS_4(v, i + 4), OPERANDS_4(v, i + 8), OPERANDS_4(v, i + 12)
#define OPERANDS_64(v, i) OPERANDS_16(v, i), OPERANDS_16(v, i + 16), OPERANDS_16(v, i + 32), OPERANDS_16(v, i + 48)

// With fewer sums, constants keep the later operands at their numbers.
#define UNUSED_16 "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0),
#define SHORT_WIDTHS(X, t) \
  X(8, t) X(16, t) X(24, t) X(32, t) X(40, t) X(48, t) X(56, t) X(64, t) \
  X(72, t) X(80, t) X(88, t) X(96, t)
#define NARROW_WIDTHS(X, t) SHORT_WIDTHS(X, t) X(104, t) X(112, t) X(120, t) X(128, t)
#if TILE_ROWS == 96  // short
#define SUMS(v) OPERANDS_16(v, 0), OPERANDS_16(v, 16), OPERANDS_16(v, 32)
#define UNUSED_SUMS UNUSED_16 UNUSED_16 UNUSED_16 UNUSED_16 UNUSED_16
#define EACH_WIDTH SHORT_WIDTHS
#elif GATHERED == 1  // wide
#define SUMS(v) OPERANDS_64(v, 0)
#define UNUSED_SUMS UNUSED_16 UNUSED_16 UNUSED_16 UNUSED_16
#define EACH_WIDTH NARROW_WIDTHS
#else
#define SUMS(v) OPERANDS_64(v, 0), OPERANDS_64(v, 64)
#define UNUSED_SUMS
#define EACH_WIDTH(X, t) NARROW_WIDTHS(X, t) \
  X(136, t) X(144, t) X(152, t) X(160, t) X(168, t) X(176, t) X(184, t) X(192, t) \
  X(200, t) X(208, t) X(216, t) X(224, t) X(232, t) X(240, t) X(248, t) X(256, t)
#endif

// `STEP(width, i, add)` is the instruction for the i-th quarter of the block.
#define WGMMA(width, types, a, i, add, flags) \
  "wgmma.mma_async.sync.aligned.m64n" #width types " {" REGISTERS_##width "}, " a ", b" #i ", " add ", 1, 1" flags ";\n"
#define STEP_F16(width, i, add) WGMMA(width, "k16.f32.f16.f16", "a" #i, i, add, ", %135, %136")
#define STEP_BF16(width, i, add) WGMMA(width, "k16.f32.bf16.bf16", "a" #i, i, add, ", %135, %136")
#define STEP_TF32(width, i, add) WGMMA(width, "k8.f32.tf32.tf32", "a" #i, i, add, "")
#define STEP_F16_REGISTERS(width, i, add) WGMMA(width, "k16.f32.f16.f16", FRAGMENT_##i, i, add, ", 0")
#define STEP_BF16_REGISTERS(width, i, add) WGMMA(width, "k16.f32.bf16.bf16", FRAGMENT_##i, i, add, ", 0")
#define STEP_TF32_REGISTERS(width, i, add) WGMMA(width, "k8.f32.tf32.tf32", FRAGMENT_##i, i, add, "")
#define FRAGMENT_0 "{%135, %136, %137, %138}"
#define FRAGMENT_1 "{%139, %140, %141, %142}"
#define FRAGMENT_2 "{%143, %144, %145, %146}"
#define FRAGMENT_3 "{%147, %148, %149, %150}"
#define INPUTS_4(v, i) "r"(v[i]), "r"(v[i + 1]), "r"(v[i + 2]), "r"(v[i + 3])
#define INPUTS_16(v) INPUTS_4(v, 0), INPUTS_4(v, 4), INPUTS_4(v, 8), INPUTS_4(v, 12)

#define WIDTH_LABEL(width, STEP) ", width" #width
#define WIDTH_CASE(width, STEP)                                                               \
  "width" #width ": wgmma.fence.sync.aligned;\n"                                              \
  STEP(width, 0, "add") "@more1 " STEP(width, 1, "1") "@more2 " STEP(width, 2, "1")           \
  "@more3 " STEP(width, 3, "1") "wgmma.commit_group.sync.aligned; bra.uni done;\n"

// One statement with a jump table. A C++ switch compiles to a tree of branches, and far more slowly.
#define MULTIPLY_BLOCK(STEP, ...)                                                                 \
  asm volatile("{ .reg .pred add, more<4>; .reg .b64 a<4>, b<4>; setp.ne.u32 add, %131, 0;\n"     \
               "setp.gt.u32 more1, %132, 1; setp.gt.u32 more2, %132, 2; setp.gt.u32 more3, %132, 3;\n" \
               "mov.b64 a0, %128; add.s64 a1, a0, %133; add.s64 a2, a1, %133; add.s64 a3, a2, %133;\n" \
               "mov.b64 b0, %129; add.s64 b1, b0, %134; add.s64 b2, b1, %134; add.s64 b3, b2, %134;\n" \
               "widths: .branchtargets done" EACH_WIDTH(WIDTH_LABEL, STEP) ";\n"                  \
               "brx.idx.uni %130, widths;\n" EACH_WIDTH(WIDTH_CASE, STEP) "done: }"               \
               : SUMS(sums)                                                                       \
               : UNUSED_SUMS                                                                      \
                 "l"(a), "l"(b), "r"(ceil_div(width, 8)), "r"(u32(accumulate)), "n"(kQuarters),   \
                 "n"(kStepA), "n"(kStepB), __VA_ARGS__                                            \
               : "memory")
// clang-format on

// Starts `sums (+)= A B` for one part, over `kQuarters` of a block of k, for the first `width` of n
// rounded up to 8, which may be none. A k-major operand has the k of one m or n in each line, and
// any other has the m or n of one k. float32 stands for TF32, and has to be k-major.
template <class T, bool kKMajorA, bool kKMajorB, u32 kQuarters>
__device__ __forceinline__ void multiply_block(float* sums, u32 a_address, u32 b_address, u32 width,
                                               u32 first_quarter, bool accumulate) {
  // A quarter, in a descriptor's units of 16 bytes.
  constexpr u32 kStepA = kKMajorA ? 2 : 128, kStepB = kKMajorB ? 2 : 128;
  const u64 a = operand_descriptor(a_address + first_quarter * kStepA * 16);
  const u64 b = operand_descriptor(b_address + first_quarter * kStepB * 16);
  if constexpr (kSame<T, float16>) {
    MULTIPLY_BLOCK(STEP_F16, "n"(int(!kKMajorA)), "n"(int(!kKMajorB)));
  } else if constexpr (kSame<T, bfloat16>) {
    MULTIPLY_BLOCK(STEP_BF16, "n"(int(!kKMajorA)), "n"(int(!kKMajorB)));
  } else {
    MULTIPLY_BLOCK(STEP_TF32, "n"(0));
  }
}

// The same with A in registers, and a k-major B. Thread t has in fragment 2j + h the 4 bytes with
// m = 16 (t / 32) + 8h + t % 32 / 4 that lie 16j + 4 (t % 4) bytes along k.
template <class T>
__device__ __forceinline__ void multiply_block(float* sums, const u32 (&fragments)[16],
                                               u32 b_address, u32 width, bool accumulate) {
  constexpr u32 kStepA = 0, kStepB = 2, kQuarters = 4;
  const u64 a = 0, b = operand_descriptor(b_address);
  if constexpr (kSame<T, float16>) {
    MULTIPLY_BLOCK(STEP_F16_REGISTERS, INPUTS_16(fragments));
  } else if constexpr (kSame<T, bfloat16>) {
    MULTIPLY_BLOCK(STEP_BF16_REGISTERS, INPUTS_16(fragments));
  } else {
    MULTIPLY_BLOCK(STEP_TF32_REGISTERS, INPUTS_16(fragments));
  }
}

// Starts `sums = A B` over 128 codes of e4m3, for 64 x 128. B is at `address`, as two units of
// formats.cuh's `Cores` with two slices each. A lies `a_offset` further on, in lines.
__device__ __forceinline__ void multiply_e4m3(float (&sums)[64], u32 address, u32 a_offset) {
  // The descriptors are built from halves, which saves carries. All counts 16 bytes.
  constexpr u32 kLines = 1 << 30 | 1024 / 16, kToNextColumns = 512 / 16, kToNextK = 128 / 16 << 16;
  const u32 start = (address & 0x3ffff) / 16, a = start + a_offset / 16, b = start + kToNextK;
  // clang-format off
#define OUTPUTS_4(v, i) "=f"(v[i]), "=f"(v[i + 1]), "=f"(v[i + 2]), "=f"(v[i + 3])
#define OUTPUTS_16(v, i) OUTPUTS_4(v, i), OUTPUTS_4(v, i + 4), OUTPUTS_4(v, i + 8), OUTPUTS_4(v, i + 12)
#define STEP_E4M3(i, a, b, add) \
  "mov.b64 a" #i ", {" a ", %72}; mov.b64 b" #i ", {" b ", %73};\n" WGMMA(128, "k32.f32.e4m3.e4m3", "a" #i, i, add, "")
  asm volatile("{ .reg .b64 a<4>, b<4>; wgmma.fence.sync.aligned;\n"
               STEP_E4M3(0, "%64", "%68", "0") STEP_E4M3(1, "%65", "%69", "1")
               STEP_E4M3(2, "%66", "%70", "1") STEP_E4M3(3, "%67", "%71", "1")
               "wgmma.commit_group.sync.aligned; }"
               : OUTPUTS_16(sums, 0), OUTPUTS_16(sums, 16), OUTPUTS_16(sums, 32), OUTPUTS_16(sums, 48)
               : "r"(a), "r"(a + 2), "r"(a + 4), "r"(a + 6), "r"(b), "r"(b + 16), "r"(b + 512), "r"(b + 528),
                 "n"(kLines), "n"(kToNextColumns)
               : "memory");
  // clang-format on
}
