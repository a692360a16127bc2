// One operand's block of k in shared memory, and how it gets there.
//
// The two operands are treated alike: each has k and an outer axis, the rows of a or the columns
// of b. A panel keeps the orientation that the operand has in global memory.
#pragma once
#include "portable/ptx.cuh"

// Mirrored in _backends/portable.py. Strides are in bytes.
struct Matrices {
  const char* data;
  i64 group_stride, outer_stride, k_stride;
};

struct Place {
  u32 outer, k;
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
  __device__ T& at(Place mine, Place step) {
    const u32 address = shared_address(this) + offset(mine) ^ offset(step) % kRowBytes;
    return static_cast<T*>(__cvta_shared_to_generic(address))[offset(step) / kRowBytes * kRow];
  }

 private:
  static constexpr u32 kRowBytes = 128, kRow = kRowBytes / sizeof(T);  // across all banks
  static constexpr u32 kLinesInRow = ceil_div(kRow, kLength);
  static constexpr u32 kRun = sizeof(T) == 2 || (sizeof(T) == 4 && !kKMajor) ? 8 : 4;  // kept whole

  __device__ static u32 offset(Place place) {
    const u32 line = kKMajor ? place.outer : place.k, element = kKMajor ? place.k : place.outer;
    const u32 swizzle = line / kLinesInRow * kRun % (kRow / kLinesInRow);
    return (line * kLength + (element ^ swizzle)) * sizeof(T);
  }

  alignas(kRowBytes) T elements_[kLines * kLength];
};

// Copies `kBytes` at a time, which must divide a line. If that is one element, any strides will do.
// What lies outside the tile arrives as zeros, so nothing of another group is ever multiplied.
template <class Panel, u32 kBytes, u32 kThreads>
class PanelLoader {
 public:
  __device__ PanelLoader(const Matrices& matrices, int group, u32 first, u32 extent, u32 k_start)
      : matrices_(matrices),
        extent_(extent),
        from_(matrices.data + group * matrices.group_stride +
              (first + (kKMajor ? line() : element())) * matrices.outer_stride +
              (k_start + (kKMajor ? element() : line())) * matrices.k_stride) {}

  __device__ void load_next(Panel& panel, int k_left) {
    const bool is_inside = int(element()) < (kKMajor ? k_left : extent_);
    const int lines = is_inside ? (kKMajor ? extent_ : k_left) - line() : 0;
    const i64 step = kLinesAtOnce * (kKMajor ? matrices_.outer_stride : matrices_.k_stride);
    const char* from = from_;
#pragma unroll
    for (int further = 0; further < int(Panel::kLines); further += kLinesAtOnce, from += step) {
      if (kLinesAtOnce > Panel::kLines && line() >= Panel::kLines) break;
      copy_async<kBytes>(&panel.at(place(line(), element()), place(further, 0)), from,
                         further >= lines);
    }
    from_ += (kKMajor ? Panel::kLength : Panel::kLines) * matrices_.k_stride;
  }

 private:
  static constexpr bool kKMajor = Panel::kKMajor;
  static constexpr u32 kElements = kBytes / sizeof(typename Panel::Element);
  static constexpr u32 kThreadsInLine = Panel::kLength / kElements;
  static constexpr u32 kLinesAtOnce = kThreads / kThreadsInLine;

  __device__ static u32 line() { return threadIdx.x / kThreadsInLine; }
  __device__ static u32 element() { return threadIdx.x % kThreadsInLine * kElements; }
  __device__ static Place place(u32 line, u32 element) {
    return kKMajor ? Place{line, element} : Place{element, line};
  }

  const Matrices& matrices_;
  const int extent_;
  const char* from_;
};
