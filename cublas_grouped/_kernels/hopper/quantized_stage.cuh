// A stage whose b is quantized. See stage.cuh for the ordinary one.
//
// It has a few units of each of the block's two slices, and then the tile's rows of a for each
// unit. A consumer decodes its own part into registers, from where the tensor cores take it.
// A tall tile's stage has one unit of each slice, and a short tile's as many as there is room for.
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
  static constexpr u32 kSliceBytes = UnitRun<Format, 1>::kBytes;  // for each unit
  using RunOfBoth = TransposedRun<Format, kConsumers>;
  static constexpr u32 kSlicesBytes =
      round_up(kIsTransposed ? RunOfBoth::kBytes : kConsumers * kSliceBytes, 1024);
  static constexpr u32 kTallBytes = kSlicesBytes + kTileRows * kLineBytes;
  using Writer = Choose<kIsShort, StageWriter, EvenWriter<kTallBytes>>;
  using Reader = Choose<kIsShort, StageReader, EvenReader<kTallBytes>>;
  static constexpr bool kIsQuantized = true;

  __device__ static u32 rows_bytes(const Tile& tile, u32 row_step) {
    return (tile.rows + row_step - 1 & -row_step) * kLineBytes;
  }

  // A short tile's stage costs the producer more time than one unit takes to arrive. So it is as
  // long as it can be while the ring holds two.
  static constexpr u32 kMostUnits = 4;
  __device__ static u32 units_in_stage(const Tile& tile, u32 row_step) {
    constexpr u32 kRoom = StageRing::kBytes / 2 - 1024;
    static_assert(!kIsShort || 2 * (kConsumers * kSliceBytes + kTileRows * kLineBytes) <= kRoom);
    if (!kIsShort) return 1;
    const u32 each = kConsumers * kSliceBytes + rows_bytes(tile, row_step);
    return each <= kRoom / kMostUnits ? kMostUnits : each <= kRoom / 3 ? 3 : 2;
  }

  __device__ static u32 block_k(const Tile& tile, u32 row_step) {
    return units_in_stage(tile, row_step) * kUnitK;
  }

  __device__ static u32 rows_start(u32 units) {
    return round_up(units * kConsumers * kSliceBytes, 1024);
  }

  __device__ static u32 bytes(const Tile& tile, u32 row_step) {
    static_assert(!kIsShort || kMostUnits * kConsumers * kSliceBytes >= StageRing::kMinStageBytes);
    const u32 units = units_in_stage(tile, row_step);
    return rows_start(units) + units * rows_bytes(tile, row_step);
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
    const u32 room = units_in_stage(tile, row_step);
    return [&, row_step, policy, from, lines_bytes, room, unit_bytes = pinned(unit_bytes)](
               u32 stage, Barrier& full, u32 k) {
      const u32 units = kIsShort ? min(room, ceil_div(tile.k_length - k, kUnitK)) : 1;
      full.arrive_expecting(units * unit_bytes);
#pragma unroll
      for (u32 i = 0; i < kConsumers; ++i) {
        if (!from.values[i]) break;
        const u32 to = stage + i * room * kSliceBytes, first = k / kUnitK;
        const char* header = from.values[i];
        load_bytes(to, header + sources.b.header_bytes() + u64(first) * Format::kUnitBytes,
                   units * Format::kUnitBytes, full, policy);
        if constexpr (Format::kHeaderStep > 0) {  // whose lines the next stages need too
          load_bytes(to + room * Format::kUnitBytes, header + first * Format::kHeaderStep,
                     units * Format::kHeaderStep, full, evict_normally());
        }
      }
#pragma unroll 1
      for (u32 unit = 0; unit < units; ++unit) {
        const u32 lines = stage + rows_start(room) + unit * lines_bytes;
        load_rows(lines, full, sources, tile, row_step, k, unit);
      }
    };
  }

  // By a consumer, for all of a tile's k. Meanwhile the epilogue writes the last tall tile.
  template <class Writing>
  __device__ static void multiply(Accumulator& sum, Reader& stages, u32 consumer, const Tile& tile,
                                  u32 row_step, Writing& epilogue) {
    if constexpr (kIsShort) {
      multiply_short(sum, stages, consumer, tile, row_step);
    } else {
      if (tile.k_length > 0) multiply_tall(sum, stages, consumer, tile, epilogue);
      epilogue.flush();
      wgmma_finish(sum);
    }
  }

  // The other warpgroup keeps the tensor cores busy while this one decodes, but only if that is
  // brief. So all else is done while the product runs. The next unit cannot be decoded then: ptxas
  // would give it the registers that the product reads, unwarned.
  template <class Writing>
  __device__ static void multiply_tall(Accumulator& sum, Reader& stages, u32 consumer,
                                       const Tile& tile, Writing& epilogue) {
    const u32 height = slice_of(tile, consumer).rows;
    u32 stage = stages.acquire(kTallBytes);
#pragma unroll 1
    for (u32 k = 0; k < tile.k_length; k += kUnitK) {
      u32 pairs[kPairs];
      const u32 thread = thread_in_warpgroup();
      if constexpr (kIsTransposed) {
        RunOfBoth{stage}.template decode_unit<T>(consumer, thread, pairs);
      } else {
        const u32 unit = stage + consumer * kSliceBytes;
        decode_unit<T, Format>(unit, unit + Format::kUnitBytes, thread, pairs);
      }
      multiply_block<T>(sum.values, pairs, stage + kSlicesBytes, height, k > 0);
      if (k > 0) stages.release(1);
      epilogue.step();
      if (k + kUnitK < tile.k_length) stage = stages.acquire(kTallBytes);
      wgmma_wait<0>();
    }
    stages.release(0);
  }

  // The addresses of one of a consumer's units, of its part of the header, and of its rows of a.
  struct UnitAndRows {
    u32 unit, step, rows;
    u32 rows_bytes;

    template <class As = Format>
    __device__ void decode(u32 (&pairs)[kPairs]) const {
      decode_unit<T, As>(unit, step, thread_in_warpgroup(), pairs);
    }
    __device__ void advance() {
      unit += Format::kUnitBytes, step += Format::kHeaderStep, rows += rows_bytes;
    }
  };

  __device__ static void multiply_short(Accumulator& sum, Reader& stages, u32 consumer,
                                        const Tile& tile, u32 row_step) {
    const u32 height = slice_of(tile, consumer).rows, room = units_in_stage(tile, row_step);
    const auto each_stage = [&](auto multiply_units) {
#pragma unroll 1
      for (int left = ceil_div(tile.k_length, kUnitK); left > 0; left -= room) {
        const u32 stage = stages.acquire(bytes(tile, row_step));
        const u32 own = stage + consumer * room * kSliceBytes;
        const UnitAndRows first{own, own + room * Format::kUnitBytes, stage + rows_start(room),
                                rows_bytes(tile, row_step)};
        multiply_units(first, min(u32(left), room));
        __syncwarp();  // one lane tells the other block
        stages.release(0, true);
      }
    };
    sum = {};
    if (height > 8) {
      each_stage([&](UnitAndRows at, u32 count) { multiply_by_warpgroup(sum, at, count, height); });
      wgmma_finish(sum);
    } else {
      each_stage(
          [&](UnitAndRows at, u32 count) { multiply_by_warps(sum, at, height ? count : 0); });
    }
  }

  // While it waits for each product, the multiprocessor's three other consumers decode.
  __device__ static void multiply_by_warpgroup(Accumulator& sum, UnitAndRows at, u32 count,
                                               u32 height) {
#pragma unroll 1
    for (u32 unit = 0; unit < count; ++unit, at.advance()) {
      u32 pairs[kPairs];
      at.decode(pairs);
      multiply_block<T>(sum.values, pairs, at.rows, height, true);
      wgmma_wait<0>();
    }
  }

  // For up to 8 rows. mma gives the bits that wgmma does, and nothing has to wait for it. With more
  // rows it is slower, since each warp has to load them all.
  //
  // Only here is decoding the bound. Beside wgmma, looking for usual units costs what they save.
  __device__ static void multiply_by_warps(Accumulator& sum, UnitAndRows at, u32 count) {
    const auto multiply_unit = [&](auto format) {
      u32 pairs[kPairs];
      at.template decode<decltype(format)>(pairs);
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 line = lane_id() % 8, piece = 4 * half + lane_id() / 8;
        const u32 from = at.rows + line * kLineBytes + (piece ^ line) * 16;
        u32 b[4];
        load_matrices<false>(b, __cvta_shared_to_generic(from));
        mma<T>(sum.values, sum.values + 2, pairs + 8 * half, b[0], b[1]);
        mma<T>(sum.values, sum.values + 2, pairs + 8 * half + 4, b[2], b[3]);
      }
      at.advance();
    };
    if (count == kMostUnits && are_usual<Format, kMostUnits>(at.unit, thread_in_warpgroup())) {
#pragma unroll  // without a branch between them
      for (u32 unit = 0; unit < kMostUnits; ++unit) multiply_unit(Usual<Format>{});
    } else {
#pragma unroll 1
      for (u32 unit = 0; unit < count; ++unit) multiply_unit(Format{});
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
