// Turns the caller's sizes or offsets into clamped boundaries, with one warp.
//
// The ragged axis is cut into G + 2 segments: the rows before the first group, the G groups, and
// the rows after the last. Whatever the input holds, the segments cover the axis exactly once.
//
// In a build with NESTED=1, the axis is first cut into equal batches, each with sizes of its own,
// and only some of their groups need have a matrix. With GROUP_RANGE=1, a launch has only some of
// the matrices, and leaves the rows of the others alone. FEW_GROUPS=1 only saves time.
#pragma once
#include "common.cuh"

#ifndef NESTED
#define NESTED 0
#endif
#ifndef GROUP_RANGE
#define GROUP_RANGE 0
#endif
#ifndef FEW_GROUPS
#define FEW_GROUPS 0
#endif
constexpr bool kNested = NESTED, kHasRange = GROUP_RANGE;

struct Segment {
  int group;  // which matrix it has, or negative if none
  u32 start, length;
};

// Integers of any type. These structs are mirrored in structs.py.
struct Integers {
  const char* data;
  i64 stride, batch_stride;  // in bytes
  u64 max_positive;          // bit patterns above this one are negative numbers
  u32 width;                 // bytes in one, or 0 if there is none
  u32 load_bytes;            // the same if they are aligned, and otherwise 1

  __device__ u32 clamp(u64 bits, u32 most) const {
    return bits > max_positive ? 0 : min(bits, u64(most));
  }

  __device__ u64 bytewise(const char* address) const {
    u64 bits = 0;
#pragma unroll 1
    for (u32 i = width; i-- > 0;) bits = bits << 8 | u8(address[i]);
    return bits;
  }

  // Calls `body` with the quickest function that takes one's address and returns its bits.
  template <class Body>
  __device__ void with_load(Body body) const {
    if (load_bytes == 4) {
      body([](const char* at) { return *(const u32*)at; });
    } else if (load_bytes == 8) {
      body([](const char* at) { return *(const u64*)at; });
    } else {
      body([&](const char* at) { return bytewise(at); });
    }
  }
};

// Each batch has `held` matrices, for its groups from `group_offset` on. `share` batches in a row
// have the same ones.
struct Nesting {
  Integers group_offset;  // added to `host_group_offset`
  u32 host_group_offset;
  u32 batches, share, held;
  u32 batch_step, group_step;  // between matrices
};

struct GroupSizes {
  Integers entries;  // with null data if they are `listed`
  u32 length;        // of the ragged axis
  u32 groups;        // in a batch. Any that have no entry are empty.
  u32 count;         // of entries in a batch
  u16 are_sums;      // boundaries, as opposed to sizes
  u16 has_start;     // whether the first entry is where the first group starts
  Nesting nesting;
  u32 range_start, range_length;  // a range from 0 also takes the rows that belong to no group
  u32 listed[66];                 // a few offsets from the host travel here, without an upload
  char* report_to;                // null if they are clamped silently: see bad_sizes.cuh

  __device__ u32 batches() const { return kNested ? nesting.batches : 1; }
  __device__ u32 segments() const { return batches() * (groups + 2); }
  __device__ u32 batch_of(u32 segment) const {
    return kNested ? min(segment / (groups + 2), batches() - 1) : 0;
  }
  __device__ u32 in_batch(u32 segment) const { return segment - batch_of(segment) * (groups + 2); }

  __device__ int matrix_of(u32 segment) const {
    const u32 group = in_batch(segment) - 1, batch = batch_of(segment);
    if (group >= groups) return -1;
    if (!kNested) return group;
    const Integers& offset = nesting.group_offset;
    const u64 bits = offset.bytewise(offset.data + batch * offset.batch_stride);
    const u32 held = group - offset.clamp(bits, count - has_start) - nesting.host_group_offset;
    if (held >= nesting.held) return -1;
    return batch / nesting.share * nesting.batch_step + held * nesting.group_step;
  }
};

// The boundaries of consecutive segments, in shared memory.
// Segment `first + i` is rows `bounds[i]` to `bounds[i + 1]`.
struct SegmentWindow {
  static constexpr u32 kPerLane = FEW_GROUPS ? 1 : 8;
  static constexpr u32 kSegments = kPerLane * kWarp;

  u32 bounds[kSegments + 1];

  __device__ Segment segment(const GroupSizes& sizes, u32 first, u32 slot) const {
    Segment segment{sizes.matrix_of(first + slot), bounds[slot], bounds[slot + 1] - bounds[slot]};
    if (kHasRange && (segment.group >= 0 || sizes.range_start > 0)) {
      segment.group -= sizes.range_start;
      if (u32(segment.group) >= sizes.range_length) segment.length = 0;
    }
    return segment;
  }

  // Windows are loaded in order, starting at `first == 0`.
  __device__ void load(const GroupSizes& sizes, u32 first) {
    const u32 start = first == 0 ? 0 : bounds[kSegments], length = sizes.length / sizes.batches();
    u32 ends[kPerLane];
    const u32 mine = lane_id() * kPerLane;
    sizes.entries.with_load([&](auto load) { read(sizes, first + mine, ends, load); });

    // A running maximum, or a saturating sum, within each batch. Both terms are below 2^31.
    const auto combine = [&](u32 before, u32 entry) {
      if (entry & kRestart) return entry;
      const u32 end = before & ~kRestart;
      return before & kRestart | (sizes.are_sums ? max(end, entry) : min(end + entry, length));
    };
#pragma unroll
    for (u32 i = 1; i < kPerLane; ++i) ends[i] = combine(ends[i - 1], ends[i]);
    const u32 earlier = __shfl_up_sync(kAllLanes, warp_scan(ends[kPerLane - 1], combine), 1);
    const u32 carried = start - sizes.batch_of(first) * length;
    const u32 before = lane_id() == 0 ? carried : combine(carried, earlier);

    __syncwarp();
    if (lane_id() == 0) bounds[0] = start;
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      const u32 end = combine(before, ends[i]) & ~kRestart;
      bounds[mine + i + 1] = sizes.batch_of(first + mine + i) * length + end;
    }
    __syncwarp();
  }

 private:
  static constexpr u32 kRestart = u32(kNested) << 31;  // marks a batch's first segment

  // Each segment's entry, held within its batch. Every lane loads, so that the loads overlap.
  template <class Load>
  __device__ static void read(const GroupSizes& sizes, u32 first, u32 (&ends)[kPerLane],
                              Load load) {
    const Integers& entries = sizes.entries;
    const char* data = entries.data ? entries.data : reinterpret_cast<const char*>(sizes.listed);
    const u32 length = sizes.length / sizes.batches();
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      const u32 segment = sizes.in_batch(first + i), index = segment - !sizes.has_start;
      const char* batch = data + sizes.batch_of(first + i) * entries.batch_stride;
      const u64 bits = load(batch + min(index, sizes.count - 1) * entries.stride);
      const u32 entry = index < sizes.count ? entries.clamp(bits, length) : 0;
      ends[i] = segment > sizes.groups ? length : entry | (segment == 0 ? kRestart : 0);
    }
    const u32 ahead = first + kSegments;
    if (entries.data && ahead < sizes.count) prefetch(data + ahead * entries.stride);
  }
};
