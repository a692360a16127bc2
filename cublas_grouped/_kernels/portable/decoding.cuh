// A b that is quantized: its units in shared memory, and a warp that decodes them in registers.
//
// A warp's part of wgmma's first operand is also mma's. So the product is computed transposed here
// too, with the same layout and decoders.
#pragma once
#include "portable/warp_tile.cuh"
#include "transposing.cuh"

template <class StoredAs, u32 kColumns, u32 kBlockK>
struct Units {
  using Format = StoredAs;
  static constexpr u32 kSlices = (kIsTransposed ? kBlockK : kColumns) / kUnitColumns;
  static constexpr u32 kUnits = (kIsTransposed ? kColumns : kBlockK) / kUnitK;
  using Run = Choose<kIsTransposed, TransposedRun<Format, kUnits>, UnitRun<Format, kUnits>>;

  alignas(128) char bytes[kSlices][Run::kBytes];
};

// As PanelLoader. A unit that lies outside the tile arrives as zeros, which decode to zeros.
template <class Panel, u32 kThreads>
class UnitLoader {
  using Format = typename Panel::Format;

 public:
  using Target = Panel;

  __device__ UnitLoader(const QuantizedWeights<Format>& weights, u32, int group, u32 first,
                        u32 extent, u32)
      : weights_(weights), group_(group), first_(first), extent_(extent) {
    const u32 column = kIsTransposed ? 0 : first, k = kIsTransposed ? first : 0;
    from_ = weights.unit(group, column, k) + threadIdx.x * 16;
    steps_ = weights.header(group, column) + k / kUnitK * Format::kHeaderStep + threadIdx.x * 16;
  }

  __device__ void load_next(Panel& panel, int k_left, Share = {}) {
    constexpr u32 kBytes = Panel::Run::kSteps, kStep = Format::kHeaderStep;
    constexpr u32 kWholeHeader = kIsTransposed ? Format::kHeaderBytes : 0;
    const u32 columns = kIsTransposed ? k_left : extent_;
    const u32 units = min(ceil_div(kIsTransposed ? extent_ : k_left, kUnitK), Panel::kUnits);
    const u32 bytes = units * Format::kUnitBytes;
#pragma unroll
    for (u32 slice = 0; slice < Panel::kSlices; ++slice) {
      const char* from = from_ + slice * weights_.slice_bytes();
      const u32 to = shared_address(panel.bytes[slice]);
      const bool is_outside = slice * kUnitColumns >= columns;
#pragma unroll
      for (u32 further = 0; further < kBytes; further += kThreads * 16) {
        const u32 offset = further + threadIdx.x * 16;
        if (further + kThreads * 16 > kBytes && offset >= kBytes) break;
        copy_async<16>(to + offset, from + further, offset >= bytes || is_outside);
      }
      if ((kStep || kWholeHeader) && threadIdx.x < (Panel::kUnits * kStep + kWholeHeader) / 16) {
        copy_async<16>(to + kBytes + threadIdx.x * 16, steps_ + slice * weights_.slice_bytes(),
                       (kStep && threadIdx.x >= units) || is_outside);
      }
    }
    const u64 past_slices = Panel::kSlices * weights_.slice_bytes();
    from_ += kIsTransposed ? past_slices : kBytes;
    steps_ += kIsTransposed ? past_slices : Panel::kUnits * kStep;
  }

  // That which holds for all k, if the format has such.
  __device__ float scale_of_sums(u32 column) const {
    const bool has_one = weights_.kScalesSums && !kIsTransposed && group_ >= 0;
    return has_one ? weights_.scale_of_sums(group_, first_ + column) : 1;
  }

 private:
  const QuantizedWeights<Format>& weights_;
  const int group_;
  const u32 first_, extent_;
  const char *from_, *steps_;
};

template <class PanelA, class PanelB, u32 kRows, u32 kColumns>
class DecodingCores {
  using T = typename PanelA::Element;

 public:
  static constexpr u32 kStepK = kUnitK, kLaneRows = kRows / 4, kLaneColumns = kColumns / 8;

  __device__ explicit DecodingCores(Conjugated) {}

  __device__ float sum(u32 i, u32 j) const { return sums_[j][i]; }
  __device__ static u32 row(u32 i) { return i / 2 * 8 + lane_id() % 4 * 2 + i % 2; }
  __device__ static u32 column(u32 j) { return j * 8 + lane_id() / 4; }

  __device__ void multiply(PanelA& a, Place a_corner, PanelB& b, Place b_corner, u32 k) {
    const u32 across = b_corner.outer / kUnitColumns, down = (b_corner.k + k) / kUnitK;
    const typename PanelB::Run units{shared_address(b.bytes[kIsTransposed ? down : across])};
    const u32 thread = b_corner.outer % kUnitColumns * 2 + lane_id();
    u32 pairs[kColumns / 16][kPairs];
#pragma unroll
    for (u32 j = 0; j < kColumns / 16; ++j) {
      units.template decode_unit<T>(kIsTransposed ? across : down, thread + j * kWarp, pairs[j]);
    }
#pragma unroll
    for (u32 quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
      for (u32 i = 0; i < kRows / 16; ++i) {
        u32 rows[4];
        load_fragment<true>(rows, a, a_corner, {16 * i, k + 16 * quarter});
#pragma unroll
        for (u32 step = 0; step < kColumns / 8; ++step) {
          const u32 j = step / 2, half = step % 2, n = 4 * i + 2 * half;
          mma<T>(&sums_[2 * j][n], &sums_[2 * j + 1][n], pairs[j] + 4 * quarter, rows[2 * half],
                 rows[2 * half + 1]);
        }
      }
    }
  }

  template <class Loader>
  __device__ void scale(const Loader& loader, u32 first_column) {
#pragma unroll
    for (u32 j = 0; j < kLaneColumns; ++j) {
      const float factor = loader.scale_of_sums(first_column + column(j));
#pragma unroll
      for (float& sum : sums_[j]) sum *= factor;
    }
  }

 private:
  float sums_[kLaneColumns][kLaneRows] = {};
};
