// Writes a warpgroup's accumulator, whose m runs along the output's columns and n along its rows.
//
// Both epilogues have the same interface: `take` is given a finished accumulator, and `step` or
// `flush` write out what `take` has held back.
#pragma once
#include "hopper/ptx.cuh"
#include "hopper/wgmma.cuh"
#include "product.cuh"

// What one warpgroup holds of the output. `columns` counts to the end of the tile.
struct Slice {
  static constexpr u32 kPartStep = (kHasHalves ? 1 : 2) * kSliceColumns;

  u32 row, rows;
  u32 column, columns;

  __device__ Slice part(u32 i) const {
    const u32 before = i * kPartStep;
    return i == 0 || before < columns ? Slice{row, rows, column + before, columns - before}
                                      : Slice{};
  }
};

__device__ inline u32 thread_in_warpgroup() { return threadIdx.x % 128; }

// The first of a thread's two columns in its slice. The other is 8 further on.
__device__ inline u32 thread_column() { return thread_in_warpgroup() / kWarp * 16 + lane_id() / 4; }

// `alpha * sum + bias` for one thread. Made before the products, which hide the bias's latency.
template <class T, class Result>
class Affine {
 public:
  template <class Columns = InOrder>
  __device__ Affine(const Output& out, int group, const Slice& slice, Columns stored = {})
      : out_(out) {
#pragma unroll
    for (u32 i = 0; i < 2 * kParts; ++i) {
      const u32 column = thread_column() + i % 2 * 8 + i / 2 * Slice::kPartStep;
      if (!out.bias || group < 0 || column >= slice.columns) continue;
      const char* bias = out.bias_at(group, stored(slice.column + column));
      bias_bits_[i] =
          is_float32() ? *reinterpret_cast<const u32*>(bias) : *reinterpret_cast<const u16*>(bias);
    }
  }

  // Unless something was `summed`, the accumulator still holds an earlier tile.
  __device__ void apply(Accumulator& sum, bool summed) const {
    if (summed && out_.alpha.real == 1 && !out_.bias) return;
    const float alpha = summed ? out_.alpha.real : 0;
#pragma unroll
    for (u32 i = 0; i < sum.kValues; ++i) {
      sum.values[i] =
          fmaf(alpha, summed ? sum.values[i] : 0, decode(i / (kPartRows / 2) * 2 + i / 2 % 2));
    }
  }

 private:
  __device__ bool is_float32() const {
    return sizeof(T) == 4 || (sizeof(Result) == 4 && out_.bias_has_result_type);
  }

  __device__ float decode(u32 i) const {
    const u32 bits = bias_bits_[i];
    return is_float32() ? __uint_as_float(bits) : float(reinterpret_cast<const T&>(bits));
  }

  const Output& out_;
  u32 bias_bits_[2 * kParts] = {};
};

[[maybe_unused]] constexpr u32 kChunkRows = 32;

// For 16-bit rows on 16-byte boundaries, without beta.
//
// The result is rounded into 64 spare registers, which frees the accumulator at once. It leaves a
// chunk at a time while the next tile multiplies, transposed through shared memory so that each
// row is stored as one 128-byte line. Plain stores, unlike TMA's, can stop at any row.
//
// With a short k, a consumer's waits for shared memory take longer than its products. So each chunk
// is staged a step before it is read back, and the two waits overlap.
template <class T>
class OverlappedEpilogue {
 public:
  using Result = T;

  __device__ OverlappedEpilogue(const Output& first, u32 staging, u32 barrier)
      : row_stride_(first.row_stride), staging_(staging), barrier_(barrier) {}

  template <class Columns = InOrder>
  __device__ void take(const Accumulator& sum, const Output& out, int group, const Slice& slice,
                       Columns stored = {}) {
#pragma unroll
    for (u32 i = 0; i < sum.kValues / 2; ++i) {
      pairs_[i] = pack<T>(sum.values[2 * i], sum.values[2 * i + 1]);
    }
    const u32 row = thread_in_warpgroup() / 8, column = thread_in_warpgroup() % 8 * 8;
    to_ = out.at(group, slice.row + row, stored(slice.column + column));
    row_stride_ = out.row_stride;
    thread_rows_ = column < slice.columns ? int(slice.rows - row) : 0;
    if (kIsWide)
      to_second_ = column < slice.part(1).columns ? stored(Slice::kPartStep) * sizeof(T) : 0;
    chunk_ = 0;
    chunks_ = ceil_div(slice.rows, kChunkRows) * kParts;
    if (chunks_ > 0) stage_chunk<0, 1>(0);
  }

  __device__ void step() {
    if (chunk_ < chunks_) write_chunk();
  }

  __device__ void flush() {
#pragma unroll 1
    while (chunk_ < chunks_) write_chunk();
  }

 protected:
  // The 16-byte piece `piece` of a row, swizzled against bank conflicts.
  __device__ u32 staged(u32 row, u32 piece) const {
    return staging_ + buffer_ + row * 128 + (piece ^ row % 8) * 16;
  }

  // With two, one barrier a chunk is enough.
  __device__ void switch_buffers() { buffer_ ^= kChunkRows * 128; }

  // Stages the `wanted` one of a range of chunks, in which the parts take turns. Registers need
  // constant indices, and this search takes less time than a predicated store for each chunk.
  template <u32 kFirst, u32 kEnd>
  __device__ void stage_chunk(u32 wanted) const {
    if constexpr (kEnd - kFirst == 1) {
      const u32 lane = lane_id(), warp = thread_in_warpgroup() / kWarp;
      const u32 to = staged(lane % 8 + lane / 16 * 8, warp * 2 + lane / 8 % 2);
      const u32* pairs = &pairs_[kFirst % kParts * kPartRows / 4 + kFirst / kParts * 8];
      store_transposed(to, pairs);
      store_transposed(to + 16 * 128, pairs + 4);
    } else if (constexpr u32 kMiddle = (kFirst + kEnd) / 2; wanted < kMiddle) {
      stage_chunk<kFirst, kMiddle>(wanted);
    } else {
      stage_chunk<kMiddle, kEnd>(wanted);
    }
  }

