// Writes a warpgroup's accumulator, whose m runs along the output's columns and n along its rows.
//
// All epilogues have the same interface: `take` is given a finished accumulator, and `step` or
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

  // The parts take turns.
  __device__ void write_chunk() {
    const u32 thread = thread_in_warpgroup(), lane = lane_id();
    const u32 in = staged(lane % 8 + lane / 16 * 8, thread / kWarp * 2 + lane / 8 % 2);
#pragma unroll  // registers need constant indices
    for (u32 chunk = 0; chunk < kTileRows / kChunkRows; ++chunk) {
      const u32* pairs = &pairs_[chunk % kParts * kPartRows / 4 + chunk / kParts * 8];
      store_transposed_if(chunk == chunk_, in, pairs);
      store_transposed_if(chunk == chunk_, in + 16 * 128, pairs + 4);
    }
    sync_warpgroup(barrier_);
    const bool is_second = chunk_ % kParts;
    char* to = to_ + (is_second ? to_second_ : 0);
#pragma unroll
    for (int row = 0; row < int(kChunkRows); row += 16, to += 16 * row_stride_) {
      const uint4 piece = load_shared(staged(thread / 8, thread % 8) + row * 128);
      if (row < thread_rows_ && (!is_second || to_second_)) store_global(to, piece);
    }
    if (chunk_ % kParts == kParts - 1)
      to_ = to - (kIsWide ? to_second_ : 0), thread_rows_ -= kChunkRows;
    switch_buffers();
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
    float old[kBatch] = {};
    if (beta != 0) each_element([&](u32 i, Result& element) { old[i] = element; });
    each_element(
        [&](u32 i, Result& element) { element = Result(fmaf(beta, old[i], sums[first + i])); });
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

// For contiguous float32 rows with a multiple of 16 columns. As the gradient of weights, those take
// about as long to write as to multiply.
//
// Half of a tile is written at once. The spare registers hold the other half, which leaves a chunk
// at a time while the next tile multiplies. That takes a `beta` of zero or one, which need no load.
template <class T>
class HalfOverlappedEpilogue {
 public:
  using Result = float;
  static_assert(kSame<T, float>);

  __device__ HalfOverlappedEpilogue(const Output& out, u32, u32) : out_(out) {}

  __device__ void take(const Accumulator& sum, const Output&, int group, const Slice& slice) {
    const float beta = out_.beta.real;
    const bool overlaps = beta == 0 || beta == 1;
    start(group, slice);
    if (overlaps) {
#pragma unroll
      for (u32 first = 0; first < kHalf; first += kBatch) write_chunk(sum.values + first);
    } else {
      Output contiguous = out_;
      contiguous.column_stride = sizeof(float);  // as a constant, which saves registers
      write_directly<float>(contiguous, beta, sum, group, slice);
    }
    if (kIsWide) start(group, slice.part(1));
#pragma unroll
    for (u32 i = 0; i < kHalf; ++i) held_[i] = sum.values[kHalf + i];
    chunks_ = overlaps && slice.rows ? kHalf / kBatch : 0;
  }

  __device__ void step() {
    if (chunks_ == 0) return;
    write_chunk(held_);
#pragma unroll  // registers need constant indices
    for (u32 i = kBatch; i < kHalf; ++i) held_[i - kBatch] = held_[i];
    --chunks_;
  }

  __device__ void flush() {
#pragma unroll 1
    while (chunks_ > 0) step();
  }

 private:
  static constexpr u32 kHalf = Accumulator::kValues / 2, kBatch = 4 * kChunkRows / 8;

  __device__ void start(int group, const Slice& slice) {
    const u32 row = lane_id() % 4 * 2, column = thread_column();
    to_ = out_.at(group, slice.row + row, slice.column + column);
    thread_rows_ = column < slice.columns ? int(slice.rows - row) : 0;
  }

  // A thread has two neighbouring rows of each eight, and two columns of each.
  __device__ void write_chunk(const float* sums) {
    const bool adds = out_.beta.real != 0;
#pragma unroll
    for (u32 i = 0; i < kBatch / 2; ++i) {
      const float* of_row = sums + i / 2 * 4 + i % 2;
      if (int(i / 2 * 8 + i % 2) < thread_rows_) {
        store_or_add(reinterpret_cast<float*>(to_), of_row[0], adds);
        store_or_add(reinterpret_cast<float*>(to_) + 8, of_row[2], adds);
      }
      to_ += (i % 2 ? 7 : 1) * out_.row_stride;
    }
    thread_rows_ -= kChunkRows;
  }

  const Output& out_;
  float held_[kHalf] = {};
  char* to_ = nullptr;
  int thread_rows_ = 0;  // left in the slice, from this thread's row on
  u32 chunks_ = 0;
};
