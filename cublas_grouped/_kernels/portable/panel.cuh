// One operand's block of k in shared memory, and how it gets there.
//
// The two operands are treated alike. A panel keeps the orientation that it has in global memory.
#pragma once
#include "portable/ptx.cuh"
#include "product.cuh"

#ifndef FETCHES_AHEAD
#define FETCHES_AHEAD 0
#endif

struct Place {
  u32 outer, k;
};

// Of a block's copies: every `count`-th, from `index` on.
struct Share {
  u32 index = 0, count = 1;
};

// Lines are swizzled so that no fragment has a bank conflict. Padding them would do that too, but
// cp.async is slower once a cache line's bytes land in two rows of the banks.
template <class T, u32 kOuter, u32 kBlockK, bool kIsKMajor>
class Panel {
 public:
  using Element = T;
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr u32 kLines = kKMajor ? kOuter : kBlockK, kLength = kKMajor ? kBlockK : kOuter;

  // The element at `mine + step`, of which the second is a constant and the two have no bit in
  // common. Then their swizzles combine by XOR, and most of the step folds into the instruction.
  __device__ T& at(Place mine, Place step) { return at(offset(mine), step); }

  __device__ T& at(u32 my_offset, Place step) {
    const u32 address = shared_address(this) + my_offset ^ offset(step) % kRowBytes;
    return static_cast<T*>(__cvta_shared_to_generic(address))[offset(step) / kRowBytes * kRow];
  }

  __device__ static u32 offset(Place place) {
    const u32 line = kKMajor ? place.outer : place.k, element = kKMajor ? place.k : place.outer;
    const u32 swizzle = line / kLinesInRow * kRun % (kRow / kLinesInRow);
    return (line * kLength + (element ^ swizzle)) * sizeof(T);
  }

 private:
  static constexpr u32 kRowBytes = 128, kRow = kRowBytes / sizeof(T);  // across all banks
  static constexpr u32 kLinesInRow = ceil_div(kRow, kLength);
  static constexpr u32 kRun = sizeof(T) == 2 ? 8 : kKMajor ? 4 : 32 / sizeof(T);  // kept whole

  alignas(kRowBytes) T elements_[kLines * kLength];
};

// Copies `bytes` at a time, which must divide a line, and be kWidest or one of the narrower widths
// down to kNarrowest. If that is one element, any strides will do.
// What lies outside the tile arrives as zeros, so nothing of another group is ever multiplied.
// A loader that `kGathers` is k-major, and reads in shared memory which row each line is.
template <class Panel, u32 kWidest, u32 kNarrowest, u32 kThreads, bool kGathers = false>
class PanelLoader {
 public:
  using Target = Panel;

  __device__ PanelLoader(const Matrices& matrices, u32 bytes, int group, u32 first, u32 extent,
                         u32 k_start, const u32* rows = nullptr)
      : matrices_(matrices),
        bytes_(kWidest == kNarrowest ? kWidest : bytes),
        extent_(extent),
        rows_(rows) {
    const Place mine = place(line(bytes_), element(bytes_));
    from_ = matrices.data + group * matrices.group_stride +
            (kGathers ? 0 : first + mine.outer) * matrices.outer_stride +
            (k_start + mine.k) * matrices.k_stride;
    if constexpr (FETCHES_AHEAD) {  // such a tile has the registers, and no warps to hide the work
      const auto [offset, k, outer_left] = first_copy(bytes_);
      kept_ = {pinned(offset), pinned(k), pinned(outer_left)};
    }
  }

  __device__ void move_by(i64 bytes) { from_ += bytes; }

  __device__ void load_next(Panel& panel, int k_left, Share share = {}) {
    load<kWidest>(panel, k_left, share);
    if (share.index + 1 < share.count) return;
    from_ += (kKMajor ? Panel::kLength : Panel::kLines) * matrices_.k_stride;
  }

 private:
  static constexpr bool kKMajor = Panel::kKMajor;
  static constexpr u32 kSize = sizeof(typename Panel::Element);

  __device__ static constexpr u32 threads_in_line(u32 bytes) {
    return Panel::kLength * kSize / bytes;
  }
  __device__ static u32 line(u32 bytes) { return threadIdx.x * bytes / kSize / Panel::kLength; }
  __device__ static u32 element(u32 bytes) { return threadIdx.x * bytes / kSize % Panel::kLength; }
  __device__ static Place place(u32 line, u32 element) {
    return kKMajor ? Place{line, element} : Place{element, line};
  }

  // A thread's, in each block of k.
  struct FirstCopy {
    u32 offset;
    int k, outer_left;
  };

  __device__ FirstCopy first_copy(u32 bytes) const {
    const Place mine = place(line(bytes), element(bytes));
    return {Panel::offset(mine), int(mine.k), int(extent_ - mine.outer)};
  }

  template <u32 kBytes>
  __device__ void load(Panel& panel, int k_left, Share share) const {
    if constexpr (kBytes > kNarrowest) {
      if (bytes_ != kBytes)
        return load<(kBytes == 16 && kSize == 2 ? 4 : kSize)>(panel, k_left, share);
    }
    constexpr u32 kLinesAtOnce = kThreads / threads_in_line(kBytes);
    static_assert(kLinesAtOnce > 0);
    const u32 first = line(kBytes);
    const auto [offset, k, outer_left] = FETCHES_AHEAD ? kept_ : first_copy(kBytes);
    const int lines = kKMajor ? (k < k_left ? outer_left : 0) : (outer_left > 0 ? k_left - k : 0);
    const i64 step = kLinesAtOnce * (kKMajor ? matrices_.outer_stride : matrices_.k_stride);
    const char* from = from_;
#pragma unroll
    for (int further = 0; further < int(Panel::kLines); further += kLinesAtOnce, from += step) {
      if (kLinesAtOnce > Panel::kLines && first >= Panel::kLines) break;
      if (further / kLinesAtOnce % share.count != share.index) continue;
      if (kGathers) from = from_ + rows_[first + further] * matrices_.outer_stride;
      copy_async<kBytes>(shared_address(&panel.at(offset, place(further, 0))), from,
                         further >= lines);
    }
  }

  const Matrices& matrices_;
  const u32 bytes_;
  const int extent_;
  const u32* const rows_;
  const char* from_;
  FirstCopy kept_;
};
