// What the passes around a routed product share. See _ops/routing.py for the routing itself.
//
// All their arrays are contiguous, and are moved in pieces of up to 16 bytes.
#pragma once
#include "launch.cuh"
#include "types.cuh"

constexpr u32 kThreads = 256;
[[maybe_unused]] constexpr u32 kWarps = kThreads / kWarp;

// A grid's first statement. Returns the thread's number in it.
__device__ inline u64 begin_pass() {
  wait_for_earlier_grids();
  let_next_grid_start();
  return u64(blockIdx.x) * kThreads + threadIdx.x;
}

// What slots are sorted by: 1 + the group, with 0 before the first and `groups` + 1 past the last.
template <class Id>
__device__ u32 key_of(Id id, u32 first, u32 groups) {
  const i64 group = u64(i64(id)) - first;
  return group < 0 ? 0 : min(u64(group), u64(groups)) + 1;
}

// The sorted slots that name a group.
struct InGroups {
  u32 start, length;

  __device__ InGroups(const u32* offsets, u32 groups)
      : start(offsets[0]), length(offsets[groups] - start) {}
  __device__ bool has(u32 place) const { return place - start < length; }
};

// By each of `lanes` threads.
template <class Piece>
__device__ void copy_row(Piece* to, const Piece* from, u32 width, u32 lane, u32 lanes) {
  constexpr u32 kBatch = 8;  // loads in flight
  for (u32 first = lane; first < width; first += kBatch * lanes) {
    Piece pieces[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      if (first + i * lanes < width) pieces[i] = from[first + i * lanes];
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      if (first + i * lanes < width) to[first + i * lanes] = pieces[i];
    }
  }
}
