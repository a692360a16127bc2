// A stable counting sort of the slots by their group, in two launches of the same grid.
//
// Each warp has a run of consecutive slots. The first launch, which has no `order`, writes how many
// of each digit each block has. From that table the second finds where each warp's slots of each
// digit start, and places them.
//
// A digit is the whole key if the counts of all keys fit in shared memory. Otherwise a key has two
// digits, and the sort runs twice: by the low one, and then, in that order, by the high one.
// find_offsets.cu then finds the groups.
//
// Defined by the build: ID (a type), and TWO_DIGITS (0 or 1).
#include "routing.cuh"

constexpr u32 kMostDigits = 1024 + 2;  // mirrored in sorting.py
constexpr u32 kNoDigit = ~0u;

// The slots in the order that they are sorted from, each with the digit that it is sorted by.
struct Input {
  const ID* ids;
  const u32* by_low_digit;  // the result of the first round, in the second
  u32 first, groups, slots, digits;

  __device__ u32 slot_at(u32 index) const {
    return TWO_DIGITS && by_low_digit ? by_low_digit[index] : index;
  }

  __device__ u32 digit_of(u32 slot) const {
    const u32 key = key_of(ids[slot], first, groups);
    if (!TWO_DIGITS) return key;
    return by_low_digit ? key / digits : key % digits;
  }

  // Goes through this warp's run. All lanes call `visit` together, on 32 slots in a row.
  template <class Visit>
  __device__ void each_slot(Visit visit) const {
    constexpr u32 kBatch = 4;  // loads in flight
    const u32 run = round_up(ceil_div(slots, gridDim.x * kWarps), kWarp);
    const u32 start = (blockIdx.x * kWarps + threadIdx.x / kWarp) * run;
    const u32 end = min(start + run, slots);
    for (u32 batch = start; batch < end; batch += kBatch * kWarp) {
      u32 own_slots[kBatch], own_digits[kBatch];
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        const u32 index = batch + i * kWarp + lane_id();
        own_slots[i] = slot_at(min(index, end - 1));
        const u32 digit = digit_of(own_slots[i]);
        own_digits[i] = index < end ? digit : kNoDigit;
      }
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) visit(own_slots[i], own_digits[i]);
    }
  }
};

// By one warp: replaces each count with the sum of those before it.
__device__ void sum_earlier(u32* counts, u32 length) {
  u32 carried = 0;
  for (u32 first = 0; first < length; first += kWarp) {
    const u32 i = first + lane_id(), count = i < length ? counts[i] : 0;
    const u32 end = carried + warp_scan(count, [](u32 a, u32 b) { return a + b; });
    if (i < length) counts[i] = end - count;
    carried = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    sort_slots(const ID* ids, const u32* by_low_digit, u32 first, u32 groups, u32 slots, u32 digits,
               u32* table, u32* order, u32* places, u32* offsets) {
  __shared__ u32 of_warps[kWarps][kMostDigits];  // counts, and then the next place
  __shared__ u32 of_all[kMostDigits], of_earlier_blocks[kMostDigits];
  const Input input{ids, by_low_digit, first, groups, slots, digits};
  u32* const own = of_warps[threadIdx.x / kWarp];

  // Count the digits of each warp.
  for (u32 digit = lane_id(); digit < digits; digit += kWarp) own[digit] = 0;
  __syncwarp();
  begin_pass();
  input.each_slot([&](u32, u32 digit) {
    if (digit != kNoDigit) atomicAdd(&own[digit], 1);
  });
  __syncthreads();

  if (!order) {
    for (u32 digit = threadIdx.x; digit < digits; digit += kThreads) {
      u32 count = 0;
      for (u32 warp = 0; warp < kWarps; ++warp) count += of_warps[warp][digit];
      table[blockIdx.x * digits + digit] = count;
    }
    return;
  }

  // Find where each warp's slots of each digit start.
  for (u32 digit = threadIdx.x; digit < digits; digit += kThreads) {
    u32 all = 0, earlier = 0;
#pragma unroll 16
    for (u32 block = 0; block < gridDim.x; ++block) {
      const u32 count = table[block * digits + digit];
      all += count;
      earlier += block < blockIdx.x ? count : 0;
    }
    of_all[digit] = all, of_earlier_blocks[digit] = earlier;
  }
  __syncthreads();
  if (threadIdx.x < kWarp) sum_earlier(of_all, digits);
  __syncthreads();
  for (u32 digit = threadIdx.x; digit < digits; digit += kThreads) {
    if (!TWO_DIGITS && blockIdx.x == 0 && digit > 0) offsets[digit - 1] = of_all[digit];
    u32 place = of_all[digit] + of_earlier_blocks[digit];
    for (u32 warp = 0; warp < kWarps; ++warp) {
      const u32 count = of_warps[warp][digit];
      of_warps[warp][digit] = place;
      place += count;
    }
  }
  __syncthreads();

  // Place the slots.
  input.each_slot([&](u32 slot, u32 digit) {
    const u32 alike = __match_any_sync(kAllLanes, digit);
    const u32 ahead = __popc(alike & (1u << lane_id()) - 1);
    const u32 place = digit == kNoDigit ? 0 : own[digit] + ahead;
    __syncwarp();
    if (digit != kNoDigit) {
      order[place] = slot, places[slot] = place;
      if (ahead == 0) own[digit] += __popc(alike);
    }
    __syncwarp();
  });
}
