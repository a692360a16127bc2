// A stage whose rows and weights are both multiplied as e4m3. See stage.cuh for the ordinary one.
//
// It has two units of each of the block's two slices, their scales, the rows' scales, and 128 codes
// of each row. The tensor cores sum those 128 products, and a consumer adds that to its sums in
// float32, times both scales.
//
// This product is not transposed. If it were, a thread would need a scale for every second sum, and
// to load and multiply those would take it as long as the tensor cores need.
#pragma once
#include "hopper/row_tile.cuh"
#include "portable/ptx.cuh"
#include "scaled_rows.cuh"

struct ScaledLayout {
  static constexpr u32 kUnits = kScaledColumns / kUnitK, kCodeBytes = kUnitColumns * kUnitK;
  static constexpr u32 kRowScales = kUnits * RowTile::kSlices * kCodeBytes;
  static constexpr u32 kWeightScales = kRowScales + kTileRows * 4;
  static constexpr u32 kRows = round_up(kWeightScales + RowTile::kSlices * 4, 1024);
  static constexpr u32 kBytes = kRows + kTileRows * kLineBytes;
};

// Fills in the scales. It stands where gather.cuh's Gatherer does, since TMA could neither
// start at any row nor take any strides.
template <class Format>
class ScaleGatherer {
 public:
  __device__ ScaleGatherer(const RowScales& scales, const QuantizedWeights<Format>& b,
                           const Tile& tile, u32 warp)
      : scales_(scales),
        row_(warp * kWarp + lane_id()),
        rows_(tile.rows - row_),
        from_(reinterpret_cast<const char*>(scales.at(tile.row + row_, 0))) {
    const Slice slice = RowTile::slice(tile, row_ % RowTile::kSlices);
    if (Format::kScaleColumns > 1 && row_ < RowTile::kSlices && slice.columns) {
      of_slice_ = b.scales(tile.group, slice.column, 0);
    }
  }

  __device__ void prepare(u32, u32) {}

  // A thread's two rows lie 8 apart, and their scales side by side.
  __device__ void load(u32 stage, Barrier& full, u32) {
    const u32 to =
        stage + ScaledLayout::kRowScales + 4 * (row_ / 16 * 16 + row_ % 8 * 2 + row_ / 8 % 2);
#pragma unroll
    for (int row = 0; row < int(kTileRows); row += kGatherers * kWarp) {
      copy_async<4>(to + 4 * row, from_ + row * scales_.row_stride, row >= rows_);
    }
    if (of_slice_) {
      copy_async<4>(stage + ScaledLayout::kWeightScales + 4 * row_, of_slice_, false);
      of_slice_ += ScaledLayout::kUnits * Format::kHeaderStep;
    }
    full.arrive_after_copies();
    from_ += scales_.block_stride;
  }

 private:
  const RowScales& scales_;
  const u32 row_;
  const int rows_;
  const char *from_, *of_slice_ = nullptr;
};

template <class Format>
struct ScaledStage : ScaledLayout {
  static constexpr u32 kBlockK = kScaledColumns;
  static constexpr bool kHasRaggedK = false, kIsQuantized = true;
  static constexpr bool kScalesBlocks = Format::kScaleColumns > 1;  // and otherwise whole columns
  static_assert(Format::kIsKMajor && Format::kUnitBytes % 64 == 0);

  using Writer = EvenWriter<kBytes>;
  using Reader = EvenReader<kBytes>;

  __device__ static u32 block_k(const Tile&, u32) { return kBlockK; }
  __device__ static u32 bytes(const Tile&, u32) { return kBytes; }

  // One tensor map for all four units would be slower than these copies.
  __device__ static auto loader(const Sources<QuantizedWeights<Format>>& sources, const Tile& tile,
                                u32 row_step) {
    const u64 policy = tile.owns_weights ? evict_first() : evict_normally();
    Vector<const char*, RowTile::kSlices> from;
    u32 expected = round_up(tile.rows, row_step) * kLineBytes;
#pragma unroll
    for (u32 i = 0; i < RowTile::kSlices; ++i) {
      const Slice slice = RowTile::slice(tile, i);
      from[i] = pinned(slice.columns ? sources.b.unit(sources.b_group, slice.column, 0) : nullptr);
      expected += slice.columns ? kUnits * kCodeBytes : 0;
    }
    return [&, row_step, policy, from, expected = pinned(expected)](u32 stage, Barrier& full,
                                                                    u32 k) {
      full.arrive_expecting(expected);
#pragma unroll 1
      for (u32 row = block_rank() * row_step; row < tile.rows; row += kClusterBlocks * row_step) {
        multicast_box(stage + kRows + row * kLineBytes, sources.a, k, tile.row + row, 0, full,
                      kAllBlocks);
      }
      // A last unit that is alone comes twice, so that the rows' zeros meet no stale NaN.
      const u64 first = u64(k / kUnitK) * Format::kUnitBytes;
      const u64 second = first + (tile.k_length - k > kUnitK ? Format::kUnitBytes : 0);
#pragma unroll
      for (u32 i = 0; i < RowTile::kSlices; ++i) {
        if (!from.values[i]) break;
        load_bytes(stage + i * kCodeBytes, from.values[i] + first, kCodeBytes, full, policy);
        load_bytes(stage + (RowTile::kSlices + i) * kCodeBytes, from.values[i] + second, kCodeBytes,
                   full, policy);
      }
    };
  }

  // By a consumer, for all of a tile's k.
  template <class Writing>
  __device__ static void multiply(Accumulator& sum, Reader& stages, u32 consumer, const Tile& tile,
                                  u32, Writing&) {
    const u32 first = consumer * RowTile::kConsumerRows;
    if (first >= tile.rows || RowTile::slice(tile, 0).columns == 0) {
#pragma unroll 1
      for (u32 k = 0; k < tile.k_length; k += kBlockK) stages.acquire(kBytes), stages.release();
      return;
    }
    const u32 own_scales = pinned(kRowScales + 4 * first + thread_in_warpgroup() / 4 * 8);
#pragma unroll 1
    for (u32 k = 0; k < tile.k_length; k += kBlockK) {
      const u32 stage = stages.acquire(kBytes);
      const Scales of_rows = scales_at(stage + own_scales);
      const Scales of_slices = kScalesBlocks ? scales_at(stage + kWeightScales) : Scales{1, 1};
      Accumulator products;
      multiply_e4m3(products.values, stage, kRows + first * kLineBytes);
      wgmma_finish(products);
      stages.release();
#pragma unroll
      for (u32 i = 0; i < sum.kValues; ++i) {
        const float scale =
            rounded_product(of_rows.values[i / 2 % 2], of_slices.values[i / RowTile::kSliceValues]);
        sum.values[i] = fmaf(scale, products.values[i], sum.values[i]);
      }
    }
  }

  // Applies the scales of whole columns, if the format has such.
  __device__ static void finish(Accumulator& sum, const QuantizedWeights<Format>& b,
                                const Tile& tile) {
    if (kScalesBlocks || tile.k_length == 0) return;
    RowTile::each_column(sum, tile, [&](u32 column) {
      const char* scale =
          b.scales(tile.group, column, 0) + Format::scale_offset(column % kUnitColumns, 0);
      return [factor = *reinterpret_cast<const float*>(scale)](float sum) { return sum * factor; };
    });
  }

 private:
  using Scales = Vector<float, 2>;

  __device__ static Scales scales_at(u32 address) {
    u32 words[2];
    load_shared_words<2>(address, words);
    return {__uint_as_float(words[0]), __uint_as_float(words[1])};
  }
};
