// A stage whose b is quantized. See stage.cuh for the ordinary one.
//
// It has `kUnits` units of each of the block's two slices, and then the tile's rows of a for each
// unit. A consumer decodes its own part into registers, from where the tensor cores take it.
//
// For `a @ b.T` the tiles are always tall, and a stage has two neighbouring units of one slice.
#pragma once
#include "hopper/stage.cuh"
#include "portable/ptx.cuh"
#include "transposing.cuh"

static_assert(kUnitColumns == kSliceColumns && kUnitK * 2 == kLineBytes);
static_assert(!(kIsTransposed && kIsShort));

template <class T, class Format>
struct QuantizedStage {
  // A short tile's stage costs the producer more time than one unit of MXFP4 takes to arrive.
  static constexpr u32 kUnits = kIsShort ? 4 : 1, kBlockK = kUnits * kUnitK;
  using Run = UnitRun<Format, kUnits>;
  static constexpr u32 kSliceBytes = Run::kBytes;
  using RunOfBoth = TransposedRun<Format, kConsumers>;
  static constexpr u32 kSlicesBytes =
      round_up(kIsTransposed ? RunOfBoth::kBytes : kConsumers * kSliceBytes, 1024);
  static constexpr u32 kMostBytes = kSlicesBytes + kUnits * kTileRows * kLineBytes;
  using Writer = Choose<kIsShort, StageWriter, EvenWriter<kMostBytes>>;
  using Reader = Choose<kIsShort, StageReader, EvenReader<kMostBytes>>;
  static constexpr bool kIsQuantized = true;

  __device__ static u32 rows_bytes(const Tile& tile, u32 row_step) {
    return (tile.rows + row_step - 1 & -row_step) * kLineBytes;
  }

  __device__ static u32 bytes(const Tile& tile, u32 row_step) {
    constexpr u32 kLeast = round_up(StageRing::kMinStageBytes, 1024);
    const u32 needed = kSlicesBytes + kUnits * rows_bytes(tile, row_step);
    return kSlicesBytes >= kLeast ? needed : max(needed, kLeast);
  }

  using Operands = Sources<QuantizedWeights<Format>>;

  // Loads this block's share of the tile's rows for the `unit`th unit of a stage, into both blocks.
  __device__ static void load_rows(u32 lines, Barrier& full, const Operands& sources,
                                   const Tile& tile, u32 row_step, u32 k, u32 unit) {
    const u32 share = (block_rank() + unit) % kClusterBlocks;
#pragma unroll 1
    for (u32 row = share * row_step; row < tile.rows; row += kClusterBlocks * row_step) {
      multicast_box(lines + row * kLineBytes, sources.a, k + unit * kUnitK, tile.row + row,
                    sources.a_group, full, kAllBlocks);
    }
  }

  __device__ static auto loader(const Operands& sources, const Tile& tile, u32 row_step) {
    if constexpr (kIsTransposed) {
      return transposed_loader(sources, tile, row_step);
    } else {
      return plain_loader(sources, tile, row_step);
    }
  }

  __device__ static auto transposed_loader(const Operands& sources, const Tile& tile,
                                           u32 row_step) {
    const u64 policy = tile.owns_weights ? evict_first() : evict_normally();
    const Slice slice = slice_of(tile, 0);
    const u32 first = slice.column / kUnitK,
              units = min(ceil_div(slice.columns, kUnitK), kConsumers);
    const u32 header_bytes = units ? units * Format::kHeaderStep + Format::kHeaderBytes : 0;
    const u32 expected = rows_bytes(tile, row_step) + units * Format::kUnitBytes + header_bytes;
    return [=, &sources, &tile](u32 stage, Barrier& full, u32 k) {
      full.arrive_expecting(expected);
      if (units) {
        load_bytes(stage, sources.b.unit(sources.b_group, k, first * kUnitK),
                   units * Format::kUnitBytes, full, policy);
        if constexpr (RunOfBoth::kHeaderBytes > 0) {  // which other tiles need too
          const char* header = sources.b.header(sources.b_group, k);
          load_bytes(stage + RunOfBoth::kSteps, header + first * Format::kHeaderStep, header_bytes,
                     full, evict_normally());
        }
      }
      load_rows(stage + kSlicesBytes, full, sources, tile, row_step, k, 0);
    };
  }

  __device__ static auto plain_loader(const Operands& sources, const Tile& tile, u32 row_step) {
    const u64 policy = tile.owns_weights ? evict_first() : evict_normally();
    Vector<const char*, kConsumers> from;
    const u32 lines_bytes = pinned(rows_bytes(tile, row_step));
    u32 unit_bytes = lines_bytes;
#pragma unroll
    for (u32 i = 0; i < kConsumers; ++i) {
      const Slice slice = slice_of(tile, i);
      from[i] = pinned(slice.rows ? sources.b.header(sources.b_group, slice.column) : nullptr);
      unit_bytes += slice.rows ? Format::kUnitBytes + Format::kHeaderStep : 0;
    }
    return [&, row_step, policy, from, lines_bytes, unit_bytes = pinned(unit_bytes)](
               u32 stage, Barrier& full, u32 k) {
      const u32 units = kUnits == 1 ? 1 : min(kUnits, ceil_div(tile.k_length - k, kUnitK));
      full.arrive_expecting(units * unit_bytes);
#pragma unroll
      for (u32 i = 0; i < kConsumers; ++i) {
        if (!from.values[i]) break;
        const u32 to = stage + i * kSliceBytes, first = k / kUnitK;
        const char* header = from.values[i];
        load_bytes(to, header + sources.b.header_bytes() + u64(first) * Format::kUnitBytes,
                   units * Format::kUnitBytes, full, policy);
        if constexpr (Format::kHeaderStep > 0) {  // whose lines the next stages need too
          load_bytes(to + Run::kSteps, header + first * Format::kHeaderStep,
                     units * Format::kHeaderStep, full, evict_normally());
        }
      }
#pragma unroll 1
      for (u32 unit = 0; unit < units; ++unit) {
        const u32 lines = stage + kSlicesBytes + unit * lines_bytes;
        load_rows(lines, full, sources, tile, row_step, k, unit);
      }
    };
  }

