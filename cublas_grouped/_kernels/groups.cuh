// Turns the caller's sizes or offsets into clamped boundaries, with one warp.
//
// The ragged axis is cut into G + 2 segments: the rows before the first group, the G groups, and
// the rows after the last. Whatever the input holds, the segments cover the axis exactly once.
#pragma once
#include "common.cuh"

struct Segment {
  int group;  // negative before the first and after the last
  u32 start, length;
};

// Mirrored in _backends/sizes.py.
struct GroupSizes {
  const char* data;  // null if the entries are in `listed`
  u32 length;        // of the ragged axis
  u32 groups;
  i64 stride;        // in bytes
  u64 max_positive;  // bit patterns above this one are negative numbers
  u16 width;         // bytes in one entry, or 0 if there is none
  u16 load_bytes;    // the same if entries are aligned, and otherwise 1
  u32 are_offsets;
  u32 listed[66];  // a few offsets from the host travel here, without an upload

  __device__ u32 segments() const { return groups + 2; }
};

// The boundaries of consecutive segments, in shared memory.
// Segment `first + i` is rows `bounds[i]` to `bounds[i + 1]`.
struct SegmentWindow {
  static constexpr u32 kPerLane = 8;
  static constexpr u32 kSegments = kPerLane * kWarp;

  u32 bounds[kSegments + 1];

  __device__ Segment segment(const GroupSizes& sizes, u32 first, u32 slot) const {
    const u32 group = first + slot - 1;
    return {group < sizes.groups ? int(group) : -1, bounds[slot], bounds[slot + 1] - bounds[slot]};
  }

  // Windows are loaded in order, starting at `first == 0`.
  __device__ void load(const GroupSizes& sizes, u32 first) {
    const u32 start = first == 0 ? 0 : bounds[kSegments];
    u32 ends[kPerLane];
    const u32 mine = lane_id() * kPerLane;
    if (sizes.load_bytes == 4) {
      read(sizes, first + mine, ends, [](const char* at) { return *(const u32*)at; });
    } else if (sizes.load_bytes == 8) {
      read(sizes, first + mine, ends, [](const char* at) { return *(const u64*)at; });
    } else {
      read(sizes, first + mine, ends, [&](const char* at) { return bytewise(sizes, at); });
    }

    // A running maximum, or a saturating sum. Both terms are below 2^31.
    const auto combine = [&](u32 before, u32 entry) {
      return sizes.are_offsets ? max(before, entry) : min(before + entry, sizes.length);
    };
#pragma unroll
    for (u32 i = 1; i < kPerLane; ++i) ends[i] = combine(ends[i - 1], ends[i]);
    const u32 earlier = __shfl_up_sync(kAllLanes, warp_scan(ends[kPerLane - 1], combine), 1);
    const u32 before = lane_id() == 0 ? start : combine(start, earlier);

    __syncwarp();
    if (lane_id() == 0) bounds[0] = start;
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) bounds[mine + i + 1] = combine(before, ends[i]);
    __syncwarp();
  }

 private:
  __device__ static u32 within_axis(const GroupSizes& sizes, u64 entry) {
    return entry > sizes.max_positive ? 0 : min(entry, u64(sizes.length));
  }

  // For narrow or misaligned entries.
  __device__ static u32 bytewise(const GroupSizes& sizes, const char* address) {
    u64 entry = 0;
#pragma unroll 1
    for (u32 i = sizes.width; i-- > 0;) entry = entry << 8 | u8(address[i]);
    return within_axis(sizes, entry);
  }

  // Each segment's entry, held within the axis. Every lane loads, so that the loads overlap.
  template <class Load>
  __device__ static void read(const GroupSizes& sizes, u32 first, u32 (&entries)[kPerLane],
                              Load load) {
    const char* data = sizes.data ? sizes.data : reinterpret_cast<const char*>(sizes.listed);
    const u32 last = sizes.groups + sizes.are_offsets - 1;
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      const u32 index = first + i - !sizes.are_offsets;  // sizes have none for the first segment
      const u32 entry = within_axis(sizes, load(data + min(index, last) * sizes.stride));
      entries[i] = first + i > sizes.groups ? sizes.length : int(index) < 0 ? 0 : entry;
    }
    if (sizes.data && first + kSegments < last) prefetch(data + (first + kSegments) * sizes.stride);
  }
};
