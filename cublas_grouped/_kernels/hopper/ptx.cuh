// One named wrapper for each Hopper PTX instruction in use, other than wgmma.
// Addresses in shared memory are 32-bit offsets.
#pragma once
#include "types.cuh"

// ---- Warps and clusters

// True in one lane of the warp.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <u32 kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <u32 kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <u32 kCount = 1>
__device__ void sync_warpgroup(u32 barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(128 * kCount) : "memory");
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same shared-memory location in another block of the cluster.
__device__ inline u32 in_block(u32 rank, u32 address) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// ---- Barriers in shared memory

struct Barrier {
  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Once this thread's copies by cp.async have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // At an address from `in_block`.
  __device__ static void arrive_at(u32 address) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ void arrive_in_block(u32 rank) { arrive_at(in_block(rank, address())); }

  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_in_block_expecting(u32 rank, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     in_block(rank, address())),
                 "r"(bytes)
                 : "memory");
  }

  // Returns once phase number `phase` has completed. Only its parity counts.
  __device__ void wait(u32 phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }
};

__device__ inline void publish_barrier_inits() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders ordinary accesses to shared memory, cp.async's too, with those of wgmma and TMA.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Stores 16 bytes in a block of the cluster, and counts them on that block's `barrier`.
__device__ inline void store_in_block(u32 rank, u32 address, uint4 value, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_block(rank, address)),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(in_block(rank, barrier.address()))
      : "memory");
}

// ---- The tensor memory accelerator. What lies outside the tensor arrives as zeros.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// A map in global memory may have a stale copy in the accelerator's own cache.
__device__ inline void acquire(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
}

// Policies for the L2 cache. Data that is read only once should not push out the rest.
__device__ inline u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline u64 evict_normally() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline u64 evict_last() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline void load_box(u32 to, const TensorMap& map, u32 x, u32 y, u32 z, Barrier& full,
                                u64 cache_policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(full.address()), "l"(cache_policy)
      : "memory");
}

// Delivers the box to the same address, and the same barrier, in each block of `blocks`.
__device__ inline void multicast_box(u32 to, const TensorMap& map, u32 x, u32 y, u32 z,
                                     Barrier& full, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(full.address()), "h"(blocks)
      : "memory");
}

__device__ inline void multicast_box(u32 to, const TensorMap& map, u32 x, u32 y, u32 z,
                                     Barrier& full, u16 blocks, u64 cache_policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(full.address()), "h"(blocks), "l"(cache_policy)
      : "memory");
}

// Both addresses and `bytes` are multiples of 16.
__device__ inline void load_bytes(u32 to, const char* from, u32 bytes, Barrier& full,
                                  u64 cache_policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(full.address()), "l"(cache_policy)
      : "memory");
}

// ---- Loads and stores

__device__ inline void store_shared(u32 address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ inline void store_shared(u32 address, u16 value) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

__device__ inline void store_shared(u32 address, u8 value) {
  asm volatile("st.shared.b8 [%0], %1;" ::"r"(address), "h"(u16(value)) : "memory");
}

__device__ inline void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The L2 cache adds it, so that the thread need not wait. It takes subnormal numbers for zeros.
__device__ inline void add_to_global(void* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}

__device__ inline void store_global(char* address, uint4 value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w));
}

// A branch may make ptxas doubt that the warp is whole, and give up its uniform registers.
__device__ inline void store_global_if(bool condition, char* address, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          u32(condition)),
      "l"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

// Four 8 x 8 matrices of 16-bit values. Lane 8i + r addresses row r of matrix i.
__device__ inline void store_matrices(u32 address, const u32* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// Likewise, each transposed.
__device__ inline void store_transposed(u32 address, const u32* matrices) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
      : "memory");
}

__device__ inline uint4 load_shared(u32 address) {
  u32 words[4];
  load_shared_words<4>(address, words);
  return {words[0], words[1], words[2], words[3]};
}