  // By a consumer, for all of a tile's k, while the epilogue writes what it holds of the last one.
  template <class Writing>
  __device__ static void multiply(Accumulator& sum, Reader& stages, u32 consumer, const Tile& tile,
                                  u32 row_step, Writing& epilogue) {
    if constexpr (kIsShort) {
      multiply_short(sum, stages, consumer, tile, row_step, epilogue);
    } else if (tile.k_length > 0) {
      multiply_tall(sum, stages, consumer, tile, epilogue);
    }
    epilogue.flush();
    if (!kIsShort) wgmma_finish(sum);
  }

  // The other warpgroup keeps the tensor cores busy while this one decodes, but only if that is
  // brief. So all else is done while the product runs. The next unit cannot be decoded then: ptxas
  // would give it the registers that the product reads, unwarned.
  template <class Writing>
  __device__ static void multiply_tall(Accumulator& sum, Reader& stages, u32 consumer,
                                       const Tile& tile, Writing& epilogue) {
    const u32 height = slice_of(tile, consumer).rows;
    u32 stage = stages.acquire(kMostBytes);
#pragma unroll 1
    for (u32 k = 0; k < tile.k_length; k += kBlockK) {
      u32 pairs[kPairs];
      const u32 thread = thread_in_warpgroup();
      if constexpr (kIsTransposed) {
        RunOfBoth{stage}.template decode_unit<T>(consumer, thread, pairs);
      } else {
        Run{stage + consumer * kSliceBytes}.template decode_unit<T>(0, thread, pairs);
      }
      multiply_block<T>(sum.values, pairs, stage + kSlicesBytes, height, k > 0);
      if (k > 0) stages.release(1);
      epilogue.step();
      if (k + kBlockK < tile.k_length) stage = stages.acquire(kMostBytes);
      wgmma_wait<0>();
    }
    stages.release(0);
  }

  template <class Writing>
  __device__ static void multiply_short(Accumulator& sum, Reader& stages, u32 consumer,
                                        const Tile& tile, u32 row_step, Writing& epilogue) {
    const u32 height = slice_of(tile, consumer).rows, step = rows_bytes(tile, row_step);
    sum = {};
#pragma unroll 1
    for (u32 k = 0; k < tile.k_length; k += kBlockK) {
      const u32 stage = stages.acquire(bytes(tile, row_step));
      const Run units{stage + consumer * kSliceBytes};
      const u32 rows = stage + kSlicesBytes, count = ceil_div(tile.k_length - k, kUnitK);
      if (height > 16) {
        multiply_by_warps<4>(sum, units, rows, step, count);
      } else if (height > 8) {
        multiply_by_warps<2>(sum, units, rows, step, count);
      } else if (height > 0) {
        multiply_by_warps<1>(sum, units, rows, step, count);
      }
      __syncwarp();  // one lane tells the other block
      stages.release(0, true);
      epilogue.step();
    }
  }

  // For kEights times 8 rows. mma gives the bits that wgmma does, and nothing has to wait for it.
  template <u32 kEights>
  __device__ static void multiply_by_warps(Accumulator& sum, Run units, u32 rows, u32 rows_bytes,
                                           u32 count) {
    const auto multiply_unit = [&](u32 unit) {
      u32 pairs[kPairs];
      units.template decode_unit<T>(unit, thread_in_warpgroup(), pairs);
      const u32 line = lane_id() % 8, first = rows + unit * rows_bytes + line * kLineBytes;
#pragma unroll
      for (u32 i = 0; i < 2 * kEights; ++i) {
        const u32 half = i / kEights, eight = i % kEights, piece = 4 * half + lane_id() / 8;
        u32 b[4];
        load_matrices<false>(
            b, __cvta_shared_to_generic(first + eight * 8 * kLineBytes + (piece ^ line) * 16));
        float* sums = sum.values + 4 * eight;
        mma<T>(sums, sums + 2, pairs + 8 * half, b[0], b[1]);
        mma<T>(sums, sums + 2, pairs + 8 * half + 4, b[2], b[3]);
      }
    };
    if (count >= kUnits && kEights < 4) {  // without a branch between them
#pragma unroll
      for (u32 unit = 0; unit < kUnits; ++unit) multiply_unit(unit);
    } else {
#pragma unroll 1
      for (u32 unit = 0; unit < min(count, kUnits); ++unit) multiply_unit(unit);
    }
  }

  // Applies the scales that hold for all k, if the format has such.
  __device__ static void finish(Accumulator& sum, const QuantizedWeights<Format>& b,
                                const Tile& tile, const Slice& slice) {
    if (kIsTransposed || !b.kScalesSums || slice.rows == 0 || tile.k_length == 0) return;
    const u32 column = slice.column + thread_column();
    const float scales[2] = {b.scale_of_sums(tile.group, column),
                             b.scale_of_sums(tile.group, column + 8)};
#pragma unroll
    for (u32 i = 0; i < sum.kValues; ++i) sum.values[i] *= scales[i / 2 % 2];
  }
};