  // Writes the chunk that is staged, and stages the next.
  __device__ void write_chunk() {
    sync_warpgroup(barrier_);
    const u32 from = staged(thread_in_warpgroup() / 8, thread_in_warpgroup() % 8);
    const uint4 pieces[2] = {load_shared(from), load_shared(from + 16 * 128)};
    switch_buffers();
    if (chunk_ + 1 < chunks_) stage_chunk<1, kTileRows / kChunkRows>(chunk_ + 1);

    const bool is_second = chunk_ % kParts;
    char* to = to_ + (is_second ? to_second_ : 0);
#pragma unroll
    for (int row = 0; row < int(kChunkRows); row += 16, to += 16 * row_stride_) {
      if (row < thread_rows_ && (!is_second || to_second_)) store_global(to, pieces[row / 16]);
    }
    if (chunk_ % kParts == kParts - 1)
      to_ = to - (kIsWide ? to_second_ : 0), thread_rows_ -= kChunkRows;
    ++chunk_;
  }

  i64 row_stride_;
  const u32 staging_, barrier_;
  u32 buffer_ = 0;
  u32 pairs_[Accumulator::kValues / 2] = {};
  char* to_ = nullptr;
  u32 to_second_ = 0;    // bytes further on, if the thread has columns in that part
  int thread_rows_ = 0;  // left in the slice, from this thread's row on
  u32 chunk_ = 0, chunks_ = 0;
};

// The build defines ADDS_IN_CACHE for a float32 gradient that is added to earlier ones. Reading
// those would take about as long as the product.
#ifdef ADDS_IN_CACHE
[[maybe_unused]] constexpr bool kAddsInCache = true;
#else
[[maybe_unused]] constexpr bool kAddsInCache = false;
#endif

// The cache takes subnormal numbers for zeros. That changes no sum with a term as large as these:
// a subnormal is less than half its last place, and what cancels it leaves a multiple of that
// place.
template <u32 kCount>
__device__ bool are_far_from_subnormal(const float* terms) {
  float least = fabsf(terms[0]);
#pragma unroll
  for (u32 i = 1; i < kCount; ++i) least = fminf(least, fabsf(terms[i]));
  return least >= 0x1p-100f;
}

// Each thread writes its own elements, plus `beta` times what was there.
template <class Result>
__device__ void write_part(const Output& out, float beta, const float* sums, int group,
                           const Slice& slice) {
  const u32 row = lane_id() % 4 * 2, column = thread_column();
  char* corner = out.at(group, slice.row + row, slice.column + column);
  int rows = slice.rows - row;
  const bool has_column[2] = {column < slice.columns, column + 8 < slice.columns};

  constexpr u32 kBatch = 4 * kChunkRows / 8;  // a chunk's loads are in flight together
#pragma unroll
  for (u32 first = 0; first < kPartRows / 2; first += kBatch) {
    if (rows <= 0) break;
    const auto each_element = [&](auto visit) {
      char* pair = corner;
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        char* element = pair + i % 2 * out.row_stride + i / 2 % 2 * 8 * out.column_stride;
        if (int(i / 4 * 8 + i % 2) < rows && has_column[i / 2 % 2]) {
          visit(i, *reinterpret_cast<Result*>(element));
        }
        if (i % 4 == 3) pair += 8 * out.row_stride;
      }
    };
    if (kAddsInCache && beta == 1 && are_far_from_subnormal<kBatch>(sums + first)) {
      each_element([&](u32 i, Result& element) { add_to_global(&element, sums[first + i]); });
    } else {
      float old[kBatch] = {};
      if (beta != 0) each_element([&](u32 i, Result& element) { old[i] = element; });
      each_element(
          [&](u32 i, Result& element) { element = Result(fmaf(beta, old[i], sums[first + i])); });
    }
    corner += kChunkRows * out.row_stride;
    rows -= kChunkRows;
  }
}

template <class Result>
__device__ void write_directly(const Output& out, float beta, const Accumulator& sum, int group,
                               const Slice& slice) {
#pragma unroll
  for (u32 i = 0; i < kParts; ++i) write_part<Result>(out, beta, sum.part(i), group, slice.part(i));
}

// Asks for what `beta` multiplies before the tile's product, which then hides the wait for it.
template <class Result>
__device__ void prefetch_old(const Output& out, int group, const Slice& slice) {
  if (out.beta.real == 0 || out.column_stride != sizeof(Result)) return;
  constexpr u32 kLineColumns = 128 / sizeof(Result), kLines = kSliceColumns / kLineColumns;
#pragma unroll
  for (u32 i = 0; i < kParts; ++i) {
    const Slice part = slice.part(i);
    const u32 column = thread_in_warpgroup() % kLines * kLineColumns;
    const u32 rows = column < part.columns ? part.rows : 0;
    for (u32 row = thread_in_warpgroup() / kLines; row < rows; row += 128 / kLines) {
      prefetch_line_to_l2(out.at(group, part.row + row, part.column + column));
    }
  }
}

// For any type, strides and beta: a tile is written before the next one starts.
template <class T>
class DirectEpilogue {
 public:
  using Result = T;

  __device__ DirectEpilogue(const Output&, u32, u32) {}

  __device__ void take(const Accumulator& sum, const Output& out, int group, const Slice& slice) {
    write_directly<T>(out, out.beta.real, sum, group, slice);
  }
  __device__ void step() {}
  __device__ void flush() {}
};
